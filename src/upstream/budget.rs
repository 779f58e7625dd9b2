//! The counters of an upstream's budget, including its pause.

use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, LazyLock};

use futures_util::future::OptionFuture;
use smallvec::SmallVec;
use tokio_util::sync::CancellationToken;

use super::BodySource;
use super::budget_status::{Budget, BudgetLimit, MonthlyBudgetStatus};
use super::fair_queue::FairQueues;
use super::permit::ConcurrencyPermit;
use super::profile::get_profile;
use super::schedule::compute_initial_lead;
use crate::config::Upstream;
use crate::error::{ProxyError, Rejection};
use crate::limiter::{Decision, LimitRequest, Limiter, WaiterLimits, WaiterPermit};
use crate::ratelimit::{Clock, CounterSetKey, Limit, LimitKind, Micros, SubjectId, UnixMicros, hash64};
use crate::store::Store;

/// A limit with a quota of 0. While its counter has an unexpired entry, it rejects even an amount of 0.
static PAUSE: LazyLock<Limit> = LazyLock::new(|| Limit::rolling("pause", 0, Micros::ZERO));

pub(super) type LimitRequests<'a> = SmallVec<LimitRequest<'a>, 4>;

/// One thread's access to the budgets of all upstreams.
pub(super) struct Budgets {
    pub limiter: Arc<Limiter>,
    pub fair_queues: Arc<FairQueues>,
    store: Arc<Store>,
    shutdown_token: CancellationToken,
    /// The duration of the last successful reservation, in microseconds.
    last_round_trip: AtomicI64,
}

/// Returns what one attempt needs from the budget. The first item is the pause, whose key also identifies the fair
/// queue. The counters of a profile's built-in limits belong to the origin, so all upstreams of that origin share them.
pub(super) fn build_limit_requests<'a>(upstream: &'a Upstream, scope: Option<&str>) -> LimitRequests<'a> {
    let upstream_key = build_budget_key(upstream.subject, None);
    let profile = get_profile(upstream);
    let scope_key = if profile.is_some() { build_budget_key(upstream.origin_id, scope) } else { upstream_key };
    let mut requests = LimitRequests::from([LimitRequest { key: scope_key, limit: &PAUSE, amount: 0 }]);
    requests.extend(upstream.base_limits.iter().map(|limit| LimitRequest { key: scope_key, limit, amount: 1 }));
    requests.extend(upstream.limits.iter().map(|limit| {
        let is_shared = profile.is_some_and(|profile| profile.is_shared_by_origin(limit));
        let key = if is_shared { build_budget_key(upstream.origin_id, None) } else { upstream_key };
        LimitRequest { key, limit, amount: 1 }
    }));
    requests
}

/// Identifies the counters, or the fair queue, of `owner` for one budget scope or for none.
pub(super) fn build_budget_key(owner: SubjectId, scope: Option<&str>) -> CounterSetKey {
    CounterSetKey { subject: owner, scope: hash64(&[b"upstream", scope.unwrap_or_default().as_bytes()]) }
}

impl Budgets {
    pub fn new(
        limiter: Arc<Limiter>,
        fair_queues: Arc<FairQueues>,
        store: Arc<Store>,
        shutdown_token: CancellationToken,
    ) -> Self {
        Self { limiter, fair_queues, store, shutdown_token, last_round_trip: AtomicI64::new(0) }
    }

    pub fn get_clock(&self) -> &Clock {
        &self.store.clock
    }

    pub fn record_round_trip(&self, round_trip: Micros) {
        self.last_round_trip.store(round_trip.as_micros(), Ordering::Relaxed);
    }

    /// Returns how far ahead a request makes its first reservation.
    pub fn get_initial_lead(&self) -> Micros {
        compute_initial_lead(Micros::from_micros(self.last_round_trip.load(Ordering::Relaxed)))
    }

