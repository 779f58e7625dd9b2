//! The settings of a new or updated key, and their validation.

use serde::Deserialize;
use utoipa::ToSchema;

use crate::config::{Config, KeyRecord, MAX_KEY_LIMITS, resolve_name, validate_name};
use crate::management::parameter_error::{ParameterError, validate_length};
use crate::ratelimit::{Rate, UnixMicros, parse_timestamp};

pub const DEFAULT_PLAN: &str = "default";
const MAX_NOTE_BYTES: usize = 2000;

#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewKey {
    pub id: String,
    /// The name of a plan in the config. Defaults to `default`.
    pub plan: Option<String>,
    /// Defaults to the id.
    pub account: Option<String>,
    /// A date, an RFC 3339 timestamp, or a duration from now such as `90d`.
    pub expires: Option<String>,
    pub note: Option<String>,
    /// Rates such as `100/minute`, each of which overrides the plan's limit with the same window or adds a limit.
    pub limits: Option<Vec<String>>,
}

/// An omitted field is not changed.
#[derive(Debug, Default, Deserialize, ToSchema, clap::Args)]
#[serde(deny_unknown_fields)]
#[schema(as = KeyChange)]
pub struct KeyUpdate {
    /// The name of a plan in the config; a new key defaults to "default"
    #[arg(long)]
    pub plan: Option<String>,
    /// The account, whose keys share counters; a new key defaults to its id
    #[arg(long)]
    pub account: Option<String>,
    /// A date, an RFC 3339 timestamp, a duration from now such as 90d, or "never"
    #[arg(long, value_name = "WHEN")]
    pub expires: Option<String>,
    /// Any text; an empty value removes the note
    #[arg(long, value_name = "TEXT")]
    pub note: Option<String>,
    /// A rate such as 100/minute that overrides the plan's limit for that window. Repeatable; "none" removes all overrides
    #[arg(long = "limit", alias = "limits", value_name = "RATE")]
    pub limits: Option<Vec<String>>,
}

impl NewKey {
    pub fn from_settings(id: String, KeyUpdate { plan, account, expires, note, limits }: KeyUpdate) -> Self {
        Self { id, plan, account, expires, note, limits }
    }
}

impl KeyUpdate {
    /// Validates each field that is set, and writes it to `record`. A duration in `expires` starts at `now`.
    pub(in crate::management) fn apply_to(
        &self,
        record: &mut KeyRecord,
        config: &Config,
        now: UnixMicros,
    ) -> Result<(), ParameterError> {
        if let Some(plan) = &self.plan {
            let plan_names = config.plans.keys().map(|name| &**name);
            record.plan = resolve_name("plan", plan.trim(), plan_names).map_err(ParameterError::from_name)?.into();
        }
        if let Some(account) = &self.account {
            record.account = validate_name("account", account).map_err(ParameterError::from_name)?.into();
        }
        if let Some(expires) = self.expires.as_deref().map(str::trim) {
            let is_never = expires.is_empty() || expires.eq_ignore_ascii_case("never");
            let timestamp = (!is_never).then(|| parse_timestamp(expires, Some(now))).transpose();
            record.expires = timestamp.map_err(|error| ParameterError::from_timestamp("expires", error))?;
        }
        if let Some(note) = &self.note {
            validate_length("note", note, MAX_NOTE_BYTES)?;
            record.note = (!note.is_empty()).then(|| note.as_str().into());
        }
        if let Some(limits) = &self.limits {
            record.limits = parse_limits(limits)?.iter().map(|rate| rate.to_string().into()).collect();
        }
        Ok(())
    }
}

/// Skips empty values and `none`, so either one alone removes the key's limits.
fn parse_limits(limits: &[String]) -> Result<Vec<Rate>, ParameterError> {
    let rates = limits
        .iter()
        .filter(|text| !text.trim().is_empty() && !text.eq_ignore_ascii_case("none"))
        .map(|text| text.parse().map_err(|error| ParameterError::from_value("limit", text, error)))
        .collect::<Result<Vec<Rate>, _>>()?;
    if rates.len() > MAX_KEY_LIMITS {
        return Err(ParameterError::TooManyLimits(rates.len()));
    }
    for (index, rate) in rates.iter().enumerate() {
        if let Some(earlier_rate) = rates[..index].iter().find(|other| other.window == rate.window) {
            return Err(ParameterError::DuplicateWindow(earlier_rate.to_string(), rate.to_string()));
        }
    }
    Ok(rates)
}
