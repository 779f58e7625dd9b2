//! Limiting while Redis is unavailable: each instance admits its share of the last known remaining quota.

use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::local_cache::LocalCache;
use super::outage_share::{SharePolicy, compute_share_start};
use crate::ratelimit::{
    Algorithm, Clock, CounterSet, CounterSetKey, CounterState, CounterUpdate, Transaction, TransactionResult,
    UnixMicros, UpdateMode,
};
use crate::store::{self, Batcher, CapacityExceeded, Health, MemoryCounterStore, SlotSet, StoreError};

/// Small enough that Redis completes a batch within `redis.timeout`.
pub(super) const SYNC_BATCH_SIZE: usize = 128;
const MAX_PENDING_RELEASES: usize = 100_000;

pub(super) struct OutageLimiter {
    /// The amounts that this instance has admitted during the outage.
    local_counters: MemoryCounterStore,
    /// The admitted amounts that have not been written to Redis.
    unsynced_counters: MemoryCounterStore,
    /// Releases of concurrency permits and refunds whose acquisition is stored in Redis.
    pending_releases: Mutex<Vec<CounterUpdate>>,
    has_unsynced_updates: AtomicBool,
}

/// The encoded counter sets of an outage, as the local snapshot stores them.
#[derive(Default, Serialize, Deserialize)]
pub struct OutageCounters {
    local: Vec<(CounterSetKey, Vec<u8>)>,
    unsynced: Vec<(CounterSetKey, Vec<u8>)>,
}

impl OutageCounters {
    pub fn has_unsynced(&self) -> bool {
        !self.unsynced.is_empty()
    }
}

impl OutageLimiter {
    pub fn new(max_untrusted_subjects: usize) -> Self {
        Self {
            local_counters: MemoryCounterStore::new(max_untrusted_subjects),
            // All of its updates are `ForceAdd`, which may use only half of a store's capacity.
            unsynced_counters: MemoryCounterStore::new(2 * max_untrusted_subjects),
            pending_releases: Mutex::default(),
            has_unsynced_updates: false.into(),
        }
    }

    /// Applies `transaction` to the local counters, with each capacity reduced to this instance's share.
    pub fn apply(
        &self,
        transaction: &Transaction,
        share_policy: SharePolicy<'_>,
        cache: &LocalCache,
        health: &Health,
    ) -> Result<TransactionResult, CapacityExceeded> {
        let instance_count = f64::from(health.get_instance_count());
        let (mut local_transaction, mut time_bounds) =
            (transaction.clone(), SmallVec::<(UnixMicros, UnixMicros), 2>::new());
        for update in &mut local_transaction.updates {
            let is_bucket = matches!(update.algorithm, Algorithm::LeakyBucket { .. });
            let cached =
                cache.get_cached_counter(update, if is_bucket { transaction.now } else { transaction.scheduled_at });
            let (used, mut cached_expiry) = cached
                .map_or((0.0, UnixMicros::NEVER), |cached| (cached.estimate_used(transaction.now), cached.expires_at));
            let share_start = match share_policy {
                SharePolicy::Budget(requests) => requests
                    .iter()
                    .find(|request| (request.key, request.limit.counter) == (update.key, update.counter))
                    .map_or(transaction.scheduled_at, |request| {
                        compute_share_start(request, transaction.scheduled_at, health)
                    }),
                SharePolicy::Client => transaction.scheduled_at,
            };
            let mut remaining = update.capacity - used;
            if let Algorithm::LeakyBucket { rate } = &mut update.algorithm {
                // The local bucket starts at the same fill ratio as the shared one. If the cached level were
                // tracked separately, both would leak, which would double the rate.
                (*rate, remaining, cached_expiry) = (*rate / instance_count, update.capacity, UnixMicros::NEVER);
                let level = CounterUpdate { amount: used / instance_count, ..update.with_mode(UpdateMode::RaiseTo) };
                self.apply_locally(&Transaction::new(transaction.now, [level]))?;
            }
            update.capacity = match share_policy {
                // The share fits at least one request, if the whole remaining quota does.
                SharePolicy::Client => (remaining / instance_count).ceil().max(update.amount).min(remaining),
                SharePolicy::Budget(_) if update.capacity < instance_count => remaining.min(1.0),
                SharePolicy::Budget(_) => (remaining / instance_count).floor(),
            };
            time_bounds.push((cached_expiry, share_start));
        }
        let is_delayed = time_bounds.iter().any(|&(_, share_start)| share_start > transaction.scheduled_at);
        local_transaction.updates.iter_mut().filter(|_| is_delayed).for_each(|update| update.mode = UpdateMode::Read);
        let mut result = self.apply_locally(&local_transaction)?;
        result.is_allowed &= !is_delayed;
        for (index, state) in result.states.iter_mut().enumerate() {
            let (global_update, local_update, (cached_expiry, share_start)) =
                (transaction.updates[index], local_transaction.updates[index], time_bounds[index]);
            let available_at = match state.available_at {
                available_at if available_at <= transaction.scheduled_at => available_at,
                // The share may grow when the cached usage expires.
                available_at => available_at.min(cached_expiry),
            };
            *state = CounterState {
                used: (global_update.capacity - local_update.capacity + state.used).max(0.0),
                next_expiry: if state.used > 0.0 || cached_expiry == UnixMicros::NEVER {
                    state.next_expiry
                } else {
                    cached_expiry
                },
                available_at: if share_start > transaction.scheduled_at {
                    available_at.max(share_start)
                } else {
                    available_at
                },
            };
        }
        Ok(result)
    }

