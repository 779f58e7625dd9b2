//! The worker threads. The first accepts connections and distributes them round-robin.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

use super::shutdown::ShutdownPhase;
use crate::frontend::proxy::{SharedState, Worker};
use crate::reporting::usage::ThreadUsageBuffer;
use crate::telemetry::log::Throttle;
use crate::telemetry::metrics;

/// File descriptors reserved for the store, the logs, the probes and the config.
const RESERVED_FILE_COUNT: u64 = 64;
/// The idle time before TCP keepalive probes start. Nothing else releases the concurrency permit of a dead WebSocket.
const KEEPALIVE_IDLE_TIME: Duration = Duration::from_secs(60);

type AcceptedConnection = (std::net::TcpStream, IpAddr, OwnedSemaphorePermit);

enum ConnectionSource {
    Listener(std::net::TcpListener, Vec<mpsc::UnboundedSender<AcceptedConnection>>),
    Channel(mpsc::UnboundedReceiver<AcceptedConnection>),
}

/// Starts `server.threads` workers, which `phase` stops and waits for. Returns their usage buffers.
pub(super) fn start_workers(
    shared: &Arc<SharedState>,
    listener: TcpListener,
    phase: &ShutdownPhase,
) -> io::Result<Vec<Arc<ThreadUsageBuffer>>> {
    // Accepted sockets inherit this option.
    let keepalive = TcpKeepalive::new().with_time(KEEPALIVE_IDLE_TIME).with_interval(KEEPALIVE_IDLE_TIME / 6);
    SockRef::from(&listener).set_tcp_keepalive(&keepalive)?;
    let (senders, receivers): (_, Vec<_>) =
        (1..shared.snapshot.load().config.server.threads).map(|_| mpsc::unbounded_channel()).unzip();
    let sources = [ConnectionSource::Listener(listener.into_std()?, senders)]
        .into_iter()
        .chain(receivers.into_iter().map(ConnectionSource::Channel));
    let mut usage_buffers = Vec::new();
    for source in sources {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let usage_buffer = Arc::<ThreadUsageBuffer>::default();
        usage_buffers.push(usage_buffer.clone());
        // As a task, the accept loop is scheduled fairly with the connections.
        phase.spawn_on(runtime.handle(), |cancel| run_worker(shared.clone(), usage_buffer, source, cancel));
        // The runtime outlives the drain, since the last permit releases and refunds may still be in flight.
        std::thread::Builder::new()
            .name("worker".into())
            .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    }
    Ok(usage_buffers)
}

/// Serves connections until `cancel` is cancelled, then drains the in-flight requests.
async fn run_worker(
    shared: Arc<SharedState>,
    usage_buffer: Arc<ThreadUsageBuffer>,
    source: ConnectionSource,
    cancel: CancellationToken,
) {
    let worker = Worker::new(shared, usage_buffer);
    match source {
        ConnectionSource::Listener(listener, senders) => {
            cancel.run_until_cancelled(accept_connections(&worker, listener, senders)).await;
        }
        // The channel closes when the accept loop ends.
        ConnectionSource::Channel(receiver) => receive_connections(&worker, receiver).await,
    }
    worker.wait_until_drained().await;
}

async fn accept_connections(
    worker: &Arc<Worker>,
    listener: std::net::TcpListener,
    senders: Vec<mpsc::UnboundedSender<AcceptedConnection>>,
) -> io::Result<()> {
    let (listener, permits) = (TcpListener::from_std(listener)?, Arc::new(Semaphore::new(compute_max_connections())));
    for index in (0..=senders.len()).cycle() {
        if permits.available_permits() == 0 {
            log_accept_error(&"the connection limit that follows from the open file limit (ulimit -n) is reached");
        }
        let permit = permits.clone().acquire_owned().await.map_err(io::Error::other)?;
        match listener.accept().await {
            Ok((socket, peer)) => {
                let _ = socket.set_nodelay(true);
                match senders.get(index) {
                    None => worker.accept(socket, peer.ip(), permit),
                    Some(sender) => drop(socket.into_std().map(|socket| sender.send((socket, peer.ip(), permit)))),
                }
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                log_accept_error(&error);
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    }
    Ok(())
}

/// Clients get 75% of the unreserved file descriptors, so that idle connections cannot starve the upstream pools, the
/// store and the probes.
fn compute_max_connections() -> usize {
    let file_limit = rlimit::Resource::NOFILE.get_soft().unwrap_or(u64::MAX);
    (file_limit.saturating_sub(RESERVED_FILE_COUNT) / 4 * 3).clamp(8, 1 << 24) as usize
}

fn log_accept_error(error: &dyn std::fmt::Display) {
    static LOG_THROTTLE: Throttle = Throttle::new();
    if LOG_THROTTLE.try_acquire() {
        tracing::error!(%error, "cannot accept a connection; new connections stay in the listen backlog until others close");
    }
    metrics::record_cap_hit("open_files");
}

async fn receive_connections(worker: &Arc<Worker>, mut sockets: mpsc::UnboundedReceiver<AcceptedConnection>) {
    while let Some((socket, ip, permit)) = sockets.recv().await {
        if let Ok(socket) = TcpStream::from_std(socket) {
            worker.accept(socket, ip, permit);
        }
    }
}
