//! Validates `[[routes]]`, including `cache`, `airtable` and `queue`.

use std::sync::Arc;

use ahash::{AHashMap, AHashSet};
use http::Method;

use super::limits::build_limits;
use super::values::{
    MAX_COUNT, parse_enum, parse_label, parse_positive_duration, parse_size, resolve_name, validate_range,
};
use crate::config::diagnostic::Diagnostics;
use crate::config::error::invalid;
use crate::config::presets;
use crate::config::serde_helpers::{Either, Spanned};
use crate::config::{
    AuthMode, CachePolicy, InvalidValue, LoadMode, Plan, Preset, QueuePolicy, Route, TableSource, Upstream, raw,
};
use crate::http::router::{Methods, Pattern, Router, Template};
use crate::ratelimit::{DAY, MINUTE, Micros, hash64, parse_duration};

type Plans = AHashMap<Arc<str>, Plan>;

pub(super) struct Routing {
    pub routes: Vec<Arc<Route>>,
    pub table: Router,
    pub shadow_route: Option<Arc<Route>>,
}

/// Returns true if a route caches responses of the upstream named `upstream`.
pub(super) fn has_cached_route(file: &raw::File, upstream: &str) -> bool {
    let uses_upstream =
        |route: &raw::Route| route.upstream.as_ref().is_none_or(|name| name.trim().eq_ignore_ascii_case(upstream));
    file.routes.iter().any(|route| uses_upstream(route) && (route.cache.is_some() || route.airtable.is_some()))
}

pub(super) fn build_routes(
    file: &raw::File,
    mode: LoadMode,
    upstreams: &[Arc<Upstream>],
    plans: &Plans,
    diagnostics: &mut Diagnostics<'_>,
) -> Routing {
    let max_body = diagnostics.parse_optional(&file.server.max_body, parse_size).unwrap_or(100 << 20);
    let mut routing = Routing { routes: Vec::new(), table: Router::default(), shadow_route: None };
    if file.upstreams.is_empty() && mode != LoadMode::DataCommand {
        diagnostics.report(None, "no upstream is defined; add [upstreams.api] with a `url`");
    }
    let routes = file
        .routes
        .iter()
        .filter_map(|raw| Some((raw, build_route(raw, file, mode, upstreams, plans, max_body, diagnostics)?)));
    let routes: Vec<_> = routes.collect();
    let mut priorities_by_name: AHashMap<Arc<str>, Vec<u8>> = AHashMap::new();
    routes
        .iter()
        .for_each(|(_, route)| priorities_by_name.entry(route.name.clone()).or_default().push(get_id_priority(route)));
    let mut ids = AHashSet::new();
    for (index, (raw, mut route)) in routes.into_iter().enumerate() {
        let competitors = priorities_by_name[&route.name].iter().filter(|other| **other >= get_id_priority(&route));
        if raw.name.is_none() && competitors.count() > 1 {
            let methods: Vec<_> = route.methods.0.iter().map(Method::as_str).collect();
            let methods = if methods.is_empty() { "*".into() } else { methods.join(",") };
            route.id = format!("{methods} {}{}", route.name, if route.is_exact { "$" } else { "" }).into();
        }
        (route.index, route.scope) = (index, compute_scope(&route.id));
        if let Err(other) = routing.table.insert(&route.pattern, route.is_exact, &route.methods) {
            let other = &routing.routes[other].name;
            diagnostics.report(
                raw.path.span(),
                format!("the route `{other}` matches the same requests; give them different paths or `methods`"),
            );
        } else if !ids.insert(route.id.clone()) {
            diagnostics.report(
                raw.name.as_ref().unwrap_or(&raw.path).span(),
                format!("two routes are named `{}`", route.name),
            );
        }
        routing.routes.push(Arc::new(route));
    }
    if let [only_upstream] = upstreams {
        let build_catch_all =
            |index| Arc::new(Route { index, ..build_default_route(Pattern::root(), only_upstream, max_body) });
        if file.routes.is_empty() && mode != LoadMode::DataCommand && only_upstream.preset.is_none() {
            routing.routes.push(build_catch_all(0));
            let _ = routing.table.insert(&Pattern::root(), false, &Methods::default());
        }
        routing.shadow_route = (!only_upstream.has_credentials() && !only_upstream.is_third_party)
            .then(|| build_catch_all(routing.routes.len()));
    }
    routing
}

