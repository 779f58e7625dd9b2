//! The filter and the rows of a usage report.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::store::Counts;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[schema(as = By)]
pub enum ReportGranularity {
    Hour,
    #[default]
    Day,
    Month,
}

#[derive(Clone, Debug, Default, Deserialize, IntoParams, clap::Args)]
#[into_params(parameter_in = Query)]
pub struct UsageFilter {
    /// The first month or day in UTC, or a timestamp, which is rounded down to the hour
    #[arg(long, value_name = "WHEN")]
    pub from: Option<String>,
    /// The last month or day, which is included, or a timestamp, which is rounded down to the hour and excluded
    #[arg(long, value_name = "WHEN")]
    pub to: Option<String>,
    /// Only the key with this id
    #[arg(long, value_name = "ID")]
    pub key: Option<String>,
    /// Only this account's keys
    #[arg(long)]
    pub account: Option<String>,
    /// The duration of each period in the report. Defaults to day
    #[arg(long, value_name = "PERIOD")]
    #[param(inline)]
    pub by: Option<ReportGranularity>,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct UsageLine {
    #[schema(value_type = String)]
    pub key: Arc<str>,
    #[schema(value_type = String)]
    pub account: Arc<str>,
    /// In UTC: `2030-01-31T12:00:00Z`, `2030-01-31` or `2030-01`.
    #[schema(value_type = String)]
    pub period: Arc<str>,
    #[serde(flatten)]
    pub counts: Counts,
}
