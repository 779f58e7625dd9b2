//! Acquires and releases quota in the counter store, for client limits and upstream budgets.

use std::sync::{Arc, Weak};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use smallvec::SmallVec;

use super::decision::{Decision, LimitRequest};
use super::lease_table::LeaseTable;
use super::local_cache::CacheLookup;
use super::outage_share::{self, SharePolicy};
use super::shared_state::SharedLimiterState;
use super::waiters::{WaiterLimits, WaiterPermit};
use crate::config::OnFailure;
use crate::error::{Rejection, Resource};
use crate::ratelimit::CounterSetKey;
use crate::ratelimit::{
    Clock, CounterState, CounterUpdate, SECOND, Transaction, TransactionResult, UnixMicros, UpdateMode, apply_in_parts,
};
use crate::store::{self, CounterStore, StoreError};

/// One thread's handle to the limiter.
pub struct Limiter {
    pub(super) shared: Arc<SharedLimiterState>,
    pub(super) counters: CounterStore,
    pub(super) leases: LeaseTable,
}

impl SharedLimiterState {
    /// Creates a limiter for the current runtime.
    pub fn create_limiter(self: &Arc<Self>) -> Arc<Limiter> {
        let limiter = Arc::new(Limiter {
            shared: self.clone(),
            counters: self.store.create_counter_store(),
            leases: LeaseTable::default(),
        });
        tokio::spawn(run_lease_renewal_loop(Arc::downgrade(&limiter)));
        limiter
    }
}