/// Among unnamed routes with the same path, only one with a strictly highest priority has the path as its id.
/// That preserves its jobs and counters when another route is added.
fn get_id_priority(route: &Route) -> u8 {
    2 * u8::from(route.queue.is_some()) + u8::from(!route.limits.is_empty())
}

fn compute_scope(id: &str) -> u64 {
    hash64(&[b"route", id.as_bytes()])
}

fn build_default_route(pattern: Pattern, upstream: &Arc<Upstream>, max_body: u64) -> Route {
    let name: Arc<str> = pattern.to_string().into();
    Route {
        index: 0,
        id: name.clone(),
        scope: compute_scope(&name),
        name,
        pattern,
        is_exact: false,
        methods: Methods::default(),
        upstream: upstream.clone(),
        rewrite: None,
        auth: AuthMode::Required,
        key_query: None,
        cost: 1,
        limits: Vec::new(),
        plans: None,
        max_wait: None,
        max_body,
        cache: None,
        table: None,
        queue: None,
    }
}

fn build_route(
    raw: &Spanned<raw::Route>,
    file: &raw::File,
    mode: LoadMode,
    upstreams: &[Arc<Upstream>],
    plans: &Plans,
    max_body: u64,
    diagnostics: &mut Diagnostics<'_>,
) -> Option<Route> {
    let pattern =
        diagnostics.parse_value(&raw.path, |text| match text.parse::<Pattern>().map_err(InvalidValue::new)? {
            pattern if pattern.starts_with("_tollgate") => {
                Err(invalid!("`{text}` is below /_tollgate, which is reserved for built-in endpoints"))
            }
            pattern => Ok(pattern),
        })?;
    let list_names = || file.upstreams.keys().map(String::as_str);
    let upstream = match &raw.upstream {
        Some(name) => diagnostics.parse_value(name, |name| resolve_name("upstream", name, list_names()))?,
        None if file.upstreams.len() > 1 => {
            let names = list_names().collect::<Vec<_>>().join("`, `");
            diagnostics.report(
                raw.path.span(),
                format!("several upstreams are defined, so this route needs `upstream`: one of `{names}`"),
            );
            return None;
        }
        None => list_names().next()?,
    };
    let upstream = upstreams.iter().find(|candidate| &*candidate.name == upstream)?;
    let mut route = build_default_route(
        pattern,
        upstream,
        diagnostics.parse_optional(&raw.max_body, parse_size).unwrap_or(max_body),
    );
    if let Some(name) = diagnostics.parse_optional(&raw.name, parse_label) {
        route.name = name.into();
        route.id = route.name.clone();
    }
    let modes = [("required", AuthMode::Required), ("optional", AuthMode::Optional), ("none", AuthMode::None)];
    let resolve_plan = |name: &str| resolve_name("plan", name, plans.keys().map(|name| &**name)).map(Arc::from);
    route.auth = diagnostics.parse_optional(&raw.auth, parse_enum("`auth`", &modes)).unwrap_or(route.auth);
    route.methods =
        Methods(raw.methods.iter().flatten().filter_map(|text| diagnostics.parse_value(text, parse_method)).collect());
    route.rewrite = diagnostics.parse_optional(&raw.upstream_path, |text| Template::new(text, &route.pattern));
    route.key_query = diagnostics.parse_optional(&raw.key_query, parse_label);
    route.cost = validate_range(&raw.cost, 0..=MAX_COUNT, diagnostics).unwrap_or(1);
    route.limits = build_limits(&raw.limits, Some(&route.name), diagnostics);
    route.plans = raw
        .plans
        .as_ref()
        .map(|names| names.iter().filter_map(|name| diagnostics.parse_value(name, resolve_plan)).collect());
    route.max_wait = diagnostics.parse_optional(&raw.max_wait, parse_duration);
    route.table = raw.airtable.as_ref().and_then(|table| build_table_source(table, upstream, mode, diagnostics));
    route.cache = build_cache_policy(raw, diagnostics);
    route.queue = raw.queue.as_ref().and_then(|queue| build_queue_policy(queue, upstream, diagnostics));
    route.is_exact = raw.exact.unwrap_or(false) || route.table.is_some() || route.queue.is_some();
    validate_combinations(raw, &route, plans, diagnostics);
    Some(route)
}

