//! The retry layer: repeats an attempt if the request is idempotent or the upstream did not process it.

use http::StatusCode;

use super::backoff::{compute_backoff, parse_retry_after};
use super::budget_wait::WaitTimeout;
use super::pacer::{MAX_BUFFERED_RESPONSE, Pacer};
use super::{AttemptError, BodySource, Response, UpstreamRequest};
use crate::error::{ProxyError, UpstreamError};
use crate::limiter::WaiterLimits;
use crate::ratelimit::{Clock, MILLISECOND, Micros};
use crate::telemetry::metrics;

/// The delay before each retry after a stale pooled connection. These retries do not count as attempts.
const STALE_CONNECTION_DELAYS: [Micros; 3] = [MILLISECOND, Micros::from_millis(10), Micros::from_millis(100)];

/// Sends `request` until an attempt needs no retry, or `retry.attempts` or `max_wait` is exhausted.
pub(super) async fn send_with_retries(
    pacer: &Pacer,
    request: &UpstreamRequest,
    source: &mut impl BodySource,
    waiter_limits: WaiterLimits<'_>,
    mut observe: impl FnMut(&Result<Response, AttemptError>),
) -> Result<Response, AttemptError> {
    let upstream = &request.upstream;
    let mut timeout = WaitTimeout { remaining: upstream.max_wait, max_wait: Some(upstream.max_wait) };
    let (mut attempt_number, mut stale_retry_count, mut maybe_sent, mut last_response) = (1, 0, false, None);
    loop {
        let mut result = match pacer.acquire_permit(request, &mut timeout, waiter_limits, source).await {
            Ok(permit) => pacer.send_attempt(permit, request, source, attempt_number).await,
            Err(error @ ProxyError::Upstream(UpstreamError::Unreachable)) => Err(error.into()),
            Err(error) => return build_final_result(last_response, error, maybe_sent),
        };
        observe(&result);
        maybe_sent |= result.as_ref().map_or_else(|failure| failure.maybe_sent, |_| true);
        if let Err(failure) = &result {
            // An earlier 429 would tell the client that it may retry a write that may have been applied.
            last_response = last_response.filter(|_| !failure.maybe_sent || request.is_read());
            if failure.stale_connection
                && request.is_idempotent()
                && let Some(&delay) = STALE_CONNECTION_DELAYS.get(stale_retry_count)
                && source.rewind()
            {
                stale_retry_count += 1;
                Box::pin(tokio::time::sleep(delay.to_std())).await;
                continue;
            }
        }
        let delay = compute_retry_delay(request, &result, attempt_number, pacer.get_clock())
            .filter(|delay| *delay <= timeout.remaining);
        if let (Ok(response), Some(_)) = (&mut result, delay) {
            match Box::pin(response.body.buffer(MAX_BUFFERED_RESPONSE, source)).await {
                Ok(true) => {}
                Ok(false) => return result,
                Err(error) if is_upstream_failure(&error) => result = Err(AttemptError::after_sending(error)),
                Err(error) => return Err(AttemptError::after_sending(error)),
            }
        }
        let Some(delay) = delay.filter(|_| source.rewind()) else {
            return result.or_else(|failure| build_final_result(last_response, failure.error, maybe_sent));
        };
        last_response = result.ok().or(last_response);
        if let Err(error) = Box::pin(pacer.delay_attempt(delay, waiter_limits, source)).await {
            return build_final_result(last_response, error, maybe_sent);
        }
        timeout.remaining -= delay;
        attempt_number += 1;
        metrics::UPSTREAM_RETRIES.with_label_values(&[&upstream.name]).inc();
    }
}

/// Returns the delay before the next attempt, or `None` if `request` must not be retried.
fn compute_retry_delay(
    request: &UpstreamRequest,
    result: &Result<Response, AttemptError>,
    attempt_number: u32,
    clock: &Clock,
) -> Option<Micros> {
    let upstream = &request.upstream;
    if !upstream.is_managed || attempt_number >= upstream.retry.attempts {
        return None;
    }
    let backoff = compute_backoff(upstream.retry, attempt_number);
    match result {
        // The budget's pause delays the next attempt.
        Ok(response) if response.status == StatusCode::TOO_MANY_REQUESTS => Some(Micros::ZERO),
        Ok(response) if is_transient(response.status) && request.is_idempotent() => {
            Some(parse_retry_after(&response.headers, clock.now()).map_or(backoff, |delay| delay.max(backoff)))
        }
        Ok(_) => None,
        Err(AttemptError { error, maybe_sent, .. }) => {
            (is_upstream_failure(error) && (!maybe_sent || request.is_idempotent())).then_some(backoff)
        }
    }
}

fn is_transient(status: StatusCode) -> bool {
    matches!(status.as_u16(), 502..=504)
}

fn is_upstream_failure(error: &ProxyError) -> bool {
    matches!(
        error,
        ProxyError::Upstream(UpstreamError::Unreachable | UpstreamError::InvalidResponse(_) | UpstreamError::Timeout)
    )
}

/// Returns `last_response`, or `error` if there is none or the client caused `error`.
fn build_final_result(
    last_response: Option<Response>,
    error: ProxyError,
    maybe_sent: bool,
) -> Result<Response, AttemptError> {
    last_response.filter(|_| !error.is_client_failure()).ok_or(AttemptError { maybe_sent, ..error.into() })
}
