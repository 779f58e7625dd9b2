//! The public interface of the upstream client.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::budget::Budgets;
use super::budget_wait::WaitTimeout;
use super::pacer::Pacer;
use super::retry::send_with_retries;
use super::{AttemptError, BodySource, Budget, FairQueues, MonthlyBudgetStatus, Response, SendPermit, UpstreamRequest};
use crate::config::Upstream;
use crate::error::ProxyError;
use crate::limiter::{Limiter, WaiterLimits};
use crate::ratelimit::Micros;
use crate::store::Store;

/// One thread's client.
pub struct UpstreamClient {
    pub limiter: Arc<Limiter>,
    pacer: Pacer,
}

impl UpstreamClient {
    /// Creates a client for the current runtime.
    pub fn new(
        limiter: Arc<Limiter>,
        fair_queues: Arc<FairQueues>,
        store: Arc<Store>,
        shutdown_token: CancellationToken,
    ) -> Self {
        Self { pacer: Pacer::new(Budgets::new(limiter.clone(), fair_queues, store, shutdown_token)), limiter }
    }

    /// Waits for the budget, sends `request`, and retries it where that is safe and the upstream's `retry` allows.
    pub fn send(
        &self,
        request: &UpstreamRequest,
        source: &mut impl BodySource,
        waiter_limits: WaiterLimits<'_>,
    ) -> impl Future<Output = Result<Response, AttemptError>> {
        self.send_observed(request, source, waiter_limits, |_| ())
    }

    /// Like [`Self::send`], which returns only one result, but also passes every attempt's result to `observe`.
    pub fn send_observed(
        &self,
        request: &UpstreamRequest,
        source: &mut impl BodySource,
        waiter_limits: WaiterLimits<'_>,
        observe: impl FnMut(&Result<Response, AttemptError>),
    ) -> impl Future<Output = Result<Response, AttemptError>> {
        send_with_retries(&self.pacer, request, source, waiter_limits, observe)
    }

    /// For code that does its own retries. Waits at most `timeout`, and subtracts the time spent from it.
    pub async fn acquire_send_permit(
        &self,
        request: &UpstreamRequest,
        timeout: &mut Micros,
        waiter_limits: WaiterLimits<'_>,
        source: &mut impl BodySource,
    ) -> Result<SendPermit, ProxyError> {
        let mut wait_timeout = WaitTimeout { remaining: *timeout, max_wait: None };
        let result = self.pacer.acquire_permit(request, &mut wait_timeout, waiter_limits, source).await;
        *timeout = wait_timeout.remaining;
        result
    }

    /// Returns the reservation of an unused `permit` to the budget.
    pub async fn cancel_send_permit(&self, permit: SendPermit, request: &UpstreamRequest) {
        self.pacer.cancel_permit(permit, request).await;
    }

    /// Sends `request` once, with a `permit` that has not expired. `attempt_number` starts at 1.
    pub fn send_attempt(
        &self,
        permit: SendPermit,
        request: &UpstreamRequest,
        source: &mut impl BodySource,
        attempt_number: u32,
    ) -> impl Future<Output = Result<Response, AttemptError>> {
        self.pacer.send_attempt(permit, request, source, attempt_number)
    }

    /// Returns `None` if `upstream` has no monthly limit or the store is unavailable.
    pub async fn read_monthly_budget(&self, upstream: &Upstream) -> Option<MonthlyBudgetStatus> {
        self.pacer.budgets.read_monthly_status(upstream).await
    }

    /// Returns the budget of the whole `upstream`, if it has one, and then those of its recent budget scopes.
    pub async fn read_budgets(&self, upstream: &Arc<Upstream>) -> Vec<Budget> {
        self.pacer.budgets.read_statuses(upstream).await
    }
}
