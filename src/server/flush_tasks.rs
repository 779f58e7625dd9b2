//! Writes counters, usage, breaches and traffic reports to the store, periodically and at shutdown.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::limiter::Limiter;
use crate::ratelimit::{Micros, SECOND};
use crate::reporting::usage::{BreachLog, ThreadUsageBuffer, TrafficAggregator, UsageWriter};
use crate::store::{self, SlotSet, StateDirectory, Store};
use crate::telemetry::log::Throttle;

/// Including the duration of a save, a crash loses at most one second of the embedded store's counter updates.
const COUNTER_SAVE_INTERVAL: Duration = Duration::from_millis(750);
const FINAL_FLUSH_TIMEOUT: Duration = Duration::from_millis(2500);
const FINAL_FLUSH_RETRY_DELAY: Duration = Duration::from_millis(200);
/// A usage flush is due this much early, so that timer jitter does not postpone it by a whole tick.
const USAGE_DUE_MARGIN: Micros = Micros::from_millis(200);
/// How often `data_dir` is searched for the spools of stopped instances, in ticks of half a second.
const SPOOL_SCAN_TICKS: u64 = 10;

pub(super) struct FlushTasks {
    pub store: Arc<Store>,
    pub limiter: Arc<Limiter>,
    pub usage_buffers: Vec<Arc<ThreadUsageBuffer>>,
    pub instance: Arc<str>,
    pub spool_directory: Option<Arc<StateDirectory>>,
}

/// The consumers of the usage buffers.
struct Collectors {
    usage: UsageWriter,
    breaches: BreachLog,
    traffic: TrafficAggregator,
}

impl FlushTasks {
    /// Flushes until `cancel` is cancelled, and once more after that. Counters and usage have separate loops, so that
    /// neither delays the other.
    pub async fn run(self, cancel: CancellationToken) {
        let mut collectors = Collectors {
            usage: UsageWriter::new(&self.instance, self.spool_directory.clone()),
            breaches: BreachLog::default(),
            traffic: TrafficAggregator::default(),
        };
        let counter_loop = async {
            // A save is not cancelled, since it holds changes that the counter store no longer marks as unsaved.
            while cancel.run_until_cancelled(tokio::time::sleep(COUNTER_SAVE_INTERVAL)).await.is_some() {
                self.save_counters().await;
            }
        };
        tokio::join!(counter_loop, cancel.run_until_cancelled(self.run_usage_flush_loop(&mut collectors)));
        self.flush_remaining(collectors).await;
    }

    async fn flush_remaining(&self, Collectors { mut usage, mut breaches, mut traffic }: Collectors) {
        let store = &*self.store;
        usage.collect(&self.usage_buffers, &mut traffic, store.clock.now());
        breaches.collect(&self.usage_buffers, store.clock.now(), true);
        let save_usage = async {
            if store.is_shared() && !store.health.is_up() && usage.write_spool().await {
                return;
            }
            // Usage is billed, so the timeout restarts as long as the store confirms batches.
            loop {
                let previous_batch_count = usage.get_stored_batch_count();
                let flush = async {
                    while usage.flush(&*store.records).await.is_err() {
                        tokio::time::sleep(FINAL_FLUSH_RETRY_DELAY).await;
                    }
                };
                if timeout(FINAL_FLUSH_TIMEOUT, flush).await.is_ok()
                    || usage.get_stored_batch_count() == previous_batch_count
                {
                    break;
                }
            }
            if !usage.write_spool().await {
                usage.log_unsaved();
            }
        };
        let save_breaches = async {
            if store.health.is_up() {
                breaches.flush(&*store.records).await;
            }
        };
        let save_others =
            async { tokio::join!(self.save_counters(), self.limiter.release_prefetched_quota(true), save_breaches) };
        let _ = tokio::join!(save_usage, timeout(FINAL_FLUSH_TIMEOUT, save_others));
    }

    async fn save_counters(&self) {
        let store = &*self.store;
        match store.save_counters().await {
            Err(error) => store.health.fail(&error),
            Ok(()) if !store.is_shared() => store.health.recover(&SlotSet::default()),
            Ok(()) => {}
        }
    }

    async fn run_usage_flush_loop(&self, Collectors { usage, breaches, traffic }: &mut Collectors) {
        let (store, mut usage_due_at) = (&*self.store, tokio::time::Instant::now());
        for tick_index in (0..SPOOL_SCAN_TICKS).cycle() {
            tokio::time::sleep((SECOND / 2).to_std()).await;
            let now = store.clock.now();
            traffic.collect(&self.usage_buffers, now);
            breaches.collect(&self.usage_buffers, now, false);
            let is_usage_due = usage_due_at <= tokio::time::Instant::now();
            if is_usage_due {
                usage_due_at = tokio::time::Instant::now()
                    + (usage.collect(&self.usage_buffers, traffic, now) - USAGE_DUE_MARGIN).to_std();
            }
            if tick_index == 0 {
                usage.adopt_abandoned_spools().await;
            }
            if store.is_shared() && !store.health.is_up() {
                if is_usage_due {
                    usage.write_spool().await;
                }
                continue;
            }
            breaches.flush(&*store.records).await;
            if is_usage_due {
                let result = usage.flush(&*store.records).await;
                if result.is_err() {
                    usage.write_spool().await;
                }
                log_store_error(store, "store usage", result);
            }
            if let Some(report) = traffic.report_if_new(now) {
                let _ =
                    store.records.post_report(&self.instance, serde_json::to_string(&report).unwrap_or_default()).await;
            }
        }
    }
}

/// Logs an error only while the store is available, since an outage has its own log line.
pub(super) fn log_store_error(store: &Store, action: &str, result: store::Result<()>) {
    static LOG_THROTTLE: Throttle = Throttle::new();
    if let Err(error) = result
        && store.health.is_up()
        && LOG_THROTTLE.try_acquire()
    {
        tracing::warn!(%error, "cannot {action}; it will be retried");
    }
}
