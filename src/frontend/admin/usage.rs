//! `/api/usage`, `/api/usage.csv` and `/api/breaches`.

use axum::Json;
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::IntoResponse;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::pagination::Pagination;
use super::problem::{ApiResult, Problem};
use super::state::Admin;
use crate::management::{Page, USAGE_CSV_HEADER, UsageFilter, UsageLine, UsageService, format_usage_csv};
use crate::store::Breach;

#[derive(Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct BreachFilter {
    /// Only the key with this id.
    key: Option<String>,
}

pub(super) fn build_router() -> OpenApiRouter<Admin> {
    OpenApiRouter::new().routes(routes!(list_usage)).routes(routes!(export_usage)).routes(routes!(list_breaches))
}

/// List usage, newest period first.
#[utoipa::path(get, path = "/api/usage", tag = "usage", params(UsageFilter, Pagination), responses((status = OK, body = Page<UsageLine>), Problem))]
async fn list_usage(
    State(service): State<UsageService>,
    Query(filter): Query<UsageFilter>,
    Query(pagination): Query<Pagination>,
) -> ApiResult<Page<UsageLine>> {
    Ok(Json(service.get_usage_page(&filter, pagination.after.as_deref(), pagination.get_page_size()?).await?))
}

/// Export usage as CSV, oldest period first.
#[utoipa::path(get, path = "/api/usage.csv", tag = "usage", params(UsageFilter), responses((status = OK, body = String, content_type = "text/csv"), Problem))]
async fn export_usage(
    State(service): State<UsageService>,
    Query(filter): Query<UsageFilter>,
) -> Result<impl IntoResponse, Problem> {
    // A store error aborts the response, so that a client cannot mistake a truncated export for a complete one.
    let rows = service.stream_usage(filter)?.map_ok(|lines| format_usage_csv(&lines));
    let chunks = stream::iter([Ok(USAGE_CSV_HEADER.to_vec())]).chain(rows);
    let headers =
        [(CONTENT_TYPE, "text/csv; charset=utf-8"), (CONTENT_DISPOSITION, "attachment; filename=\"usage.csv\"")];
    Ok((headers, Body::from_stream(chunks)))
}

/// List which client exceeded which limit, newest first.
#[utoipa::path(get, path = "/api/breaches", tag = "usage", params(BreachFilter, Pagination), responses((status = OK, body = Page<Breach>), Problem))]
async fn list_breaches(
    State(service): State<UsageService>,
    Query(filter): Query<BreachFilter>,
    Query(pagination): Query<Pagination>,
) -> ApiResult<Page<Breach>> {
    Ok(Json(
        service
            .get_breach_page(filter.key.as_deref(), pagination.after.as_deref(), pagination.get_page_size()?)
            .await?,
    ))
}
