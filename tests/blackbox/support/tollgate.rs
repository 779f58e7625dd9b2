//! A running instance of the real binary.

use std::fmt::Display;
use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::process::Command;

use nix::sys::signal::Signal;
use reqwest::{Client, Method, RequestBuilder};

use super::client::{RequestBuilderExt, build_client};
use super::environment::{ADMIN_TOKEN, TestEnvironment};
use super::metrics::Metrics;
use super::process::{Output, Process};
use super::store::Store;
use super::wait::wait_until;

/// It derefs to its [`TestEnvironment`], for commands and for changes to the config.
pub struct Tollgate {
    // Declared first, so that the server is killed before its directory and ports are released.
    pub process: Process,
    environment: TestEnvironment,
    client: Client,
}

impl TestEnvironment {
    /// Starts `tollgate run` and waits until it is ready.
    pub async fn start(self) -> Tollgate {
        let mut tollgate = self.spawn();
        tollgate.wait_until_ready().await;
        tollgate
    }

    /// Starts `tollgate run` without waiting.
    pub fn spawn(self) -> Tollgate {
        Tollgate { process: Process::spawn(&mut self.build_run_command()), environment: self, client: build_client() }
    }
}

impl Tollgate {
    /// Short for `TestEnvironment::new(config).start()`.
    pub async fn start(config: &(impl Display + ?Sized)) -> Self {
        TestEnvironment::new(config).start().await
    }

    /// Like [`Self::start`], with the `[redis]` table that `store` needs.
    pub async fn start_on(store: &Store, config: &(impl Display + ?Sized)) -> Self {
        TestEnvironment::new(config).store(store).start().await
    }

    pub fn address(&self) -> SocketAddr {
        self.proxy_port.address()
    }

    pub fn url(&self, path: &str) -> String {
        self.proxy_port.url() + path
    }

    pub fn metrics_url(&self, path: &str) -> String {
        self.metrics_port.url() + path
    }

    pub fn admin_url(&self, path: &str) -> String {
        self.admin_port.url() + path
    }

    pub fn get(&self, path: &str) -> RequestBuilder {
        self.request(Method::GET, path)
    }

    pub fn post(&self, path: &str) -> RequestBuilder {
        self.request(Method::POST, path)
    }

    /// `reqwest` normalizes dot segments in `path`. Use a `RawConnection` to send them unchanged.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, self.url(path))
    }

    /// A request to the admin port, with the token.
    pub fn admin_request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.client.request(method, self.admin_url(path));
        request.bearer_auth(ADMIN_TOKEN)
    }

    /// The statuses of `count` GETs with one key, sent one after another.
    pub async fn get_statuses(&self, path: &str, secret: &str, count: usize) -> Vec<u16> {
        let mut statuses = Vec::with_capacity(count);
        for _ in 0..count {
            statuses.push(self.get(path).key(secret).fetch().await.status);
        }
        statuses
    }

    pub async fn scrape_metrics(&self) -> Metrics {
        let scrape = self.client.get(self.metrics_url("/metrics")).fetch().await;
        assert_eq!(scrape.status, 200, "{scrape:?}");
        Metrics { text: scrape.text() }
    }

    pub async fn is_ready(&self) -> bool {
        let response = self.client.get(self.metrics_url("/ready")).send().await;
        response.is_ok_and(|response| response.status() == 200)
    }

    pub async fn wait_until_ready(&mut self) {
        wait_until("tollgate is ready", async || {
            assert!(self.process.is_running(), "tollgate exited");
            self.is_ready().await
        })
        .await;
    }

    /// Standard output and then standard error, since the last start.
    pub fn read_logs(&self) -> String {
        self.process.stdout() + &self.process.stderr()
    }

    pub async fn wait_for_log(&self, text: &str) {
        let description = format!("the log says {text:?}");
        wait_until(&description, async || self.read_logs().contains(text)).await;
    }

    pub async fn wait_for_gauge(&self, name: &str, expected: u64) {
        wait_until(&format!("{name} is {expected}"), async || self.scrape_metrics().await.count(name, &[]) == expected)
            .await;
    }

    /// Waits until exactly `expected` requests are in wait queues.
    pub async fn wait_for_waiters(&self, expected: u64) {
        self.wait_for_gauge("tollgate_waiters", expected).await;
    }

    pub fn signal(&mut self, signal: Signal) {
        self.process.signal(signal);
    }

    /// Sends SIGTERM and waits for the exit.
    pub async fn stop(&mut self) -> Output {
        self.signal(Signal::SIGTERM);
        self.process.wait_for_exit().await
    }

    /// Kills the server and starts it through `wrapper`, which must run its remaining arguments as a command.
    pub async fn restart_wrapped(&mut self, wrapper: &mut Command) {
        self.kill();
        let server = self.build_run_command();
        wrapper.arg(server.get_program()).args(server.get_args()).current_dir(self.path(""));
        self.process = Process::spawn(wrapper);
        self.wait_until_ready().await;
    }

    /// Sends SIGKILL.
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Stops cleanly if it is running, then starts again with the same directory and ports.
    pub async fn restart(&mut self) {
        if self.process.is_running() {
            self.stop().await.expect_success();
        }
        self.process = Process::spawn(&mut self.build_run_command());
        // The old client's pooled connections were closed with the old process.
        self.client = build_client();
        self.wait_until_ready().await;
    }
}

impl Deref for Tollgate {
    type Target = TestEnvironment;

    fn deref(&self) -> &TestEnvironment {
        &self.environment
    }
}

impl DerefMut for Tollgate {
    fn deref_mut(&mut self) -> &mut TestEnvironment {
        &mut self.environment
    }
}
