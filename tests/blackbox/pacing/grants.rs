//! Reads the send permits that tollgate logs. Unlike arrival times at a mock, their times exclude scheduling delays
//! in the test process.

use std::time::Duration;

use serde::Deserialize;

use crate::support::{Config, TestEnvironment, Tollgate, start_instances_in, wait_until};

/// One granted send permit. The times are Unix microseconds.
#[derive(Clone, Debug, Deserialize)]
pub struct Grant {
    upstream: String,
    pub budget_scope: Option<String>,
    pub scheduled_at: u64,
    pub granted_at: u64,
}

/// Builds an environment in which tollgate logs every grant.
pub fn build_logging_environment(config: &Config) -> TestEnvironment {
    TestEnvironment::new(config).env("TOLLGATE_LOG", "debug")
}

pub async fn start_logging_instances(config: &Config, instance_count: usize) -> Vec<Tollgate> {
    start_instances_in((0..instance_count).map(|_| build_logging_environment(config))).await
}

/// Returns the grants for `upstream` in order of time, once they match the `received_count` requests at its mock.
/// A request that was sent without a permit therefore fails the test.
pub async fn collect_grants(instances: &[Tollgate], upstream: &str, received_count: usize) -> Vec<Grant> {
    let read_grants = || {
        let logs: Vec<_> = instances.iter().map(Tollgate::read_logs).collect();
        let lines = logs.iter().flat_map(|log| log.lines()).filter(|line| line.contains("a send permit was granted"));
        // The last line may be incomplete.
        let grants = lines.filter_map(|line| serde_json::from_str::<Grant>(line).ok());
        grants.filter(|grant| grant.upstream == upstream).collect::<Vec<_>>()
    };
    let description = format!("each of {received_count} requests has a logged permit");
    wait_until(&description, async || read_grants().len() >= received_count).await;
    let mut grants = read_grants();
    assert_eq!(grants.len(), received_count, "every permit must be used once");
    grants.sort_by_key(|grant| grant.granted_at);
    grants
}

/// Returns the durations that `count` consecutive `times` span, shortest first.
pub fn compute_spans(times: impl Iterator<Item = u64>, count: usize) -> Vec<Duration> {
    let mut times: Vec<_> = times.collect();
    times.sort();
    let mut spans: Vec<_> = times.windows(count).map(|run| Duration::from_micros(run[count - 1] - run[0])).collect();
    spans.sort();
    spans
}

/// Asserts that at most `quota` permits were granted within any `window`.
#[track_caller]
pub fn assert_max_rate(grants: &[Grant], quota: usize, window: Duration) {
    let shortest = compute_spans(grants.iter().map(|grant| grant.granted_at), quota + 1)[0];
    let offsets: Vec<_> = grants.iter().map(|grant| (grant.granted_at - grants[0].granted_at) / 1000).collect();
    assert!(shortest >= window, "{} permits within {shortest:?}, expected {window:?}: {offsets:?} ms", quota + 1);
}

/// Asserts that every permit was granted at most `tolerance` after its reserved time.
#[track_caller]
pub fn assert_within_reservations(grants: &[Grant], tolerance: Duration) {
    for grant in grants {
        let delay = Duration::from_micros(grant.granted_at.saturating_sub(grant.scheduled_at));
        assert!(delay <= tolerance, "{grant:?} is {delay:?} late, expected at most {tolerance:?}");
    }
}
