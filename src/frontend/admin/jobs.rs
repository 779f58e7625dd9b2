//! `/api/queues` and `/api/jobs`.

use axum::Json;
use axum::extract::{Path, Query, State};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::audit_log::log_change;
use super::pagination::Pagination;
use super::problem::{ApiResult, Problem};
use super::state::Admin;
use crate::management::{JobDetail, JobFilter, JobService, JobView, Page, QueueView};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct RetryOptions {
    /// Retry the job even if it overwrites a newer job's write. Without it, such a retry gets 409.
    force: Option<bool>,
}

pub(super) fn build_router() -> OpenApiRouter<Admin> {
    OpenApiRouter::new()
        .routes(routes!(list_queues))
        .routes(routes!(list_jobs))
        .routes(routes!(show_job, drop_job))
        .routes(routes!(retry_job))
}

/// List every queue with its depth.
#[utoipa::path(get, path = "/api/queues", tag = "jobs", responses((status = OK, body = Vec<QueueView>), Problem))]
async fn list_queues(State(service): State<JobService>) -> ApiResult<Vec<QueueView>> {
    Ok(Json(service.list_queues().await?))
}

/// List jobs in order of arrival.
#[utoipa::path(get, path = "/api/jobs", tag = "jobs", params(JobFilter, Pagination), responses((status = OK, body = Page<JobView>), Problem))]
async fn list_jobs(
    State(service): State<JobService>,
    Query(filter): Query<JobFilter>,
    Query(pagination): Query<Pagination>,
) -> ApiResult<Page<JobView>> {
    Ok(Json(service.list_jobs(&filter, pagination.after.as_deref(), pagination.get_page_size()?).await?))
}

/// Show a job with its body and the upstream's response.
#[utoipa::path(get, path = "/api/jobs/{id}", tag = "jobs", responses((status = OK, body = JobDetail), Problem))]
async fn show_job(State(service): State<JobService>, Path(id): Path<String>) -> ApiResult<JobDetail> {
    Ok(Json(service.get_job_detail(&id).await?))
}

/// Remove a job that is not being sent.
#[utoipa::path(delete, path = "/api/jobs/{id}", tag = "jobs", responses((status = OK, body = JobView), Problem))]
async fn drop_job(State(service): State<JobService>, Path(id): Path<String>) -> ApiResult<JobView> {
    Ok(Json(service.drop_job(&id).await.inspect(|_| log_change("drop job", &id))?))
}

/// Requeue a failed or unknown job.
#[utoipa::path(post, path = "/api/jobs/{id}/retry", tag = "jobs", params(("id" = String, Path), RetryOptions), responses((status = OK, body = JobView), Problem))]
async fn retry_job(
    State(service): State<JobService>,
    Path(id): Path<String>,
    Query(options): Query<RetryOptions>,
) -> ApiResult<JobView> {
    let force = options.force.unwrap_or(false);
    let mut jobs = service.retry_jobs(std::slice::from_ref(&id), force).await?;
    log_change(if force { "force retry job" } else { "retry job" }, &id);
    Ok(Json(jobs.remove(0)))
}
