//! Presents a downstream session to admission, and runs the checks that depend on a route's backend.

use std::net::IpAddr;
use std::sync::Arc;

use http::{HeaderMap, Method};

use super::session::DownstreamSession;
use super::upstream_request::build_upstream_target;
use super::validation::{Target, validate_request_line};
use crate::admission::{self, ConfigSnapshot, PendingRequest, RequestInfo};
use crate::backend::airtable::Query;
use crate::config::{Config, Route};
use crate::error::{ProxyError, Rejection};
use crate::upstream::BodySource;
use crate::upstream::profile::get_profile;

pub(super) struct PendingProxyRequest<'s, 'a> {
    pub session: &'s mut DownstreamSession<'a>,
    pub client_ip: IpAddr,
    /// The parsed query, once admission has selected an `airtable` route.
    pub table_query: Option<Query>,
}

impl PendingRequest for PendingProxyRequest<'_, '_> {
    fn get_info(&self) -> RequestInfo<'_> {
        self.session.get_request_info(self.client_ip)
    }

    fn set_max_body_size(&mut self, max_size: u64) -> Result<(), ProxyError> {
        self.session.body.set_max_size(max_size)
    }

    fn validate_for_backend(&mut self, snapshot: &Arc<ConfigSnapshot>, route: &Arc<Route>) -> Result<(), ProxyError> {
        let head = self.session.get_head();
        self.table_query = validate_backend_request(route, &head.method, Target::from_head(head))?;
        self.session.apply_route_to_body(snapshot, route)
    }

    fn wait_for_abort(&mut self) -> impl Future<Output = ProxyError> + Send {
        self.session.wait_for_abort()
    }
}

/// Returns the route of a request without headers or a body, or the 400, 404 or 405 that the server responds with.
pub fn resolve_request<'a>(config: &'a Config, method: &Method, target: &str) -> Result<&'a Arc<Route>, Rejection> {
    if target.bytes().any(|byte| byte == b' ' || byte.is_ascii_control()) {
        return Err(Rejection::bad_request("The request's target contains a space or a control character."));
    }
    validate_request_line(method, Target::new(target), target.as_bytes())?;
    admission::resolve_route(config, &RequestInfo::new(method, target, &HeaderMap::new()), |route| {
        validate_backend_request(route, method, Target::new(target)).map(drop)
    })
}

/// Checks the target for an `airtable` or `wrap` route, and returns the parsed query for an `airtable` route.
fn validate_backend_request(route: &Route, method: &Method, target: Target<'_>) -> Result<Option<Query>, Rejection> {
    if let Some(source) = &route.table {
        let query = target.query.unwrap_or_default();
        let query_without_key =
            route.key_query.as_ref().map(|name| admission::remove_query_parameter(query, name).unwrap_or_default());
        return Query::parse(query_without_key.as_deref().unwrap_or(query), &source.fields).map(Some);
    }
    // A `wrap` route only submits records, and some APIs also use POST for reads.
    let build_full_target = || route.upstream.prefix.clone() + &build_upstream_target(route, target.path, None, false);
    if admission::is_wrap_route(route)
        && get_profile(&route.upstream).is_some_and(|profile| profile.is_read(method, &build_full_target()))
    {
        return Err(admission::WRAP_METHOD_NOT_ALLOWED);
    }
    Ok(None)
}
