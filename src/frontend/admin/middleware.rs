//! The admin API's middleware: authentication, query validation and security headers.

use std::sync::Arc;

use axum::extract::{MatchedPath, Request, State};
use axum::http::header::{
    AUTHORIZATION, CACHE_CONTROL, CONTENT_SECURITY_POLICY, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;
use utoipa::openapi::path::ParameterIn;
use utoipa::openapi::{OpenApi, RefOr};

use super::problem::Problem;
use super::state::Admin;
use crate::config::Digest;

/// Forbids cross-origin resources, inline scripts and styles, and framing.
const DASHBOARD_CSP: &str =
    "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// Responds with 401 unless the request has the admin token. CSRF is impossible, because a browser sends a cross-origin
/// `Authorization` header only if CORS allows it, and this port never does.
pub(super) async fn require_admin_token(State(admin): State<Admin>, request: Request, next: Next) -> Response {
    let actual = request
        .headers()
        .get(AUTHORIZATION)
        .and_then(|value| crate::admission::parse_bearer_token(value.as_bytes()))
        .map(Digest::compute);
    let expected = admin.shared.snapshot.load().config.admin.as_ref().map(|admin| admin.token.digest());
    match actual.zip(expected) {
        Some((actual, expected)) if actual.0.ct_eq(&expected.0).into() => next.run(request).await,
        _ => Problem::new(
            StatusCode::UNAUTHORIZED,
            "the admin token is missing or incorrect; send it as `Authorization: Bearer TOKEN`",
        )
        .into_response(),
    }
}

/// Responds with 400 to a query parameter that `document` does not list. If it were ignored, a misspelled filter would
/// return every customer's usage, and `grace` in the query instead of the body would invalidate a secret immediately.
pub(super) async fn reject_unknown_parameters(
    State(document): State<Arc<OpenApi>>,
    matched_path: MatchedPath,
    request: Request,
    next: Next,
) -> Response {
    let Some(known_names) = list_query_parameters(&document, matched_path.as_str(), request.method()) else {
        return next.run(request).await;
    };
    let unknown_name = url::form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes())
        .map(|(name, _)| name.into_owned())
        .find(|name| !known_names.contains(&name.as_str()));
    let Some(name) = unknown_name else { return next.run(request).await };
    let allowed = if known_names.is_empty() { "none".into() } else { known_names.join(", ") };
    let detail = format!("the query parameter `{}` is unknown; this endpoint accepts {allowed}", name.escape_debug());
    Problem::new(StatusCode::BAD_REQUEST, detail).into_response()
}

/// Runs the handler of an unsafe method in its own task. Otherwise it is cancelled when the client disconnects, which
/// could leave a change applied but not logged.
pub(super) async fn run_mutation_to_completion(request: Request, next: Next) -> Response {
    if request.method().is_safe() {
        return next.run(request).await;
    }
    let build_error = |_| {
        Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "the handler failed, so the change may not have been applied")
            .into_response()
    };
    tokio::spawn(next.run(request)).await.unwrap_or_else(build_error)
}

pub(super) async fn add_security_headers(mut response: Response) -> Response {
    let headers = [
        (CONTENT_SECURITY_POLICY, DASHBOARD_CSP),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// Returns the names of an operation's query parameters, or `None` if `document` has no such operation.
fn list_query_parameters<'a>(document: &'a OpenApi, path_template: &str, method: &Method) -> Option<Vec<&'a str>> {
    let item = document.paths.paths.get(path_template)?;
    let operation = match *method {
        Method::GET | Method::HEAD => &item.get,
        Method::POST => &item.post,
        Method::PATCH => &item.patch,
        Method::DELETE => &item.delete,
        _ => &None,
    };
    let names = operation.as_ref()?.parameters.iter().flatten().filter_map(|parameter| match parameter {
        RefOr::T(parameter) if parameter.parameter_in == ParameterIn::Query => Some(parameter.name.as_str()),
        _ => None,
    });
    Some(names.collect())
}