    /// Releases the quota and the concurrency permit of a request that was not sent.
    pub async fn cancel_reservation(
        &self,
        requests: &[LimitRequest<'_>],
        reservation: &mut Decision,
        permit: Option<ConcurrencyPermit>,
    ) {
        let release = OptionFuture::from(permit.map(ConcurrencyPermit::release));
        tokio::join!(self.limiter.refund(requests, reservation, |_| true), release);
    }

    pub fn is_only_instance(&self) -> bool {
        self.store.health.get_instance_count() == 1
    }

    pub fn acquire_waiter_permit(&self, waiter_limits: WaiterLimits<'_>) -> Result<WaiterPermit<'_>, Rejection> {
        self.limiter.acquire_waiter_permit(waiter_limits, "upstream")
    }

    /// Sleeps for `duration`. Returns `Err` if `source` aborts, or a rejection with `retry_after` on shutdown.
    pub async fn sleep_unless_aborted(
        &self,
        duration: Micros,
        retry_after: Micros,
        source: &mut impl BodySource,
    ) -> Result<(), ProxyError> {
        tokio::select! {
            biased;
            error = source.wait_for_abort() => Err(error),
            () = tokio::time::sleep(duration.to_std()) => Ok(()),
            () = self.shutdown_token.cancelled() => Err(Rejection::BudgetExhausted { wait: retry_after }.into()),
        }
    }

    /// Pauses the budget of `scope` on all instances until `end`.
    pub async fn pause_until(&self, upstream: &Upstream, scope: Option<&str>, end: UnixMicros) {
        let pause = build_limit_requests(upstream, scope)[0];
        let _ = self.limiter.force_update(pause.limit.build_update(pause.key, 1, end)).await;
    }

    pub async fn read_monthly_status(&self, upstream: &Upstream) -> Option<MonthlyBudgetStatus> {
        let limit = upstream.find_monthly_limit()?;
        let LimitKind::Fixed(period) = &limit.kind else { return None };
        let request =
            *build_limit_requests(upstream, None).iter().find(|request| std::ptr::eq(request.limit, limit))?;
        let decision = self.limiter.read_counters(&[request]).await.ok()?;
        let (start, end) = period.get_counter_bounds(decision.get_timestamp());
        let remaining = limit.get_remaining(&decision.states[0]);
        Some(MonthlyBudgetStatus { quota: limit.get_quota(), remaining, start, end })
    }

    pub async fn read_statuses(&self, upstream: &Upstream) -> Vec<Budget> {
        let mut budgets = Vec::new();
        let unscoped = (upstream.is_managed || !upstream.limits.is_empty()).then_some(None);
        let recent_scopes = self.fair_queues.list_recent_scopes(&upstream.name);
        for scope in unscoped.into_iter().chain(recent_scopes.into_iter().map(Some)) {
            let requests = build_limit_requests(upstream, scope.as_deref());
            let Ok(decision) = self.limiter.read_counters(&requests).await else { break };
            let scoped_end = 1 + upstream.base_limits.len();
            let indexes = if scope.is_some() { 1..scoped_end } else { scoped_end..requests.len() };
            let limits = indexes.map(|index| {
                let limit = requests[index].limit;
                BudgetLimit {
                    name: limit.name.to_string(),
                    description: limit.to_string(),
                    quota: limit.get_quota(),
                    remaining: limit.get_remaining(&decision.states[index]),
                }
            });
            let (shared_key, upstream_key) = (requests[0].key, build_budget_key(upstream.subject, scope.as_deref()));
            let unshared_count =
                if upstream_key == shared_key { 0 } else { self.fair_queues.count_requests(upstream_key) };
            budgets.push(Budget {
                upstream: upstream.name.to_string(),
                paused_until: decision.list_exceeded(&requests[..1]).next().map(|(_, end)| end.to_timestamp()),
                waiting: self.fair_queues.count_requests(shared_key) + unshared_count,
                limits: limits.collect(),
                scope,
            });
        }
        budgets
    }
}
