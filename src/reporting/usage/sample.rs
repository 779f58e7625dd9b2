//! The request counts of one interval of the dashboard's traffic chart.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::telemetry::Outcome;

/// The request counts of a 5-second interval.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = Point)]
pub struct TrafficSample {
    /// The start of the interval, as a Unix timestamp in seconds.
    pub time: i64,
    pub allowed: u64,
    /// Rejected with 429, because of a client's limit or an upstream's budget.
    pub limited: u64,
    /// Rejected for another reason, or failed.
    pub other: u64,
    pub cache_hits: u64,
    pub cache_misses: u64,
}

impl TrafficSample {
    pub(super) fn add_outcome(&mut self, outcome: Outcome) {
        match outcome {
            Outcome::Allowed => self.allowed += 1,
            Outcome::Limited | Outcome::UpstreamLimited => self.limited += 1,
            Outcome::Preflight | Outcome::Status => {}
            _ => self.other += 1,
        }
    }

    pub(super) fn get_request_count(&self) -> u64 {
        self.allowed + self.limited + self.other
    }

    pub(super) fn add_sample(&mut self, other: &Self) {
        self.allowed += other.allowed;
        self.limited += other.limited;
        self.other += other.other;
        self.cache_hits += other.cache_hits;
        self.cache_misses += other.cache_misses;
    }
}
