//! A `redis-server` process that belongs to one test.

use std::fs;
use std::net::SocketAddr;
use std::process::Command;

use nix::sys::signal::Signal;
use redis::{FromRedisValue, RedisResult};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::port::Port;
use super::process::Process;
use super::wait::{DEFAULT_TIMEOUT, wait_until};

pub struct Redis {
    // Declared first, so that the server is killed before its directory and ports are released.
    process: Process,
    arguments: Vec<String>,
    directory: TempDir,
    port: Port,
}

impl Redis {
    /// Starts a server without persistence, which is empty after a restart.
    pub async fn start() -> Self {
        Self::start_with(&[]).await
    }

    /// Starts a server with more arguments, such as `["--appendonly", "yes"]` or `["--sentinel"]`.
    pub async fn start_with(arguments: &[&str]) -> Self {
        let arguments: Vec<_> = arguments.iter().map(|&argument| argument.to_owned()).collect();
        let directory = TempDir::new().expect("a temporary directory");
        let port = Port::reserve();
        // A file, because Sentinel refuses to start without one that it can write to.
        let config = format!("bind 127.0.0.1\nport {}\nsave \"\"\n", port.number());
        fs::write(directory.path().join("redis.conf"), config).expect("a config file");
        let mut redis = Self { process: spawn_server(&directory, &arguments), arguments, directory, port };
        redis.wait_until_ready().await;
        redis
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address())
    }

    /// Runs a command that must succeed, on a new connection.
    pub async fn command<T: FromRedisValue>(&self, arguments: &[&str]) -> T {
        let reply = self.try_command(arguments).await;
        reply.unwrap_or_else(|error| panic!("{arguments:?}: {error}"))
    }

    pub async fn try_command<T: FromRedisValue>(&self, arguments: &[&str]) -> RedisResult<T> {
        let options = redis::AsyncConnectionConfig::new()
            .set_connection_timeout(Some(DEFAULT_TIMEOUT))
            .set_response_timeout(Some(DEFAULT_TIMEOUT));
        let mut connection =
            redis::Client::open(self.url())?.get_multiplexed_async_connection_with_config(&options).await?;
        let mut command = redis::cmd(arguments[0]);
        command.arg(&arguments[1..]).query_async(&mut connection).await
    }

    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Kills the server if it is running, and starts it on the same port and directory.
    pub async fn restart(&mut self) {
        self.kill();
        self.process = spawn_server(&self.directory, &self.arguments);
        self.wait_until_ready().await;
    }

    /// Sends SIGSTOP, so that the server stops responding while its sockets stay open.
    pub fn suspend(&mut self) {
        self.process.signal(Signal::SIGSTOP);
    }

    pub fn resume(&mut self) {
        self.process.signal(Signal::SIGCONT);
    }

    async fn wait_until_ready(&mut self) {
        let address = self.address();
        wait_until("redis-server responds", async || {
            assert!(self.process.is_running(), "redis-server exited");
            // Any reply except LOADING means ready, since a server with a password rejects PING.
            send_ping(address).await.is_ok_and(|reply| &reply != b"-LOAD")
        })
        .await;
    }
}

fn spawn_server(directory: &TempDir, arguments: &[String]) -> Process {
    let mut command = Command::new("redis-server");
    Process::spawn(command.current_dir(directory).arg("redis.conf").args(arguments))
}

async fn send_ping(address: SocketAddr) -> std::io::Result<[u8; 5]> {
    let mut stream = TcpStream::connect(address).await?;
    stream.write_all(b"PING\r\n").await?;
    let mut reply = [0; 5];
    stream.read_exact(&mut reply).await?;
    Ok(reply)
}
