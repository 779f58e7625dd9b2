//! The frames of a message body, and the fields that a trailer section may contain.

use bytes::Bytes;

use super::headers::{HeaderBlock, is_hop_by_hop, is_one_of, is_rate_limit_header, starts_with_ignore_case};
use super::override_names::is_override_header;

/// A body is any number of `Data` frames, followed by at most one `Trailers` frame. No frame is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    Data(Bytes),
    /// Contains only fields that `is_allowed_trailer` accepts.
    Trailers(HeaderBlock),
}

const FORBIDDEN_NAMES: &[&str] = &[
    // Framing and content format
    "content-encoding",
    "content-length",
    "content-range",
    "content-type",
    // Routing
    "host",
    "location",
    "max-forwards",
    "x-original-url",
    "x-rewrite-url",
    // Credentials
    "authorization",
    "cookie",
    "persistent-auth",
    "set-cookie",
    "set-cookie2",
    "www-authenticate",
    // Identity
    "forwarded",
    "origin",
    "x-real-ip",
    "x-request-id",
    // Request modifiers and response control data
    "age",
    "cache-control",
    "cache-status",
    "date",
    "expect",
    "expires",
    "pragma",
    "range",
    "retry-after",
    "vary",
];
const FORBIDDEN_PREFIXES: &[&str] = &["access-control-", "if-", "x-forwarded-", "x-tollgate-"];

/// Returns false for a field that is only valid in the header section (RFC 9110 §6.5.1).
///
/// Some recipients merge trailers into the headers, where such a field would bypass the checks on the headers.
pub(super) fn is_allowed_trailer(name: &[u8]) -> bool {
    // CGI-style servers read `_` as `-`.
    let name: Vec<u8> = name.iter().map(|&byte| if byte == b'_' { b'-' } else { byte }).collect();
    !(is_hop_by_hop(&name)
        || is_override_header(&name)
        || is_rate_limit_header(&name)
        || is_one_of(&name, FORBIDDEN_NAMES)
        || FORBIDDEN_PREFIXES.iter().any(|prefix| starts_with_ignore_case(&name, prefix)))
}
