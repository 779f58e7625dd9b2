//! The state of an upstream's budget, as reported to the admin API, metrics and refresh scheduling.

use jiff::Timestamp;
use serde::Serialize;
use utoipa::ToSchema;

use crate::ratelimit::UnixMicros;

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Budget {
    pub upstream: String,
    /// A budget scope that this instance has recently sent requests to. Null for the budget of the whole upstream.
    #[serde(rename = "base")]
    pub scope: Option<String>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub paused_until: Option<Timestamp>,
    /// The number of requests that wait for this budget on this instance.
    pub waiting: usize,
    pub limits: Vec<BudgetLimit>,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct BudgetLimit {
    pub name: String,
    pub description: String,
    pub quota: u64,
    pub remaining: u64,
}

/// The remaining quota of a monthly budget, and the bounds of the current month.
#[derive(Clone, Copy, Debug)]
pub struct MonthlyBudgetStatus {
    pub quota: u64,
    pub remaining: u64,
    pub start: UnixMicros,
    pub end: UnixMicros,
}

impl MonthlyBudgetStatus {
    /// Returns the part of `quota` that cache and table refreshes leave for other requests.
    pub fn get_reserve(quota: u64) -> u64 {
        quota / 10
    }

    /// Returns the quota that refreshes may still use.
    pub fn get_available(&self) -> u64 {
        self.remaining.saturating_sub(Self::get_reserve(self.quota))
    }

    /// Whether `request_count` more requests leave enough quota for a constant rate until `end`, with a 5% tolerance.
    pub fn can_afford(&self, request_count: u64, now: UnixMicros) -> bool {
        let remaining_fraction = (self.end - now).as_micros() as f64 / (self.end - self.start).as_micros() as f64;
        let required = (self.quota - Self::get_reserve(self.quota)) as f64
            * (remaining_fraction - 0.05).max(remaining_fraction / 2.0);
        self.get_available().checked_sub(request_count).is_some_and(|remaining| remaining as f64 >= required)
    }
}
