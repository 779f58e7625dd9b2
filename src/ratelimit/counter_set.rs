//! The counters of one subject, their stored format, and the atomic application of a transaction.

use std::collections::HashMap;

use bytes::{Buf, BufMut};
use smallvec::SmallVec;

use super::counter::Counter;
use super::{
    CounterId, CounterSetKey, CounterState, CounterUpdate, Transaction, TransactionResult, UnixMicros, UpdateMode,
};

/// The maximum number of updates in one transaction of [`CounterSet::build_replay_transactions`].
const MAX_REPLAY_UPDATES: usize = 32;

/// All counters of one subject in one scope. It is stored as one Redis key or one SQLite row.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CounterSet {
    counters: SmallVec<Counter, 2>,
}

/// The storage in which a transaction looks up its counter sets.
pub trait CounterSetSource {
    /// Returns the counter set for `key`, creating an empty one if there is none.
    fn get_counter_set(&mut self, key: CounterSetKey) -> &mut CounterSet;
}

/// Applies `transaction` in two passes. `store/redis/counters.lua` must give the same results.
///
/// The first pass removes expired usage, applies the releases and computes when each amount is available. The
/// transaction is allowed if every `Acquire` amount is available by `scheduled_at`. The second pass adds the amounts if
/// it is allowed, and reads the resulting states in either case.
pub fn apply_transaction(counter_sets: &mut impl CounterSetSource, transaction: &Transaction) -> TransactionResult {
    let mut is_allowed = true;
    let mut states = SmallVec::<CounterState, 2>::with_capacity(transaction.updates.len());
    for update in &transaction.updates {
        let counter = counter_sets.get_counter_set(update.key).get_or_create_counter(update);
        counter.remove_expired(update.algorithm, transaction.now);
        if update.mode == UpdateMode::Release {
            counter.remove(update.algorithm, update.amount, transaction.now);
        }
        let available_at = counter.compute_available_at(update, transaction.now);
        is_allowed &= update.mode != UpdateMode::Acquire || available_at <= transaction.scheduled_at;
        states.push(CounterState { available_at, ..CounterState::default() });
    }
    for (update, state) in transaction.updates.iter().zip(&mut states) {
        let counter = counter_sets.get_counter_set(update.key).get_or_create_counter(update);
        let amount = match update.mode {
            _ if !is_allowed => 0.0,
            UpdateMode::Acquire | UpdateMode::ForceAdd => update.amount,
            UpdateMode::AcquireIfAvailable if state.available_at <= transaction.scheduled_at => update.amount,
            UpdateMode::RaiseTo => update.amount - counter.sum,
            UpdateMode::AcquireIfAvailable | UpdateMode::Release | UpdateMode::Read => 0.0,
        };
        counter.add(update.algorithm, amount, transaction.now, transaction.scheduled_at);
        state.used = counter.sum;
        state.next_expiry = counter.entries.first().map_or(transaction.now, |entry| entry.0);
    }
    TransactionResult { is_allowed, states }
}

impl CounterSet {
    /// Returns the time from which every counter is empty, and the set can be deleted.
    pub fn get_expiry(&self) -> UnixMicros {
        self.counters.iter().map(Counter::get_expiry).max().unwrap_or(UnixMicros::EPOCH)
    }

    /// Returns the stored format, which is the same in Redis and SQLite. Counters that are empty at `now` are omitted.
    ///
    /// Every number is a little-endian `f64`. Each counter is `id, sum, entry_count`, followed by `entry_count` pairs:
    /// `expiry, amount` for an expiry log, or `empty_at, updated_at` for a leaky bucket. Times are Unix microseconds.
    pub fn encode(&self, now: UnixMicros) -> Vec<u8> {
        let mut bytes = Vec::new();
        for counter in self.counters.iter().filter(|counter| counter.get_expiry() > now) {
            bytes.put_f64_le(counter.id.0 as f64);
            bytes.put_f64_le(counter.sum);
            bytes.put_f64_le(counter.entries.len() as f64);
            for &(expiry, amount) in &counter.entries {
                bytes.put_f64_le(expiry.as_micros() as f64);
                bytes.put_f64_le(amount);
            }
        }
        bytes
    }

    /// Parses the output of [`Self::encode`]. Returns an error if `bytes` is truncated.
    pub fn decode(mut bytes: &[u8]) -> Result<Self, bytes::TryGetError> {
        let mut counter_set = Self::default();
        while bytes.has_remaining() {
            let mut counter = Counter::new(CounterId(bytes.try_get_f64_le()? as u64));
            counter.sum = bytes.try_get_f64_le()?;
            for _ in 0..bytes.try_get_f64_le()? as usize {
                let entry = (UnixMicros::from_micros(bytes.try_get_f64_le()? as i64), bytes.try_get_f64_le()?);
                counter.entries.push(entry);
            }
            counter_set.counters.push(counter);
        }
        Ok(counter_set)
    }

    /// Bounds the size of the counter of `update` by its capacity. See [`Counter::discard_excess`].
    pub fn discard_excess(&mut self, update: &CounterUpdate, now: UnixMicros) {
        self.get_or_create_counter(update).discard_excess(update, now);
    }

    /// Returns transactions that add this set's unexpired usage to the set with `key` in another store.
    pub fn build_replay_transactions(&self, key: CounterSetKey, now: UnixMicros) -> Vec<Transaction> {
        let updates: Vec<_> = self.counters.iter().flat_map(|counter| counter.build_replay_updates(key, now)).collect();
        updates.chunks(MAX_REPLAY_UPDATES).map(|updates| Transaction::new(now, updates.iter().copied())).collect()
    }

    fn get_or_create_counter(&mut self, update: &CounterUpdate) -> &mut Counter {
        let existing_index = self.counters.iter().position(|counter| counter.id == update.counter);
        let index = existing_index.unwrap_or_else(|| {
            self.counters.push(Counter::new(update.counter));
            self.counters.len() - 1
        });
        &mut self.counters[index]
    }
}

impl CounterSetSource for HashMap<CounterSetKey, CounterSet> {
    fn get_counter_set(&mut self, key: CounterSetKey) -> &mut CounterSet {
        self.entry(key).or_default()
    }
}
