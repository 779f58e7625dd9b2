//! Builds the `RateLimit`, `RateLimit-Policy` and `X-RateLimit-*` response headers.

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::shadow_mode::is_enforcing;
use crate::config::Config;
use crate::http::HeaderBlock;
use crate::limiter::{Decision, LimitRequest, LimitStatus};

/// Returns `None` in shadow mode, or if `requests` has only shadow limits and concurrency limits, which are not
/// advertised.
pub fn build_headers(config: &Config, requests: &[LimitRequest<'_>], decision: &Decision) -> Option<HeaderBlock> {
    if !is_enforcing(config) {
        return None;
    }
    let is_advertised = |status: &LimitStatus<'_>| !status.limit.is_shadow && !status.limit.is_concurrency();
    let statuses: SmallVec<_, 4> = decision.list_statuses(requests).filter(is_advertised).collect();
    let most_restrictive = statuses.iter().min_by_key(|status| (status.remaining, Reverse(status.resets_at)))?;
    let (mut headers, now) = (HeaderBlock::with_capacity(256), decision.get_timestamp());
    headers.add_with("RateLimit-Policy", |line| {
        write_list(line, &statuses, |status| {
            [("\";q=", status.limit.get_quota()), (";w=", status.limit.get_advertised_window(now).ceil_seconds())]
        });
    });
    headers.add_with("RateLimit", |line| {
        write_list(line, &statuses, |status| {
            [("\";r=", status.remaining), (";t=", (status.resets_at - now).ceil_seconds())]
        });
    });
    headers.add_number("X-RateLimit-Limit", most_restrictive.limit.get_quota());
    headers.add_number("X-RateLimit-Remaining", most_restrictive.remaining);
    headers.add_number("X-RateLimit-Reset", most_restrictive.resets_at.since_epoch().ceil_seconds());
    Some(headers)
}

/// Writes an RFC 9651 list of quoted limit names. The config allows no name that would need escaping.
///
/// `get_parameters` returns each parameter as a prefix and a value. The first prefix closes the quoted name.
fn write_list(
    line: &mut Vec<u8>,
    statuses: &[LimitStatus<'_>],
    get_parameters: impl Fn(&LimitStatus<'_>) -> [(&'static str, u64); 2],
) {
    for (index, status) in statuses.iter().enumerate() {
        line.extend_from_slice(if index == 0 { b"\"" } else { b", \"" });
        line.extend_from_slice(status.limit.name.as_bytes());
        for (prefix, value) in get_parameters(status) {
            line.extend_from_slice(prefix.as_bytes());
            line.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
        }
    }
}
