//! A client connection: the TLS and HTTP/2 handshakes, reading requests, and closing.

use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::BytesMut;
use futures_util::FutureExt;
use pingora_core::listeners::tls::Acceptor;
use pingora_core::protocols::http::v1::server::HttpSession;
use pingora_core::protocols::http::v2::server as h2;
use pingora_core::protocols::l4::stream::Stream as Socket;
use pingora_core::protocols::{ALPN, Stream};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{sleep, timeout};
use tokio_util::sync::WaitForCancellationFuture;
use tokio_util::task::TaskTracker;

use super::revocation::RevocationSignal;
use super::session::{ConnectionAction, DownstreamSession, Peer};
use super::validation::MAX_HEADERS;
use super::worker::Worker;
use super::{error_response, handler};
use crate::config::Caps;
use crate::error::{DownstreamError, ProxyError, Rejection};
use crate::http::h1::{BufferedConnection, Head, Timer, Transport, create_null_stream};
use crate::ratelimit::{Micros, SECOND};
use crate::telemetry::{Outcome, metrics};

/// How long input is discarded before a connection closes. Many clients read no response until their upload has ended.
const LINGER_TIMEOUT: Micros = Micros::from_secs(30);
/// Replaces `LINGER_TIMEOUT` during shutdown, and bounds the final write on a connection.
const CLOSE_TIMEOUT: Micros = Micros::from_secs(2);
/// How long an idle connection stays open after shutdown begins, since a request may already be in transit.
const DRAIN_GRACE_PERIOD: Duration = Duration::from_millis(100);
const MAX_STREAMS: u32 = 100;
/// The HTTP/2 flow-control windows for request bodies. The connection's is larger, so that a few waiting requests do
/// not block the uploads of the others.
const STREAM_WINDOW: u32 = 256 << 10;
const CONNECTION_WINDOW: u32 = 4 << 20;
/// The HTTP/2 error code for a request that was not processed.
const REFUSED_STREAM: u32 = 7;
/// The first byte that a TLS client sends.
const TLS_HANDSHAKE: u8 = 0x16;

static NEXT_CONNECTION_ID: AtomicU64 = AtomicU64::new(0);

impl Worker {
    /// Serves `socket` in a new task, which holds `connection_permit` until the connection closes.
    pub fn accept(self: &Arc<Self>, socket: TcpStream, ip: IpAddr, connection_permit: OwnedSemaphorePermit) {
        let worker = self.clone();
        self.tasks.spawn(async move {
            metrics::CONNECTIONS.inc();
            worker.serve_connection(socket, ip.to_canonical()).await;
            metrics::CONNECTIONS.dec();
            drop(connection_permit);
        });
    }

    async fn serve_connection(self: &Arc<Self>, socket: TcpStream, ip: IpAddr) {
        let (tls, caps) = {
            let snapshot = self.shared.snapshot.load();
            (snapshot.config.server.tls.clone(), snapshot.config.caps)
        };
        let connection_id = NEXT_CONNECTION_ID.fetch_add(1, Ordering::Relaxed);
        let peer = Peer { ip, is_secure: tls.is_some(), connection_id };
        let transport = match tls {
            None => Transport::Left(socket),
            Some(config) => match Box::pin(self.accept_tls(socket, config, &caps)).await {
                Some(stream) if stream.selected_alpn_proto() == Some(ALPN::H2) => {
                    return Box::pin(self.serve_http2(stream, peer, caps)).await;
                }
                Some(stream) => Transport::Right(stream),
                None => return,
            },
        };
        self.serve_http1(BufferedConnection::new(transport), peer, caps).await;
    }

    async fn accept_tls(&self, socket: TcpStream, config: Arc<rustls::ServerConfig>, caps: &Caps) -> Option<Stream> {
        let mut first_byte = [0];
        self.run_handshake_with_timeout(socket.peek(&mut first_byte), caps).await?.ok()?;
        if first_byte[0].is_ascii_uppercase() {
            let error = ProxyError::Rejected(Rejection::bad_request("This port requires TLS. Use https://."));
            self.reject_connection(
                &BufferedConnection::new(Transport::Left(socket)),
                &mut Timer::default(),
                &error,
                caps,
            )
            .await;
            return None;
        }
        let acceptor = Acceptor::from_server_config(config);
        Some(Box::new(self.run_handshake_with_timeout(acceptor.tls_handshake(Socket::from(socket)), caps).await?.ok()?))
    }

