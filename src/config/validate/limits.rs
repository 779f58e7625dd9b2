//! Validates lists of limits, `[plans.NAME]` and `[bans]`.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use ahash::AHashMap;
use jiff::tz::TimeZone;

use super::values::{MAX_COUNT, parse_enum, parse_header_name, parse_label, parse_positive_duration, validate_range};
use crate::config::diagnostic::Diagnostics;
use crate::config::error::invalid;
use crate::config::serde_helpers::{Either, Spanned};
use crate::config::types::get_default_kind;
use crate::config::{BanPolicy, InvalidValue, Plan, raw, validate_name};
use crate::ratelimit::{DAY, Limit, LimitKind, LimitScope, MINUTE, Micros, Period, Rate, Window, parse_duration};

const MAX_LIMITS: usize = 16;

/// `route` is the route's name for a route's limits, and prefixes their names. Only those limits may have `by`.
pub(super) fn build_limits(
    raw: &Option<Vec<raw::LimitEntry>>,
    route: Option<&str>,
    diagnostics: &mut Diagnostics<'_>,
) -> Vec<Limit> {
    let mut limits: Vec<Limit> = Vec::new();
    for entry in raw.iter().flatten() {
        let result = match &**entry {
            Either::Short(text) => {
                text.parse::<Rate>().map(|rate| Limit::new(&rate.window.to_string(), rate, get_default_kind(rate)))
            }
            Either::Table(table) => match build_limit(table, route.is_some(), diagnostics) {
                Some(limit) => Ok(limit),
                None => continue,
            },
        };
        match result {
            Err(message) => diagnostics.report(entry.span(), message),
            Ok(limit) if limit.name.as_ref() == "concurrency" => diagnostics.report(
                entry.span(),
                "the name `concurrency` is reserved for the concurrency limit; choose another name",
            ),
            Ok(limit) if limits.iter().any(|other| other.name == limit.name) => diagnostics.report(
                entry.span(),
                format!(
                    "two limits are named `{}`; give one a name, as in {{ rate = \"{}\", name = \"other\" }}",
                    limit.name, limit.rate
                ),
            ),
            Ok(_) if limits.len() == MAX_LIMITS => {
                diagnostics.report(entry.span(), format!("too many limits: the maximum is {MAX_LIMITS}"))
            }
            Ok(limit) => limits.push(limit),
        }
    }
    if let Some(route) = route {
        limits.iter_mut().for_each(|limit| limit.name = format!("{route}.{}", limit.name).into());
    }
    limits
}

fn build_limit(raw: &raw::Limit, is_route_limit: bool, diagnostics: &mut Diagnostics<'_>) -> Option<Limit> {
    let rate: Rate = diagnostics.parse_value(&raw.rate, str::parse)?;
    let is_fixed =
        diagnostics.parse_optional(&raw.window, parse_enum("window", &[("rolling", false), ("fixed", true)]));
    let zone = diagnostics.parse_optional(&raw.time_zone, |name| {
        TimeZone::get(name).map_err(|_| invalid!("`{name}` is not a time zone such as \"Europe/Berlin\""))
    });
    let is_month = rate.window == Window::Month;
    let kind = match (validate_range(&raw.burst, 1..=MAX_COUNT, diagnostics), is_fixed.unwrap_or(is_month), rate.window)
    {
        (Some(_), true, _) => Err("`burst` cannot be combined with a fixed window or a month; remove `burst`, \
             or use a rolling window such as \"30d\""),
        (_, false, Window::Month) => Err("a month is always a fixed window; for a rolling window, write \"30d\""),
        (_, false, _) if zone.is_some() => Err("`time_zone` only applies with window = \"fixed\""),
        (Some(burst), false, Window::Duration(duration))
            if burst as f64 / rate.count as f64 * duration.as_micros() as f64 > (3660 * DAY).as_micros() as f64 =>
        {
            Err("`burst` would take more than 10 years to refill at this rate; lower `burst` or raise `rate`")
        }
        (Some(burst), false, _) => Ok(LimitKind::Bucket { burst, margin: Micros::ZERO }),
        (None, false, _) => Ok(LimitKind::Rolling { margin: Micros::ZERO }),
        (None, true, window) => Ok(LimitKind::Fixed(Arc::new(Period::new(window, zone.unwrap_or(TimeZone::UTC))))),
    };
    let kind = kind.map_err(|message| diagnostics.report(raw.rate.span(), message)).ok()?;
    let name = diagnostics.parse_optional(&raw.name, parse_label).unwrap_or_else(|| rate.window.to_string());
    let scope = diagnostics.parse_optional(&raw.by, |text| parse_scope(text, is_route_limit)).unwrap_or_default();
    Some(Limit { is_shadow: raw.shadow.unwrap_or(false), scope, ..Limit::new(&name, rate, kind) })
}

