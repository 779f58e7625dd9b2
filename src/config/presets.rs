//! The limits that `preset = "airtable"` adds to an upstream.

use crate::ratelimit::{Limit, SECOND};

/// The maximum number of records in one Airtable write request.
pub const MAX_BATCH_SIZE: usize = 10;

pub fn build_base_limit() -> Limit {
    Limit::rolling("base", 5, SECOND).with_latency_margin()
}

pub fn build_user_limit() -> Limit {
    Limit::rolling("user", 50, SECOND).with_latency_margin()
}