    /// Returns `None` after `caps.header_time`, or if the server shuts down first.
    async fn run_handshake_with_timeout<T>(&self, handshake: impl Future<Output = T>, caps: &Caps) -> Option<T> {
        tokio::select! {
            result = timeout(caps.header_time.to_std(), handshake) => {
                result.inspect_err(|_| metrics::record_cap_hit("header_time")).ok()
            }
            () = wait_for_drain_deadline(self.shutdown_token.cancelled()) => None,
        }
    }

    async fn serve_http1(self: &Arc<Self>, connection: BufferedConnection, peer: Peer, mut caps: Caps) {
        let (mut timer, mut shutdown) = (Timer::default(), pin!(self.shutdown_token.cancelled()));
        let mut idle_timeout = (caps.header_time, "header_time");
        let action = loop {
            let session = match read_request(&connection, &mut timer, shutdown.as_mut(), idle_timeout, &caps).await {
                Ok(Some(session)) => session,
                Ok(None) => break ConnectionAction::Close,
                Err(error) => return Box::pin(self.reject_connection(&connection, &mut timer, &error, &caps)).await,
            };
            let snapshot = self.shared.snapshot.load_full();
            let (held_bodies, revocation) = (&self.shared.held_bodies, RevocationSignal::default());
            let mut session = DownstreamSession::from_http1(
                session,
                &connection,
                &mut timer,
                peer,
                &snapshot.config.caps,
                held_bodies,
                &revocation,
            );
            match handler::handle_request(self, &snapshot, &mut session).await {
                ConnectionAction::KeepOpen if session.is_reusable() => {}
                ConnectionAction::KeepOpen => break ConnectionAction::Close,
                action => break action,
            }
            (caps, idle_timeout) = (snapshot.config.caps, (snapshot.config.caps.idle_time, "idle_time"));
            connection.shrink_buffers();
        };
        match action {
            ConnectionAction::Abort => connection.set_reset_on_close(),
            ConnectionAction::KeepOpen | ConnectionAction::Close if !peer.is_secure => {}
            ConnectionAction::KeepOpen | ConnectionAction::Close => {
                let _ = timer.run_with_timeout(CLOSE_TIMEOUT, connection.shut_down()).await;
            }
            ConnectionAction::Linger => Box::pin(self.close_with_linger(&connection, &mut timer, &caps)).await,
        }
    }

    /// Responds with `error` to input that could not be parsed as a request, and closes the connection.
    async fn reject_connection(
        &self,
        connection: &BufferedConnection,
        timer: &mut Timer,
        error: &ProxyError,
        caps: &Caps,
    ) {
        self.shared.snapshot.load().metrics.record(None, None, Outcome::Invalid, 0.0);
        connection.queue(&error_response::serialize_response(error));
        timer.run_with_timeout(CLOSE_TIMEOUT, connection.flush()).await;
        self.close_with_linger(connection, timer, caps).await;
    }

    /// Shuts down the write side and discards input until the client closes, so that no reset destroys the response.
    async fn close_with_linger(&self, connection: &BufferedConnection, timer: &mut Timer, caps: &Caps) {
        timer.run_with_timeout(CLOSE_TIMEOUT, connection.shut_down()).await;
        let discard = timer.run_with_timeout(LINGER_TIMEOUT.min(caps.idle_time), connection.discard());
        if self.shutdown_token.run_until_cancelled(discard).await.is_none() {
            timer.run_with_timeout(CLOSE_TIMEOUT, connection.discard()).await;
        }
    }

