//! Converts the raw file to a [`Config`], and reports every error in it.

mod alerts;
mod keys;
mod limits;
mod routes;
mod server;
mod store;
mod tls;
mod upstreams;
mod values;

use std::sync::Arc;

pub use self::values::resolve_name;
use super::diagnostic::Diagnostics;
use super::{Config, LoadMode, Overrides, raw};

/// An invalid value is reported and replaced by its default, so that the remaining validators still run.
pub(super) fn build_config(
    file: raw::File,
    mode: LoadMode,
    overrides: &Overrides,
    diagnostics: &mut Diagnostics<'_>,
) -> Option<Config> {
    pingora_rustls::install_default_crypto_provider();
    let plans = limits::build_plans(&file.plans, diagnostics);
    let upstreams: Vec<_> = file
        .upstreams
        .iter()
        .filter_map(|(name, raw)| {
            upstreams::build_upstream(name, raw, routes::has_cached_route(&file, name), mode, diagnostics)
        })
        .map(Arc::new)
        .collect();
    let routing = routes::build_routes(&file, mode, &upstreams, &plans, diagnostics);
    let server = server::build_server(&file.server, overrides, diagnostics);
    Some(Config {
        metrics_listen: server::resolve_metrics_address(&file.metrics, overrides, diagnostics),
        admin: file.admin.as_ref().and_then(|raw| server::build_admin(raw, diagnostics)),
        log: server::build_log(&file.log, diagnostics),
        auth: server::build_auth(&file.auth, diagnostics),
        cors: file.cors.as_ref().map(|raw| server::build_cors(raw, diagnostics)),
        keys: keys::build_keys(&file.keys, mode, &plans, diagnostics),
        bans: file.bans.as_ref().and_then(|raw| limits::build_ban_policy(raw, diagnostics)),
        alerts: file.alerts.iter().filter_map(|raw| alerts::build_alert(raw, diagnostics)).map(Arc::new).collect(),
        retention: store::build_retention(&file.usage, diagnostics),
        caps: server::build_caps(&file.caps, diagnostics),
        store: store::build_store(&file, overrides, diagnostics)?,
        data_directory: store::resolve_data_directory(&file.server, overrides, diagnostics),
        routes: routing.routes,
        route_table: routing.table,
        shadow_route: routing.shadow_route.filter(|_| server.shadow),
        server,
        upstreams,
        plans,
    })
}
