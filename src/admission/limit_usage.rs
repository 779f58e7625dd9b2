//! Reads a subject's remaining quota without consuming any.

use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;
use utoipa::ToSchema;

use super::limit_requests::{LimitRequests, Subject, add_route_requests, build_plan_requests};
use crate::config::{AuthMode, Config, Plan, Route};
use crate::error::Rejection;
use crate::limiter::{LimitRequest, Limiter};
use crate::ratelimit::{Limit, LimitScope, SECOND, UnixMicros};

/// The maximum number of limits in one read from the store.
const READ_BATCH_SIZE: usize = 64;

#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = LimitUse)]
pub struct LimitUsage {
    pub name: String,
    /// The rate as text, such as `10/minute`.
    pub description: String,
    pub limit: u64,
    pub remaining: u64,
    /// The window in seconds.
    pub window: u64,
    /// When more quota next becomes available.
    #[schema(value_type = String, format = DateTime)]
    pub reset: Timestamp,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    #[schema(required = false)]
    pub shadow: bool,
}

/// Returns requests for the plan's `limits`, and for the per-key and per-account limits of each route that allows `plan`.
pub fn build_subject_requests<'a>(
    config: &'a Config,
    plan: Option<&Plan>,
    limits: &'a [Limit],
    subject: Subject<'_>,
) -> LimitRequests<'a> {
    let mut requests = build_plan_requests(limits, subject, 1);
    let is_allowed =
        |route: &&Arc<Route>| route.auth != AuthMode::None && route.allows_plan(plan.map(|plan| &*plan.name));
    for route in config.routes.iter().filter(is_allowed) {
        let _ = add_route_requests(&mut requests, route, subject, &http::HeaderMap::new());
    }
    requests.retain(|request| matches!(request.limit.scope, LimitScope::Account | LimitScope::Key));
    requests
}

pub async fn read_limit_usage(limiter: &Limiter, requests: &[LimitRequest<'_>]) -> Result<Vec<LimitUsage>, Rejection> {
    let mut usages = Vec::new();
    for batch in requests.chunks(READ_BATCH_SIZE) {
        let decision = limiter.read_counters(batch).await?;
        usages.extend(decision.list_statuses(batch).map(|status| LimitUsage {
            name: status.limit.name.to_string(),
            description: status.limit.to_string(),
            limit: status.limit.get_quota(),
            remaining: status.remaining,
            window: status.limit.get_advertised_window(decision.get_timestamp()).ceil_seconds(),
            reset: status.resets_at.max(UnixMicros::EPOCH).round_up(SECOND).to_timestamp(),
            shadow: status.limit.is_shadow,
        }));
    }
    Ok(usages)
}
