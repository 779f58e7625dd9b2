//! The in-memory counter store, which tracks the counter sets that have changed since they were last saved.

use std::collections::hash_map::Entry;

use ahash::AHashMap;
use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::shards::{Shards, get_shard_index};
use crate::ratelimit::{
    self, CounterSet, CounterSetKey, CounterSetSource, Transaction, TransactionResult, UnixMicros, UpdateMode,
};

const SHARDS_PER_SWEEP: usize = 32;

/// The store has reached its maximum number of counter sets for untrusted subjects.
#[derive(Debug)]
pub struct CapacityExceeded;

pub struct MemoryCounterStore {
    shards: Shards<Shard>,
}

#[derive(Default)]
struct Shard {
    entries: AHashMap<CounterSetKey, Box<StoreEntry>>,
    /// The keys of the entries whose `is_changed` is set.
    changed_keys: Vec<CounterSetKey>,
}

#[derive(Default)]
struct StoreEntry {
    counter_set: CounterSet,
    is_changed: bool,
}

/// The shards of one transaction with their indexes, locked in ascending order of index.
struct LockedShards<'a>(SmallVec<(usize, MutexGuard<'a, Shard>), 2>);

impl MemoryCounterStore {
    pub fn new(max_untrusted_count: usize) -> Self {
        Self { shards: Shards::new(max_untrusted_count) }
    }

    pub fn apply(&self, transaction: &Transaction) -> Result<TransactionResult, CapacityExceeded> {
        let mut shard_indexes: SmallVec<usize, 4> =
            transaction.updates.iter().map(|update| get_shard_index(update.key)).collect();
        shard_indexes.sort_unstable();
        shard_indexes.dedup();
        let mut locked_shards =
            LockedShards(shard_indexes.into_iter().map(|index| (index, self.shards.lock_shard_at(index))).collect());
        let mut created_keys = SmallVec::<CounterSetKey, 2>::new();
        let mut is_full = false;
        for update in transaction.updates.iter().filter(|update| update.key.subject.is_untrusted()) {
            if let Entry::Vacant(entry) = locked_shards.get_shard(update.key).entries.entry(update.key) {
                is_full |= match update.mode {
                    UpdateMode::Read | UpdateMode::Release => false,
                    // Ban violations use `ForceAdd`. They get half of the capacity, so that requests with invalid keys
                    // cannot exclude clients that need no key.
                    UpdateMode::ForceAdd => self.shards.is_half_full(),
                    UpdateMode::Acquire | UpdateMode::AcquireIfAvailable | UpdateMode::RaiseTo => self.shards.is_full(),
                };
                entry.insert(Box::default());
                created_keys.push(update.key);
            }
        }
        let result = (!is_full).then(|| ratelimit::apply_transaction(&mut locked_shards, transaction));
        // A request that was rejected, or only read its counters, keeps no entry.
        for key in created_keys {
            if locked_shards.get_counter_set(key).get_expiry() > transaction.now {
                self.shards.record_insertion(key);
            } else {
                locked_shards.get_shard(key).entries.remove(&key);
            }
        }
        let result = result.ok_or(CapacityExceeded)?;
        let mut last_marked_key = None;
        for update in &transaction.updates {
            let is_modified =
                update.mode == UpdateMode::Release || (result.is_allowed && update.mode != UpdateMode::Read);
            if is_modified && last_marked_key.replace(update.key) != Some(update.key) {
                locked_shards.get_shard(update.key).mark_changed(update.key);
            }
        }
        Ok(result)
    }

    pub fn contains(&self, key: CounterSetKey) -> bool {
        self.shards.lock_shard(key).entries.contains_key(&key)
    }

    /// Bounds each counter of `transaction` by its limit, after a forced update.
    pub fn discard_excess(&self, transaction: &Transaction) {
        for update in &transaction.updates {
            if let Some(entry) = self.shards.lock_shard(update.key).entries.get_mut(&update.key) {
                entry.counter_set.discard_excess(update, transaction.now);
            }
        }
    }

