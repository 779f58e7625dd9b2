//! Removes the settings that a load does not use, so that their variables and files need not exist.
//!
//! The lists name what to remove, not what to retain: a misspelled `[redis]` or `data_dir` must remain an error,
//! or a command would open the wrong store.

use toml::de::{DeArray, DeTable, DeValue};

use super::{LoadMode, Overrides};

/// Pairs of a table's path and its space-separated fields. `*` matches any name.
type Settings = [(&'static [&'static str], &'static str)];

/// Used only with [`LoadMode::Server`].
const SERVER_SETTINGS: &Settings = &[
    (&[], "admin alerts cors log metrics"),
    (&["server"], "drain_delay listen threads tls trusted_proxies"),
    (&["upstreams", "*"], "ca_file"),
];

/// Used only to handle or explain a request. The route fields that determine a route's id, or whether its limits
/// apply to a key, are not listed.
const REQUEST_SETTINGS: &Settings = &[
    (&[], "auth bans"),
    (&["server"], "max_body shadow"),
    (&["caps"], "cache_size connect_time header_size header_time held_bodies held_body idle_time stall_time"),
    (&["caps"], "table_size waiters waiters_per_caller"),
    (&["upstreams", "*"], "concurrency headers limits max_wait preserve_host retry third_party timeout url"),
    (&["plans", "*"], "max_wait message refund"),
    (&["routes"], "airtable cache cost key_query max_body max_wait upstream_path"),
];

pub(super) fn remove_unused_settings(tree: &mut DeTable<'_>, mode: LoadMode, overrides: &Overrides) {
    let overridable_settings = [
        (overrides.listen.is_some(), "server", "listen"),
        (overrides.metrics_listen.is_some(), "metrics", "listen"),
        (overrides.data_dir.is_some(), "server", "data_dir"),
        (overrides.redis_url.is_some(), "redis", "cluster sentinel url"),
    ];
    for (is_overridden, section, fields) in overridable_settings {
        if is_overridden {
            remove_fields(tree, &[section], fields);
        }
    }
    if mode != LoadMode::Server {
        SERVER_SETTINGS.iter().for_each(|(path, fields)| remove_fields(tree, path, fields));
    }
    if mode == LoadMode::DataCommand {
        remove_stateless_routes(tree);
        REQUEST_SETTINGS.iter().for_each(|(path, fields)| remove_fields(tree, path, fields));
    }
}

/// Removes the routes that have neither jobs nor counters. They have the lowest id priority, so no other id changes.
fn remove_stateless_routes(tree: &mut DeTable<'_>) {
    if let Some(DeValue::Array(routes)) = tree.get_mut("routes").map(|routes| routes.get_mut()) {
        let all_routes = std::mem::replace(routes, DeArray::new()).into_iter();
        let has_queue =
            |route: &DeValue<'_>| route.get("queue").is_some_and(|queue| queue.get_ref().as_bool() != Some(false));
        *routes =
            all_routes.filter(|route| has_queue(route.get_ref()) || route.get_ref().get("limits").is_some()).collect();
    }
}

/// Removes `fields` from each table at `path`. An array at `path` stands for all of its tables.
fn remove_fields(table: &mut DeTable<'_>, path: &[&str], fields: &str) {
    let [name, rest @ ..] = path else {
        return fields.split(' ').for_each(|field| drop(table.remove(field)));
    };
    for (_, value) in table.iter_mut().filter(|(key, _)| *name == "*" || key.get_ref() == name) {
        match value.get_mut() {
            DeValue::Table(child) => remove_fields(child, rest, fields),
            DeValue::Array(items) => {
                for item in items.iter_mut() {
                    if let DeValue::Table(child) = item.get_mut() {
                        remove_fields(child, rest, fields);
                    }
                }
            }
            _ => {}
        }
    }
}
