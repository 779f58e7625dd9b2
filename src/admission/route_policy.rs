//! The checks on a request's method and target that depend only on its route.

use std::sync::Arc;

use http::Method;

use super::authentication::DUPLICATE_KEY;
use super::credentials::{SecretLookup, find_secret};
use super::method_override;
use super::request::RequestInfo;
use super::routing::{select_route, validate_trace};
use super::shadow_mode::apply_shadow_mode;
use crate::config::{AuthMode, Config, Route};
use crate::error::Rejection;

pub const WRAP_METHOD_NOT_ALLOWED: Rejection = Rejection::MethodNotAllowed { allow: "POST, PUT, PATCH" };

/// Returns the route of `request`, or the 400, 404 or 405 that `Admission::check` gives it if its key is valid.
///
/// `validate_for_backend` corresponds to `PendingRequest::validate_for_backend`.
pub fn resolve_route<'a>(
    config: &'a Config,
    request: &RequestInfo<'_>,
    validate_for_backend: impl FnOnce(&Route) -> Result<(), Rejection>,
) -> Result<&'a Arc<Route>, Rejection> {
    let (route, _) = select_route(config, request.method, request.path)?;
    validate_trace(route, request.method)?;
    let secret = find_secret(request, &config.auth.header, route.key_query.as_deref());
    if matches!(secret, SecretLookup::Duplicate(_)) && route.auth != AuthMode::None {
        apply_shadow_mode(config, DUPLICATE_KEY, route.upstream.has_credentials())?;
    }
    validate_method(route, request.method)?;
    validate_for_backend(route)?;
    method_override::validate_request(config, route, request)?;
    Ok(route)
}

/// Fails if `route` is an `airtable` or `wrap` route that does not accept `method`.
pub(super) fn validate_method(route: &Route, method: &Method) -> Result<(), Rejection> {
    match *method {
        Method::GET | Method::HEAD if route.table.is_some() => Ok(()),
        _ if route.table.is_some() => Err(Rejection::MethodNotAllowed { allow: "GET, HEAD" }),
        Method::POST | Method::PUT | Method::PATCH => Ok(()),
        // Permission to submit records through a webhook includes neither reading nor deleting them.
        _ if is_wrap_route(route) => Err(WRAP_METHOD_NOT_ALLOWED),
        _ => Ok(()),
    }
}

pub fn is_wrap_route(route: &Route) -> bool {
    route.queue.is_some_and(|queue| queue.wrap)
}