    /// Beyond `caps.addresses`, untracked subjects share one of 65,536 counter sets, selected by their hash.
    /// That can reject early but never admits more. Ban violations are not shared, since they would ban the wrong address.
    fn apply_locally(&self, transaction: &Transaction) -> Result<TransactionResult, CapacityExceeded> {
        self.local_counters.apply(transaction).or_else(|error| {
            if transaction.updates.iter().any(|update| update.mode == UpdateMode::ForceAdd) {
                return Err(error);
            }
            let mut transaction = transaction.clone();
            for CounterSetKey { subject, .. } in transaction
                .updates
                .iter_mut()
                .map(|update| &mut update.key)
                .filter(|key| key.subject.is_untrusted() && !self.local_counters.contains(**key))
            {
                subject.0[2..].fill(0);
            }
            self.local_counters.apply(&transaction)
        })
    }

    /// Records the updates that `transaction` applied, for [`Self::sync_to_store`].
    pub fn record_unsynced(&self, transaction: &Transaction, result: &TransactionResult) {
        let updates = transaction.updates.iter().zip(&result.states);
        let applied =
            updates.filter(|(update, state)| result.is_allowed && update.was_applied(state, transaction.scheduled_at));
        let unsynced = Transaction {
            scheduled_at: transaction.scheduled_at,
            ..Transaction::new(transaction.now, applied.map(|(update, _)| update.with_mode(UpdateMode::ForceAdd)))
        };
        if !unsynced.updates.is_empty() && self.unsynced_counters.apply(&unsynced).is_ok() {
            self.unsynced_counters.discard_excess(&unsynced);
            self.has_unsynced_updates.store(true, Ordering::Release);
        }
    }

    /// Subtracts the releases in `transaction` from `unsynced_counters` or, if Redis has the acquisition, from `cache`.
    /// A release that `was_sent` is not retried: if Redis applied it, a second would release another request's amount.
    pub fn apply_releases(&self, transaction: &Transaction, cache: &LocalCache, was_sent: bool) {
        for &update in transaction.updates.iter().filter(|update| update.mode == UpdateMode::Release) {
            let (release, read) = (
                Transaction::new(transaction.now, [update]),
                Transaction::new(transaction.now, [update.with_mode(UpdateMode::Read)]),
            );
            let get_used = |transaction: &Transaction| {
                self.unsynced_counters.apply(transaction).map_or(0.0, |result| result.states[0].used)
            };
            let was_unsynced = !was_sent && get_used(&read) > get_used(&release);
            if was_unsynced
                || !matches!(update.algorithm, Algorithm::ExpiryLog { expires } if expires > transaction.now)
            {
                continue;
            }
            if let Some(cached) = cache.get_cached_counter(&update, transaction.now) {
                let state = CounterState { used: (cached.state.used - update.amount).max(0.0), ..cached.state };
                cache.cache_result(&release, &TransactionResult { is_allowed: true, states: [state].into() });
            }
            let mut releases = self.pending_releases.lock();
            if !was_sent && releases.len() < MAX_PENDING_RELEASES {
                releases.push(update);
                self.has_unsynced_updates.store(true, Ordering::Release);
            }
        }
    }

