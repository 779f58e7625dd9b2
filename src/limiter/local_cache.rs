//! The last counter states that this instance read from Redis, which let it decide many requests locally.
//!
//! They serve repeated rejections without a store call, and are the baseline for limiting during an outage. A subject
//! with a high request rate that is far from a large limit also gets prefetched quota, whose unused part is released.
//! This module does no I/O and takes the time as an argument.

use std::collections::hash_map;

use ahash::AHashMap;
use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::cache_entry::{CacheEntry, CachedCounter};
use super::prefetch::{PrefetchRequest, PrefetchedQuota};
use super::{Decision, LimitRequest};
use crate::ratelimit::{
    Algorithm, CounterId, CounterSetKey, CounterState, CounterUpdate, Micros, Transaction, TransactionResult,
    UnixMicros, UpdateMode,
};
use crate::store::Shards;

const SWEEP_SHARD_COUNT: usize = 16;
/// The number of entries that an export reads per lock acquisition, which bounds how long a request waits for it.
const EXPORT_BATCH_SIZE: usize = 64;
/// Expired quota is retained this long, since the subject's next prefetch releases it without an extra store call.
const RELEASE_GRACE_PERIOD: Micros = Micros::from_millis(200);

/// The counter set, counter id, amount used, next expiry, last expiry and leak rate.
pub type CachedCounterRow = (CounterSetKey, u64, f64, UnixMicros, UnixMicros, f64);

pub(super) struct LocalCache {
    shards: Shards<Shard>,
}

#[derive(Default)]
struct Shard {
    entries: AHashMap<CounterSetKey, Box<CacheEntry>>,
    prefetched: AHashMap<CounterSetKey, PrefetchedQuota>,
    /// Quota that a later prefetch replaced while the store was slow, and that has not been released yet.
    replaced: Vec<(CounterSetKey, PrefetchedQuota)>,
    /// Incremented when a counter in `entries` is updated or cleared.
    version: u64,
}

#[expect(clippy::large_enum_variant, reason = "a box would cost most requests an allocation")]
pub(super) enum CacheLookup {
    Miss,
    Hit(Decision),
    Prefetch(Box<PrefetchRequest>),
}

#[derive(Clone, Copy, Default)]
pub struct CacheStatistics {
    /// Changes whenever a cached counter does.
    pub version: u64,
    pub entry_count: usize,
}

impl LocalCache {
    pub fn new(max_untrusted_subjects: usize) -> Self {
        Self { shards: Shards::new(max_untrusted_subjects) }
    }

