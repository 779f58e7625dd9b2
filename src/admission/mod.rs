//! Decides whether a request is served: routing, authentication, bans, route policy and limits.
//!
//! [`Admission::check`] is the entry point. It sees a request only as a [`RequestInfo`], and uses no socket.

mod authentication;
mod authorization;
pub mod bans;
mod check;
mod credentials;
pub mod keys;
mod limit_check;
mod limit_requests;
mod limit_usage;
pub mod method_override;
mod permit;
pub mod rate_limit_headers;
mod request;
mod revocation;
mod route_policy;
mod routing;
mod shadow_mode;
mod snapshot;
#[cfg(test)]
mod tests;
mod verdict;

pub use self::authentication::Principal;
pub use self::authorization::{ORIGIN_NOT_ALLOWED, authorize_route};
pub use self::check::Admission;
pub use self::credentials::{CredentialLocation, parse_bearer_token, remove_query_parameter};
pub use self::limit_check::{WaitState, record_violation};
pub use self::limit_requests::{Subject, add_route_requests, build_plan_requests, list_counter_set_keys};
pub use self::limit_usage::{LimitUsage, build_subject_requests, read_limit_usage};
pub use self::permit::{BackendOutcome, Destination, Permit};
pub use self::request::{PendingRequest, RequestInfo, RequestKind};
pub use self::revocation::{AccessChecker, AccessMonitor};
pub use self::route_policy::{WRAP_METHOD_NOT_ALLOWED, is_wrap_route, resolve_route};
pub use self::routing::UNSUPPORTED_METHOD;
pub use self::shadow_mode::is_enforcing;
pub use self::snapshot::ConfigSnapshot;
pub use self::verdict::{AdmissionReport, Verdict};
