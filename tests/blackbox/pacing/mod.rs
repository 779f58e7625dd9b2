//! Wait queues, upstream budgets and retries.

mod airtable;
mod budgets;
mod clients;
pub mod grants;
mod isolation;
mod margins;
mod reload;
mod retries;
mod shared_base;
mod wait_queue;

use std::time::{Duration, Instant};

use crate::support::RecordedRequest;

fn get_targets(requests: &[RecordedRequest]) -> Vec<&str> {
    requests.iter().map(|request| request.target.as_str()).collect()
}

/// Returns the shortest duration that spans `count` consecutive requests.
fn get_min_window_duration(requests: &[RecordedRequest], count: usize) -> Duration {
    let mut times: Vec<Instant> = requests.iter().map(|request| request.received_at).collect();
    times.sort();
    times.windows(count).map(|window| window[count - 1] - window[0]).min().expect("enough requests")
}
