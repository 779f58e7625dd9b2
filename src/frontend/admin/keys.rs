//! `/api/keys`.

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::audit_log::log_change;
use super::pagination::Pagination;
use super::problem::{ApiResult, Problem};
use super::state::Admin;
use crate::admission::LimitUsage;
use crate::management::{
    ImportOptions, ImportSummary, IssuedKey, KeyDetail, KeyFilter, KeyService, KeyUpdate, KeyView, ManagementError,
    NewKey, Page,
};

/// Overrides the body size limit of the other endpoints.
const MAX_IMPORT_BYTES: usize = 32 << 20;
/// Each key's usage needs a separate read from the store.
const MAX_PAGE_SIZE_WITH_USAGE: usize = 100;

#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Rotation {
    /// How long the previous secret stays valid, such as `24h`. Defaults to 0.
    grace: Option<String>,
}

#[derive(Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ListKeysOptions {
    /// Adds each key's remaining quota, and limits the page size to 100.
    usage: Option<bool>,
}

#[derive(Serialize, ToSchema)]
struct ListedKey {
    #[serde(flatten)]
    key: KeyView,
    /// Present only with `usage=true`, while the store is available.
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Vec<LimitUsage>>,
}

pub(super) fn build_router() -> OpenApiRouter<Admin> {
    let import =
        OpenApiRouter::new().routes(routes!(import_keys)).layer(axum::extract::DefaultBodyLimit::max(MAX_IMPORT_BYTES));
    OpenApiRouter::new()
        .routes(routes!(list_keys, create_key))
        .routes(routes!(show_key, update_key))
        .routes(routes!(rotate_key))
        .routes(routes!(revoke_key))
        .routes(routes!(reset_key))
        .merge(import)
}

/// List keys in order of id, including those in the config file.
#[utoipa::path(get, path = "/api/keys", tag = "keys", params(KeyFilter, ListKeysOptions, Pagination), responses((status = OK, body = Page<ListedKey>), Problem))]
async fn list_keys(
    State(admin): State<Admin>,
    service: KeyService,
    Query(filter): Query<KeyFilter>,
    Query(options): Query<ListKeysOptions>,
    Query(pagination): Query<Pagination>,
) -> ApiResult<Page<ListedKey>> {
    let with_usage = options.usage == Some(true);
    let limit = pagination.get_page_size()?.min(if with_usage { MAX_PAGE_SIZE_WITH_USAGE } else { usize::MAX });
    let Page { items, next } = service.list_keys(&filter, pagination.after.as_deref(), limit).await?;
    // The keys are in memory, so during a store outage they are still listed, without their usage.
    let with_usage = with_usage && admin.store.health.is_up();
    let listed_keys = items.into_iter().map(async |key| {
        let detail = if with_usage { service.get_key_detail(&key.id).await.ok() } else { None };
        ListedKey { key, usage: detail.map(|detail| detail.usage) }
    });
    Ok(Json(Page { items: join_all(listed_keys).await, next }))
}

/// Create a key. Its secret is returned only in this response.
#[utoipa::path(post, path = "/api/keys", tag = "keys", responses((status = CREATED, body = IssuedKey), Problem))]
async fn create_key(
    service: KeyService,
    Json(new_key): Json<NewKey>,
) -> Result<(StatusCode, Json<IssuedKey>), Problem> {
    let issued = service.create_key(new_key).await?;
    log_change("create key", &issued.id);
    Ok((StatusCode::CREATED, Json(issued)))
}

/// Show a key, and its remaining quota under each limit.
#[utoipa::path(get, path = "/api/keys/{id}", tag = "keys", responses((status = OK, body = KeyDetail), Problem))]
async fn show_key(service: KeyService, Path(id): Path<String>) -> ApiResult<KeyDetail> {
    Ok(Json(service.get_key_detail(&id).await?))
}

/// Change a key's plan, account, expiry, note or limits.
#[utoipa::path(patch, path = "/api/keys/{id}", tag = "keys", responses((status = OK, body = KeyView), Problem))]
async fn update_key(service: KeyService, Path(id): Path<String>, Json(update): Json<KeyUpdate>) -> ApiResult<KeyView> {
    Ok(Json(service.update_key(&id, &update).await.inspect(|_| log_change("update key", &id))?))
}

/// Generate a new secret for a key. Its counters are preserved.
#[utoipa::path(post, path = "/api/keys/{id}/rotate", tag = "keys", request_body = Option<Rotation>, responses((status = OK, body = IssuedKey), Problem))]
async fn rotate_key(service: KeyService, Path(id): Path<String>, body: axum::body::Bytes) -> ApiResult<IssuedKey> {
    let rotation = if body.is_empty() { Ok(None) } else { serde_json::from_slice::<Option<Rotation>>(&body) };
    let grace =
        rotation.map_err(|error| Problem::new(StatusCode::BAD_REQUEST, error.to_string()))?.unwrap_or_default().grace;
    Ok(Json(service.rotate_key(&id, grace.as_deref()).await.inspect(|_| log_change("rotate key", &id))?))
}

/// Revoke a key permanently.
#[utoipa::path(post, path = "/api/keys/{id}/revoke", tag = "keys", responses((status = OK, body = KeyView), Problem))]
async fn revoke_key(service: KeyService, Path(id): Path<String>) -> ApiResult<KeyView> {
    Ok(Json(service.revoke_key(&id).await.inspect(|_| log_change("revoke key", &id))?))
}

/// Clear the counters of a key and of its account.
#[utoipa::path(post, path = "/api/keys/{id}/reset", tag = "keys", responses((status = OK, body = KeyView), Problem))]
async fn reset_key(service: KeyService, Path(id): Path<String>) -> ApiResult<KeyView> {
    Ok(Json(service.reset_key(&id).await.inspect(|_| log_change("reset key", &id))?))
}

/// Import keys from CSV in UTF-8, atomically.
#[utoipa::path(post, path = "/api/imports", tag = "keys", params(ImportOptions), request_body(content = String, content_type = "text/csv"), responses((status = OK, body = ImportSummary), Problem))]
async fn import_keys(
    service: KeyService,
    // Pairs, because `Query` cannot collect a repeated parameter into a field.
    Query(parameters): Query<Vec<(String, String)>>,
    text: String,
) -> ApiResult<ImportSummary> {
    let get_values = |expected: &str| {
        parameters.iter().filter(|(name, _)| name == expected).map(|(_, value)| value.clone()).collect()
    };
    let options = ImportOptions { map: get_values("map"), ignore: get_values("ignore") };
    let importer = service.create_importer().await?;
    let validator = importer.clone();
    let validate = move || validator.validate_import(text.trim_start_matches('\u{feff}'), &options, &|_| ());
    let import = tokio::task::spawn_blocking(validate).await.expect("validating an import does not panic");
    let summary = importer.import_keys(import.map_err(ManagementError::from)?, &|_| ()).await?;
    log_change("import keys", &summary.imported.to_string());
    Ok(Json(summary))
}
