//! The cached state of one counter set: its counters, its recent rejections and its request rate.

use smallvec::SmallVec;

use super::decision::LimitRequest;
use super::prefetch::PrefetchRequest;
use crate::ratelimit::{Algorithm, CounterId, CounterState, CounterUpdate, Micros, SECOND, Transaction, UnixMicros};

/// A cached rejection is short-lived, since another instance may refund or reset the counter.
const REJECTION_TTL: Micros = SECOND;
/// Per counter set. Enough for several limits at several costs.
const MAX_CACHED_REJECTIONS: usize = 64;
/// A smaller prefetch saves too few store calls, and would make a small limit's remaining count inexact.
const MIN_PREFETCH_REQUESTS: u64 = 8;

#[derive(Default)]
pub(super) struct CacheEntry {
    pub counters: SmallVec<CachedCounter, 2>,
    /// The updates of rejected transactions, since the last allowed transaction on their counters.
    rejections: Vec<CachedRejection>,
    last_request_at: UnixMicros,
    /// The moving average of the time between requests.
    mean_interval: Micros,
    /// While a prefetch is in flight, no other starts before this time.
    pub next_prefetch_at: UnixMicros,
}

struct CachedRejection {
    /// The counter, amount and capacity of the rejected update.
    signature: (CounterId, f64, f64),
    cached_at: UnixMicros,
    state: CounterState,
}

#[derive(Clone, Copy)]
pub(super) struct CachedCounter {
    pub counter: CounterId,
    pub state: CounterState,
    /// The time at which all of `state.used` has expired.
    pub expires_at: UnixMicros,
    /// The rate of a leaky bucket, or zero for an expiry log.
    pub rate: f64,
}

impl CachedCounter {
    /// Returns the amount still in use at `now`, excluding what was acquired since the state was cached.
    pub fn estimate_used(&self, now: UnixMicros) -> f64 {
        if self.rate > 0.0 {
            (self.rate * (self.expires_at - now).as_micros() as f64).min(self.state.used)
        } else {
            self.state.used
        }
    }
}

impl CacheEntry {
    pub fn new(now: UnixMicros) -> Self {
        Self { last_request_at: now, mean_interval: SECOND, ..Self::default() }
    }

    pub fn record_request(&mut self, now: UnixMicros) {
        self.mean_interval =
            (3 * self.mean_interval + (now - self.last_request_at).clamp(Micros::ZERO, 2 * SECOND)) / 4;
        self.last_request_at = now;
    }

    pub fn clear(&mut self) {
        (self.counters, self.rejections) = Default::default();
    }

    pub fn get_cached_counter(&self, counter: CounterId) -> Option<CachedCounter> {
        self.counters.iter().find(|cached| cached.counter == counter).copied()
    }

    pub fn cache_result(&mut self, update: &CounterUpdate, state: &CounterState, now: UnixMicros, is_allowed: bool) {
        let previous = self
            .counters
            .iter()
            .position(|cached| cached.counter == update.counter)
            .map(|index| self.counters.swap_remove(index));
        let (rate, expires_at) = match update.algorithm {
            Algorithm::LeakyBucket { rate } => (rate, state.next_expiry),
            // A refund has an old expiry and a pause has none, so `expires` alone is not the end of the log.
            Algorithm::ExpiryLog { expires } => {
                let available_at = if state.available_at == UnixMicros::NEVER { now } else { state.available_at };
                (0.0, expires.max(available_at).max(previous.map_or(UnixMicros::EPOCH, |previous| previous.expires_at)))
            }
        };
        self.counters.push(CachedCounter { counter: update.counter, state: *state, expires_at, rate });
        self.cache_rejection(update, state, now, is_allowed);
    }

    /// Stores `state` unless the transaction `is_allowed`, and removes the rejections that it outdates.
    pub fn cache_rejection(&mut self, update: &CounterUpdate, state: &CounterState, now: UnixMicros, is_allowed: bool) {
        let signature = (update.counter, update.amount, update.capacity);
        let is_outdated = |existing: &CachedRejection| {
            if is_allowed { existing.signature.0 == update.counter } else { existing.signature == signature }
        };
        self.rejections.retain(|existing| now - existing.cached_at < REJECTION_TTL && !is_outdated(existing));
        if !is_allowed && self.rejections.len() < MAX_CACHED_REJECTIONS {
            self.rejections.reserve_exact(1);
            self.rejections.push(CachedRejection { signature, cached_at: now, state: *state });
        }
    }

    pub fn find_rejection(&self, update: &CounterUpdate, now: UnixMicros) -> Option<CounterState> {
        let rejection = self
            .rejections
            .iter()
            .find(|existing| existing.signature == (update.counter, update.amount, update.capacity))?;
        (rejection.cached_at..rejection.cached_at + REJECTION_TTL).contains(&now).then_some(rejection.state)
    }

    /// Returns `None` if the request rate is too low or the remaining quota too small for a prefetch.
    pub fn plan_prefetch(
        &self,
        requests: &[LimitRequest<'_>],
        transaction: &Transaction,
        instance_count: u32,
    ) -> Option<Box<PrefetchRequest>> {
        if self.mean_interval > SECOND / 3 || transaction.now < self.next_prefetch_at {
            return None;
        }
        // The prefetched quota of all instances together stays under 1% of the remaining quota.
        let (divisor, amount) = (100 * u64::from(instance_count), requests[0].amount);
        let (mut ttl, mut max_amount) = (SECOND, u64::MAX);
        for request in requests.iter() {
            ttl = ttl.min(request.limit.get_prefetch_ttl(transaction.now).filter(|_| request.amount == amount)?);
            max_amount = max_amount
                .min(request.limit.get_remaining(&self.get_cached_counter(request.limit.counter)?.state) / divisor);
        }
        let expected_count = (ttl / self.mean_interval.max(Micros::from_micros(1))).max(0) as u64;
        let request_count = (2 * expected_count).max(MIN_PREFETCH_REQUESTS).min(max_amount / amount / 2);
        if expected_count < 3 || request_count < MIN_PREFETCH_REQUESTS {
            return None;
        }
        let (prefetch_amount, expires_at) = (request_count * amount, transaction.now + ttl);
        let build_update = |request: &LimitRequest<'_>| {
            let update = request.limit.build_update(request.key, prefetch_amount, expires_at);
            // The reduced capacity makes the store enforce that bound, even if the cached state is outdated.
            CounterUpdate { capacity: update.capacity - ((divisor - 1) * prefetch_amount) as f64, ..update }
        };
        Some(Box::new(PrefetchRequest {
            transaction: Transaction::new(transaction.now, requests.iter().map(build_update)),
            expires_at,
        }))
    }
}
