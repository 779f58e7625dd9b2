//! Human-readable descriptions of plans and routes, for `check`, `explain` and the dashboard.

use serde::Serialize;
use utoipa::ToSchema;

use crate::backend::airtable::describe_max_requests;
use crate::config::{AuthMode, CachePolicy, Plan, QueuePolicy, Route};
use crate::ratelimit::{Limit, Micros, format_duration};

#[derive(Debug, Serialize, ToSchema)]
pub struct PlanView {
    pub name: String,
    pub limits: Vec<String>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct RouteView {
    pub name: String,
    pub path: String,
    pub exact: bool,
    /// Empty if the route accepts every method.
    pub methods: Vec<String>,
    pub upstream: String,
    pub auth: &'static str,
    /// Null if every plan may use the route.
    pub plans: Option<Vec<String>>,
    pub cost: u64,
    /// The route's limits, which apply in addition to the plan's.
    pub limits: Vec<String>,
    pub cache: Option<String>,
    pub queue: Option<String>,
    /// The table that the route publishes, and the maximum number of upstream requests for refreshing it.
    pub airtable: Option<String>,
}

pub fn format_limits(limits: &[Limit]) -> Vec<String> {
    limits.iter().map(Limit::to_string).collect()
}

impl From<&Plan> for PlanView {
    fn from(plan: &Plan) -> Self {
        Self { name: plan.name.to_string(), limits: format_limits(&plan.limits) }
    }
}

impl From<&Route> for RouteView {
    fn from(route: &Route) -> Self {
        let table = route.table.as_ref().zip(route.cache);
        Self {
            name: route.name.to_string(),
            path: route.pattern.to_string(),
            exact: route.is_exact,
            methods: route.methods.0.iter().map(|method| method.to_string()).collect(),
            upstream: route.upstream.name.to_string(),
            auth: match route.auth {
                AuthMode::Required => "required",
                AuthMode::Optional => "optional",
                AuthMode::None => "none",
            },
            plans: route.plans.as_ref().map(|plans| plans.iter().map(|plan| plan.to_string()).collect()),
            cost: route.cost,
            limits: format_limits(&route.limits),
            cache: route.cache.map(describe_cache_policy),
            queue: route.queue.map(describe_queue_policy),
            airtable: table.map(|(source, policy)| {
                format!("{}: {}", source.table, describe_max_requests(policy, &route.upstream))
            }),
        }
    }
}

fn describe_cache_policy(CachePolicy { ttl, stale, shared }: CachePolicy) -> String {
    let stale =
        if stale > Micros::ZERO { format!(", then stale for {}", format_duration(stale)) } else { String::new() };
    format!("{} for {}{stale}", if shared { "shared" } else { "per client" }, format_duration(ttl))
}

fn describe_queue_policy(policy: QueuePolicy) -> String {
    let parts = [
        Some(if policy.concurrency == 1 {
            "in order".into()
        } else {
            format!("with concurrency {}", policy.concurrency)
        }),
        (policy.batch > 1).then(|| format!("in batches of {}", policy.batch)),
        policy.every.map(|every| format!("every {}", format_duration(every))),
        (policy.per_run < u64::MAX).then(|| format!("{} per run", policy.per_run)),
        policy.redeliver.then(|| "with redelivery".into()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