/// Reports settings that are valid individually, but conflict with each other.
fn validate_combinations(raw: &raw::Route, route: &Route, plans: &Plans, diagnostics: &mut Diagnostics<'_>) {
    let is_read = |method: &Method| method.is_safe();
    let conflict = match route {
        _ if raw.methods.as_ref().is_some_and(Vec::is_empty) => "`methods` is empty; remove it to match all methods",
        Route { auth: AuthMode::None, plans: Some(_), .. } => {
            "with auth = \"none\" no plan applies, so `plans` would reject every request"
        }
        Route { table: Some(_), queue: Some(_), .. } => "an `airtable` route is read-only, so it cannot have `queue`",
        Route { table: Some(_), rewrite: Some(_), .. } => {
            "an `airtable` route requests its `table`, so it cannot have `upstream_path`"
        }
        Route { table: Some(_), cache: None | Some(CachePolicy { shared: false, .. }), .. } => {
            "an `airtable` route always has a shared cache, so `cache` and `cache.shared` cannot be false"
        }
        Route { queue: Some(_), methods, .. } if !methods.0.is_empty() && methods.0.iter().all(is_read) => {
            "`queue` applies only to writes, and `methods` lists only read methods"
        }
        Route { queue: Some(QueuePolicy { wrap: true, .. }), methods, .. }
            if ![Method::POST, Method::PUT, Method::PATCH].iter().any(|method| methods.allows_method(method)) =>
        {
            "a `wrap` route accepts only POST, PUT and PATCH, and `methods` lists none of them"
        }
        _ => "",
    };
    if !conflict.is_empty() {
        diagnostics.report(raw.path.span(), conflict);
    }
    if let Some(name) = route.pattern.find_parameter().filter(|_| route.table.is_some()) {
        let message = format!(
            "an `airtable` route cannot have the path parameter `{{{name}}}`: every value would return the whole \
             table; remove it, and select records with the query `?FIELD=VALUE` or with `filter`"
        );
        diagnostics.report(raw.path.span(), message);
    }
    let Some(cost) = raw.cost.as_ref().filter(|_| route.auth != AuthMode::None) else { return };
    for plan in plans.values().filter(|plan| route.allows_plan(Some(&plan.name))) {
        let applies = route.auth == AuthMode::Optional || &*plan.name != "anonymous";
        let insufficient_limit = plan
            .limits
            .iter()
            .find(|limit| !limit.is_concurrency() && !limit.is_shadow && limit.get_quota() < route.cost);
        if let Some(limit) = insufficient_limit.filter(|_| applies) {
            let message = format!(
                "a cost of {} exceeds the limit {limit} of the plan `{}`; lower it, or list the route's `plans`",
                route.cost, plan.name
            );
            diagnostics.report(cost.span(), message);
        }
    }
}

fn parse_method(text: &str) -> Result<Method, InvalidValue> {
    let name = text.to_ascii_uppercase();
    let standard = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
    // Any token is a valid method, but one that is a single edit from a standard method is probably a typo.
    let similar_method = standard.iter().find(|standard| strsim::damerau_levenshtein(standard, &name) == 1);
    match (similar_method, name.parse()) {
        (Some(similar), _) if !standard.contains(&name.as_str()) => {
            Err(invalid!("unknown method `{text}`; did you mean `{similar}`?"))
        }
        (_, Ok(method)) if name != "*" => Ok(method),
        _ => Err(invalid!("`{text}` is not a method such as \"GET\"")),
    }
}

