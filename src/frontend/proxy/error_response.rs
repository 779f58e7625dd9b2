//! Converts a `ProxyError` into an HTTP response. No other module does.

use std::borrow::Cow;
use std::cell::RefCell;
use std::sync::Arc;

use bytes::Bytes;
use http::StatusCode;
use serde::Serialize;

use crate::config::{Config, Route};
use crate::error::{DownstreamError, ProxyError, Rejection, Resource, UpstreamError};
use crate::http::HeaderBlock;
use crate::ratelimit::{Micros, SECOND};
use crate::upstream::Response;
use crate::upstream::profile::get_profile;

const QUOTA_EXCEEDED: &str = "https://iana.org/assignments/http-problem-types#quota-exceeded";
/// nginx's status for a client that has disconnected. It appears only in the access log.
const CLIENT_CLOSED_REQUEST: u16 = 499;

/// An RFC 9457 problem details object.
#[derive(Serialize)]
struct ProblemDetails<'a> {
    r#type: &'static str,
    title: &'static str,
    status: u16,
    detail: &'a str,
    /// The same as `detail`, under the name that many clients read.
    message: &'a str,
    #[serde(rename = "violated-policies", skip_serializing_if = "<[_]>::is_empty")]
    policies: &'a [Arc<str>],
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<VendorError<'a>>,
}

#[derive(Serialize)]
struct VendorError<'a> {
    r#type: &'static str,
    message: &'a str,
}

/// Builds the response for `error`. It includes a vendor's `error` object if the upstream of `route` has a profile, or,
/// without a route, if any upstream has one.
pub(super) fn build_for_route(error: &ProxyError, config: &Config, route: Option<&Arc<Route>>) -> Response {
    let profile = match route {
        Some(route) => get_profile(&route.upstream),
        None => config.upstreams.iter().find_map(|upstream| get_profile(upstream)),
    };
    build_response(error, profile.map(|profile| profile.get_error_type(get_status(error))))
}

/// Serializes the whole HTTP/1.1 response for a request that could not be parsed, and so has no session.
pub(super) fn serialize_response(error: &ProxyError) -> Vec<u8> {
    let response = build_response(error, None);
    let body = response.body.get_buffered();
    let head = format!("HTTP/1.1 {}\r\nConnection: close\r\nContent-Length: {}\r\n", response.status, body.len());
    [head.as_bytes(), response.headers.as_bytes(), b"\r\n", body].concat()
}

/// Returns the status and the `detail` of the response for `rejection`.
pub fn describe_rejection(rejection: &Rejection) -> String {
    let allowed_methods = match rejection {
        Rejection::MethodNotAllowed { allow } => format!(" Allowed methods: {allow}."),
        _ => String::new(),
    };
    format!("{}: {}{allowed_methods}", get_rejection_status(rejection).as_u16(), get_rejection_detail(rejection))
}

pub(super) fn get_status(error: &ProxyError) -> StatusCode {
    match error {
        ProxyError::Rejected(rejection) => get_rejection_status(rejection),
        ProxyError::Downstream(DownstreamError::Timeout) => StatusCode::REQUEST_TIMEOUT,
        ProxyError::Downstream(DownstreamError::Disconnected) => {
            StatusCode::from_u16(CLIENT_CLOSED_REQUEST).unwrap_or(StatusCode::BAD_REQUEST)
        }
        ProxyError::Upstream(UpstreamError::Unreachable | UpstreamError::InvalidResponse(_)) => StatusCode::BAD_GATEWAY,
        ProxyError::Upstream(UpstreamError::Timeout) => StatusCode::GATEWAY_TIMEOUT,
    }
}

pub(super) fn get_rejection_status(rejection: &Rejection) -> StatusCode {
    match rejection {
        Rejection::BadRequest(_) => StatusCode::BAD_REQUEST,
        Rejection::MissingKey | Rejection::InvalidKey => StatusCode::UNAUTHORIZED,
        Rejection::Banned { .. } | Rejection::Forbidden(_) => StatusCode::FORBIDDEN,
        Rejection::NoRoute | Rejection::JobNotFound => StatusCode::NOT_FOUND,
        Rejection::MethodNotAllowed { .. } => StatusCode::METHOD_NOT_ALLOWED,
        Rejection::BodyTooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
        Rejection::IdempotencyConflict => StatusCode::UNPROCESSABLE_ENTITY,
        Rejection::Limited { .. }
        | Rejection::BudgetExhausted { .. }
        | Rejection::CapacityExceeded(Resource::Waiters) => StatusCode::TOO_MANY_REQUESTS,
        Rejection::HeadersTooLarge => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
        Rejection::CapacityExceeded(_)
        | Rejection::StoreUnavailable
        | Rejection::KeysLoading
        | Rejection::QueueUnavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
    }
}

fn get_detail(error: &ProxyError) -> Cow<'_, str> {
    Cow::Borrowed(match error {
        ProxyError::Rejected(rejection) => return get_rejection_detail(rejection),
        ProxyError::Downstream(DownstreamError::Timeout) => "The request was sent too slowly.",
        ProxyError::Downstream(DownstreamError::Disconnected) => "The client disconnected.",
        ProxyError::Upstream(UpstreamError::Unreachable) => "The upstream cannot be reached.",
        ProxyError::Upstream(UpstreamError::InvalidResponse(reason)) => reason,
        ProxyError::Upstream(UpstreamError::Timeout) => "The upstream did not respond within its timeout.",
    })
}