    /// Writes the unsynchronized updates to Redis, except those in `unreachable_slots`. A failed update is retried later;
    /// if Redis did apply it, it is counted twice, which can only reject early.
    pub async fn sync_to_store(
        &self,
        batcher: &Batcher,
        cache: &LocalCache,
        clock: &Clock,
        unreachable_slots: &SlotSet,
    ) -> store::Result<()> {
        if !self.has_unsynced_updates.swap(!unreachable_slots.is_empty(), Ordering::AcqRel) {
            return Ok(());
        }
        let is_reachable = |key: CounterSetKey| !unreachable_slots.contains_subject(key.subject);
        let (now, counter_sets) = (clock.now(), self.unsynced_counters.extract_if(is_reachable));
        let releases: Vec<_> = self.pending_releases.lock().extract_if(.., |update| is_reachable(update.key)).collect();
        let mut transactions: Vec<_> = counter_sets
            .iter()
            .flat_map(|(key, counter_set)| counter_set.build_replay_transactions(*key, now))
            .collect();
        transactions.extend(releases.into_iter().map(|update| Transaction::new(now, [update])));
        let mut result = Ok(());
        for batch in transactions.chunks(SYNC_BATCH_SIZE) {
            let responses = match &result {
                Ok(()) => join_all(batch.iter().map(|transaction| batcher.apply(transaction))).await,
                Err(_) => vec![Err(StoreError::NotSent); batch.len()],
            };
            for (transaction, response) in batch.iter().zip(responses) {
                match response {
                    Ok(applied) => cache.cache_result(transaction, &applied),
                    Err(error) => {
                        if transaction.updates[0].mode == UpdateMode::ForceAdd {
                            let _ = self.unsynced_counters.apply(transaction);
                        } else if matches!(error, StoreError::NotSent) {
                            self.pending_releases.lock().extend(&transaction.updates);
                        }
                        self.has_unsynced_updates.store(true, Ordering::Release);
                        result = result.and(Err(error));
                    }
                }
            }
        }
        result
    }

    pub fn export_counters(&self, now: UnixMicros) -> OutageCounters {
        OutageCounters { local: self.local_counters.encode_all(now), unsynced: self.unsynced_counters.encode_all(now) }
    }

    /// The local counters are restored only during an outage, since they are cleared only when one ends.
    pub fn import_counters(&self, OutageCounters { local, unsynced }: OutageCounters, is_outage: bool) {
        let restore = |store: &MemoryCounterStore, encoded_sets: Vec<(CounterSetKey, Vec<u8>)>| {
            encoded_sets
                .into_iter()
                .for_each(|(key, bytes)| store.restore(key, CounterSet::decode(&bytes).unwrap_or_default()));
        };
        if is_outage {
            restore(&self.local_counters, local);
        }
        restore(&self.unsynced_counters, unsynced);
        self.has_unsynced_updates.store(true, Ordering::Release);
    }

    /// Moves the unsynced amounts out of another instance's `counters`, and adds them to this instance's.
    /// For a subject whose counters are unavailable, they also count against this instance's share.
    pub fn adopt_unsynced(&self, counters: &mut OutageCounters, health: &Health, now: UnixMicros) {
        for (key, bytes) in std::mem::take(&mut counters.unsynced) {
            for transaction in CounterSet::decode(&bytes).unwrap_or_default().build_replay_transactions(key, now) {
                // As in `record_unsynced`, subjects beyond `caps.addresses` are dropped.
                let _ = self.unsynced_counters.apply(&transaction);
                if !health.is_up_for(key.subject) {
                    let _ = self.local_counters.apply(&transaction);
                }
            }
        }
        self.has_unsynced_updates.store(true, Ordering::Release);
    }

    /// Call this when Redis has lost the acquisitions that the pending releases refer to.
    pub fn clear_pending_releases(&self) {
        self.pending_releases.lock().clear();
    }

    pub fn clear_counter_set(&self, key: CounterSetKey) {
        self.local_counters.clear(key);
    }

    pub fn end_outage(&self) {
        self.local_counters.extract_if(|_| true);
    }

    pub fn remove_expired(&self, now: UnixMicros) {
        for counters in [&self.local_counters, &self.unsynced_counters] {
            // These stores are never saved incrementally, and `remove_expired` skips entries with unsaved changes.
            counters.take_changes(|_, _| ());
            counters.remove_expired(now);
        }
    }
}