fn build_cache_policy(raw: &raw::Route, diagnostics: &mut Diagnostics<'_>) -> Option<CachePolicy> {
    let (is_table, defaults) = (raw.airtable.is_some(), raw::Cache::default());
    let cache = match raw.cache.as_deref() {
        Some(Either::Table(cache)) => cache,
        Some(Either::Short(true)) => &defaults,
        None if is_table => &defaults,
        Some(Either::Short(false)) | None => return None,
    };
    let (ttl, stale) = if is_table { (15 * MINUTE, DAY) } else { (MINUTE, Micros::ZERO) };
    Some(CachePolicy {
        ttl: diagnostics.parse_optional(&cache.ttl, parse_positive_duration).unwrap_or(ttl),
        stale: diagnostics.parse_optional(&cache.stale, parse_duration).unwrap_or(stale),
        shared: cache.shared.unwrap_or(is_table),
    })
}

fn build_table_source(
    raw: &Spanned<raw::Airtable>,
    upstream: &Upstream,
    mode: LoadMode,
    diagnostics: &mut Diagnostics<'_>,
) -> Option<TableSource> {
    if upstream.preset != Some(Preset::Airtable) {
        diagnostics.report(raw.span(), format!("the upstream `{}` needs preset = \"airtable\"", upstream.name));
    }
    if raw.fields.is_empty() || raw.fields.iter().collect::<AHashSet<_>>().len() < raw.fields.len() {
        diagnostics.report(raw.span(), "`fields` must be non-empty and without duplicates");
    }
    let mut parse_sort = |sort: &Either<String, raw::Sort>| match sort {
        Either::Short(field) => {
            field.strip_prefix('-').map_or((field.clone(), false), |field| (field.to_owned(), true))
        }
        Either::Table(sort) => {
            let descending =
                diagnostics.parse_optional(&sort.direction, parse_enum("direction", &[("asc", false), ("desc", true)]));
            (sort.field.clone(), descending.unwrap_or(false))
        }
    };
    Some(TableSource {
        sort: raw.sort.iter().flatten().map(&mut parse_sort).collect(),
        base: diagnostics.parse_value(&raw.base, |base| {
            let is_id = base.starts_with("app") && base.chars().all(|c| c.is_ascii_alphanumeric());
            let is_unresolved = mode != LoadMode::Server && base.contains("${");
            (is_id || is_unresolved)
                .then(|| base.to_owned())
                .ok_or_else(|| invalid!("expected a base id: `app` followed by letters and digits"))
        })?,
        table: raw.table.trim().to_owned(),
        fields: raw.fields.clone(),
        view: raw.view.clone(),
        filter: raw.filter.clone(),
    })
}

fn build_queue_policy(
    entry: &Spanned<Either<bool, raw::Queue>>,
    upstream: &Upstream,
    diagnostics: &mut Diagnostics<'_>,
) -> Option<QueuePolicy> {
    let defaults = QueuePolicy::default();
    let raw = match &**entry {
        Either::Short(is_enabled) => return is_enabled.then_some(defaults),
        Either::Table(raw) => raw,
    };
    let policy = QueuePolicy {
        batch: validate_range(&raw.batch, 1..=presets::MAX_BATCH_SIZE as u64, diagnostics)
            .map_or(defaults.batch, |batch| batch as usize),
        wrap: raw.wrap.unwrap_or(defaults.wrap),
        every: diagnostics.parse_optional(&raw.every, parse_positive_duration),
        per_run: validate_range(&raw.per_run, 1..=MAX_COUNT, diagnostics).unwrap_or(defaults.per_run),
        concurrency: validate_range(&raw.concurrency, 1..=256, diagnostics)
            .map_or(defaults.concurrency, |count| count as usize),
        redeliver: raw.redeliver.unwrap_or(defaults.redeliver),
        max_jobs: validate_range(&raw.max_jobs, 1..=MAX_COUNT, diagnostics).unwrap_or(defaults.max_jobs),
        keep: diagnostics.parse_optional(&raw.keep, parse_positive_duration).unwrap_or(defaults.keep),
    };
    if policy.batch > 1 && upstream.preset != Some(Preset::Airtable) {
        diagnostics.report(
            entry.span(),
            format!(
                "`batch` merges Airtable writes, and the upstream `{}` has no preset = \"airtable\"",
                upstream.name
            ),
        );
    }
    if raw.per_run.is_some() && raw.every.is_none() {
        diagnostics.report(entry.span(), "`per_run` needs a schedule, such as every = \"5m\"");
    }
    Some(policy)
}
