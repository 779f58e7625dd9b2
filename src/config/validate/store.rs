//! Validates `[redis]`, `server.data_dir` and `[usage]`.

use std::path::PathBuf;

use redis::IntoConnectionInfo;

use super::tls;
use super::values::{parse_enum, parse_positive_duration};
use crate::config::diagnostic::Diagnostics;
use crate::config::error::invalid;
use crate::config::options::DEFAULT_DATA_DIRECTORY;
use crate::config::serde_helpers::{Spanned, SpannedString};
use crate::config::{InvalidValue, OnFailure, Overrides, Redis, Retention, Secret, StoreConfig, Topology, raw};
use crate::ratelimit::{DAY, MILLISECOND};

pub(super) fn build_store(
    file: &raw::File,
    overrides: &Overrides,
    diagnostics: &mut Diagnostics<'_>,
) -> Option<StoreConfig> {
    let topology = match (&overrides.redis_url, &file.redis) {
        (Some(text), _) => Topology::Single(
            parse_redis_url(text).map_err(|error| diagnostics.report(None, format!("--redis-url: {error}"))).ok()?,
        ),
        (None, Some(raw)) => build_topology(raw, diagnostics)?,
        (None, None) => return Some(StoreConfig::Embedded),
    };
    let mut redis = Redis {
        topology,
        ca_certificates: None,
        prefix: "tollgate".into(),
        timeout: 250 * MILLISECOND,
        on_failure: OnFailure::Local,
        allow_volatile_jobs: false,
    };
    if let Some(raw) = &file.redis {
        let choices = [("local", OnFailure::Local), ("allow", OnFailure::Allow), ("deny", OnFailure::Deny)];
        redis.ca_certificates = raw.ca_file.as_ref().and_then(|path| tls::read_ca_file(path, diagnostics));
        redis.prefix = diagnostics.parse_optional(&raw.prefix, parse_prefix).unwrap_or(redis.prefix);
        redis.timeout = diagnostics.parse_optional(&raw.timeout, parse_positive_duration).unwrap_or(redis.timeout);
        redis.on_failure =
            diagnostics.parse_optional(&raw.on_failure, parse_enum("policy", &choices)).unwrap_or(redis.on_failure);
        redis.allow_volatile_jobs = raw.allow_volatile_jobs.unwrap_or(false);
    }
    Some(StoreConfig::Redis(Box::new(redis)))
}

pub(super) fn resolve_data_directory(
    server: &raw::Server,
    overrides: &Overrides,
    diagnostics: &Diagnostics<'_>,
) -> PathBuf {
    let configured_path = server.data_dir.as_ref().map_or(DEFAULT_DATA_DIRECTORY, |path| path);
    overrides.data_dir.clone().unwrap_or_else(|| diagnostics.resolve_path(configured_path))
}

fn build_topology(raw: &Spanned<raw::Redis>, diagnostics: &mut Diagnostics<'_>) -> Option<Topology> {
    let mut parse_urls = |list: &[SpannedString]| {
        list.iter().filter_map(|text| diagnostics.parse_value(text, parse_redis_url)).collect()
    };
    match (&raw.url, &raw.cluster, &raw.sentinel) {
        (Some(text), None, None) => diagnostics.parse_value(text, parse_redis_url).map(Topology::Single),
        (None, Some(nodes), None) if !nodes.is_empty() => Some(Topology::Cluster(parse_urls(nodes))),
        (None, None, Some(sentinel)) if !sentinel.urls.is_empty() => Some(Topology::Sentinel {
            urls: parse_urls(&sentinel.urls),
            name: sentinel.name.trim().to_owned(),
            username: sentinel.username.as_ref().map(|name| name.trim().to_owned()),
            password: diagnostics.parse_optional(&sentinel.password, Secret::parse),
        }),
        _ => {
            diagnostics.report(
                raw.span(),
                "[redis] needs exactly one of `url`, `cluster` and `sentinel`, with at least one URL",
            );
            None
        }
    }
}

fn parse_redis_url(text: &str) -> Result<Secret, InvalidValue> {
    match text.trim().into_connection_info() {
        Ok(_) => Ok(Secret::new(text.trim())),
        Err(_) => Err(invalid!(
            "the value is not a Redis URL such as \"redis://127.0.0.1:6379\"; \
             percent-encode special characters in the password"
        )),
    }
}

fn parse_prefix(text: &str) -> Result<String, InvalidValue> {
    if text.is_empty() || text.contains(['{', '}']) {
        return Err(invalid!(
            "invalid prefix `{text}`: must be non-empty and without braces, which Redis Cluster reads as a hash tag"
        ));
    }
    Ok(text.trim_end_matches(':').to_owned())
}

pub(super) fn build_retention(raw: &raw::Usage, diagnostics: &mut Diagnostics<'_>) -> Retention {
    Retention {
        hourly: diagnostics.parse_optional(&raw.keep_hourly, parse_positive_duration).unwrap_or(35 * DAY),
        daily: diagnostics.parse_optional(&raw.keep_daily, parse_positive_duration).unwrap_or(400 * DAY),
    }
}
