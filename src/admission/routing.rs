//! Selects the route for a method and a path.

use std::sync::Arc;

use http::Method;

use super::shadow_mode::{ShadowRejection, apply_shadow_mode};
use crate::config::{Config, Route};
use crate::error::Rejection;
use crate::http::router::RouteMatch;

/// For `CONNECT`, and for a `TRACE` that is not forwarded.
pub const UNSUPPORTED_METHOD: Rejection =
    Rejection::MethodNotAllowed { allow: "GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS" };

/// Returns the matching route. If there is none, returns `config.shadow_route` with the rejection that it replaces.
pub(super) fn select_route<'a>(
    config: &'a Config,
    method: &Method,
    path: &str,
) -> Result<(&'a Arc<Route>, Option<ShadowRejection>), Rejection> {
    let rejection = match config.route_table.select(method, path) {
        RouteMatch::Route(index) => return Ok((&config.routes[index], None)),
        RouteMatch::None => Rejection::NoRoute,
        RouteMatch::Ambiguous => Rejection::bad_request(
            "The path is ambiguous: servers normalize it in different ways. Use the route's letter case, with no dot segments or needless escapes.",
        ),
    };
    let Some(route) = &config.shadow_route else { return Err(rejection) };
    Ok((route, Some(apply_shadow_mode(config, rejection, route.upstream.has_credentials())?)))
}

/// The response to a TRACE contains the request, and with it the upstream's credential.
pub(super) fn validate_trace(route: &Route, method: &Method) -> Result<(), Rejection> {
    if method == Method::TRACE && route.upstream.has_credentials() { Err(UNSUPPORTED_METHOD) } else { Ok(()) }
}
