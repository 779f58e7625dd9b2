//! Mock upstreams: an HTTP server that records requests, and a raw TCP server.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use axum::Router;
use axum::extract::{ConnectInfo, Request};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::IntoResponse;
use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::watch;

use super::client::get_header;
use super::mock_airtable::background::BackgroundServer;
use super::mock_airtable::{Airtable, BASE};
use super::raw_connection::RawConnection;

/// An HTTP server that records every complete request.
pub struct Upstream {
    server: BackgroundServer,
    requests: Arc<Mutex<Vec<RecordedRequest>>>,
}

#[derive(Clone, Debug)]
pub struct RecordedRequest {
    /// How many requests came before this one.
    pub index: usize,
    /// When its headers arrived.
    pub received_at: Instant,
    /// The same for requests that shared a connection.
    pub peer: SocketAddr,
    pub method: Method,
    /// The path and query as they were sent.
    pub target: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Upstream {
    /// Responds to every request with 200 and the body `ok`.
    pub fn start() -> Self {
        Self::with_handler(|_| async { "ok" })
    }

    /// Responds with the result of `handler`, which may be any axum response type.
    pub fn with_handler<F>(handler: impl Fn(RecordedRequest) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output: IntoResponse> + Send + 'static,
    {
        Self::listen(ANY_PORT, handler)
    }

    /// Like [`Self::with_handler`] at `address`, for an upstream that starts after tollgate or restarts.
    pub fn listen<F>(address: SocketAddr, handler: impl Fn(RecordedRequest) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output: IntoResponse> + Send + 'static,
    {
        let requests = Arc::<Mutex<Vec<RecordedRequest>>>::default();
        let (log, handler) = (requests.clone(), Arc::new(handler));
        let handle = move |ConnectInfo(peer), request| async move {
            match record_request(&log, peer, request).await {
                Some(request) => handler(request).await.into_response(),
                None => StatusCode::BAD_REQUEST.into_response(),
            }
        };
        let server = BackgroundServer::serve(bind_listener(address), Router::new().fallback(handle));
        Self { server: server.expect("a server"), requests }
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address())
    }

    pub fn request_count(&self) -> usize {
        self.requests.lock().len()
    }

    pub fn get_requests(&self) -> Vec<RecordedRequest> {
        self.requests.lock().clone()
    }

    #[track_caller]
    pub fn last_request(&self) -> RecordedRequest {
        let last = self.requests.lock().last().cloned();
        last.expect("a request at the upstream")
    }
}

impl RecordedRequest {
    pub fn header(&self, name: &str) -> Option<&str> {
        get_header(&self.headers, name)
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).expect("a JSON body")
    }
}

/// Unblocks the upstream that [`start_blocking_upstream`] returned it with.
pub struct ReleaseHandle(watch::Sender<bool>);

impl ReleaseHandle {
    /// Lets every blocked request, and every later one, get its response.
    pub fn release(&self) {
        self.0.send_replace(true);
    }
}

/// Starts an upstream that delays its response to each request that matches `should_block` until it is released.
pub fn start_blocking_upstream<R: IntoResponse>(
    should_block: impl Fn(&RecordedRequest) -> bool + Send + Sync + 'static,
    respond: impl Fn(RecordedRequest) -> R + Send + Sync + 'static,
) -> (Upstream, ReleaseHandle) {
    let (sender, respond) = (watch::Sender::new(false), Arc::new(respond));
    let handle = ReleaseHandle(sender.clone());
    let upstream = Upstream::with_handler(move |request| {
        let (is_blocked, mut receiver, respond) = (should_block(&request), sender.subscribe(), respond.clone());
        async move {
            let _ = receiver.wait_for(|is_released| *is_released || !is_blocked).await;
            respond(request).into_response()
        }
    });
    (upstream, handle)
}

/// Starts a mock Airtable without its per-second limits.
pub fn start_unlimited_airtable() -> Airtable {
    let airtable = Airtable::start();
    airtable.disable_rate_limits();
    airtable
}

/// Returns the path of the mock Airtable's `Pokemon` table, followed by `suffix`.
pub fn build_pokemon_path(suffix: &str) -> String {
    format!("/v0/{BASE}/Pokemon{suffix}")
}

/// A TCP server that hands each connection to a script, and closes it when the script ends.
///
/// A script runs on another thread, where a panic fails no test: assert on what it passes back.
pub struct RawUpstream {
    server: BackgroundServer,
    connections: Arc<AtomicUsize>,
}

impl RawUpstream {
    /// `script` also gets the number of connections that came before.
    pub fn with_handler<F>(script: impl Fn(RawConnection, usize) -> F + Send + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let connections = Arc::<AtomicUsize>::default();
        let accepted = connections.clone();
        let server = BackgroundServer::run(bind_listener(ANY_PORT), |listener| async move {
            while let Ok((stream, _)) = listener.accept().await {
                let index = accepted.fetch_add(1, Ordering::SeqCst);
                tokio::spawn(script(RawConnection::new(stream), index));
            }
        });
        Self { server: server.expect("a server"), connections }
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address())
    }

    pub fn connection_count(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }
}

const ANY_PORT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

fn bind_listener(address: SocketAddr) -> TcpListener {
    TcpListener::bind(address).expect("a free loopback port")
}

async fn record_request(
    log: &Mutex<Vec<RecordedRequest>>,
    peer: SocketAddr,
    request: Request,
) -> Option<RecordedRequest> {
    let received_at = Instant::now();
    let (head, body) = request.into_parts();
    let body = axum::body::to_bytes(body, usize::MAX).await.ok()?;
    let mut log = log.lock();
    let requests = RecordedRequest {
        index: log.len(),
        received_at,
        peer,
        method: head.method,
        target: head.uri.to_string(),
        headers: head.headers,
        body,
    };
    log.push(requests.clone());
    Some(requests)
}
