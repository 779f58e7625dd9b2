//! The admin API's errors, as RFC 9457 problem details.

use std::collections::BTreeMap;

use axum::body::to_bytes;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::openapi::{ContentBuilder, Ref, RefOr, ResponseBuilder};
use utoipa::{IntoResponses, ToSchema};

use crate::management::{ErrorKind, ManagementError};

const MEDIA_TYPE: &str = "application/problem+json";
/// The maximum size of a plain-text error body that is copied into `detail`.
const MAX_DETAIL_BYTES: usize = 64 << 10;

pub(super) type ApiResult<T> = Result<axum::Json<T>, Problem>;

#[derive(Debug, Serialize, ToSchema)]
pub struct Problem {
    r#type: &'static str,
    title: &'static str,
    status: u16,
    detail: String,
}

impl Problem {
    pub fn new(status: StatusCode, detail: impl Into<String>) -> Self {
        Self {
            r#type: "about:blank",
            title: status.canonical_reason().unwrap_or_default(),
            status: status.as_u16(),
            detail: detail.into(),
        }
    }
}

impl From<ManagementError> for Problem {
    fn from(error: ManagementError) -> Self {
        let status = match error.get_kind() {
            ErrorKind::InvalidInput => StatusCode::BAD_REQUEST,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Conflict => StatusCode::CONFLICT,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self::new(status, error.to_string())
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let challenge =
            (status == StatusCode::UNAUTHORIZED).then_some([(WWW_AUTHENTICATE, "Bearer realm=\"tollgate admin\"")]);
        (status, challenge, [(CONTENT_TYPE, MEDIA_TYPE)], axum::Json(self)).into_response()
    }
}

impl IntoResponses for Problem {
    fn responses() -> BTreeMap<String, RefOr<utoipa::openapi::Response>> {
        let problems = [
            ("401", "The token is missing or incorrect."),
            ("4XX", "The request is invalid, or conflicts with the current state."),
            ("503", "The store is unavailable."),
        ];
        let build_content = || ContentBuilder::new().schema(Some(Ref::from_schema_name("Problem"))).build();
        let build_response = |description| {
            ResponseBuilder::new().description(description).content(MEDIA_TYPE, build_content()).build().into()
        };
        problems.into_iter().map(|(status, description)| (status.to_owned(), build_response(description))).collect()
    }
}

/// Converts axum's plain-text 4xx responses, such as the one for a malformed body, to problem details.
pub(super) async fn convert_plain_error(response: Response) -> Response {
    if !response.status().is_client_error()
        || response.headers().get(CONTENT_TYPE).is_some_and(|content_type| content_type == MEDIA_TYPE)
    {
        return response;
    }
    let (mut parts, body) = response.into_parts();
    let text = to_bytes(body, MAX_DETAIL_BYTES).await.unwrap_or_default();
    let detail = if text.is_empty() {
        "this path does not allow the request method".into()
    } else {
        String::from_utf8_lossy(&text)
    };
    parts.headers.remove(CONTENT_LENGTH);
    parts.headers.insert(CONTENT_TYPE, HeaderValue::from_static(MEDIA_TYPE));
    let body = Problem::new(parts.status, detail).into_response().into_body();
    Response::from_parts(parts, body)
}
