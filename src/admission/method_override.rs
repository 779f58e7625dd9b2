//! Method overrides: headers and parameters that make an upstream treat a request as if it had another method.
//!
//! tollgate cannot know whether an upstream applies one, so it forwards an override only if both methods are
//! handled alike.

use std::borrow::Cow;

use http::Method;
use percent_encoding::percent_decode;

use super::request::RequestInfo;
use super::routing::{select_route, validate_trace};
use super::shadow_mode::{ShadowRejection, apply_shadow_mode};
use crate::config::{Config, Route};
use crate::error::Rejection;
use crate::http::{HeaderBlock, MAX_OVERRIDE_LENGTH, is_override_header, is_override_parameter};

/// Some servers also split a query at `;`.
const QUERY_SEPARATORS: [char; 2] = ['&', ';'];

fn find_in_query(query: Option<&str>) -> impl Iterator<Item = Cow<'_, [u8]>> {
    // Every spelling of the name has one of these bytes, and most queries have none.
    let query =
        query.filter(|query| memchr::memchr3(b'_', b'.', b'%', query.as_bytes()).is_some() || query.contains('$'));
    let pairs =
        query.into_iter().flat_map(|query| query.split(QUERY_SEPARATORS)).filter_map(|pair| pair.split_once('='));
    pairs
        .filter(|(name, _)| is_override_parameter(name.as_bytes()))
        .map(|(_, value)| percent_decode(value.as_bytes()).into())
}

/// Removes the override headers from `headers`, and the override parameters from the query of `target`.
pub fn remove_overrides(headers: &mut HeaderBlock, target: &mut String) {
    headers.retain(|name| !is_override_header(name));
    if let Some((path, query)) = target.split_once('?') {
        let pairs: Vec<_> = query.split('&').filter(|pair| find_in_query(Some(pair)).next().is_none()).collect();
        *target = if pairs.is_empty() { path.to_owned() } else { format!("{path}?{}", pairs.join("&")) };
    }
}

/// Checks the overrides in the headers and the query of `request`.
pub(super) fn validate_request(
    config: &Config,
    route: &Route,
    request: &RequestInfo<'_>,
) -> Result<Option<ShadowRejection>, Rejection> {
    if !request.may_have_override_header && request.query.is_none() {
        return Ok(None);
    }
    let headers = request.may_have_override_header.then_some(request.headers).into_iter().flatten();
    let header_values =
        headers.filter(|(name, _)| is_override_header(name.as_ref())).map(|(_, value)| value.as_bytes().into());
    validate_values(config, route, request.method, request.path, header_values.chain(find_in_query(request.query)))
}

/// Checks the override `values` of a request for which `method` and `path` selected `route`.
pub fn validate_values(
    config: &Config,
    route: &Route,
    method: &Method,
    path: &str,
    values: impl Iterator<Item = impl AsRef<[u8]>>,
) -> Result<Option<ShadowRejection>, Rejection> {
    let mut shadow_rejection = None;
    for value in values {
        if value.as_ref().len() > MAX_OVERRIDE_LENGTH {
            return Err(Rejection::bad_request(format!(
                "A method override is longer than {MAX_OVERRIDE_LENGTH} bytes."
            )));
        }
        // Servers differ in how they trim a value and which item of a list they use, so every token is checked.
        let text = String::from_utf8_lossy(value.as_ref()).to_uppercase();
        let tokens = text.split(|character: char| !character.is_ascii_alphanumeric() && !"-_".contains(character));
        for override_method in tokens.filter_map(|token| token.parse::<Method>().ok()).filter(|parsed| parsed != method)
        {
            shadow_rejection = validate_method(config, route, method, path, &override_method)?.or(shadow_rejection);
        }
    }
    Ok(shadow_rejection)
}

fn validate_method(
    config: &Config,
    route: &Route,
    method: &Method,
    path: &str,
    override_method: &Method,
) -> Result<Option<ShadowRejection>, Rejection> {
    let upstream = &route.upstream;
    let rejection = Rejection::bad_request(format!(
        "This route does not accept the method override from {method} to {override_method}. \
         Send the request with the method {override_method}."
    ));
    let affects_cache =
        method.is_safe() && (route.cache.is_some() || (upstream.is_cached && !override_method.is_safe()));
    let affects_queue = route.queue.is_some();
    // The preset distinguishes reads from writes, and merges writes, by method.
    if affects_cache || affects_queue || upstream.preset.is_some() {
        return Err(rejection);
    }
    let selects_same_route =
        select_route(config, override_method, path).is_ok_and(|(selected, _)| selected.index == route.index);
    let is_supported = override_method != Method::CONNECT && validate_trace(route, override_method).is_ok();
    let affects_retries = upstream.is_managed && method.is_idempotent() && !override_method.is_idempotent();
    if selects_same_route && is_supported && !affects_retries {
        return Ok(None);
    }
    apply_shadow_mode(config, rejection, upstream.has_credentials()).map(Some)
}
