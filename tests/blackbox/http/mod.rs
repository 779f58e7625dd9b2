//! HTTP forwarding, TLS, and slow or malformed traffic.

mod certificates;
mod forwarding;
mod http2;
mod malformed_requests;
mod resource_exhaustion;
mod resource_limits;
mod revocation;
mod slow_clients;
mod streaming;
mod tls;
mod trailers;
mod upstream_errors;
mod upstream_transports;
mod websocket;

use tokio::sync::{Mutex, mpsc};
use tokio::time::timeout;

use crate::support::{Config, DEFAULT_TIMEOUT, RawConnection, RawUpstream, Tollgate, wait_until};

const GET: &str = "GET / HTTP/1.1\r\nHost: x\r\n\r\n";
const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";
const CHUNKED_HEAD: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
const MIB: usize = 1 << 20;

/// Builds an HTTP/1.1 request head from the method and target in `start`, and the header `lines`.
fn build_head(start: &str, lines: &[&str]) -> String {
    format!("{start} HTTP/1.1\r\nHost: x\r\n{}\r\n", lines.iter().flat_map(|line| [line, "\r\n"]).collect::<String>())
}

/// Returns `length` bytes in which a lost, duplicated or reordered chunk is detectable.
fn build_pattern(length: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).collect();
    let mut bytes = period.repeat(length / period.len() + 1);
    bytes.truncate(length);
    bytes
}

/// Opens a connection to `tollgate` and sends `bytes`.
async fn connect_and_send(tollgate: &Tollgate, bytes: impl AsRef<[u8]>) -> RawConnection {
    let mut connection = RawConnection::connect(tollgate.address()).await;
    connection.send(bytes).await;
    connection
}

async fn read_status(connection: &mut RawConnection) -> u16 {
    connection.read_message().await.expect("a complete response").status()
}

async fn get_cap_hits(tollgate: &Tollgate, cap: &str) -> u64 {
    tollgate.scrape_metrics().await.count("tollgate_cap_hits_total", &[("cap", cap)])
}

async fn wait_for_cap_hit(tollgate: &Tollgate, cap: &str) {
    wait_until(&format!("{cap} is hit"), async || get_cap_hits(tollgate, cap).await > 0).await;
}

/// An upstream that passes each connection to the test, which then scripts both the client and the server.
struct ScriptedUpstream {
    server: RawUpstream,
    connections: Mutex<mpsc::UnboundedReceiver<RawConnection>>,
}

impl ScriptedUpstream {
    fn start() -> Self {
        let (sender, connections) = mpsc::unbounded_channel();
        let server = RawUpstream::with_handler(move |connection, _| {
            let _ = sender.send(connection);
            async {}
        });
        Self { server, connections: Mutex::new(connections) }
    }

    /// Also starts tollgate on [`Config::public`] with the upstream `settings`, and one thread so that it has one pool.
    async fn start_with_proxy(settings: &str) -> (Self, Tollgate) {
        let upstream = Self::start();
        let config = Config::public(&upstream.url()).upstream(settings).tables("[server]\nthreads = 1");
        let tollgate = Tollgate::start(&config).await;
        (upstream, tollgate)
    }

    fn url(&self) -> String {
        self.server.url()
    }

    /// The next connection.
    async fn accept(&self) -> RawConnection {
        let connection = timeout(DEFAULT_TIMEOUT, self.connections.lock().await.recv()).await;
        connection.ok().flatten().expect("a connection to the upstream")
    }

    /// Accepts the next connection and reads the request headers from it.
    async fn accept_request(&self) -> RawConnection {
        let mut connection = self.accept().await;
        connection.read_head().await.expect("a request");
        connection
    }
}
