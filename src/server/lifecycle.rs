//! The startup sequence and the graceful shutdown.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::alert_transport::build_alerts;
use super::flush_tasks::FlushTasks;
use super::listeners::Listeners;
use super::local_snapshot::LocalSnapshot;
use super::maintenance::Maintenance;
use super::management_listener;
use super::probes::Probes;
use super::reload::{self, Reloader, WatchedFiles};
use super::shutdown::ShutdownPhase;
use super::store_sync::{Heartbeat, Replication};
use super::workers::start_workers;
use crate::admission::ConfigSnapshot;
use crate::backend::queue::QueueSupervisor;
use crate::config::Loader;
use crate::frontend::admin::Admin;
use crate::frontend::proxy::SharedState;

use crate::store::{Role, ServerMarker, Store, StoreError};
use crate::telemetry::{events, log, metrics};

/// Measured from the signal. With the final flush, the exit takes under 25 s, within Kubernetes's default of 30 s.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(21);
/// In-flight requests get at least this long after `server.drain_delay`.
const MIN_DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// The time from the drain deadline to the exit. It shortens the alert flush after a slow drain and a slow flush.
const EXIT_TIMEOUT: Duration = Duration::from_millis(3500);
/// The alert flush and the deregistration get this long even after `EXIT_TIMEOUT`.
const MIN_NOTIFY_TIMEOUT: Duration = Duration::from_millis(500);
/// How long connections stay in the listen backlog while the stored keys load.
const KEY_LOAD_TIMEOUT: Duration = Duration::from_secs(1);

/// The shutdown phases, in the order in which they stop.
#[derive(Default)]
struct Phases {
    /// In-flight requests and job deliveries.
    requests: ShutdownPhase,
    /// Saves the counters and the usage, which are final only after the requests have finished.
    persistence: ShutdownPhase,
    /// Alerts and store synchronization. The previous phase emits the last breach events and needs the store's health.
    notification: ShutdownPhase,
    /// The probes, the admin API, reloads and the server marker, which stay available until the exit.
    management: ShutdownPhase,
}

