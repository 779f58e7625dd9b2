//! Selects the request headers that are part of a cache key.

use smallvec::SmallVec;

use crate::config::Digest;
use crate::http::{HeaderBlock, is_one_of, split_list, starts_with_ignore_case};

/// Headers that identify no user, and that differ between a client's requests or that the cache evaluates itself.
const IGNORED_HEADERS: [&str; 24] = [
    "accept-encoding",
    "b3",
    "cache-control",
    "cf-ray",
    "if-modified-since",
    "if-none-match",
    "newrelic",
    "pragma",
    "priority",
    "request-id",
    "sentry-trace",
    "traceparent",
    "tracestate",
    "uber-trace-id",
    "x-amz-cf-id",
    "x-amzn-trace-id",
    "x-cloud-trace-context",
    "x-correlation-id",
    "x-datadog-parent-id",
    "x-datadog-sampling-priority",
    "x-datadog-tags",
    "x-datadog-trace-id",
    "x-request-id",
    "x-request-start",
];

/// Headers from which an upstream builds its public URL.
const PUBLIC_URL_HEADERS: [&str; 6] = [
    "x-forwarded-host",
    "x-forwarded-port",
    "x-forwarded-prefix",
    "x-forwarded-proto",
    "x-forwarded-scheme",
    "x-forwarded-ssl",
];

/// Hashes `key_id` and every forwarded header that could identify a user. The order of different names is ignored.
pub fn hash_user_identity(key_id: Option<&str>, headers: &HeaderBlock) -> Digest {
    let mut included: SmallVec<_, 16> = headers
        .iter()
        .filter(|(name, _)| !is_one_of(name, &IGNORED_HEADERS) && !starts_with_ignore_case(name, "x-b3-"))
        .collect();
    included.sort_by(|(left, _), (right, _)| {
        left.iter().map(u8::to_ascii_lowercase).cmp(right.iter().map(u8::to_ascii_lowercase))
    });
    let mut lines = Vec::with_capacity(headers.as_bytes().len());
    for (name, value) in included {
        lines.extend(name.iter().map(u8::to_ascii_lowercase));
        lines.push(b':');
        if name.eq_ignore_ascii_case(b"baggage") {
            // Sentry's members describe one trace. Any other member can be a user ID.
            let members = split_list(value).filter(|member| !member.starts_with(b"sentry-"));
            lines.extend(members.flat_map(|member| member.iter().chain(b",")));
        } else {
            lines.extend_from_slice(value);
        }
        lines.push(b'\n');
    }
    Digest::compute_from_parts([key_id.unwrap_or_default().as_bytes(), &lines])
}

/// Returns the values of `PUBLIC_URL_HEADERS`, each prefixed with the one-byte index of its name.
pub(super) fn encode_public_url(headers: &HeaderBlock) -> SmallVec<u8, 128> {
    let mut encoded = SmallVec::new();
    for (name, value) in headers.iter() {
        if let Some(index) = PUBLIC_URL_HEADERS.iter().position(|header| name.eq_ignore_ascii_case(header.as_bytes())) {
            encoded.push(index as u8);
            encoded.extend(value);
            encoded.push(b'\n');
        }
    }
    encoded
}
