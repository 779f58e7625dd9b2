//! Starts one worker per queue, and runs the background tasks that all queues share.

use std::sync::Arc;
use std::time::Instant;

use ahash::AHashMap;
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::accept::Queues;
use super::context::QueueContext;
use super::{worker, write_order};
use crate::admission::ConfigSnapshot;
use crate::backend::cache::Cache;
use crate::ratelimit::{Micros, SECOND};
use crate::store::JobState;
use crate::upstream::UpstreamClient;

/// The seconds between two searches of the store for queues that have jobs but no route.
const DISCOVERY_INTERVAL_SECONDS: u64 = 5;
const EXPIRY_INTERVAL: Micros = Micros::from_secs(5);
/// An expiry pass scans the failed and unknown jobs. It is followed by a pause of this many times its duration.
const EXPIRY_PAUSE_RATIO: u32 = 4;
const MAX_EXPIRY_PAUSE: Micros = Micros::from_mins(5);

/// Delivers the jobs of all queues on this instance.
pub struct QueueSupervisor {
    pub queues: Arc<Queues>,
    pub snapshot: Arc<ArcSwap<ConfigSnapshot>>,
    pub client: Arc<UpstreamClient>,
    pub cache: Arc<Cache>,
    pub instance: Arc<str>,
    pub shutdown_token: CancellationToken,
}

impl QueueSupervisor {
    /// Runs every queue that has a route or has jobs. Returns after a shutdown, once no delivery is in flight.
    pub async fn run(self) {
        let (store, shutdown_token) = (&self.queues.store, &self.shutdown_token);
        let bill_unconfirmed_jobs = async {
            shutdown_token.run_until_cancelled(self.run_billing_loop()).await;
            self.queues.unconfirmed_jobs.close(&*store.jobs).await;
        };
        tokio::join!(
            self.run_workers(),
            bill_unconfirmed_jobs,
            shutdown_token.run_until_cancelled(self.run_expiry_loop())
        );
    }

    /// Store errors are retried in the next iteration.
    async fn run_billing_loop(&self) {
        loop {
            tokio::time::sleep((SECOND / 4).to_std()).await;
            let _ = self.queues.unconfirmed_jobs.resolve_due_jobs(&*self.queues.store.jobs).await;
        }
    }

    /// Also runs while the store counts as down, since a full store regains capacity only as jobs are removed.
    async fn run_expiry_loop(&self) {
        let store = &self.queues.store;
        loop {
            let started_at = Instant::now();
            let pause = match write_order::expire_jobs(&*store.jobs, store.clock.now()).await {
                Ok(()) => started_at.elapsed() * EXPIRY_PAUSE_RATIO,
                Err(_) => EXPIRY_INTERVAL.to_std(),
            };
            tokio::time::sleep(pause.clamp(EXPIRY_INTERVAL.to_std(), MAX_EXPIRY_PAUSE.to_std())).await;
        }
    }

    async fn run_workers(&self) {
        let (store, shutdown_token) = (&self.queues.store, &self.shutdown_token);
        let mut workers: AHashMap<Arc<str>, JoinHandle<()>> = AHashMap::new();
        for iteration in 0.. {
            workers.retain(|_, worker| !worker.is_finished());
            let mut start_worker = |queue: Arc<str>| {
                workers
                    .entry(queue.clone())
                    .or_insert_with(|| tokio::spawn(worker::run_worker(self.create_context(queue))));
            };
            self.snapshot
                .load()
                .config
                .routes
                .iter()
                .filter(|route| route.queue.is_some())
                .for_each(|route| start_worker(route.id.clone()));
            if iteration % DISCOVERY_INTERVAL_SECONDS == 0 {
                let depths = shutdown_token.run_until_cancelled(store.jobs.list_depths()).await;
                let depths = depths.and_then(Result::ok).unwrap_or_default();
                depths
                    .iter()
                    .filter(|depth| depth.get_count(JobState::Queued) + depth.get_count(JobState::Sending) > 0)
                    .for_each(|depth| start_worker(depth.queue.clone()));
            }
            if shutdown_token.run_until_cancelled(tokio::time::sleep(SECOND.to_std())).await.is_none() {
                break;
            }
        }
        futures_util::future::join_all(workers.into_values()).await;
    }

    fn create_context(&self, queue: Arc<str>) -> QueueContext {
        QueueContext {
            job_notifier: self.queues.get_job_notifier(&queue),
            queue,
            instance: self.instance.clone(),
            store: self.queues.store.clone(),
            snapshot: self.snapshot.clone(),
            client: self.client.clone(),
            cache: self.cache.clone(),
            shutdown_token: self.shutdown_token.clone(),
            leadership_lost: watch::Sender::new(false),
            breaker: Mutex::default(),
            recent_writes: Mutex::default(),
        }
    }
}
