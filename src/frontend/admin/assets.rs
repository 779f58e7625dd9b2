//! Serves the dashboard's static files, which are embedded in the binary.

use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode, Uri};
use axum::response::IntoResponse;
use rust_embed::Embed;

use super::problem::Problem;

/// `types.js` is excluded because it contains only JSDoc types, and no page loads it.
#[derive(Embed)]
#[folder = "src/frontend/admin/dashboard"]
#[include = "*.{html,css,js,svg}"]
#[exclude = "types.js"]
struct DashboardAssets;

pub(super) async fn serve_asset(method: Method, uri: Uri) -> Result<impl IntoResponse, Problem> {
    let path = Some(uri.path().trim_start_matches('/')).filter(|path| !path.is_empty()).unwrap_or("index.html");
    let Some(file) = DashboardAssets::get(path).filter(|_| matches!(method, Method::GET | Method::HEAD)) else {
        let detail = format!("no endpoint matches {method} {}; see /api/openapi.json", uri.path());
        return Err(Problem::new(StatusCode::NOT_FOUND, detail));
    };
    let content_type = match path.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Ok(([(CONTENT_TYPE, content_type)], file.data))
}
