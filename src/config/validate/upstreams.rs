//! Validates `[upstreams.NAME]`.

use http::HeaderValue;
use url::{Host, Position, Url};

use super::values::{parse_enum, parse_header_name, parse_label, parse_positive_duration, validate_range};
use super::{limits, tls};
use crate::config::diagnostic::Diagnostics;
use crate::config::error::invalid;
use crate::config::presets;
use crate::config::serde_helpers::{Spanned, SpannedString};
use crate::config::{LoadMode, Origin, Preset, Retry, Upstream, raw};
use crate::http::HeaderBlock;
use crate::ratelimit::{Limit, SECOND, SubjectId, format_duration, hash64, parse_duration};

/// Headers that describe a single message or connection, and so cannot be configured.
const FRAMING_HEADERS: [&str; 5] = ["connection", "content-length", "expect", "transfer-encoding", "upgrade"];

pub(super) fn build_upstream(
    name: &str,
    raw: &Spanned<raw::Upstream>,
    is_cached: bool,
    mode: LoadMode,
    diagnostics: &mut Diagnostics<'_>,
) -> Option<Upstream> {
    let name = parse_label(name).map_err(|error| diagnostics.report(raw.span(), error)).ok()?;
    let preset = diagnostics.parse_optional(&raw.preset, parse_enum("preset", &[("airtable", Preset::Airtable)]));
    let is_airtable = preset == Some(Preset::Airtable);
    let mut budget: Vec<_> =
        limits::build_limits(&raw.limits, None, diagnostics).into_iter().map(Limit::with_latency_margin).collect();
    let is_managed = !budget.is_empty() || is_airtable || raw.retry.is_some();
    budget.extend(is_airtable.then(presets::build_user_limit));
    budget.extend(limits::build_concurrency_limit(&raw.concurrency, diagnostics));
    let max_wait = diagnostics.parse_optional(&raw.max_wait, parse_duration).unwrap_or(60 * SECOND);
    let retry = raw.retry.as_ref().map(|retry| Retry {
        attempts: validate_range(&retry.attempts, 1..=100, diagnostics).unwrap_or(3) as u32,
        delay: diagnostics.parse_optional(&retry.delay, |text| match parse_positive_duration(text)? {
            delay if delay > max_wait => Err(invalid!(
                "`{text}` is longer than `max_wait` ({}), so no retry is possible; raise `max_wait`",
                format_duration(max_wait)
            )),
            delay => Ok(delay),
        }),
    });
    let timeout = diagnostics.parse_optional(&raw.timeout, parse_positive_duration);
    let mut headers = build_headers(raw, mode, diagnostics);
    let defaults = match &raw.url {
        Some(url) => apply_url(&name, url, raw.ca_file.as_ref(), &headers, diagnostics)?,
        None if mode == LoadMode::Server => {
            diagnostics.report(raw.span(), "missing field `url`");
            return None;
        }
        None => build_with_origin(&name, Origin::NotLoaded, ""),
    };
    headers.remove(&["host"]);
    Some(Upstream {
        headers,
        preset,
        is_third_party: raw.third_party.unwrap_or(is_airtable),
        preserve_host: raw.preserve_host.unwrap_or(false),
        limits: budget,
        base_limits: is_airtable.then(presets::build_base_limit).into_iter().collect(),
        max_wait,
        timeout: timeout.unwrap_or(defaults.timeout),
        retry: retry.unwrap_or(defaults.retry),
        is_managed,
        is_cached,
        ..defaults
    })
}

