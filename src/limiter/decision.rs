//! The input and the result of a limiter call.

use smallvec::SmallVec;

use crate::ratelimit::{
    CounterSetKey, CounterState, CounterUpdate, Limit, Transaction, TransactionResult, UnixMicros, UpdateMode,
};

/// The fraction of a quota whose use triggers an alert.
const ALERT_THRESHOLD: f64 = 0.8;

#[derive(Clone, Copy, Debug)]
pub struct LimitRequest<'a> {
    pub key: CounterSetKey,
    pub limit: &'a Limit,
    pub amount: u64,
}

impl LimitRequest<'_> {
    pub fn build_update(&self, scheduled_at: UnixMicros) -> CounterUpdate {
        self.limit.build_update(self.key, self.amount, scheduled_at)
    }
}

/// The result for a list of [`LimitRequest`]s, with one entry in `states` for each.
#[derive(Clone, Debug)]
pub struct Decision {
    pub is_allowed: bool,
    pub states: SmallVec<CounterState, 2>,
    pub(super) transaction: Transaction,
    /// The units acquired in the store per requested unit: normally 1, more than 1 for the request that prefetched
    /// quota, and 0 for the requests that use that quota.
    pub(super) weight: f64,
}

/// The status of one limit, as reported to the client.
#[derive(Clone, Copy, Debug)]
pub struct LimitStatus<'a> {
    pub limit: &'a Limit,
    pub remaining: u64,
    pub resets_at: UnixMicros,
}

impl Decision {
    pub(super) fn new(transaction: Transaction, TransactionResult { is_allowed, states }: TransactionResult) -> Self {
        Self { is_allowed, states, transaction, weight: 1.0 }
    }

    pub fn get_timestamp(&self) -> UnixMicros {
        self.transaction.now
    }

    /// Returns the time for which the quota was acquired.
    pub fn get_scheduled_at(&self) -> UnixMicros {
        self.transaction.scheduled_at
    }

    pub fn list_statuses<'a>(&self, requests: &[LimitRequest<'a>]) -> impl Iterator<Item = LimitStatus<'a>> {
        requests.iter().zip(&self.states).map(|(request, state)| LimitStatus {
            limit: request.limit,
            remaining: request.limit.get_remaining(state),
            resets_at: request.limit.get_reset_time(state, self.transaction.now),
        })
    }

    /// Returns the requests that exceed their limit, including shadow limits, each with the time at which it fits.
    /// For a request that can never fit, that time is one window from now.
    pub fn list_exceeded<'a, 'b>(
        &self,
        requests: &'b [LimitRequest<'a>],
    ) -> impl Iterator<Item = (&'b LimitRequest<'a>, UnixMicros)> {
        let exceeded =
            requests.iter().zip(&self.states).filter(|(_, state)| state.available_at > self.transaction.scheduled_at);
        exceeded.map(|(request, state)| match state.available_at {
            UnixMicros::NEVER => (request, self.transaction.now + request.limit.get_window()),
            available_at => (request, available_at),
        })
    }

    /// Returns the exceeded, enforced limit with the longest wait. A concurrency limit has the lowest priority, since
    /// a permit may be released at any time.
    pub fn find_blocking_limit<'a, 'b>(
        &self,
        requests: &'b [LimitRequest<'a>],
    ) -> Option<(&'b LimitRequest<'a>, UnixMicros)> {
        let enforced = self.list_exceeded(requests).filter(|(request, _)| !request.limit.is_shadow);
        enforced.max_by_key(|(request, available_at)| (!request.limit.is_concurrency(), *available_at))
    }

    /// Returns the requests whose counter this decision raised to `ALERT_THRESHOLD` of its quota or above.
    pub fn list_nearly_exhausted<'a, 'b>(
        &self,
        requests: &'b [LimitRequest<'a>],
    ) -> impl Iterator<Item = &'b LimitRequest<'a>> {
        let crossed = requests.iter().zip(&self.states).filter(|(request, state)| {
            let (threshold, previous_used) =
                (request.limit.get_quota() as f64 * ALERT_THRESHOLD, state.used - request.amount as f64);
            self.is_allowed
                && previous_used < threshold
                && threshold <= previous_used + request.amount as f64 * self.weight
        });
        crossed.map(|(request, _)| request)
    }

    pub(super) fn was_applied(&self, index: usize) -> bool {
        self.is_allowed
            && self.transaction.updates[index].was_applied(&self.states[index], self.transaction.scheduled_at)
    }

    /// Returns the update that releases the request at `index`, and marks it as not applied to prevent a second release.
    pub(super) fn take_release(&mut self, index: usize, now: UnixMicros) -> CounterUpdate {
        let update = self.transaction.updates[index];
        self.transaction.updates[index].mode = UpdateMode::Read;
        update.to_release(now - self.transaction.scheduled_at)
    }
}
