//! `/api/status`, `/api/traffic`, `/api/upstreams` and `/api/reload`.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::audit_log::log_change;
use super::problem::{ApiResult, Problem};
use super::state::Admin;
use crate::management::{ManagementError, PlanView, RouteView};
use crate::reporting::usage::TrafficReport;
use crate::upstream::Budget;

#[derive(Serialize, ToSchema)]
struct Status {
    version: &'static str,
    /// `embedded` or `redis`.
    store: &'static str,
    store_up: bool,
    /// The number of instances that are connected to the store.
    instances: u32,
    /// Whether shadow mode is on, in which rejections are recorded but not enforced.
    shadow: bool,
    /// The error of the last reload, or null if it succeeded.
    reload_error: Option<String>,
    keys: usize,
    /// The size of this instance's response cache.
    cache_bytes: u64,
    plans: Vec<PlanView>,
    routes: Vec<RouteView>,
}

#[derive(Serialize, ToSchema)]
struct UpstreamView {
    name: String,
    host: String,
    /// Whether a 429 response pauses requests to this upstream, and failed requests are retried.
    managed: bool,
    /// The upstream's budget, followed by those of its recently used Airtable bases.
    budgets: Vec<Budget>,
}

#[derive(Serialize, ToSchema)]
struct Reloaded {
    /// Changed settings that take effect only after a restart.
    needs_restart: Vec<&'static str>,
}

pub(super) fn build_router() -> OpenApiRouter<Admin> {
    OpenApiRouter::new()
        .routes(routes!(get_status))
        .routes(routes!(get_traffic))
        .routes(routes!(list_upstreams))
        .routes(routes!(reload_config))
}

/// Show this instance's health and config.
#[utoipa::path(get, path = "/api/status", operation_id = "status", tag = "status", responses((status = OK, body = Status), Problem))]
async fn get_status(State(admin): State<Admin>) -> Json<Status> {
    let (snapshot, store) = (admin.shared.snapshot.load(), &admin.store);
    Json(Status {
        version: env!("CARGO_PKG_VERSION"),
        store: if store.is_shared() { "redis" } else { "embedded" },
        store_up: store.health.is_up(),
        instances: store.health.get_instance_count().saturating_sub(store.health.get_silent_count()),
        shadow: snapshot.config.server.shadow,
        reload_error: admin.reloader.get_last_error(),
        keys: snapshot.keys.count_keys(),
        cache_bytes: admin.shared.cache.get_size(),
        plans: snapshot.config.list_plans().into_iter().map(PlanView::from).collect(),
        routes: snapshot.config.routes.iter().map(|route| RouteView::from(&**route)).collect(),
    })
}

/// Show the last 15 minutes of traffic over all instances, with the busiest and the most limited keys.
#[utoipa::path(get, path = "/api/traffic", operation_id = "traffic", tag = "status", responses((status = OK, body = TrafficReport), Problem))]
async fn get_traffic(State(admin): State<Admin>) -> ApiResult<TrafficReport> {
    let store = &admin.store;
    let report_bodies = store.records.list_reports().await.map_err(ManagementError::from)?;
    let reports: Vec<_> = report_bodies.iter().filter_map(|report| serde_json::from_str(report).ok()).collect();
    Ok(Json(TrafficReport::merge(&reports, store.clock.now())))
}

/// Show each upstream's budgets and pauses.
#[utoipa::path(get, path = "/api/upstreams", operation_id = "upstreams", tag = "status", responses((status = OK, body = Vec<UpstreamView>), Problem))]
async fn list_upstreams(State(admin): State<Admin>) -> Json<Vec<UpstreamView>> {
    let mut views = Vec::new();
    for upstream in &admin.shared.snapshot.load_full().config.upstreams {
        let (name, host, budgets) =
            (upstream.name.to_string(), upstream.authority.clone(), admin.client.read_budgets(upstream).await);
        views.push(UpstreamView { name, host, managed: upstream.is_managed, budgets });
    }
    Json(views)
}

/// Reload this instance's config file. If the file is invalid, the previous config stays active.
#[utoipa::path(post, path = "/api/reload", operation_id = "reload", tag = "status", responses((status = OK, body = Reloaded), Problem))]
async fn reload_config(State(admin): State<Admin>) -> ApiResult<Reloaded> {
    let needs_restart = admin
        .reloader
        .reload()
        .await
        .map_err(|error| Problem::new(StatusCode::UNPROCESSABLE_ENTITY, error.to_string()))?;
    log_change("reload", "config");
    Ok(Json(Reloaded { needs_restart }))
}