    async fn serve_http2(self: &Arc<Self>, stream: Stream, peer: Peer, caps: Caps) {
        let mut options = h2::default_h2_options();
        // Exceeds `caps.header_size`, so that a slightly larger head gets tollgate's 431, which unlike h2's has a body.
        options.max_header_list_size((2 * caps.header_size + 64 * MAX_HEADERS) as u32);
        options.max_concurrent_streams(MAX_STREAMS);
        options.initial_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
        let Some(Ok(mut connection)) =
            self.run_handshake_with_timeout(h2::handshake(stream, Some(options)), &caps).await
        else {
            return;
        };
        let (digest, streams, mut is_closing) = (Arc::default(), TaskTracker::new(), false);
        loop {
            // A stream outlives its task while the end of its response is buffered for a slow client.
            let idle_timeout = match is_closing {
                false => caps.idle_time,
                true if connection.has_streams() => caps.stall_time,
                true => SECOND,
            };
            let was_idle = streams.is_empty();
            let accepted = tokio::select! {
                accepted = timeout(idle_timeout.to_std(), h2::HttpSession::from_h2_conn(&mut connection, Arc::clone(&digest))) => accepted,
                () = self.shutdown_token.cancelled(), if !is_closing => {
                    is_closing = true;
                    connection.graceful_shutdown();
                    continue;
                }
            };
            match accepted {
                // A stream that the client resets stops counting toward `MAX_STREAMS` before its task has ended.
                Ok(Ok(Some(h2::H2Accept::Session(mut session)))) if streams.len() >= 2 * MAX_STREAMS as usize => {
                    metrics::record_cap_hit("streams");
                    session.shutdown_with_reason(REFUSED_STREAM.into());
                }
                Ok(Ok(Some(h2::H2Accept::Session(session)))) => {
                    let worker = self.clone();
                    self.tasks.spawn(streams.track_future(async move {
                        let (snapshot, mut timer) = (worker.shared.snapshot.load_full(), Timer::default());
                        let (held_bodies, revocation) = (&worker.shared.held_bodies, RevocationSignal::default());
                        let mut session = DownstreamSession::from_http2(
                            session,
                            &mut timer,
                            peer,
                            &snapshot.config.caps,
                            held_bodies,
                            &revocation,
                        );
                        handler::handle_request(&worker, &snapshot, &mut session).await;
                    }));
                }
                Ok(Ok(Some(_))) => {}
                Ok(Ok(None) | Err(_)) => return,
                Err(_) if !was_idle => {}
                Err(_) if is_closing => return,
                Err(_) => {
                    metrics::record_cap_hit("idle_time");
                    is_closing = true;
                    connection.graceful_shutdown();
                }
            }
        }
    }
}

/// Returns the first buffered byte without consuming it.
fn peek_byte(connection: &BufferedConnection) -> Option<u8> {
    let byte = connection.clone().read_u8().now_or_never()?.ok()?;
    connection.unread(BytesMut::from(&[byte][..]));
    Some(byte)
}

async fn wait_for_drain_deadline(shutdown: impl Future<Output = ()>) {
    shutdown.await;
    Box::pin(sleep(DRAIN_GRACE_PERIOD)).await;
}

/// Reads the next request head within `caps.header_size` and `caps.header_time`. Returns `None` if the connection is
/// closed, or if no request starts within `idle_timeout`, whose metric label is `timeout_label`.
async fn read_request(
    connection: &BufferedConnection,
    timer: &mut Timer,
    shutdown: Pin<&mut WaitForCancellationFuture<'_>>,
    (idle_timeout, timeout_label): (Micros, &str),
    caps: &Caps,
) -> Result<Option<Box<HttpSession>>, ProxyError> {
    let mut scanned_size = 0;
    let read_start = async {
        loop {
            match connection.read_head(caps.header_size, &mut scanned_size).await {
                // Empty lines between requests do not start a request.
                Head::Partial if scanned_size == 0 => {}
                head => return head,
            }
        }
    };
    let read_unless_shut_down = async {
        tokio::select! {
            biased;
            head = read_start => head,
            () = wait_for_drain_deadline(shutdown) => Head::Closed,
        }
    };
    let Some(mut head) = timer.run_with_timeout(idle_timeout, read_unless_shut_down).await else {
        metrics::record_cap_hit(timeout_label);
        return Ok(None);
    };
    if let Head::Partial = head {
        if peek_byte(connection) == Some(TLS_HANDSHAKE) {
            return Err(ProxyError::Rejected(Rejection::bad_request("This port does not accept TLS. Use http://.")));
        }
        let read_remainder = async {
            loop {
                match connection.read_head(caps.header_size, &mut scanned_size).await {
                    Head::Partial => tokio::task::consume_budget().await,
                    head => return head,
                }
            }
        };
        head = timer
            .run_with_timeout(caps.header_time, read_remainder)
            .await
            .ok_or(ProxyError::Downstream(DownstreamError::Timeout))
            .inspect_err(|_| metrics::record_cap_hit("header_time"))?;
    }
    let head = match head {
        Head::Complete(head) if memchr::memchr_iter(b'\n', &head).count() <= MAX_HEADERS + 2 => head,
        Head::Partial | Head::Closed => return Ok(None),
        Head::Complete(_) | Head::TooLarge => {
            metrics::record_cap_hit("header_size");
            return Err(ProxyError::Rejected(Rejection::HeadersTooLarge));
        }
    };
    let mut session = Box::new(HttpSession::new(create_null_stream()));
    session.set_read_timeout(None);
    session.set_pipelining_enabled(true);
    session.set_pipelined_prefix(head);
    // The head is complete, so if the parser waits for more input, the head is malformed.
    match tokio::task::unconstrained(session.read_request()).now_or_never() {
        Some(Ok(Some(_))) => Ok(Some(session)),
        _ => Err(ProxyError::Rejected(Rejection::bad_request("The request is not well-formed HTTP/1.1."))),
    }
}
