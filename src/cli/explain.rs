//! `explain`: shows the route, the limits and the verdict for one request, without sending or charging it.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use http::{HeaderMap, Method};
use serde::Serialize;

use super::context::CommandContext;
use super::keys::print_limit_usage;
use super::output::{Output, join_or_default};
use crate::admission::{self, LimitUsage, Principal, Subject};
use crate::config::{AuthMode, Config, Route};
use crate::error::Rejection;
use crate::frontend::proxy::{build_upstream_target, describe_rejection, resolve_request, strip_builtin_prefix};
use crate::management::{KeyStatus, PlanView, RouteView};
use crate::ratelimit::LimitScope;

#[derive(Serialize)]
struct Explanation {
    route: RouteView,
    /// The path and query that the upstream receives.
    target: Option<String>,
    /// The plans whose limits apply: the key's, or else all that may use the route.
    plans: Vec<PlanView>,
    key: Option<KeyExplanation>,
}

#[derive(Serialize)]
struct KeyExplanation {
    id: String,
    plan: Arc<str>,
    verdict: String,
    /// Without the limits that depend on the request's address or headers.
    limits: Vec<LimitUsage>,
}

pub(super) async fn explain(
    loader: &crate::config::Loader,
    config: Config,
    method: &str,
    target: &str,
    key: Option<&str>,
    out: &mut Output,
) -> Result<()> {
    let method: Method = method
        .to_ascii_uppercase()
        .parse()
        .ok()
        .with_context(|| format!("invalid method {method:?}: expected an HTTP method such as GET"))?;
    // Clients send no fragment, and the server's HTTP parser drops one.
    let target = target.split_once('#').map_or(target, |(target, _)| target);
    let (path, query) = target.split_once('?').map_or((target, None), |(path, query)| (path, Some(query)));
    if !path.starts_with('/') {
        bail!("invalid path {path:?}: must start with `/`");
    }
    if strip_builtin_prefix(path).is_some() {
        bail!("no route applies to {path}: paths below /_tollgate are built-in endpoints, which are not charged");
    }
    let route = resolve_request(&config, &method, target)
        .map_err(|rejection| anyhow!("{method} {path} is rejected with {}", describe_rejection(&rejection)))?
        .clone();
    let is_plan_charged = |name: &str| route.cost > 0 && route.auth != AuthMode::None && route.allows_plan(Some(name));
    let mut plans: Vec<_> =
        config.list_plans().into_iter().filter(|plan| is_plan_charged(&plan.name)).map(PlanView::from).collect();
    let key = match key {
        Some(id) => Some(explain_key(&CommandContext::open(loader, config).await?, &route, id).await?),
        None => None,
    };
    plans.retain(|plan| key.as_ref().is_none_or(|key| *key.plan == plan.name));
    let target = route
        .table
        .is_none()
        .then(|| format!("{}{}", route.upstream.prefix, build_upstream_target(&route, path, query, false)));
    print_explanation(&Explanation { route: (&*route).into(), target, plans, key }, out)
}

async fn explain_key(context: &CommandContext, route: &Route, id: &str) -> Result<KeyExplanation> {
    let bans = context.load_bans().await?;
    let keys = context.create_key_service(bans.clone());
    let (key, status) = (keys.get_key(id).await?, keys.get_key_detail(id).await?.key.status);
    let valid_key = matches!(status, KeyStatus::Active | KeyStatus::Banned).then(|| key.clone());
    let (snapshot, subject, now) = (&context.snapshot, Subject::from_key(&key), context.store.clock.get_timestamp());
    let mut principal = Principal::from_key(&snapshot.config, route.auth, valid_key, subject.ip);
    let authorization = admission::authorize_route(snapshot, &bans, &mut principal, route, now);
    let plan_limits = principal.get_plan_limits();
    let mut requests = admission::build_plan_requests(&plan_limits, subject, route.cost);
    admission::add_route_requests(&mut requests, route, subject, &HeaderMap::new()).ok();
    requests.retain(|request| match request.limit.scope {
        LimitScope::All => true,
        LimitScope::Account | LimitScope::Key => principal.key.is_some(),
        LimitScope::Address | LimitScope::Header(_) => false,
    });
    let limits = keys.read_limit_usage(&requests).await?;
    let exceeded =
        limits.iter().zip(&requests).find(|(usage, request)| !usage.shadow && usage.remaining < request.amount);
    let verdict = match (authorization, exceeded) {
        (Err(Rejection::Banned { .. }), _) => "403: the key is banned".into(),
        (Err(Rejection::Forbidden(_)), _) if principal.plan.is_none() => {
            "403: the key's plan is not in the config".into()
        }
        (Err(Rejection::Forbidden(_)), _) => "403: the key's plan may not use this route".into(),
        // The other rejections all mean that the route needs a valid key.
        (Err(_), _) => "401: the key has expired or is revoked".into(),
        (Ok(()), Some((usage, _))) => format!("429: the limit {} would be exceeded", usage.name),
        (Ok(()), None) => "allowed".into(),
    };
    Ok(KeyExplanation { id: id.to_owned(), plan: key.record.plan.clone(), verdict, limits })
}

fn print_explanation(explanation: &Explanation, out: &mut Output) -> Result<()> {
    if out.is_json {
        return out.print_json(explanation);
    }
    let Explanation { route, target, plans, key } = explanation;
    let plans = plans
        .iter()
        .map(|plan| ("plan", Some(format!("{}: {}", plan.name, join_or_default(&plan.limits, "no limits")))));
    let properties = [
        ("route", Some(route.name.clone())),
        ("upstream", Some(format!("{} {}", route.upstream, target.as_deref().unwrap_or_default()))),
        ("table", route.airtable.clone()),
        ("auth", Some(route.auth.to_owned())),
        ("cost", Some(route.cost.to_string())),
        ("cache", Some(route.cache.clone().unwrap_or_else(|| "off".into()))),
        ("queue", route.queue.clone()),
        ("route limits", Some(join_or_default(&route.limits, "none"))),
    ];
    out.print_properties(
        properties
            .into_iter()
            .chain(plans)
            .chain([("key", key.as_ref().map(|key| format!("{}: {}", key.id, key.verdict)))]),
    )?;
    key.iter().try_for_each(|key| print_limit_usage(&key.limits, out))
}
