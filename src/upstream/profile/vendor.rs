//! The interface between generic proxy code and one vendor's API.

use http::{Method, StatusCode};

use crate::ratelimit::{Limit, Micros};

/// A vendor's budget scope, read methods and throttling signals.
///
/// `target` is the request's path and query, and `body` is a response body without content encoding.
///
/// Every upstream with a profile is treated as a third-party API whose writes tollgate classifies: method overrides are
/// rejected, a `wrap` route forwards no query, and a write invalidates the cached responses of its budget scope.
pub trait UpstreamProfile: Sync {
    /// Returns the vendor's name, for log and alert messages.
    fn get_vendor_name(&self) -> &'static str;

    /// Returns the vendor's term for a budget scope, for log and alert messages.
    fn get_scope_term(&self) -> &'static str;

    /// Returns the budget scope of `target`: the part of the API that has a separate budget and pause.
    fn find_budget_scope(&self, target: &str) -> Option<String>;

    /// Whether the vendor counts `limit` across all upstreams that have the same origin.
    fn is_shared_by_origin(&self, limit: &Limit) -> bool;

    /// Whether a request with an unsafe method only reads.
    fn is_read(&self, method: &Method, target: &str) -> bool;

    /// Returns the pause after a 429 response that has no `Retry-After`.
    fn get_default_pause(&self) -> Micros;

    /// Whether a 429 response reports that the monthly quota is exhausted.
    fn is_monthly_quota_exhausted(&self, body: &[u8]) -> bool;

    /// Returns the pause after a 429 response that reports an exhausted monthly quota.
    fn get_monthly_quota_pause(&self) -> Micros;

    /// Whether a 5xx response states that the request was not applied.
    fn is_unapplied_error(&self, body: &[u8]) -> bool;

    /// Returns the restrictions that the body's contents put on caching the response.
    fn get_cache_policy(&self, body: &[u8]) -> CachePolicy;

    /// Returns the `error.type` that the vendor's clients expect in an error response with this status.
    fn get_error_type(&self, status: StatusCode) -> &'static str;
}

/// The restrictions that a response body puts on caching. The default has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CachePolicy {
    /// The body contains a value that expires at an unknown time, such as a pagination cursor.
    pub no_store: bool,
    /// The body contains a value that expires this long after the request, such as a signed URL.
    pub max_age: Option<Micros>,
}
