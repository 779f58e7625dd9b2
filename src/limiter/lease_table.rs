//! The concurrency leases that one thread holds, and their renewal schedule.

use std::sync::atomic::{AtomicU64, Ordering};

use ahash::AHashMap;
use parking_lot::Mutex;

use crate::ratelimit::{Algorithm, CounterUpdate, LEASE_DURATION, Micros, Transaction, UnixMicros, UpdateMode};

/// A lease is extended by this duration each time that this duration has elapsed.
const RENEWAL_INTERVAL: Micros = Micros::from_secs(3);

#[derive(Default)]
pub(super) struct LeaseTable {
    /// By lease id, the update that acquired the permit, with its current expiry.
    updates: Mutex<AHashMap<u64, CounterUpdate>>,
    next_id: AtomicU64,
}

impl LeaseTable {
    /// Returns the id of the new lease.
    pub fn insert(&self, update: CounterUpdate) -> u64 {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        self.updates.lock().insert(id, update);
        id
    }

    pub fn remove(&self, id: u64) -> Option<CounterUpdate> {
        self.updates.lock().remove(&id)
    }

    /// Extends the leases that are due at `now`, and returns the transactions that extend them in the store.
    pub fn build_renewals(&self, now: UnixMicros) -> Vec<Transaction> {
        let mut renewals = Vec::new();
        for update in self.updates.lock().values_mut() {
            if let Algorithm::ExpiryLog { expires } = update.algorithm
                && expires - now <= LEASE_DURATION - RENEWAL_INTERVAL
            {
                let interval_count = (now + LEASE_DURATION - expires) / RENEWAL_INTERVAL;
                let release = CounterUpdate { algorithm: update.algorithm, ..update.to_release(Micros::ZERO) };
                update.algorithm = Algorithm::ExpiryLog { expires: expires + interval_count * RENEWAL_INTERVAL };
                renewals.push(Transaction::new(now, [release, update.with_mode(UpdateMode::ForceAdd)]));
            }
        }
        renewals
    }
}
