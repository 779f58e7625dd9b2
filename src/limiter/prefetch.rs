//! Quota that is acquired in advance for a subject with a high request rate, and consumed without a store call.

use smallvec::SmallVec;

use super::Decision;
use crate::ratelimit::{CounterId, CounterState, CounterUpdate, Micros, Transaction, UnixMicros};

pub(super) struct PrefetchedQuota {
    /// One per limit. `amount` is the unused amount, and `capacity` is the limit's unreduced capacity.
    updates: SmallVec<CounterUpdate, 2>,
    states: SmallVec<CounterState, 2>,
    pub expires_at: UnixMicros,
}

pub(super) struct PrefetchRequest {
    /// Releases the previous prefetched quota, then acquires the next.
    pub transaction: Transaction,
    pub expires_at: UnixMicros,
}

impl PrefetchedQuota {
    /// Holds the `acquired` amounts for transactions with the same counters and capacities as `requested`.
    pub fn new(
        acquired: &[CounterUpdate],
        requested: &[CounterUpdate],
        states: &[CounterState],
        expires_at: UnixMicros,
    ) -> Self {
        let updates = acquired
            .iter()
            .zip(requested)
            .map(|(acquired, requested)| CounterUpdate { capacity: requested.capacity, ..*acquired });
        Self { updates: updates.collect(), states: states.into(), expires_at }
    }

    /// Stores a newer `state` of `counter`, so that the remaining count reflects acquisitions since the prefetch.
    pub fn update_state(&mut self, counter: CounterId, state: CounterState) {
        if let Some(index) = self.updates.iter().position(|prefetched| prefetched.counter == counter) {
            self.states[index] = state;
        }
    }

    /// Returns `None` if the quota has expired or does not cover `transaction`.
    pub fn try_consume(&mut self, transaction: &Transaction) -> Option<Decision> {
        let is_covered = |(prefetched, requested): (&CounterUpdate, &CounterUpdate)| {
            prefetched.counter == requested.counter
                && prefetched.capacity == requested.capacity
                && prefetched.amount >= requested.amount
        };
        if transaction.now > self.expires_at
            || self.updates.len() != transaction.updates.len()
            || !self.updates.iter().zip(&transaction.updates).all(is_covered)
        {
            return None;
        }
        let (mut applied, mut states) = (transaction.clone(), self.states.clone());
        for ((prefetched, applied_update), state) in self.updates.iter_mut().zip(&mut applied.updates).zip(&mut states)
        {
            prefetched.amount -= applied_update.amount;
            applied_update.algorithm = prefetched.algorithm;
            *state = CounterState {
                used: state.used - prefetched.amount,
                next_expiry: state.next_expiry,
                available_at: transaction.now,
            };
        }
        Some(Decision { is_allowed: true, states, transaction: applied, weight: 0.0 })
    }

    /// Returns the updates that release the unused amounts.
    pub fn into_releases(self) -> impl Iterator<Item = CounterUpdate> {
        self.updates.into_iter().filter(|update| update.amount > 0.0).map(|update| update.to_release(Micros::ZERO))
    }
}
