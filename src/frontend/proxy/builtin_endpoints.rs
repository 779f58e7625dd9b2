//! The endpoints below `/_tollgate`, where a client reads its limits and its jobs without being charged.

use http::{Method, StatusCode};
use serde_json::json;

use super::context::RequestContext;
use crate::admission::{self, Principal, RequestKind, rate_limit_headers};
use crate::backend::queue::build_client_view;
use crate::error::Rejection;
use crate::upstream::Response;

const PREFIX: &str = "/_tollgate";
const MAX_JOB_ID_LENGTH: usize = 64;

/// Returns the part of `path` after `/_tollgate` without trailing slashes, or `None` if `path` is not below it.
pub fn strip_prefix(path: &str) -> Option<&str> {
    let suffix = path.strip_prefix(PREFIX).filter(|suffix| suffix.is_empty() || suffix.starts_with('/'))?;
    Some(suffix.trim_end_matches('/'))
}

/// `builtin_path` is the result of [`strip_prefix`].
pub(super) fn classify_request(method: &Method, builtin_path: &str) -> Result<RequestKind, Rejection> {
    let kind = match builtin_path {
        "/usage" => RequestKind::Usage,
        _ if parse_job_id(builtin_path).is_some() => RequestKind::Job,
        _ => return Err(Rejection::NoRoute),
    };
    match *method {
        Method::GET | Method::HEAD => Ok(kind),
        _ => Err(Rejection::MethodNotAllowed { allow: "GET, HEAD" }),
    }
}

fn parse_job_id(builtin_path: &str) -> Option<&str> {
    builtin_path.strip_prefix("/jobs/").filter(|id| id.len() <= MAX_JOB_ID_LENGTH)
}

pub(super) async fn get_usage(context: &RequestContext<'_>, principal: &Principal<'_>) -> Result<Response, Rejection> {
    let (config, limiter, plan_limits) =
        (&context.snapshot.config, &context.worker.limiter, principal.get_plan_limits());
    let mut requests = admission::build_subject_requests(config, principal.plan, &plan_limits, principal.get_subject());
    requests.retain(|request| !request.limit.is_shadow);
    let plan_requests = &requests[..requests.partition_point(|request| request.key.is_plan_scope())];
    let headers =
        rate_limit_headers::build_headers(config, plan_requests, &limiter.read_counters(plan_requests).await?);
    let usage = json!({
        "key": principal.get_key_id(),
        "account": principal.key.as_ref().map(|key| &key.record.account),
        "plan": principal.plan.map(|plan| &plan.name),
        "limits": admission::read_limit_usage(limiter, &requests).await?,
    });
    let mut response = Response::from_json(StatusCode::OK, &usage);
    if let Some(headers) = headers {
        response.headers.extend(&headers);
    }
    Ok(response)
}

/// A job of another key gets the same response as a job that does not exist.
pub(super) async fn get_job(
    context: &RequestContext<'_>,
    principal: &Principal<'_>,
    path: &str,
) -> Result<Response, Rejection> {
    const UNAVAILABLE: Rejection = Rejection::QueueUnavailable("Jobs cannot be read because the store is unavailable.");
    let (store, key_id) = (&context.worker.shared.store, principal.get_key_id());
    let job_id = strip_prefix(path).and_then(parse_job_id).ok_or(Rejection::NoRoute)?;
    if !store.health.is_up() && store.is_shared() {
        return Err(UNAVAILABLE);
    }
    let job = store.jobs.get_job(job_id).await.map_err(|_| UNAVAILABLE)?;
    match job.filter(|job| job.request.key.is_none() || job.request.key.as_ref() == key_id) {
        Some(job) => Ok(Response::from_json(StatusCode::OK, &build_client_view(&job))),
        None if key_id.is_none() => Err(Rejection::MissingKey),
        None => Err(Rejection::JobNotFound),
    }
}
