//! In-memory state for each counter set, sharded by subject to reduce lock contention.
//!
//! It also counts the entries of untrusted subjects, so that its users can bound their number.

use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::{Mutex, MutexGuard};

use crate::ratelimit::CounterSetKey;

const SHARD_COUNT: usize = 256;

pub struct Shards<T> {
    shards: Box<[Mutex<T>]>,
    untrusted_count: AtomicUsize,
    max_untrusted_count: usize,
    next_sweep_index: AtomicUsize,
}

/// Returns the index of the shard for `key`. To avoid deadlock, lock multiple shards in ascending order of index.
pub(super) fn get_shard_index(key: CounterSetKey) -> usize {
    key.subject.0[0].into()
}

impl<T: Default> Shards<T> {
    pub fn new(max_untrusted_count: usize) -> Self {
        let shards = (0..SHARD_COUNT).map(|_| Mutex::default()).collect();
        Self { shards, untrusted_count: 0.into(), max_untrusted_count, next_sweep_index: 0.into() }
    }

    pub fn lock_shard(&self, key: CounterSetKey) -> MutexGuard<'_, T> {
        self.lock_shard_at(get_shard_index(key))
    }

    pub(super) fn lock_shard_at(&self, index: usize) -> MutexGuard<'_, T> {
        self.shards[index].lock()
    }

    /// Locks each shard when the iterator reaches it.
    pub fn lock_each(&self) -> impl Iterator<Item = MutexGuard<'_, T>> {
        self.shards.iter().map(Mutex::lock)
    }

    /// Locks the next `shard_count` shards in round-robin order, one at a time, so that a sweep blocks requests only
    /// briefly.
    pub fn lock_next_to_sweep(&self, shard_count: usize) -> impl Iterator<Item = MutexGuard<'_, T>> {
        let first_index = self.next_sweep_index.fetch_add(shard_count, Ordering::Relaxed);
        (first_index..first_index + shard_count).map(|index| self.lock_shard_at(index % SHARD_COUNT))
    }

    /// Returns true if the number of entries of untrusted subjects has reached `max_untrusted_count`.
    pub fn is_full(&self) -> bool {
        self.untrusted_count.load(Ordering::Relaxed) >= self.max_untrusted_count
    }

    pub(super) fn is_half_full(&self) -> bool {
        self.untrusted_count.load(Ordering::Relaxed) >= self.max_untrusted_count / 2
    }

    /// Must be called for each entry that is inserted into a shard.
    pub fn record_insertion(&self, key: CounterSetKey) {
        if key.subject.is_untrusted() {
            self.untrusted_count.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Must be called for each entry that is removed from a shard.
    pub fn record_removal(&self, key: CounterSetKey) {
        if key.subject.is_untrusted() {
            self.untrusted_count.fetch_sub(1, Ordering::Relaxed);
        }
    }
}
