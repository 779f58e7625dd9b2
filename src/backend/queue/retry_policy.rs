//! Maps the result of one delivery attempt to the next state of its jobs and the health of the upstream. Pure.

use http::StatusCode;

use crate::error::{ProxyError, UpstreamError};
use crate::http::HeaderBlock;
use crate::ratelimit::{HOUR, Micros, UnixMicros};
use crate::store::JobState;
use crate::upstream::profile::get_profile;
use crate::upstream::{AttemptError, Response, UpstreamRequest, parse_retry_after};

/// An `X-RateLimit-Reset` above this is a Unix timestamp, and otherwise a number of seconds.
const MIN_RESET_TIMESTAMP: f64 = 1e9;
/// Lowercase substrings of a 403 body that reports an exhausted rate limit or quota.
const THROTTLING_MESSAGES: [&str; 7] = [
    "rate limit exceeded",
    "secondary rate limit",
    "ratelimitexceeded",
    "dailylimitexceeded",
    "quotaexceeded",
    "request_limit_exceeded",
    "out of call volume quota",
];

pub(super) enum DeliveryDecision {
    Done,
    /// `failed` or `unknown`, and the reason.
    DeadLetter(JobState, String),
    /// The jobs stay queued, for this reason.
    Retry(String),
    /// One record of the batch is invalid.
    Bisect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum UpstreamHealth {
    /// It accepted or rejected the request on its content.
    Healthy,
    Throttling,
    /// Either the upstream or this job is at fault.
    Failing,
}

pub(super) struct Attempt<'a> {
    pub request: &'a UpstreamRequest,
    /// A response's body is already buffered.
    pub result: &'a Result<Response, AttemptError>,
    /// True if probes show that the upstream is healthy, so that a failure other than throttling is final.
    pub is_final: bool,
    pub is_merged: bool,
    /// True if the job was sent ahead of earlier jobs.
    pub is_probe: bool,
    pub redeliver: bool,
}

impl Attempt<'_> {
    /// Returns `None` if the request was not sent.
    pub fn get_upstream_health(&self) -> Option<UpstreamHealth> {
        match self.result {
            Ok(response) if is_throttling(response) => Some(UpstreamHealth::Throttling),
            Ok(response) if is_upstream_failure(response.status) => Some(UpstreamHealth::Failing),
            Ok(_) => Some(UpstreamHealth::Healthy),
            Err(failure) => failure.maybe_sent.then_some(UpstreamHealth::Failing),
        }
    }

    /// Returns the delay that the response requests, or 0.
    pub fn get_requested_delay(&self, now: UnixMicros) -> Micros {
        let Ok(response) = self.result else { return Micros::ZERO };
        parse_retry_after(&response.headers, now)
            .or_else(|| parse_rate_limit_reset(&response.headers, now))
            .unwrap_or(Micros::ZERO)
    }

    pub fn decide(&self) -> DeliveryDecision {
        let response = match self.result {
            Ok(response) => response,
            Err(failure) => return self.decide_without_response(failure),
        };
        let status = response.status;
        // The `Display` of a status without a reason phrase, such as 529, is "529 <unknown status code>".
        let status_text = status.canonical_reason().map_or_else(|| status.as_str().to_owned(), |_| status.to_string());
        let reason = format!("The upstream responded with {status_text}.");
        let may_be_applied = (status.is_server_error() || status == StatusCode::FOUND)
            && !get_profile(&self.request.upstream)
                .is_some_and(|profile| profile.is_unapplied_error(response.body.get_buffered()));
        match status {
            _ if status.is_success() || status == StatusCode::SEE_OTHER => DeliveryDecision::Done,
            _ if is_throttling(response) => DeliveryDecision::Retry(reason),
            _ if may_be_applied && !self.redeliver && !self.request.is_idempotent() => DeliveryDecision::DeadLetter(
                JobState::Unknown,
                format!("The upstream responded with {status_text}, and may have applied the write."),
            ),
            _ if is_upstream_failure(status) => self.retry_unless_final(JobState::Failed, reason),
            // The rejection may be caused by the reordering, so the job is retried in its original position.
            _ if self.is_probe => DeliveryDecision::Retry(reason),
            _ if self.is_merged && status.is_client_error() => DeliveryDecision::Bisect,
            _ => DeliveryDecision::DeadLetter(JobState::Failed, reason),
        }
    }

    fn decide_without_response(&self, failure: &AttemptError) -> DeliveryDecision {
        if !failure.maybe_sent {
            return DeliveryDecision::DeadLetter(
                JobState::Failed,
                "The stored job is not a valid upstream request.".into(),
            );
        }
        let cause = if failure.error == ProxyError::Upstream(UpstreamError::Timeout) {
            "timed out"
        } else {
            "closed the connection"
        };
        let reason = format!("The upstream {cause}, and may have applied the write.");
        if self.redeliver || (failure.stale_connection && self.request.is_idempotent()) {
            self.retry_unless_final(JobState::Unknown, reason)
        } else {
            DeliveryDecision::DeadLetter(JobState::Unknown, reason)
        }
    }

    fn retry_unless_final(&self, state: JobState, reason: String) -> DeliveryDecision {
        if self.is_final { DeliveryDecision::DeadLetter(state, reason) } else { DeliveryDecision::Retry(reason) }
    }
}

fn is_upstream_failure(status: StatusCode) -> bool {
    status.is_server_error() || matches!(status, StatusCode::UNAUTHORIZED | StatusCode::REQUEST_TIMEOUT)
}

/// GitHub, Google, Salesforce and Azure throttle with a 403, which only its headers or body distinguish from a denial.
fn is_throttling(response: &Response) -> bool {
    let has_throttling_message = || {
        let body = String::from_utf8_lossy(response.body.get_buffered()).to_ascii_lowercase();
        THROTTLING_MESSAGES.iter().any(|text| body.contains(text))
    };
    match response.status {
        StatusCode::TOO_MANY_REQUESTS => true,
        StatusCode::FORBIDDEN => {
            response.headers.get("retry-after").is_some()
                || is_quota_exhausted(&response.headers)
                || has_throttling_message()
        }
        _ => false,
    }
}

fn is_quota_exhausted(headers: &HeaderBlock) -> bool {
    let has_zero_remaining = |item: &[u8]| item.split(|byte| *byte == b';').any(|part| part.trim_ascii() == b"r=0");
    ["x-ratelimit-remaining", "ratelimit-remaining"].iter().any(|name| headers.get(name) == Some(b"0"))
        || headers.list_items("ratelimit").any(has_zero_remaining)
}

/// Returns the time until `X-RateLimit-Reset`, at most an hour, if the quota is exhausted.
fn parse_rate_limit_reset(headers: &HeaderBlock, now: UnixMicros) -> Option<Micros> {
    let value = headers.get("x-ratelimit-reset").filter(|_| is_quota_exhausted(headers))?;
    let seconds: f64 = str::from_utf8(value).ok()?.parse().ok()?;
    let origin = if seconds > MIN_RESET_TIMESTAMP { now } else { UnixMicros::EPOCH };
    Some(Micros::from_secs_f64(seconds).saturating_sub(origin.since_epoch()).clamp(Micros::ZERO, HOUR))
}
