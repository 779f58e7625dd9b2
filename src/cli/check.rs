//! The `check` command, which validates the config as `run` does and prints a summary.

use std::sync::Arc;

use anyhow::{Result, bail};
use serde::Serialize;
use serde_json::json;

use super::output::{Output, join_or_default};
use crate::config::{Config, StoreConfig};
use crate::management::{PlanView, RouteView, format_limits};
use crate::store::{Role, Store};
use crate::upstream::probe_connection;

#[derive(Serialize)]
struct UpstreamView {
    name: Arc<str>,
    host: String,
    limits: Vec<String>,
}

pub(super) async fn check_config(config: Config, connect: bool, out: &mut Output) -> Result<()> {
    let routes: Vec<_> = config.routes.iter().map(|route| RouteView::from(&**route)).collect();
    let plans: Vec<_> = config.list_plans().into_iter().map(PlanView::from).collect();
    let upstreams = config.upstreams.iter().map(|upstream| {
        let limits = format_limits(&upstream.base_limits)
            .into_iter()
            .map(|limit| limit + " per base")
            .chain(format_limits(&upstream.limits));
        UpstreamView { name: upstream.name.clone(), host: upstream.authority.clone(), limits: limits.collect() }
    });
    let (upstreams, key_count) = (upstreams.collect::<Vec<_>>(), config.keys.len());
    let store = match &config.store {
        StoreConfig::Embedded => format!("the embedded store in {}", config.data_directory.display()),
        StoreConfig::Redis(_) => "Redis".into(),
    };
    let shadow = config.server.shadow;
    let possible_losses = if connect { Some(probe_connections(config).await?) } else { None };
    if out.is_json {
        return out
            .print_json(&json!({ "routes": routes, "plans": plans, "upstreams": upstreams, "keys": key_count, "store": store, "shadow": shadow, "possible_losses": possible_losses }));
    }
    let header = ["route", "methods", "upstream", "auth", "plans", "cost", "route limits"];
    out.print_list(&routes, header, "There are no routes, so every request gets a 404.", |route| {
        let path = format!("{}{}", route.path, if route.exact { " (exact)" } else { "" });
        let name = if route.name == route.path { path } else { format!("{path} ({})", route.name) };
        let plans = if route.auth == "none" {
            "-".into()
        } else {
            route.plans.as_ref().map_or("all".into(), |plans| join_or_default(plans, "none"))
        };
        [
            name,
            join_or_default(&route.methods, "all"),
            route.upstream.clone(),
            route.auth.into(),
            plans,
            route.cost.to_string(),
            join_or_default(&route.limits, "-"),
        ]
    })?;
    out.print_line("")?;
    out.print_list(
        &plans,
        ["plan", "limits"],
        "There are no plans, so no key can be issued; add [plans.default].",
        |plan| [plan.name.clone(), join_or_default(&plan.limits, "none")],
    )?;
    out.print_line("")?;
    out.print_list(&upstreams, ["upstream", "host", "budget"], "", |view| {
        [view.name.to_string(), view.host.clone(), join_or_default(&view.limits, "none")]
    })?;
    out.print_line("")?;
    for route in &routes {
        for (verb, description) in
            [("is cached", &route.cache), ("is queued", &route.queue), ("publishes", &route.airtable)]
        {
            description
                .iter()
                .try_for_each(|description| out.print_line(format_args!("{} {verb} {description}.", route.name)))?;
        }
    }
    if shadow {
        out.print_line("Shadow mode is on: a request that would be rejected is recorded and forwarded.")?;
    }
    if let Some(possible_losses) = possible_losses {
        out.print_line("What this store can lose:")?;
        possible_losses.iter().try_for_each(|loss| out.print_line(format_args!("- {loss}")))?;
        out.print_line("")?;
    }
    let connection_summary = if connect { " The store and every upstream are reachable." } else { "" };
    out.print_line(format_args!(
        "The config is valid. It defines {key_count} {}, and uses {store}.{connection_summary}",
        if key_count == 1 { "key" } else { "keys" }
    ))
}

/// Connects to each upstream and to the store. Returns the ways in which the store can lose data.
async fn probe_connections(config: Config) -> Result<Vec<&'static str>> {
    let mut failures = Vec::new();
    for upstream in &config.upstreams {
        if let Err(error) = probe_connection(upstream, config.caps.connect_time).await {
            failures.push(format!("cannot reach the upstream `{}` at {}: {error}", upstream.name, upstream.authority));
        }
    }
    // `check` also validates a config before it is deployed, so its store may differ from the running server's.
    let read_durability = async {
        let store = Store::open(&config, Role::Command)?;
        store.initialize_connection().await?;
        store.read_durability().await
    };
    match read_durability.await {
        Ok(durability) if failures.is_empty() => return Ok(durability.list_possible_losses()),
        Ok(_) => {}
        Err(error) => failures.push(format!("cannot use the store: {error}")),
    }
    bail!("{}", failures.join("\nerror: "))
}