fn get_rejection_detail(rejection: &Rejection) -> Cow<'_, str> {
    Cow::Borrowed(match rejection {
        Rejection::BadRequest(reason) => reason,
        Rejection::Limited { message, .. } => message,
        Rejection::Forbidden(reason) | Rejection::QueueUnavailable(reason) => reason,
        Rejection::BodyTooLarge { max } => return format!("The request's body is larger than {max} bytes.").into(),
        Rejection::NoRoute => "No route matches this method and path.",
        Rejection::JobNotFound => "This key has no such job, or the job has expired.",
        Rejection::MethodNotAllowed { .. } => "This method is not allowed for this path.",
        Rejection::MissingKey => "This request needs an API key.",
        Rejection::InvalidKey => "The API key is unknown, expired or revoked.",
        Rejection::Banned { .. } => "You are banned.",
        Rejection::BudgetExhausted { .. } => "This request cannot be sent within the upstream's rate limits in time.",
        Rejection::IdempotencyConflict => "This Idempotency-Key was used for a different request.",
        Rejection::HeadersTooLarge => "The request's headers are too large or too many.",
        Rejection::CapacityExceeded(Resource::Addresses) => "Too many clients without a key are being tracked.",
        Rejection::CapacityExceeded(Resource::Waiters) => "Too many requests are already waiting.",
        Rejection::CapacityExceeded(Resource::HeldBodies) => "The buffer for request bodies is full.",
        Rejection::CapacityExceeded(Resource::Jobs) => "The queue is full.",
        Rejection::StoreUnavailable => "Requests cannot be counted because the store is unavailable.",
        Rejection::KeysLoading => "The API key cannot be checked until the stored keys are loaded.",
    })
}

/// Clients repeat a request after its `Retry-After`, so no error that can follow an applied write has one.
fn get_retry_after(rejection: &Rejection) -> Option<Micros> {
    match rejection {
        Rejection::Limited { wait, .. } | Rejection::BudgetExhausted { wait } => Some(*wait),
        Rejection::Banned { wait } => *wait,
        Rejection::CapacityExceeded(Resource::Addresses | Resource::Jobs) | Rejection::QueueUnavailable(_) => {
            Some(5 * SECOND)
        }
        Rejection::CapacityExceeded(_) | Rejection::StoreUnavailable | Rejection::KeysLoading => Some(SECOND),
        _ => None,
    }
}

fn build_response(error: &ProxyError, vendor_error_type: Option<&'static str>) -> Response {
    let mut headers = HeaderBlock::with_capacity(512)
        .with("Content-Type", "application/problem+json")
        .with("Cache-Control", "no-store");
    if let ProxyError::Rejected(rejection) = error {
        if let Some(delay) = get_retry_after(rejection) {
            headers.add_number("Retry-After", delay.ceil_seconds().max(1));
        }
        match rejection {
            Rejection::MissingKey => headers.add("WWW-Authenticate", "Bearer realm=\"api\""),
            Rejection::InvalidKey => headers.add("WWW-Authenticate", "Bearer realm=\"api\", error=\"invalid_token\""),
            Rejection::MethodNotAllowed { allow } => headers.add("Allow", allow),
            _ => {}
        }
    }
    Response::from_bytes(get_status(error), headers, get_body(error, vendor_error_type))
}

/// Under overload the same rejection repeats, so each thread caches the last body that it rendered.
fn get_body(error: &ProxyError, vendor_error_type: Option<&'static str>) -> Bytes {
    thread_local! {
        static LAST_BODY: RefCell<Option<(ProxyError, Option<&'static str>, Bytes)>> = const { RefCell::new(None) };
    }
    LAST_BODY.with_borrow_mut(|cached| match cached {
        Some((cached_error, cached_type, body))
            if *cached_type == vendor_error_type && has_same_body(cached_error, error) =>
        {
            body.clone()
        }
        _ => cached.insert((error.clone(), vendor_error_type, render_body(error, vendor_error_type))).2.clone(),
    })
}

/// Ignores the `wait` of a `Limited` rejection, which appears only in a header.
fn has_same_body(left: &ProxyError, right: &ProxyError) -> bool {
    match (left, right) {
        (
            ProxyError::Rejected(Rejection::Limited { policies: left_policies, message: left_message, .. }),
            ProxyError::Rejected(Rejection::Limited { policies, message, .. }),
        ) => left_policies == policies && left_message == message,
        _ => left == right,
    }
}

fn render_body(error: &ProxyError, vendor_error_type: Option<&'static str>) -> Bytes {
    let (status, detail) = (get_status(error), get_detail(error));
    let policies =
        if let ProxyError::Rejected(Rejection::Limited { policies, .. }) = error { &policies[..] } else { &[] };
    let problem = ProblemDetails {
        r#type: if policies.is_empty() { "about:blank" } else { QUOTA_EXCEEDED },
        title: status.canonical_reason().unwrap_or_default(),
        status: status.as_u16(),
        detail: &detail,
        message: &detail,
        policies,
        error: vendor_error_type.map(|r#type| VendorError { r#type, message: &detail }),
    };
    serde_json::to_vec(&problem).unwrap_or_default().into()
}
