//! The HTTP layer: timestamps and logs each request, and adds Airtable's headers to each response.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::header::{self, HeaderName};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use flate2::Compression;
use flate2::write::GzEncoder;
use rand::RngExt;
use rand::rngs::StdRng;
use serde_json::Value;
use tokio::time::sleep;

use super::api::Request;
use super::error::Error;
use super::{LoggedRequest, Shared};

const MAX_URL_LENGTH: usize = 16_000;
const MAX_BODY_SIZE: usize = 16 << 20;

const RESPONSE_HEADERS: [(HeaderName, &str); 5] = [
    (header::CONTENT_TYPE, "application/json; charset=utf-8"),
    (header::SET_COOKIE, "brw=brwStandIn; path=/; httponly"),
    (header::STRICT_TRANSPORT_SECURITY, "max-age=31536000"),
    (header::ACCESS_CONTROL_ALLOW_ORIGIN, "*"),
    (header::VARY, "Accept-Encoding"),
];

const PREFLIGHT_HEADERS: [(HeaderName, &str); 2] = [
    (header::ACCESS_CONTROL_ALLOW_METHODS, "DELETE,GET,OPTIONS,PATCH,POST,PUT"),
    (
        header::ACCESS_CONTROL_ALLOW_HEADERS,
        "authorization,content-type,x-airtable-application-id,x-airtable-user-agent,x-api-version",
    ),
];

/// Simulated network conditions.
#[derive(Default)]
pub struct Network {
    pub jitter: Option<(Duration, StdRng)>,
    pub latency: Duration,
    pub always_gzip: bool,
}

pub fn build_router(shared: Arc<Shared>) -> Router {
    Router::new().fallback(handle).layer(DefaultBodyLimit::max(MAX_BODY_SIZE)).with_state(shared)
}

async fn handle(
    State(shared): State<Arc<Shared>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    if method == Method::OPTIONS {
        return (RESPONSE_HEADERS, PREFLIGHT_HEADERS).into_response();
    }
    // A task of its own, because a request that has arrived takes effect even if its client disconnects.
    tokio::spawn(serve(shared, method, uri, headers, body)).await.expect("the mock does not panic")
}

async fn serve(shared: Arc<Shared>, method: Method, uri: Uri, headers: HeaderMap, body: Bytes) -> Response {
    let (jitter, latency, always_gzip) = {
        let mut network = shared.network.lock();
        let jitter = network.jitter.as_mut();
        let jitter = jitter.map(|(max_delay, random)| max_delay.mul_f64(random.random()));
        (jitter, network.latency, network.always_gzip)
    };
    if let Some(jitter) = jitter {
        sleep(jitter).await;
    }

    let received_at = Instant::now();
    let request = Request::new(&method, &uri, &headers, &body);
    let admitted = if uri.to_string().len() > MAX_URL_LENGTH {
        Err(Error::url_too_long())
    } else {
        let token = get_header_text(&headers, header::AUTHORIZATION).strip_prefix("Bearer ");
        shared.limits.lock().admit(token, request.base(), received_at)
    };
    let gzip = always_gzip || get_header_text(&headers, header::ACCEPT_ENCODING).contains("gzip");

    // Runs on a blocking thread, so that this thread can timestamp the next request without delay.
    let work = tokio::task::spawn_blocking(move || {
        let result = admitted.and_then(|user| shared.workspace.lock().handle_request(&request, &user));
        let (status, json) = match result {
            Ok(json) => (StatusCode::OK, json),
            Err(error) => (error.status, error.body),
        };
        shared.requests.lock().push(LoggedRequest {
            received_at,
            method,
            path: uri.path().to_owned(),
            query: uri.query().unwrap_or_default().to_owned(),
            headers,
            body,
            status: status.as_u16(),
        });
        render_response(status, &json, gzip)
    });
    let response = work.await.expect("the mock does not panic");
    if !latency.is_zero() {
        sleep(latency).await;
    }
    response
}

fn render_response(status: StatusCode, json: &Value, gzip: bool) -> Response {
    let body = json.to_string().into_bytes();
    if !gzip {
        return (status, RESPONSE_HEADERS, body).into_response();
    }
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    let body = encoder.write_all(&body).and_then(|()| encoder.finish()).expect("writing to memory succeeds");
    let encoding = [(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"))];
    (status, RESPONSE_HEADERS, encoding, body).into_response()
}

fn get_header_text(headers: &HeaderMap, name: HeaderName) -> &str {
    let value = headers.get(name).and_then(|value| value.to_str().ok());
    value.unwrap_or_default()
}
