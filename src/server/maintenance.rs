//! Periodic maintenance: automatic bans, and the removal of expired quota, counters and records.

use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
use tokio_util::sync::CancellationToken;

use super::flush_tasks::log_store_error;
use crate::admission::bans;
use crate::frontend::proxy::SharedState;
use crate::limiter::Limiter;
use crate::ratelimit::{MINUTE, SECOND};
use crate::reporting::usage::ThreadUsageBuffer;
use crate::store::Store;

const SWEEP_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct Maintenance {
    pub shared: Arc<SharedState>,
    pub store: Arc<Store>,
    pub limiter: Arc<Limiter>,
    pub usage_buffers: Vec<Arc<ThreadUsageBuffer>>,
}

impl Maintenance {
    /// The loops are separate, so that a slow cleanup does not delay a ban.
    pub async fn run(self, cancel: CancellationToken) {
        cancel.run_until_cancelled(async { tokio::join!(self.run_sweep_loop(), self.run_cleanup_loop()) }).await;
    }

    async fn run_sweep_loop(&self) {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            self.limiter.release_prefetched_quota(false).await;
            self.limiter.remove_expired();
            self.shared.cache.invalidation_index.repeat_invalidations();
            let mut violation_counts = AHashMap::new();
            for (target, count) in self.usage_buffers.iter().flat_map(|buffer| buffer.take_violations()) {
                *violation_counts.entry(target).or_default() += count;
            }
            if let Some(policy) = &self.shared.snapshot.load_full().config.bans {
                bans::apply_auto_bans(
                    violation_counts.into_iter().collect(),
                    policy,
                    &self.shared.bans,
                    &self.limiter,
                    &self.store,
                )
                .await;
            }
        }
    }

    /// The first cleanup is soon after startup, since it also removes the TTL from usage that an older release wrote.
    async fn run_cleanup_loop(&self) {
        let (store, mut interval) = (&*self.store, SECOND);
        loop {
            tokio::time::sleep(interval.to_std()).await;
            if store.is_shared() && !store.health.is_up() {
                continue;
            }
            let retention = self.shared.snapshot.load().config.retention;
            self.shared.bans.remove_expired(store.clock.get_timestamp());
            let result = store.records.remove_expired(store.clock.now(), retention).await;
            log_store_error(store, "remove expired records", result);
            interval = MINUTE;
        }
    }
}