fn parse_scope(text: &str, is_route_limit: bool) -> Result<LimitScope, InvalidValue> {
    if !is_route_limit {
        return Err(invalid!("`by` only applies to a route's limits"));
    }
    if let Some((_, name)) = text.split_once(':').filter(|(kind, _)| kind.trim().eq_ignore_ascii_case("header")) {
        return Ok(LimitScope::Header(parse_header_name(name)?.as_str().into()));
    }
    let choices = [
        ("account", &LimitScope::Account),
        ("key", &LimitScope::Key),
        ("ip", &LimitScope::Address),
        ("all", &LimitScope::All),
        ("header:NAME", &LimitScope::All),
    ];
    parse_enum("`by`", &choices)(text).cloned()
}

pub(super) fn build_concurrency_limit(raw: &Option<Spanned<u64>>, diagnostics: &mut Diagnostics<'_>) -> Option<Limit> {
    validate_range(raw, 1..=MAX_COUNT, diagnostics).map(Limit::concurrency)
}

pub(super) fn build_plans(
    raw: &BTreeMap<String, Spanned<raw::Plan>>,
    diagnostics: &mut Diagnostics<'_>,
) -> AHashMap<Arc<str>, Plan> {
    let build_plan = |(index, (name, raw)): (usize, (&String, &Spanned<raw::Plan>))| {
        let name: Arc<str> =
            validate_name("plan name", name).map_err(|error| diagnostics.report(raw.span(), error)).ok()?.into();
        if name.eq_ignore_ascii_case("anonymous") && &*name != "anonymous" {
            diagnostics.report(raw.span(), "the plan for clients without a key is `anonymous`, in lower case");
        }
        let mut limits = build_limits(&raw.limits, None, diagnostics);
        limits.extend(build_concurrency_limit(&raw.concurrency, diagnostics));
        let plan = Plan {
            name: name.clone(),
            index,
            limits,
            max_wait: diagnostics.parse_optional(&raw.max_wait, parse_duration).unwrap_or(Micros::ZERO),
            refund: raw
                .refund
                .iter()
                .flatten()
                .filter_map(|text| diagnostics.parse_value(text, parse_status_range))
                .collect(),
            message: raw.message.as_deref().unwrap_or(Plan::DEFAULT_MESSAGE).into(),
        };
        Some((name, plan))
    };
    raw.iter().enumerate().filter_map(build_plan).collect()
}

fn parse_status_range(text: &str) -> Result<RangeInclusive<u16>, InvalidValue> {
    let lowercase = text.to_ascii_lowercase();
    let range = match lowercase.strip_suffix("xx") {
        Some(class) => class.parse::<u8>().ok().map(|class| u16::from(class) * 100..=u16::from(class) * 100 + 99),
        None => lowercase.parse().ok().map(|status| status..=status),
    };
    range
        .filter(|range| (200..600).contains(range.start()))
        .ok_or_else(|| invalid!("`{text}` is not a status such as \"5xx\" or \"404\""))
}

pub(super) fn build_ban_policy(raw: &raw::Bans, diagnostics: &mut Diagnostics<'_>) -> Option<BanPolicy> {
    let duration = diagnostics.parse_optional(&raw.duration, |text| {
        if text.eq_ignore_ascii_case("forever") { Ok(None) } else { parse_positive_duration(text).map(Some) }
    });
    let rate: Rate = diagnostics.parse_value(&raw.after, str::parse)?;
    Some(BanPolicy {
        after: Limit::new("strikes", rate, get_default_kind(rate)),
        duration: duration.unwrap_or(Some(15 * MINUTE)),
    })
}