impl Limiter {
    /// Counts a waiting request against `caps.waiters` until the permit is dropped. `reason` is the metric label.
    pub fn acquire_waiter_permit(
        &self,
        limits: WaiterLimits<'_>,
        reason: &'static str,
    ) -> Result<WaiterPermit<'_>, Rejection> {
        self.shared.waiters.acquire_permit(limits, reason)
    }

    /// See [`SharedLimiterState::clear_cached_counters`].
    pub fn clear_cached_counters(&self, keys: &[CounterSetKey]) {
        self.shared.clear_cached_counters(keys);
    }

    pub(super) fn get_clock(&self) -> &Clock {
        &self.shared.store.clock
    }

    /// Acquires all of a client's `requests`, or none.
    ///
    /// Like every acquisition, this is not cancel-safe: dropping the future loses the [`Decision`] that a refund needs.
    pub async fn try_acquire(&self, requests: &[LimitRequest<'_>]) -> Result<Decision, Rejection> {
        let now = self.get_clock().now();
        let transaction = Transaction::new(now, requests.iter().map(|request| request.build_update(now)));
        if let CounterStore::Redis(_) = self.counters {
            let health = &self.shared.store.health;
            match self.shared.cache.lookup_decision(
                requests,
                &transaction,
                self.is_store_up(&transaction).then(|| health.get_instance_count()),
            ) {
                CacheLookup::Miss => {}
                CacheLookup::Hit(decision) => return Ok(decision),
                CacheLookup::Prefetch(prefetch) => {
                    if let Some(Ok(result)) = Box::pin(self.apply_in_redis(&prefetch.transaction)).await
                        && let Some(decision) =
                            self.shared.cache.store_prefetched_quota(*prefetch, &result, &transaction)
                    {
                        return Ok(decision);
                    }
                }
            }
        }
        let mut result = self.apply(&transaction, SharePolicy::Client).await?;
        if !result.is_allowed && self.shared.store.is_shared() {
            // The subject's own unused prefetched quota may have caused the rejection.
            let releases = self.shared.cache.drain_prefetched_quota(requests, now);
            if !releases.is_empty() {
                join_all(releases.iter().map(|transaction| self.release_quota(transaction))).await;
                result = Box::pin(self.apply(&transaction, SharePolicy::Client)).await?;
            }
        }
        Ok(Decision::new(transaction, result))
    }

    /// Acquires upstream budget for a request that is sent at `scheduled_at`, which may be in the future.
    pub async fn reserve(
        &self,
        requests: &[LimitRequest<'_>],
        scheduled_at: UnixMicros,
    ) -> Result<Decision, Rejection> {
        let now = self.get_clock().now();
        let (scheduled_at, health) = (scheduled_at.max(now), &self.shared.store.health);
        let get_silent_count = |request: &LimitRequest<'_>| {
            if health.is_up_for(request.key.subject) { health.get_silent_count() } else { 0 }
        };
        let build_update = |request: &LimitRequest<'_>| {
            outage_share::exclude_silent_shares(
                request,
                scheduled_at,
                get_silent_count(request),
                health.get_instance_count(),
            )
        };
        let transaction = Transaction { scheduled_at, ..Transaction::new(now, requests.iter().map(build_update)) };
        let result = self.apply(&transaction, SharePolicy::Budget(requests)).await?;
        Ok(Decision::new(transaction, result))
    }

    /// Reads the counters of `requests` without changing them.
    pub async fn read_counters(&self, requests: &[LimitRequest<'_>]) -> Result<Decision, Rejection> {
        let now = self.get_clock().now();
        let transaction =
            Transaction::new(now, requests.iter().map(|request| request.build_update(now).with_mode(UpdateMode::Read)));
        let result = if requests.is_empty() {
            build_empty_result(&transaction)
        } else {
            self.apply(&transaction, SharePolicy::Client).await?
        };
        Ok(Decision::new(transaction, result))
    }

    /// Applies `update` even if it exceeds the counter's capacity.
    pub async fn force_update(&self, update: CounterUpdate) -> Result<CounterState, Rejection> {
        let transaction = Transaction::new(self.get_clock().now(), [update.with_mode(UpdateMode::ForceAdd)]);
        Ok(self.apply(&transaction, SharePolicy::Client).await?.states[0])
    }

    /// Releases the amounts of the `requests` that match `predicate`, and updates the states in `decision`.
    /// Concurrency permits are skipped, because their [`Lease`](super::Lease) releases them.
    pub async fn refund(
        &self,
        requests: &[LimitRequest<'_>],
        decision: &mut Decision,
        predicate: impl Fn(&LimitRequest<'_>) -> bool,
    ) {
        let now = self.get_clock().now();
        let is_refundable = |&index: &usize| {
            predicate(&requests[index]) && !requests[index].limit.is_concurrency() && decision.was_applied(index)
        };
        let indexes: SmallVec<usize, 4> = (0..requests.len()).filter(is_refundable).collect();
        let transaction = Transaction::new(now, indexes.iter().map(|&index| decision.take_release(index, now)));
        for (index, released_state) in indexes.into_iter().zip(self.release_quota(&transaction).await) {
            decision.states[index] =
                CounterState { available_at: decision.states[index].available_at, ..released_state };
        }
    }

    /// Releases the unused prefetched quota that has expired or, with `include_active`, all of it.
    pub async fn release_prefetched_quota(&self, include_active: bool) {
        let now = self.get_clock().now();
        let transactions = self.shared.cache.drain_expired_quota(now, include_active);
        join_all(transactions.iter().map(|transaction| self.release_quota(transaction))).await;
    }

    /// Removes the expired local counters from some shards. Successive calls cover all shards.
    pub fn remove_expired(&self) {
        let now = self.get_clock().now();
        self.shared.cache.remove_expired(now);
        self.shared.outage_limiter.remove_expired(now);
    }

    /// Applies a `transaction` of releases, and wakes the requests that wait for its counters.
    pub(super) async fn release_quota(&self, transaction: &Transaction) -> SmallVec<CounterState, 2> {
        if transaction.updates.is_empty() {
            return SmallVec::new();
        }
        let result = self.apply(transaction, SharePolicy::Client).await;
        self.shared.wait_queues.wake(transaction);
        result.map(|result| result.states).unwrap_or_default()
    }

    async fn apply(
        &self,
        transaction: &Transaction,
        share_policy: SharePolicy<'_>,
    ) -> Result<TransactionResult, Rejection> {
        if let CounterStore::Embedded(counters) = &self.counters {
            return counters.apply(transaction).map_err(|_| Rejection::CapacityExceeded(Resource::Addresses));
        }
        match self.apply_in_redis(transaction).await {
            Some(Ok(result)) => {
                self.shared.cache.cache_result(transaction, &result);
                Ok(result)
            }
            None if self.is_partly_up(transaction) => self.apply_by_availability(transaction, share_policy).await,
            None | Some(Err(StoreError::NotSent)) => self.apply_in_outage(transaction, share_policy, false),
            Some(Err(_)) => self.apply_in_outage(transaction, share_policy, true),
        }
    }

    /// Applies the updates in available Cluster slots to Redis, and the others locally.
    fn apply_by_availability<'a>(
        &'a self,
        transaction: &'a Transaction,
        share_policy: SharePolicy<'a>,
    ) -> BoxFuture<'a, Result<TransactionResult, Rejection>> {
        let unavailable_slots = self.shared.store.health.get_unavailable_slots();
        let apply_part = move |part: Transaction| async move { self.apply(&part, share_policy).await };
        apply_in_parts(transaction, move |key| unavailable_slots.contains_subject(key.subject), apply_part).boxed()
    }

    fn is_partly_up(&self, transaction: &Transaction) -> bool {
        transaction.updates.iter().any(|update| self.shared.store.health.is_up_for(update.key.subject))
    }

    /// Applies `transaction` according to `redis.on_failure`. If it `was_sent`, Redis may have applied it too.
    fn apply_in_outage(
        &self,
        transaction: &Transaction,
        share_policy: SharePolicy<'_>,
        was_sent: bool,
    ) -> Result<TransactionResult, Rejection> {
        let SharedLimiterState { outage_limiter, cache, store, on_failure, .. } = &*self.shared;
        let has_mode = |mode| transaction.updates.iter().any(|update| update.mode == mode);
        outage_limiter.apply_releases(transaction, cache, was_sent);
        let result = match (on_failure, share_policy) {
            (OnFailure::Deny, _) if has_mode(UpdateMode::Acquire) || has_mode(UpdateMode::Read) => {
                return Err(Rejection::StoreUnavailable);
            }
            // The other instances reserve no share for an instance that they have never seen.
            (_, SharePolicy::Budget(requests))
                if store.health.get_membership().is_none()
                    && requests.iter().any(|request| request.amount > 0 && !request.limit.is_shadow) =>
            {
                return Err(Rejection::StoreUnavailable);
            }
            (OnFailure::Allow, SharePolicy::Client) if has_mode(UpdateMode::Acquire) => build_empty_result(transaction),
            _ => outage_limiter
                .apply(transaction, share_policy, cache, &store.health)
                .map_err(|_| Rejection::CapacityExceeded(Resource::Addresses))?,
        };
        outage_limiter.record_unsynced(transaction, &result);
        Ok(result)
    }

    /// Returns `None` while Redis is unavailable, so that no request waits for it.
    async fn apply_in_redis(&self, transaction: &Transaction) -> Option<store::Result<TransactionResult>> {
        match &self.counters {
            CounterStore::Redis(batcher) if self.is_store_up(transaction) => Some(batcher.apply(transaction).await),
            _ => None,
        }
    }

    fn is_store_up(&self, transaction: &Transaction) -> bool {
        transaction.updates.iter().all(|update| self.shared.store.health.is_up_for(update.key.subject))
    }
}

/// Returns a result that allows `transaction` and reports every counter as empty.
fn build_empty_result(transaction: &Transaction) -> TransactionResult {
    TransactionResult {
        is_allowed: true,
        states: transaction
            .updates
            .iter()
            .map(|_| CounterState { used: 0.0, next_expiry: transaction.now, available_at: transaction.now })
            .collect(),
    }
}

async fn run_lease_renewal_loop(limiter: Weak<Limiter>) {
    loop {
        tokio::time::sleep(SECOND.to_std()).await;
        let Some(limiter) = limiter.upgrade() else { return };
        let renewals = limiter.leases.build_renewals(limiter.get_clock().now());
        join_all(renewals.iter().map(|renewal| limiter.apply(renewal, SharePolicy::Client))).await;
    }
}
