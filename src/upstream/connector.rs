//! Opens TCP, TLS and Unix socket connections to an upstream.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use pingora_core::protocols::l4::stream::Stream as Socket;
use pingora_core::protocols::tls;
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use crate::http::h1::Transport;

const BACKLOG_RETRY_DELAY: Duration = Duration::from_millis(5);

/// Retries while the listen backlog is full, where a Unix socket fails immediately and TCP would wait.
pub(super) async fn connect_unix(path: &Path) -> io::Result<Transport> {
    loop {
        match UnixStream::connect(path).await {
            Ok(stream) => return Ok(Transport::Right(Box::new(Socket::from(stream)))),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => tokio::time::sleep(BACKLOG_RETRY_DELAY).await,
            Err(error) => return Err(io::Error::new(error.kind(), format!("{}: {error}", path.display()))),
        }
    }
}

/// Tries `addresses` in order. Each gets a share of `total_timeout`, so that an unresponsive one leaves time for others.
pub(super) async fn connect_tcp(
    addresses: &[SocketAddr],
    total_timeout: Duration,
) -> io::Result<(TcpStream, SocketAddr)> {
    let attempt_timeout = total_timeout / addresses.len().clamp(1, 3) as u32;
    let mut last_error = io::Error::other("DNS returned no address for the host");
    for &address in addresses {
        match timeout(attempt_timeout, TcpStream::connect(address)).await.unwrap_or_else(|elapsed| Err(elapsed.into()))
        {
            Ok(socket) => return socket.set_nodelay(true).map(|()| (socket, address)),
            Err(error) => last_error = io::Error::new(error.kind(), format!("{address}: {error}")),
        }
    }
    Err(last_error)
}

/// Runs the TLS handshake on `socket`, and verifies the certificate for `host`.
pub(super) async fn connect_tls(
    config: &Arc<rustls::ClientConfig>,
    host: &str,
    socket: TcpStream,
) -> io::Result<Transport> {
    match tls::client::handshake(&config.clone().into(), host, Socket::from(socket)).await {
        Ok(stream) => Ok(Transport::Right(Box::new(stream))),
        Err(error) => Err(io::Error::other(format!("TLS: {}", error.root_cause()))),
    }
}
