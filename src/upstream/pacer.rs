//! The pacing layer: sends an attempt only with a permit from the upstream's budget, and pauses it after a 429.

use std::sync::Arc;

use http::StatusCode;

use super::backoff::{compute_backoff, parse_retry_after};
use super::budget::{Budgets, build_limit_requests};
use super::budget_wait::{WaitTimeout, wait_for_budget};
use super::exchange::Exchange;
use super::pool::{self, Pools};
use super::profile::get_profile;
use super::{AttemptError, BodySource, Response, SendPermit, UpstreamRequest};
use crate::config::Topic;
use crate::error::ProxyError;
use crate::limiter::WaiterLimits;
use crate::ratelimit::{Clock, Micros, format_duration};
use crate::telemetry::{Event, events, metrics};

/// The largest error response that is buffered for inspection or during a retry. A larger one is forwarded immediately.
pub(super) const MAX_BUFFERED_RESPONSE: usize = 1 << 20;

/// Response headers that a client would apply to tollgate's whole origin. A third party's are removed.
const ORIGIN_HEADERS: [&str; 16] = [
    "accept-ch",
    "alt-svc",
    "clear-site-data",
    "critical-ch",
    "expect-ct",
    "nel",
    "origin-agent-cluster",
    "public-key-pins",
    "public-key-pins-report-only",
    "report-to",
    "reporting-endpoints",
    "service-worker-allowed",
    "set-cookie",
    "set-cookie2",
    "set-login",
    "strict-transport-security",
];

pub(super) struct Pacer {
    pub budgets: Budgets,
    pools: Arc<Pools>,
}

impl Pacer {
    pub fn new(budgets: Budgets) -> Self {
        Self { budgets, pools: Pools::start(pool::system_lookup) }
    }

    pub fn get_clock(&self) -> &Clock {
        self.budgets.get_clock()
    }

    /// Waits at most `timeout.remaining` for the budget, and subtracts the time spent from it.
    pub async fn acquire_permit(
        &self,
        request: &UpstreamRequest,
        timeout: &mut WaitTimeout,
        waiter_limits: WaiterLimits<'_>,
        source: &mut impl BodySource,
    ) -> Result<SendPermit, ProxyError> {
        if !request.upstream.is_managed && request.upstream.limits.is_empty() {
            return self.pools.connect(request, waiter_limits.caps.connect_time).await.map(SendPermit::without_budget);
        }
        Box::pin(wait_for_budget(&self.budgets, &self.pools, request, timeout, waiter_limits, source)).await
    }

    pub async fn cancel_permit(&self, permit: SendPermit, request: &UpstreamRequest) {
        let request = permit.updated_request.as_deref().unwrap_or(request);
        if let Some(mut reservation) = permit.reservation {
            let limit_requests = build_limit_requests(&request.upstream, request.find_budget_scope().as_deref());
            self.budgets.cancel_reservation(&limit_requests, &mut reservation, permit.slot).await;
        }
        permit.connection.return_to_pool();
    }

    /// Sends `request` once. A 429 from a managed upstream pauses its budget.
    pub async fn send_attempt(
        &self,
        mut permit: SendPermit,
        request: &UpstreamRequest,
        source: &mut impl BodySource,
        attempt_number: u32,
    ) -> Result<Response, AttemptError> {
        let (pool, updated_request) = (permit.connection.pool.clone(), permit.updated_request.take());
        let request = updated_request.as_deref().unwrap_or(request);
        let mut response =
            Exchange::run(permit, request, source).await.inspect_err(|failure| pool.record_error(failure))?;
        pool.record_response(response.status);
        if request.upstream.is_third_party || get_profile(&request.upstream).is_some() {
            response.headers.remove(&ORIGIN_HEADERS);
        }
        if response.status == StatusCode::TOO_MANY_REQUESTS && request.upstream.is_managed {
            Box::pin(self.pause_after_throttling(request, &mut response, attempt_number, source)).await?;
        }
        Ok(response)
    }

    /// Sleeps for `delay` between two attempts, during which the request counts as a waiter.
    pub async fn delay_attempt(
        &self,
        delay: Micros,
        waiter_limits: WaiterLimits<'_>,
        source: &mut impl BodySource,
    ) -> Result<(), ProxyError> {
        let _waiter_permit =
            (delay > Micros::ZERO).then(|| self.budgets.acquire_waiter_permit(waiter_limits)).transpose()?;
        self.budgets.sleep_unless_aborted(delay, delay, source).await
    }

    /// Pauses the budget on all instances after a 429, and raises the response's `Retry-After` to the pause.
    async fn pause_after_throttling(
        &self,
        request: &UpstreamRequest,
        response: &mut Response,
        attempt_number: u32,
        source: &mut impl BodySource,
    ) -> Result<(), AttemptError> {
        let (upstream, scope, now) = (&request.upstream, request.find_budget_scope(), self.get_clock().now());
        let (profile, retry_after) = (get_profile(upstream), parse_retry_after(&response.headers, now));
        let backoff = compute_backoff(upstream.retry, attempt_number);
        let default_duration = profile.map_or(backoff, |profile| profile.get_default_pause());
        let mut duration = retry_after.unwrap_or(default_duration).max(backoff);
        // The pause starts before the body is read, which may be slow.
        self.budgets.pause_until(upstream, scope.as_deref(), now + duration).await;
        let (mut cause, mut is_quota_exhausted) = ("responded with status 429".to_owned(), false);
        if let Some(profile) = profile
            && response.buffer_decoded_body(MAX_BUFFERED_RESPONSE, source).await.map_err(AttemptError::after_sending)?
            && profile.is_monthly_quota_exhausted(response.body.get_buffered())
        {
            (cause, is_quota_exhausted) = (format!("has reached {}'s monthly cap", profile.get_vendor_name()), true);
            duration = profile.get_monthly_quota_pause();
            self.budgets.pause_until(upstream, scope.as_deref(), now + duration).await;
        }
        if retry_after.is_none_or(|retry_after| retry_after < duration) {
            response.headers.remove(&["retry-after"]);
            response.headers.add_number("Retry-After", duration.ceil_seconds().max(1));
        }
        let name = match profile.zip(scope) {
            Some((profile, scope)) => format!("{} ({} {scope})", upstream.name, profile.get_scope_term()),
            None => upstream.name.to_string(),
        };
        let message = format!("The upstream {name} {cause}, and is paused for {}.", format_duration(duration));
        tracing::warn!(upstream = &*upstream.name, "{message}");
        metrics::UPSTREAM_PAUSES.with_label_values(&[&upstream.name]).inc();
        events::emit(Event::new(Topic::Upstream, format!("pause {} {is_quota_exhausted}", upstream.name), message));
        Ok(())
    }
}
