//! Usage and breaches as they are stored.

use std::ops::AddAssign;
use std::sync::Arc;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::config::Retention;
use crate::ratelimit::{DAY, HOUR, Micros, Period, UnixMicros, Window};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Counts {
    /// Requests that were served.
    pub allowed: u64,
    /// Requests that were rejected with status 429.
    pub limited: u64,
    /// The cost of the served requests, less refunds.
    pub cost: u64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.allowed += other.allowed;
        self.limited += other.limited;
        self.cost += other.cost;
    }
}

/// The duration of the periods by which usage is stored. Periods are aligned to UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Granularity {
    Hour,
    Day,
}

impl Granularity {
    pub const BOTH: [Self; 2] = [Self::Hour, Self::Day];

    pub fn get_duration(self) -> Micros {
        match self {
            Self::Hour => HOUR,
            Self::Day => DAY,
        }
    }

    /// Returns the index of the period that contains `timestamp`. Period 0 starts at the Unix epoch.
    pub fn get_period_index(self, timestamp: UnixMicros) -> i64 {
        timestamp.since_epoch().div_euclid(self.get_duration())
    }

    /// Returns the start and end of the usage that is deleted together with the usage at `timestamp`. Days are deleted
    /// by whole months, so that a monthly total is never partial.
    pub fn get_retention_bounds(self, timestamp: UnixMicros) -> (UnixMicros, UnixMicros) {
        match self {
            Self::Hour => (timestamp.round_down(HOUR), timestamp.round_down(HOUR) + HOUR),
            Self::Day => Period::new(Window::Month, TimeZone::UTC).get_bounds(timestamp),
        }
    }

    /// Returns the index of the oldest period that is within `retention` of `now`.
    pub fn get_first_retained_period(self, now: UnixMicros, retention: Micros) -> i64 {
        self.get_period_index(self.get_retention_bounds(now - retention).0)
    }

    pub fn get_retention(self, retention: Retention) -> Micros {
        match self {
            Self::Hour => retention.hourly,
            Self::Day => retention.daily,
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Hour => "hour",
            Self::Day => "day",
        }
    }
}

/// The usage of one key, under one account, in one period.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UsageRow {
    pub key: Arc<str>,
    pub account: Arc<str>,
    pub counts: Counts,
}

/// The requests of one client that one limit rejected on one route, within one minute.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Breach {
    /// The start of the minute.
    // A stored record has the time of its first rejection, which the listing truncates.
    #[schema(value_type = String, format = DateTime)]
    pub time: Timestamp,
    pub key: Option<String>,
    /// Present if the client had no key.
    pub address: Option<String>,
    pub route: String,
    pub limit: String,
    pub count: u64,
}