    /// Returns the encoded form of every counter set that has not expired at `now`.
    pub fn encode_all(&self, now: UnixMicros) -> Vec<(CounterSetKey, Vec<u8>)> {
        let mut encoded_sets = Vec::new();
        for shard in self.shards.lock_each() {
            let live_entries = shard.entries.iter().filter(|(_, entry)| entry.counter_set.get_expiry() > now);
            encoded_sets.extend(live_entries.map(|(key, entry)| (*key, entry.counter_set.encode(now))));
        }
        encoded_sets
    }

    /// Inserts a saved counter set, without marking it as changed.
    pub fn restore(&self, key: CounterSetKey, counter_set: CounterSet) {
        let entry = Box::new(StoreEntry { counter_set, is_changed: false });
        if self.shards.lock_shard(key).entries.insert(key, entry).is_none() {
            self.shards.record_insertion(key);
        }
    }

    pub fn clear(&self, key: CounterSetKey) {
        let mut shard = self.shards.lock_shard(key);
        if let Some(entry) = shard.entries.get_mut(&key) {
            entry.counter_set = CounterSet::default();
            shard.mark_changed(key);
        }
    }

    /// Returns the result of `convert` for each counter set that has changed since the last call.
    pub fn take_changes<T>(&self, convert: impl Fn(CounterSetKey, &CounterSet) -> T) -> Vec<T> {
        let mut changes = Vec::new();
        for mut shard in self.shards.lock_each() {
            let Shard { entries, changed_keys } = &mut *shard;
            for key in changed_keys.drain(..) {
                if let Some(entry) = entries.get_mut(&key) {
                    entry.is_changed = false;
                    changes.push(convert(key, &entry.counter_set));
                }
            }
        }
        changes
    }

    /// Makes [`Self::take_changes`] return the counter set again, for example after a failed save.
    pub fn mark_changed(&self, key: CounterSetKey) {
        self.shards.lock_shard(key).mark_changed(key);
    }

    /// Removes and returns the counter sets whose key matches `predicate`.
    pub fn extract_if(&self, predicate: impl Fn(CounterSetKey) -> bool) -> Vec<(CounterSetKey, CounterSet)> {
        let mut extracted = Vec::new();
        for mut shard in self.shards.lock_each() {
            extracted.extend(
                shard.entries.extract_if(|key, _| predicate(*key)).map(|(key, entry)| (key, entry.counter_set)),
            );
            shard.entries.shrink_to_fit();
        }
        extracted.iter().for_each(|(key, _)| self.shards.record_removal(*key));
        extracted
    }

    /// Removes the expired counter sets that have no unsaved change from the next `SHARDS_PER_SWEEP` shards.
    pub fn remove_expired(&self, now: UnixMicros) {
        for mut shard in self.shards.lock_next_to_sweep(SHARDS_PER_SWEEP) {
            shard.entries.retain(|key, entry| {
                let is_retained = entry.is_changed || entry.counter_set.get_expiry() > now;
                if !is_retained {
                    self.shards.record_removal(*key);
                }
                is_retained
            });
        }
    }
}

impl Shard {
    fn mark_changed(&mut self, key: CounterSetKey) {
        if let Some(entry) = self.entries.get_mut(&key).filter(|entry| !entry.is_changed) {
            entry.is_changed = true;
            self.changed_keys.push(key);
        }
    }
}

impl LockedShards<'_> {
    fn get_shard(&mut self, key: CounterSetKey) -> &mut Shard {
        let locked_shard = self.0.iter_mut().find(|(index, _)| *index == get_shard_index(key));
        &mut locked_shard.expect("the shard of every key in the transaction is locked").1
    }
}

impl CounterSetSource for LockedShards<'_> {
    fn get_counter_set(&mut self, key: CounterSetKey) -> &mut CounterSet {
        &mut self.get_shard(key).entries.entry(key).or_default().counter_set
    }
}
