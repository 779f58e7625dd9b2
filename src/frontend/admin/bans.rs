//! `/api/bans`.

use axum::Json;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::audit_log::log_change;
use super::pagination::Pagination;
use super::problem::{ApiResult, Problem};
use super::state::Admin;
use crate::management::{BanService, BanView, NewBan, Page};

pub(super) fn build_router() -> OpenApiRouter<Admin> {
    OpenApiRouter::new().routes(routes!(list_bans, add_ban)).routes(routes!(remove_ban))
}

/// List the active bans, newest first.
#[utoipa::path(get, path = "/api/bans", tag = "bans", params(Pagination), responses((status = OK, body = Page<BanView>), Problem))]
async fn list_bans(service: BanService, Query(pagination): Query<Pagination>) -> ApiResult<Page<BanView>> {
    Ok(Json(service.get_ban_page(pagination.after.as_deref(), pagination.get_page_size()?)?))
}

/// Ban a key, an IP address or a CIDR range.
#[utoipa::path(post, path = "/api/bans", tag = "bans", responses((status = CREATED, body = BanView), Problem))]
async fn add_ban(service: BanService, Json(new_ban): Json<NewBan>) -> Result<(StatusCode, Json<BanView>), Problem> {
    Ok((StatusCode::CREATED, Json(service.add_ban(new_ban).await.inspect(|ban| log_change("add ban", &ban.target))?)))
}

/// Remove a ban. `target` has the same format as when adding it, with the slash of a CIDR range percent-encoded.
#[utoipa::path(delete, path = "/api/bans/{target}", tag = "bans", responses((status = OK, body = BanView), Problem))]
async fn remove_ban(service: BanService, Path(target): Path<String>) -> ApiResult<BanView> {
    Ok(Json(service.remove_ban(&target).await.inspect(|ban| log_change("remove ban", &ban.target))?))
}
