//! The limiter state that all threads share, and its export to the local snapshot.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::local_cache::{CacheStatistics, CachedCounterRow, LocalCache};
use super::outage::{OutageCounters, OutageLimiter};
use super::wait_queue::WaitQueues;
use super::waiters::WaiterRegistry;
use crate::config::{Config, OnFailure, StoreConfig};
use crate::ratelimit::CounterSetKey;
use crate::store::Store;

/// The state that the [`Limiter`](super::Limiter)s of all threads share.
pub struct SharedLimiterState {
    pub(super) store: Arc<Store>,
    pub(super) waiters: WaiterRegistry,
    /// Cancelled when the server starts to drain, which ends every wait.
    pub(super) shutdown_token: CancellationToken,
    pub(super) on_failure: OnFailure,
    pub(super) cache: LocalCache,
    pub(super) outage_limiter: OutageLimiter,
    pub(super) wait_queues: WaitQueues,
}

/// The counters that an instance needs to keep limiting after a restart without Redis.
#[derive(Serialize, Deserialize)]
pub struct CounterSnapshot {
    cached: Vec<CachedCounterRow>,
    outage: OutageCounters,
}

impl SharedLimiterState {
    pub fn new(store: Arc<Store>, config: &Config, shutdown_token: CancellationToken) -> Arc<Self> {
        let max_addresses = config.caps.addresses;
        let on_failure = match &config.store {
            StoreConfig::Redis(redis) => redis.on_failure,
            StoreConfig::Embedded => OnFailure::Local,
        };
        Arc::new(Self {
            store,
            waiters: WaiterRegistry::default(),
            shutdown_token,
            on_failure,
            cache: LocalCache::new(max_addresses),
            outage_limiter: OutageLimiter::new(max_addresses),
            wait_queues: WaitQueues::default(),
        })
    }

    pub fn export_counters(&self) -> CounterSnapshot {
        let now = self.store.clock.now();
        CounterSnapshot { cached: self.cache.export_counters(now), outage: self.outage_limiter.export_counters(now) }
    }

    /// Without `is_own`, the snapshot is another instance's, which synchronizes its outage counters itself.
    pub fn import_counters(&self, snapshot: CounterSnapshot, is_own: bool) {
        self.cache.import_counters(snapshot.cached, self.store.clock.now());
        if is_own {
            self.outage_limiter.import_counters(snapshot.outage, self.store.health.is_degraded());
        }
    }

    /// Moves the unsynced counters of a stopped instance out of `snapshot`. This instance then writes them to Redis.
    pub fn adopt_unsynced_counters(&self, snapshot: &mut CounterSnapshot) {
        self.outage_limiter.adopt_unsynced(&mut snapshot.outage, &self.store.health, self.store.clock.now());
    }

    pub fn get_cache_statistics(&self) -> CacheStatistics {
        self.cache.get_statistics()
    }

    /// Removes the local state of counter sets that were reset in the store.
    pub fn clear_cached_counters(&self, keys: &[CounterSetKey]) {
        for &key in keys {
            self.cache.clear_counter_set(key);
            self.outage_limiter.clear_counter_set(key);
        }
        self.wait_queues.wake_all();
    }
}

impl CounterSnapshot {
    pub fn has_unsynced_counters(&self) -> bool {
        self.outage.has_unsynced()
    }
}
