//! A TCP proxy in front of Redis that injects partitions, latency and clock skew.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;

use crate::support::mock_airtable::background::BackgroundServer;
use crate::support::{Redis, wait_until};

/// The prefix of the reply to TIME. Ten digits of seconds follow.
const TIME: &[u8] = b"*2\r\n$10\r\n";

pub struct RedisProxy {
    server: BackgroundServer,
    state: Arc<State>,
}

struct State {
    is_partitioned: watch::Sender<bool>,
    delay_ms: AtomicU64,
    skew_seconds: AtomicI64,
    time_reply_count: AtomicUsize,
}

impl RedisProxy {
    pub fn start(redis: &Redis) -> Self {
        let state = Arc::new(State {
            is_partitioned: watch::Sender::new(false),
            delay_ms: 0.into(),
            skew_seconds: 0.into(),
            time_reply_count: 0.into(),
        });
        let (address, shared) = (redis.address(), state.clone());
        let server = BackgroundServer::run(TcpListener::bind("127.0.0.1:0").unwrap(), move |listener| async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay_connection(client, address, shared.clone()));
            }
        });
        Self { server: server.unwrap(), state }
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.server.address())
    }

    /// While partitioned, data is discarded and connections stay open.
    pub fn set_partitioned(&self, is_partitioned: bool) {
        self.state.is_partitioned.send_replace(is_partitioned);
    }

    /// Delays each reply, after its command has run.
    pub fn set_delay(&self, milliseconds: u64) {
        self.state.delay_ms.store(milliseconds, Ordering::SeqCst);
    }

    pub fn set_skew(&self, seconds: i64) {
        self.state.skew_seconds.store(seconds, Ordering::SeqCst);
    }

    /// Waits until the single instance behind this proxy has applied the current skew.
    pub async fn wait_for_clock_read(&self) {
        let expected = self.state.time_reply_count.load(Ordering::SeqCst) + 2;
        wait_until("tollgate sends TIME", async || self.state.time_reply_count.load(Ordering::SeqCst) >= expected)
            .await;
    }
}

async fn relay_connection(mut client: TcpStream, redis: SocketAddr, state: Arc<State>) -> io::Result<()> {
    let (mut redis, mut is_partitioned) = (TcpStream::connect(redis).await?, state.is_partitioned.subscribe());
    client.set_nodelay(true)?;
    redis.set_nodelay(true)?;
    loop {
        let (mut command, mut reply) = (Vec::with_capacity(1 << 16), Vec::with_capacity(1 << 16));
        let length = tokio::select! {
            biased;
            _ = is_partitioned.wait_for(|is_partitioned| *is_partitioned) => break,
            length = client.read_buf(&mut command) => length?,
            length = redis.read_buf(&mut reply) => length?,
        };
        if length == 0 {
            return Ok(());
        }
        if let Some(offset) = memchr::memmem::find(&reply, TIME)
            && let Some(digits) = reply.get_mut(offset + TIME.len()..offset + TIME.len() + 10)
            && let Ok(seconds) = String::from_utf8_lossy(digits).parse::<i64>()
        {
            digits.copy_from_slice((seconds + state.skew_seconds.load(Ordering::SeqCst)).to_string().as_bytes());
            state.time_reply_count.fetch_add(1, Ordering::SeqCst);
        }
        redis.write_all(&command).await?;
        if let (1.., delay @ 1..) = (reply.len(), state.delay_ms.load(Ordering::SeqCst)) {
            tokio::time::sleep(Duration::from_millis(delay)).await;
        }
        client.write_all(&reply).await?;
    }
    tokio::io::copy(&mut client, &mut tokio::io::sink()).await.map(drop)
}
