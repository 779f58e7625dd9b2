//! Serves the metrics port and the admin port, with the resource limits that `axum::serve` lacks.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::ratelimit::Micros;

/// Low enough that these connections cannot exhaust the file descriptors of the proxy port.
const MAX_CONNECTIONS: usize = 256;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// Accepts connections until `cancel` is cancelled. `header_timeout` is also their idle timeout.
pub(super) async fn run(listener: TcpListener, router: Router, header_timeout: Micros, cancel: CancellationToken) {
    cancel.run_until_cancelled(accept_connections(listener, router, header_timeout)).await;
}

async fn accept_connections(listener: TcpListener, router: Router, header_timeout: Micros) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let _ = socket.set_nodelay(true);
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(header_timeout.to_std())
            .serve_connection(TokioIo::new(socket), TowerToHyperService::new(router.clone()));
        tokio::spawn(async move {
            let _ = connection.await;
            drop(permit);
        });
    }
}