/// Runs the server until SIGTERM or SIGINT.
pub async fn run(loader: Loader) -> anyhow::Result<()> {
    // Registered before any slow step, since these signals would otherwise kill the process.
    let (mut sigterm, mut sigint, sighup) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?);
    // With a handler for SIGXFSZ, a write beyond `ulimit -f` fails with an error instead of ending the process.
    let _file_size_signal = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;
    let (config, watched_files) = reload::load_config(&loader, &WatchedFiles::default());
    let config = config?;
    log::init(config.log.json);
    metrics::init();
    let _ = rlimit::increase_nofile_limit(u64::MAX);

    let (events, listeners) = (events::listen(), Listeners::bind(&config)?);
    let (listen, metrics_listen) = (listeners.proxy.local_addr()?, listeners.metrics.local_addr()?);
    let admin_listen = listeners.admin.as_ref().map(TcpListener::local_addr).transpose()?;
    let store = Arc::new(Store::open(&config, Role::Server)?);
    connect_store(&store).await?;
    let phases = Phases::default();
    let instance: Arc<str> = format!("{:016x}", rand::random::<u64>()).into();
    let server_marker = ServerMarker::create(&loader, &config, &store, &instance);
    phases.management.spawn(|cancel| server_marker.run(cancel));
    let header_timeout = config.caps.header_time;
    let shared =
        SharedState::new(ConfigSnapshot::new(config, Arc::default()), store.clone(), phases.requests.get_token());
    let client = shared.create_client();
    let limiter = client.limiter.clone();
    let local_snapshot = LocalSnapshot::load(shared.clone(), store.clone()).await;

    let reloader = Reloader::new(loader, shared.clone(), store.clone(), watched_files);
    phases.management.spawn(|cancel| reloader.clone().run(sighup, cancel));
    let alerts = build_alerts(shared.snapshot.clone(), client.clone(), store.clone());
    phases.notification.spawn(|cancel| alerts.run(events, cancel));

    // `initialized` is cancelled once the stored keys have loaded or the store is found to be unavailable.
    let (initialized, (sender, receiver)) = (CancellationToken::new(), watch::channel(None));
    let replication = Replication {
        shared: shared.clone(),
        store: store.clone(),
        instance: instance.clone(),
        receiver,
        initialized: initialized.clone(),
    };
    let heartbeat = Heartbeat {
        store: store.clone(),
        limiter: limiter.clone(),
        cache: shared.cache.clone(),
        instance: instance.clone(),
        store_position: local_snapshot.store_position.clone(),
        sender,
        initialized: initialized.clone(),
    };
    phases.notification.spawn(|cancel| replication.run(cancel));
    phases.notification.spawn(|cancel| heartbeat.run(cancel));

    let admin = Admin {
        shared: shared.clone(),
        store: store.clone(),
        client: client.clone(),
        instance: instance.clone(),
        reloader,
    };
    let probes = Probes::new(admin.clone());
    phases
        .management
        .spawn(|cancel| management_listener::run(listeners.metrics, probes.build_router(), header_timeout, cancel));
    if let Some(listener) = listeners.admin {
        phases
            .management
            .spawn(|cancel| management_listener::run(listener, admin.build_router(), header_timeout, cancel));
    }

    let _ = timeout(KEY_LOAD_TIMEOUT, initialized.cancelled()).await;
    let usage_buffers = start_workers(&shared, listeners.proxy, &phases.requests)?;
    let maintenance = Maintenance {
        shared: shared.clone(),
        store: store.clone(),
        limiter: limiter.clone(),
        usage_buffers: usage_buffers.clone(),
    };
    let flush_tasks = FlushTasks {
        store: store.clone(),
        limiter,
        usage_buffers,
        instance: instance.clone(),
        spool_directory: local_snapshot.directory.clone(),
    };
    phases.persistence.spawn(|cancel| maintenance.run(cancel));
    phases.persistence.spawn(|cancel| local_snapshot.run(cancel));
    phases.persistence.spawn(|cancel| flush_tasks.run(cancel));
    let (queues, snapshot, cache) = (shared.queues.clone(), shared.snapshot.clone(), shared.cache.clone());
    phases
        .requests
        .spawn(|shutdown_token| QueueSupervisor { queues, snapshot, client, cache, instance, shutdown_token }.run());

    let report_ready = async {
        initialized.cancelled().await;
        probes.set_ready(true);
        let admin = admin_listen.map(|address| address.to_string());
        tracing::info!(%listen, metrics = %metrics_listen, admin, version = env!("CARGO_PKG_VERSION"), "serving");
        std::future::pending::<()>().await;
    };
    tokio::select! {
        () = report_ready => {}
        _ = sigterm.recv() => {}
        _ = sigint.recv() => {}
    }
    probes.set_ready(false);
    let drain_delay = shared.snapshot.load().config.server.drain_delay.to_std();
    shut_down(phases, &store, drain_delay, sigint).await;
    Ok(())
}

/// Fails only if a newer tollgate has written the store. An unavailable store does not prevent startup.
async fn connect_store(store: &Store) -> Result<(), StoreError> {
    match store.initialize_connection().await {
        Err(error @ StoreError::NewerFormat(_)) => return Err(error),
        Err(error) => store.health.fail(&error),
        Ok(()) => {}
    }
    Ok(())
}

async fn shut_down(phases: Phases, store: &Store, drain_delay: Duration, mut sigint: Signal) {
    let drain_timeout = DRAIN_TIMEOUT.max(drain_delay + MIN_DRAIN_TIMEOUT);
    let drain_deadline = Instant::now() + drain_timeout;
    tracing::info!("draining");
    let drain = async {
        tokio::time::sleep(drain_delay).await;
        phases.requests.stop().await;
    };
    tokio::select! {
        result = timeout_at(drain_deadline, drain) => if result.is_err() {
            tracing::warn!("the drain timeout of {drain_timeout:?} has expired, so in-flight requests are aborted");
        },
        _ = sigint.recv() => tracing::warn!("received SIGINT during the drain, so in-flight requests are aborted"),
    }
    phases.persistence.stop().await;
    let notification_deadline = (drain_deadline + EXIT_TIMEOUT).max(Instant::now() + MIN_NOTIFY_TIMEOUT);
    let _ = timeout_at(notification_deadline, phases.notification.stop()).await;
    if let Err(error) = store.checkpoint().await {
        tracing::warn!(%error, "the checkpoint failed, so tollgate.db is complete only together with tollgate.db-wal");
    }
    phases.management.stop().await;
    tracing::info!("stopped");
}
