//! Airtable's errors, in the three shapes that it gives them.

use axum::http::StatusCode;
use serde_json::{Value, json};

#[derive(Debug)]
pub struct Error {
    pub status: StatusCode,
    pub body: Value,
}

impl Error {
    pub fn unauthenticated() -> Self {
        Self::typed(StatusCode::UNAUTHORIZED, "AUTHENTICATION_REQUIRED", "Authentication required")
    }

    /// Airtable returns the same error for a missing and for a forbidden base, table or record.
    pub fn missing() -> Self {
        Self::typed(
            StatusCode::FORBIDDEN,
            "INVALID_PERMISSIONS_OR_MODEL_NOT_FOUND",
            "Invalid permissions, or the requested model was not found.",
        )
    }

    pub fn no_such_endpoint() -> Self {
        Self::bare(StatusCode::NOT_FOUND, "NOT_FOUND")
    }

    pub fn url_too_long() -> Self {
        Self::bare(StatusCode::URI_TOO_LONG, "URL_TOO_LONG")
    }

    pub fn invalid(kind: &str, message: &str) -> Self {
        Self::typed(StatusCode::UNPROCESSABLE_ENTITY, kind, message)
    }

    pub fn invalid_request(message: &str) -> Self {
        Self::invalid("INVALID_REQUEST_UNKNOWN", message)
    }

    pub fn rate_limit() -> Self {
        Self::too_many_requests("RATE_LIMIT_REACHED", "Rate limit exceeded. Please try again later")
    }

    pub fn billing_limit() -> Self {
        Self::too_many_requests("PUBLIC_API_BILLING_LIMIT_EXCEEDED", "API billing plan limit exceeded for this month.")
    }

    pub fn unavailable() -> Self {
        Self::bare(StatusCode::SERVICE_UNAVAILABLE, "SERVICE_UNAVAILABLE")
    }

    fn typed(status: StatusCode, kind: &str, message: &str) -> Self {
        let body = json!({ "error": { "type": kind, "message": message } });
        Self { status, body }
    }

    fn bare(status: StatusCode, code: &str) -> Self {
        let body = json!({ "error": code });
        Self { status, body }
    }

    fn too_many_requests(code: &str, message: &str) -> Self {
        Self {
            status: StatusCode::TOO_MANY_REQUESTS,
            body: json!({ "errors": [{ "error": code, "message": message }] }),
        }
    }
}