/// Returns a default upstream with the fields that depend on `url`: origin, authority, prefix and fingerprint.
fn apply_url(
    name: &str,
    raw: &SpannedString,
    ca_file: Option<&SpannedString>,
    headers: &HeaderBlock,
    diagnostics: &mut Diagnostics<'_>,
) -> Option<Upstream> {
    let (mut upstream, url) = build_default_upstream(name, raw, ca_file, diagnostics)?;
    if url.query().is_some() {
        diagnostics.report(raw.span(), "the URL must not have a query; put a credential in `headers`");
    }
    if let Some(ca_file) = ca_file.filter(|_| url.scheme() != "https") {
        diagnostics.report(ca_file.span(), "`ca_file` only applies to an https:// URL");
    }
    if let Some(host) = headers.get("host") {
        upstream.authority = String::from_utf8_lossy(host).into_owned();
    }
    if url.scheme() != "unix" {
        upstream.prefix = url.path().trim_end_matches('/').to_owned();
    }
    let mut credentials = headers.clone();
    credentials.remove(&["host"]);
    upstream.fingerprint = hash64(&[name.as_bytes(), url.as_str().as_bytes(), credentials.as_bytes()]);
    Some(upstream)
}

/// Parses the URL in `raw`, and returns an upstream at its origin with every other setting at its default.
pub(super) fn build_default_upstream(
    name: &str,
    raw: &SpannedString,
    ca_file: Option<&SpannedString>,
    diagnostics: &mut Diagnostics<'_>,
) -> Option<(Upstream, Url)> {
    let url = diagnostics.parse_value(raw, |text| match Url::parse(text) {
        Ok(url) if !url.username().is_empty() || url.password().is_some() => Err(invalid!(
            "the URL contains a user name or password; send an Authorization header with `headers` instead"
        )),
        Ok(url) if matches!(url.scheme(), "http" | "https" | "unix") => Ok(url),
        _ => Err(invalid!(
            "the value is not a URL such as \"http://127.0.0.1:3000\", \"https://api.example.com\" or \
             \"unix:/run/api.sock\""
        )),
    })?;
    let (origin, authority) = match (url.host(), url.port_or_known_default()) {
        (Some(host), Some(port)) if url.scheme() != "unix" => {
            let host = match host {
                Host::Ipv6(ip) => ip.to_string(),
                host => host.to_string(),
            };
            let tls =
                if url.scheme() == "https" { Some(tls::build_client_config(ca_file, diagnostics)?) } else { None };
            (Origin::Tcp { host: host.into(), port, tls }, &url[Position::BeforeHost..Position::AfterPort])
        }
        _ => {
            let path = &raw.trim()["unix:".len()..];
            (Origin::Unix(diagnostics.resolve_path(path.strip_prefix("//").unwrap_or(path))), "localhost")
        }
    };
    Some((build_with_origin(name, origin, authority), url))
}

fn build_with_origin(name: &str, origin: Origin, authority: &str) -> Upstream {
    let origin_id = SubjectId::from_name(&match &origin {
        Origin::Tcp { host, port, .. } => format!("origin {} {port}", host.trim_end_matches('.')),
        Origin::Unix(path) => format!("origin {}", path.display()),
        Origin::NotLoaded => name.to_owned(),
    });
    Upstream {
        origin_id,
        name: name.into(),
        subject: SubjectId::from_name(name),
        fingerprint: 0,
        origin,
        authority: authority.to_owned(),
        prefix: String::new(),
        headers: HeaderBlock::default(),
        preset: None,
        is_third_party: true,
        preserve_host: false,
        limits: Vec::new(),
        base_limits: Vec::new(),
        max_wait: 60 * SECOND,
        timeout: 60 * SECOND,
        retry: Retry { attempts: 3, delay: None },
        is_managed: false,
        is_cached: false,
    }
}

fn build_headers(raw: &raw::Upstream, mode: LoadMode, diagnostics: &mut Diagnostics<'_>) -> HeaderBlock {
    let mut headers = HeaderBlock::default();
    for (name, value) in raw.headers.iter().flatten() {
        diagnostics.parse_value(value, |value| {
            if FRAMING_HEADERS.contains(&parse_header_name(name)?.as_str()) {
                return Err(invalid!("the header `{name}` is set by tollgate and cannot be configured"));
            }
            // A command does not expand or send header values.
            let value = if mode == LoadMode::Server { value } else { "" };
            HeaderValue::from_bytes(value.as_bytes())
                .map_err(|_| invalid!("a header value must not contain a line break or control character"))?;
            headers.add(name.trim(), value);
            Ok(())
        });
    }
    headers
}
