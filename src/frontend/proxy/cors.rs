//! Cross-origin requests. With `[cors]`, tollgate decides which origins are allowed. Otherwise the upstream does.

use http::header::{ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_REQUEST_METHOD, ORIGIN};
use http::{HeaderValue, Method, StatusCode};
use pingora_http::RequestHeader;

use crate::admission::{ORIGIN_NOT_ALLOWED, RequestKind, is_enforcing};
use crate::config::{Config, Cors, Digest};
use crate::error::Rejection;
use crate::http::HeaderBlock;
use crate::upstream::{Body, Response};

const ALLOW_ORIGIN: &str = "Access-Control-Allow-Origin";
const ALLOW_CREDENTIALS: &str = "Access-Control-Allow-Credentials";
const EXPOSE_HEADERS: &str = "Access-Control-Expose-Headers";
/// The response headers that a page's script may read.
const EXPOSED_HEADERS: &str = "RateLimit, RateLimit-Policy, X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset, Retry-After, Location, Cache-Status, Age, X-Request-Id";
const MAX_KNOWN_ORIGINS: usize = 1024;

/// The origins that an upstream's responses have allowed, and whether with credentials. Without `[cors]`, these
/// origins may also read the responses that tollgate generates.
pub(super) struct KnownOrigins(quick_cache::sync::Cache<Digest, bool>);

impl Default for KnownOrigins {
    fn default() -> Self {
        Self(quick_cache::sync::Cache::new(MAX_KNOWN_ORIGINS))
    }
}

impl KnownOrigins {
    fn insert(&self, origin: &HeaderValue, allows_credentials: bool) {
        self.0.insert(Digest::compute(origin.as_bytes()), allows_credentials);
    }

    /// Returns whether `origin` may send credentials, or `None` if it is unknown.
    fn get(&self, origin: &HeaderValue) -> Option<bool> {
        self.0.get(&Digest::compute(origin.as_bytes()))
    }
}

pub(super) fn is_preflight(head: &RequestHeader) -> bool {
    head.method == Method::OPTIONS
        && head.headers.contains_key(ORIGIN)
        && head.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
}

/// Fails for a built-in path and an origin that is not allowed, since no upstream can respond to that request.
pub(super) fn classify_preflight(
    config: &Config,
    known_origins: &KnownOrigins,
    head: &RequestHeader,
    is_builtin_path: bool,
) -> Result<RequestKind, Rejection> {
    let is_origin_allowed = head.headers.get(ORIGIN).is_some_and(|origin| match &config.cors {
        Some(cors) => is_origin_listed(cors, origin),
        None => is_builtin_path && known_origins.get(origin).is_some(),
    });
    if is_builtin_path && !is_origin_allowed {
        return Err(ORIGIN_NOT_ALLOWED);
    }
    Ok(RequestKind::Preflight { is_origin_allowed })
}

/// Allows the method and the headers that the preflight request `head` names.
pub(super) fn build_preflight_response(head: &RequestHeader) -> Response {
    let mut headers = HeaderBlock::default()
        .with("Access-Control-Max-Age", "7200")
        .with("Vary", "Access-Control-Request-Method, Access-Control-Request-Headers");
    for (request_header, response_header) in [
        (ACCESS_CONTROL_REQUEST_METHOD, "Access-Control-Allow-Methods"),
        (ACCESS_CONTROL_REQUEST_HEADERS, "Access-Control-Allow-Headers"),
    ] {
        head.headers.get_all(request_header).iter().for_each(|value| headers.add(response_header, value));
    }
    Response { status: StatusCode::NO_CONTENT, headers, length: None, body: Body::default() }
}

fn is_origin_listed(cors: &Cors, origin: &HeaderValue) -> bool {
    cors.origins.iter().any(|allowed| allowed == "*" || allowed.as_bytes() == origin.as_bytes())
}

/// Lets an allowed origin read the response and its rate-limit headers. `is_local_response` means that tollgate
/// generated the response without a backend.
pub(super) fn add_response_headers(
    config: &Config,
    known_origins: &KnownOrigins,
    head: &RequestHeader,
    is_local_response: bool,
    headers: &mut HeaderBlock,
) {
    let origin = head.headers.get(ORIGIN);
    if let Some(cors) = &config.cors {
        // In shadow mode, the upstream still decides about the origins that are not listed.
        if is_enforcing(config) || origin.is_some_and(|origin| is_origin_listed(cors, origin)) {
            headers.remove(&[ALLOW_ORIGIN, ALLOW_CREDENTIALS]);
        }
        headers.add("Vary", "Origin");
    }
    let Some(origin) = origin else { return };
    // `None` if tollgate does not allow the origin itself.
    let allows_credentials = match (&config.cors, headers.get(ALLOW_ORIGIN)) {
        (Some(cors), _) => is_origin_listed(cors, origin).then_some(cors.credentials),
        (None, Some(allowed)) => {
            if allowed == b"*" || allowed == origin.as_bytes() {
                known_origins.insert(origin, allowed != b"*" && headers.get(ALLOW_CREDENTIALS) == Some(b"true"));
                headers.add(EXPOSE_HEADERS, EXPOSED_HEADERS);
            }
            None
        }
        (None, None) if is_local_response => known_origins.get(origin),
        // An upstream that omits the header has decided not to allow the origin.
        (None, None) => None,
    };
    if let Some(allows_credentials) = allows_credentials {
        headers.add(ALLOW_ORIGIN, origin);
        headers.add(EXPOSE_HEADERS, EXPOSED_HEADERS);
        if allows_credentials {
            headers.add(ALLOW_CREDENTIALS, "true");
        }
    }
}