    /// `transaction` acquires exactly `requests`. `instance_count` is `None` while the store is unavailable.
    pub fn lookup_decision(
        &self,
        requests: &[LimitRequest<'_>],
        transaction: &Transaction,
        instance_count: Option<u32>,
    ) -> CacheLookup {
        let first_update = transaction.updates[0];
        if transaction.updates.iter().any(|update| update.key != first_update.key) {
            let find_in = |key: CounterSetKey, update: &CounterUpdate| {
                self.shards.lock_shard(key).entries.get(&key)?.find_rejection(update, transaction.now)
            };
            let find_rejection = |update: &CounterUpdate| {
                find_in(update.key, update).or_else(|| {
                    let other_sets = transaction.updates.iter().filter(|_| update.key.subject.is_untrusted());
                    other_sets.map(|other| other.key).find_map(|key| find_in(key, &qualify_by_subject(update)))
                })
            };
            return build_cached_rejection(requests, transaction, find_rejection)
                .map_or(CacheLookup::Miss, CacheLookup::Hit);
        }
        let Shard { entries, prefetched, .. } = &mut *self.shards.lock_shard(first_update.key);
        let Some(entry) = entries.get_mut(&first_update.key) else { return CacheLookup::Miss };
        entry.record_request(transaction.now);
        if let Some(decision) = prefetched.get_mut(&first_update.key).and_then(|quota| quota.try_consume(transaction)) {
            return CacheLookup::Hit(decision);
        }
        if let Some(decision) =
            build_cached_rejection(requests, transaction, |update| entry.find_rejection(update, transaction.now))
        {
            return CacheLookup::Hit(decision);
        }
        let Some(mut prefetch) =
            instance_count.and_then(|instance_count| entry.plan_prefetch(requests, transaction, instance_count))
        else {
            return CacheLookup::Miss;
        };
        entry.next_prefetch_at = prefetch.expires_at;
        prefetch
            .transaction
            .updates
            .splice(..0, prefetched.remove(&first_update.key).into_iter().flat_map(PrefetchedQuota::into_releases));
        CacheLookup::Prefetch(prefetch)
    }

    /// Stores the quota that `prefetch` acquired, and consumes `transaction` from it. Returns `None` if it was rejected.
    pub fn store_prefetched_quota(
        &self,
        prefetch: PrefetchRequest,
        result: &TransactionResult,
        transaction: &Transaction,
    ) -> Option<Decision> {
        self.cache_result(&prefetch.transaction, result);
        if !result.is_allowed {
            return None;
        }
        let (key, release_count) =
            (transaction.updates[0].key, prefetch.transaction.updates.len() - transaction.updates.len());
        let acquired = &prefetch.transaction.updates[release_count..];
        let mut quota =
            PrefetchedQuota::new(acquired, &transaction.updates, &result.states[release_count..], prefetch.expires_at);
        let weight = acquired[0].amount / transaction.updates[0].amount;
        let decision = quota.try_consume(transaction)?;
        let mut shard = self.shards.lock_shard(key);
        if let Some(entry) = shard.entries.get_mut(&key) {
            entry.next_prefetch_at = UnixMicros::EPOCH;
        }
        let replaced = shard.prefetched.insert(key, quota);
        shard.replaced.extend(replaced.map(|quota| (key, quota)));
        Some(Decision { weight, ..decision })
    }

    /// Caches the `result` of `transaction`.
    ///
    /// A rejection creates no entry for an untrusted subject that has used nothing. That subject's states go into the
    /// entry of the counter that rejected, where their number is bounded.
    pub fn cache_result(&self, transaction: &Transaction, result: &TransactionResult) {
        let (mut remaining_states, mut unused_counters) = (&result.states[..], Vec::new());
        for updates in transaction.updates.chunk_by(|a, b| a.key == b.key) {
            let (key, states) = (updates[0].key, remaining_states.split_off(..updates.len()).unwrap_or_default());
            let Shard { entries, prefetched, version, .. } = &mut *self.shards.lock_shard(key);
            if key.subject.is_untrusted() && states.iter().all(|state| state.used == 0.0) && !entries.contains_key(&key)
            {
                unused_counters.extend(updates.iter().zip(states));
            } else if let Some(entry) = self.get_or_create_entry(entries, key, transaction.now) {
                *version += 1;
                let mut quota = prefetched.get_mut(&key);
                for (update, state) in updates.iter().zip(states) {
                    entry.cache_result(update, state, transaction.now, result.is_allowed);
                    quota.iter_mut().for_each(|quota| quota.update_state(update.counter, *state));
                }
            }
        }
        if !result.is_allowed
            && !unused_counters.is_empty()
            && let Some(index) = result.states.iter().position(|state| state.available_at > transaction.scheduled_at)
            && let key = transaction.updates[index].key
            && let Some(entry) = self.shards.lock_shard(key).entries.get_mut(&key)
        {
            unused_counters.into_iter().for_each(|(update, state)| {
                entry.cache_rejection(&qualify_by_subject(update), state, transaction.now, false)
            });
        }
    }

    /// Returns the last state of the counter of `update`, unless it has fully expired at `now`.
    pub fn get_cached_counter(&self, update: &CounterUpdate, now: UnixMicros) -> Option<CachedCounter> {
        self.shards
            .lock_shard(update.key)
            .entries
            .get(&update.key)?
            .get_cached_counter(update.counter)
            .filter(|cached| cached.expires_at > now)
    }

    pub fn get_statistics(&self) -> CacheStatistics {
        self.shards.lock_each().fold(CacheStatistics::default(), |total, shard| CacheStatistics {
            version: total.version + shard.version,
            entry_count: total.entry_count + shard.entries.len(),
        })
    }

    /// Copies one shard's keys, then reads their entries in batches. `rows` grows only while no shard is locked.
    pub fn export_counters(&self, now: UnixMicros) -> Vec<CachedCounterRow> {
        let (mut rows, mut batch_rows) = (Vec::new(), Vec::new());
        for keys in self.shards.lock_each().map(|shard| Vec::from_iter(shard.entries.keys().copied())) {
            for batch in keys.chunks(EXPORT_BATCH_SIZE) {
                let shard = self.shards.lock_shard(batch[0]);
                for (&key, entry) in batch.iter().filter_map(|key| shard.entries.get_key_value(key)) {
                    let live_counters =
                        entry.counters.iter().filter(|cached| cached.expires_at > now && cached.state.used > 0.0);
                    batch_rows.extend(live_counters.map(|cached| {
                        (
                            key,
                            cached.counter.0,
                            cached.state.used,
                            cached.state.next_expiry,
                            cached.expires_at,
                            cached.rate,
                        )
                    }));
                }
                MutexGuard::unlock_fair(shard);
                rows.append(&mut batch_rows);
            }
        }
        rows
    }

    pub fn import_counters(&self, rows: Vec<CachedCounterRow>, now: UnixMicros) {
        for (key, counter_id, used, next_expiry, expires_at, rate) in rows.into_iter().filter(|row| row.4 > now) {
            if let Some(entry) = self.get_or_create_entry(&mut self.shards.lock_shard(key).entries, key, now) {
                entry.counters.push(CachedCounter {
                    counter: CounterId(counter_id),
                    state: CounterState { used, next_expiry, available_at: now },
                    expires_at,
                    rate,
                });
            }
        }
    }

    /// Returns `None` if the subject of `key` is untrusted and the cache has reached `caps.addresses`.
    fn get_or_create_entry<'a>(
        &self,
        entries: &'a mut AHashMap<CounterSetKey, Box<CacheEntry>>,
        key: CounterSetKey,
        now: UnixMicros,
    ) -> Option<&'a mut CacheEntry> {
        match entries.entry(key) {
            hash_map::Entry::Occupied(entry) => Some(entry.into_mut()),
            hash_map::Entry::Vacant(_) if key.subject.is_untrusted() && self.shards.is_full() => None,
            hash_map::Entry::Vacant(entry) => {
                self.shards.record_insertion(key);
                Some(entry.insert(Box::new(CacheEntry::new(now))))
            }
        }
    }

    /// Removes the expired prefetched quota or, with `include_active`, all of it. Returns the release transactions.
    pub fn drain_expired_quota(&self, now: UnixMicros, include_active: bool) -> Vec<Transaction> {
        let mut transactions = Vec::new();
        for mut shard in self.shards.lock_each() {
            let Shard { prefetched, replaced, .. } = &mut *shard;
            let expired = prefetched
                .extract_if(|_, quota| include_active || quota.expires_at + RELEASE_GRACE_PERIOD <= now)
                .chain(replaced.drain(..));
            transactions.extend(
                expired
                    .map(|(_, quota)| Transaction::new(now, quota.into_releases()))
                    .filter(|transaction| !transaction.updates.is_empty()),
            );
        }
        transactions
    }

    /// Removes all prefetched quota for the counter sets of `requests`. Returns the release transactions.
    pub fn drain_prefetched_quota(&self, requests: &[LimitRequest<'_>], now: UnixMicros) -> Vec<Transaction> {
        let mut quotas = Vec::new();
        for &LimitRequest { key, .. } in requests {
            let Shard { prefetched, replaced, .. } = &mut *self.shards.lock_shard(key);
            quotas.extend(
                prefetched
                    .remove(&key)
                    .into_iter()
                    .chain(replaced.extract_if(.., |existing| existing.0 == key).map(|existing| existing.1)),
            );
        }
        quotas
            .into_iter()
            .map(|quota| Transaction::new(now, quota.into_releases()))
            .filter(|transaction| !transaction.updates.is_empty())
            .collect()
    }

    /// Returns the transactions that raise the counters of a store that has lost data to their cached values.
    pub fn build_restore_transactions(&self, now: UnixMicros) -> Vec<Transaction> {
        let mut transactions = Vec::new();
        for mut shard in self.shards.lock_each() {
            let Shard { entries, prefetched, replaced, .. } = &mut *shard;
            // The store has lost these acquisitions, so they must not be released.
            prefetched.clear();
            replaced.clear();
            for (&key, entry) in entries.iter() {
                let updates =
                    entry.counters.iter().filter(|cached| cached.expires_at > now).map(|cached| CounterUpdate {
                        key,
                        counter: cached.counter,
                        mode: UpdateMode::RaiseTo,
                        amount: cached.estimate_used(now),
                        capacity: UnixMicros::NEVER.as_micros() as f64,
                        algorithm: if cached.rate > 0.0 {
                            Algorithm::LeakyBucket { rate: cached.rate }
                        } else {
                            Algorithm::ExpiryLog { expires: cached.expires_at }
                        },
                    });
                transactions
                    .extend(Some(Transaction::new(now, updates)).filter(|transaction| !transaction.updates.is_empty()));
            }
        }
        transactions
    }

    pub fn clear_counter_set(&self, key: CounterSetKey) {
        let Shard { entries, prefetched, replaced, version } = &mut *self.shards.lock_shard(key);
        prefetched.remove(&key);
        replaced.retain(|existing| existing.0 != key);
        entries.entry(key).and_modify(|entry| entry.clear());
        *version += 1;
    }

    pub fn remove_expired(&self, now: UnixMicros) {
        for mut shard in self.shards.lock_next_to_sweep(SWEEP_SHARD_COUNT) {
            shard.entries.retain(|key, entry| {
                entry.counters.retain(|cached| cached.expires_at > now);
                if entry.counters.is_empty() {
                    self.shards.record_removal(*key);
                }
                !entry.counters.is_empty()
            });
        }
    }
}

/// Returns the cached rejection of an identical `transaction`, if a limit other than concurrency still blocks it.
fn build_cached_rejection(
    requests: &[LimitRequest<'_>],
    transaction: &Transaction,
    find_rejection: impl Fn(&CounterUpdate) -> Option<CounterState>,
) -> Option<Decision> {
    let mut result = TransactionResult { is_allowed: true, states: SmallVec::new() };
    for (request, update) in requests.iter().zip(&transaction.updates) {
        let mut state = find_rejection(update)?;
        if request.limit.is_concurrency() {
            state.available_at = transaction.now;
        }
        result.is_allowed &= update.mode != UpdateMode::Acquire || state.available_at <= transaction.now;
        result.states.push(state);
    }
    (!result.is_allowed).then(|| Decision::new(transaction.clone(), result))
}

/// Returns `update` with a counter id that is specific to its subject, for storing it in another subject's entry.
fn qualify_by_subject(update: &CounterUpdate) -> CounterUpdate {
    let subject_bits = u128::from_le_bytes(update.key.subject.0) as u64;
    CounterUpdate { counter: CounterId(update.counter.0 ^ subject_bits), ..*update }
}
