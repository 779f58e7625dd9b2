//! The two counter algorithms. `store/redis/counters.lua` implements the same steps.
//!
//! An expiry log records each acquired amount with the time at which it expires. The choice of that time makes it a
//! sliding window, a fixed window or a concurrency lease. A leaky bucket has a level that drains at a constant rate.

use smallvec::SmallVec;

use super::{Algorithm, CounterId, CounterSetKey, CounterUpdate, Micros, UnixMicros, UpdateMode};

/// The state of one counter. The algorithm is not stored: each update supplies it.
///
/// - Expiry log: `entries` holds `(expiry, amount)` pairs, sorted by expiry, with distinct expiries and positive
///   amounts. `sum` is the total of the amounts.
/// - Leaky bucket: `sum` is the level at `updated_at`. `entries` holds the one pair `(empty_at, updated_at)`, or
///   nothing if the level is zero.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Counter {
    pub id: CounterId,
    pub sum: f64,
    pub entries: SmallVec<(UnixMicros, f64), 1>,
}

impl Counter {
    pub fn new(id: CounterId) -> Self {
        Self { id, sum: 0.0, entries: SmallVec::new() }
    }

    /// Returns the time from which the counter is empty.
    pub fn get_expiry(&self) -> UnixMicros {
        self.entries.last().map_or(UnixMicros::EPOCH, |entry| entry.0)
    }

    /// Removes the usage that has expired or drained by `now`.
    pub fn remove_expired(&mut self, algorithm: Algorithm, now: UnixMicros) {
        if self.get_expiry() <= now {
            self.sum = 0.0;
            self.entries.clear();
            return;
        }
        match algorithm {
            Algorithm::ExpiryLog { .. } if self.entries[0].0 <= now => {
                let expired_count = self.entries.partition_point(|entry| entry.0 <= now);
                for (_, amount) in self.entries.drain(..expired_count) {
                    self.sum -= amount;
                }
            }
            Algorithm::ExpiryLog { .. } => {}
            Algorithm::LeakyBucket { rate } => {
                let elapsed = (now.as_micros() as f64 - self.entries[0].1).max(0.0);
                self.set_level(self.sum - rate * elapsed, rate, now);
            }
        }
    }

    /// Returns the earliest time at which `update.amount` can be added without exceeding `update.capacity`, or
    /// [`UnixMicros::NEVER`] if the amount alone exceeds it. Requires a preceding [`Self::remove_expired`] for `now`.
    pub fn compute_available_at(&self, update: &CounterUpdate, now: UnixMicros) -> UnixMicros {
        let mut excess = self.sum + update.amount - update.capacity;
        if excess <= 0.0 {
            return now;
        }
        if update.amount > update.capacity {
            return UnixMicros::NEVER;
        }
        if let Algorithm::LeakyBucket { rate } = update.algorithm {
            // The extra microsecond covers rounding in the drain.
            return now + Micros::from_micros((excess / rate).ceil() as i64 + 1);
        }
        let freeing_entry = self.entries.iter().find(|(_, amount)| {
            excess -= amount;
            excess <= 0.0
        });
        freeing_entry.map_or(UnixMicros::NEVER, |entry| entry.0)
    }

    /// Adds `amount` for a request that is sent at `scheduled_at`, without checking the capacity.
    pub fn add(&mut self, algorithm: Algorithm, amount: f64, now: UnixMicros, scheduled_at: UnixMicros) {
        if amount <= 0.0 {
            return;
        }
        match algorithm {
            Algorithm::ExpiryLog { expires } => {
                self.sum += amount;
                let preceding_index = self.entries.iter().rposition(|entry| entry.0 <= expires);
                match preceding_index {
                    Some(index) if self.entries[index].0 == expires => self.entries[index].1 += amount,
                    _ => self.entries.insert(preceding_index.map_or(0, |index| index + 1), (expires, amount)),
                }
            }
            Algorithm::LeakyBucket { rate } => {
                // A reserved amount must not drain before `scheduled_at`, so the level is raised to last until then.
                let level = self.sum.max(rate * (scheduled_at - now).as_micros() as f64);
                self.set_level(level + amount, rate, now);
            }
        }
    }

    /// Subtracts up to `amount`. An expiry log subtracts only from the entry that has the same expiry, so releasing an
    /// amount that has already expired has no effect.
    pub fn remove(&mut self, algorithm: Algorithm, amount: f64, now: UnixMicros) {
        match algorithm {
            Algorithm::ExpiryLog { expires } => {
                let Some(index) = self.entries.iter().rposition(|entry| entry.0 == expires) else {
                    return;
                };
                let removed_amount = amount.min(self.entries[index].1);
                self.sum -= removed_amount;
                self.entries[index].1 -= removed_amount;
                if self.entries[index].1 <= 0.0 {
                    self.entries.remove(index);
                }
            }
            Algorithm::LeakyBucket { rate } => self.set_level(self.sum - amount, rate, now),
        }
    }

    /// Discards usage beyond `update.capacity` that cannot affect a later decision, so that the limit bounds the
    /// counter's size.
    ///
    /// Every entry has an amount of at least 1, so the newest `capacity` entries determine when quota is available.
    pub fn discard_excess(&mut self, update: &CounterUpdate, now: UnixMicros) {
        /// More than the entries of a concurrency limit, each of which has a release pending.
        const MIN_ENTRY_COUNT: usize = 32;
        match update.algorithm {
            Algorithm::LeakyBucket { rate } if self.sum > update.capacity => self.set_level(update.capacity, rate, now),
            Algorithm::LeakyBucket { .. } => {}
            Algorithm::ExpiryLog { .. } => {
                let excess_count = self.entries.len().saturating_sub((update.capacity as usize).max(MIN_ENTRY_COUNT));
                self.sum -= self.entries.drain(..excess_count).map(|entry| entry.1).sum::<f64>();
            }
        }
    }

    /// Returns updates that add this counter's remaining usage at `now` to the same counter of the set with `key`.
    pub fn build_replay_updates(&self, key: CounterSetKey, now: UnixMicros) -> impl Iterator<Item = CounterUpdate> {
        self.entries.iter().filter(move |entry| entry.0 > now).map(move |&(expires, amount)| {
            // The algorithm is inferred. An expiry log's amount never exceeds `sum`, whereas a leaky bucket's entry
            // holds the timestamp `updated_at` in that position.
            let (amount, algorithm) = if amount > self.sum {
                let rate = self.sum / (expires.as_micros() as f64 - amount);
                (self.sum.min(rate * (expires - now).as_micros() as f64), Algorithm::LeakyBucket { rate })
            } else {
                (amount, Algorithm::ExpiryLog { expires })
            };
            CounterUpdate {
                key,
                counter: self.id,
                mode: UpdateMode::ForceAdd,
                amount,
                capacity: UnixMicros::NEVER.as_micros() as f64,
                algorithm,
            }
        })
    }

    /// Sets a leaky bucket's level at `now`, and recomputes the time at which it is empty.
    fn set_level(&mut self, level: f64, rate: f64, now: UnixMicros) {
        // `updated_at` never decreases, so a backward clock step cannot drain the same interval twice.
        let updated_at = self.entries.first().map_or(now, |entry| now.max(UnixMicros::from_micros(entry.1 as i64)));
        self.entries.clear();
        self.sum = level.max(0.0);
        if level > 0.0 {
            let empty_at = updated_at + Micros::from_micros((level / rate).ceil() as i64);
            self.entries.push((empty_at, updated_at.as_micros() as f64));
        }
    }
}
