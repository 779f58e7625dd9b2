//! The traffic of the last 15 minutes, which each instance publishes for the dashboard.

use std::collections::BTreeMap;
use std::sync::Arc;

use ahash::AHashMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{ThreadUsageBuffer, TrafficSample};
use crate::ratelimit::{Micros, SECOND, UnixMicros};
use crate::store::Counts;

const INTERVAL_SECONDS: i64 = 5;
const REPORT_WINDOW: Micros = Micros::from_mins(15);
/// A key's counts are split into this many buckets of `REPORT_WINDOW`, which expire one at a time.
const BUCKET_COUNT: usize = 3;
/// The length of `busiest` and of `most_limited` in one instance's report.
const PUBLISHED_KEY_COUNT: usize = 50;
const DISPLAYED_KEY_COUNT: usize = 10;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct KeyTraffic {
    pub key: String,
    pub allowed: u64,
    pub limited: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = Report)]
pub struct TrafficReport {
    /// Oldest first.
    pub points: Vec<TrafficSample>,
    pub busiest: Vec<KeyTraffic>,
    pub most_limited: Vec<KeyTraffic>,
}

#[derive(Default)]
pub struct TrafficAggregator {
    points: BTreeMap<i64, TrafficSample>,
    keys: AHashMap<Arc<str>, [(u64, u64); BUCKET_COUNT]>,
    /// The number of the current bucket, counted from the epoch.
    bucket_number: i64,
    /// The cached `busiest` and `most_limited` lists. `None` after a key's counts change.
    top_keys: Option<(Vec<KeyTraffic>, Vec<KeyTraffic>)>,
    has_new_traffic: bool,
    last_report_at: UnixMicros,
}

fn get_interval_start(time: UnixMicros) -> i64 {
    time.since_epoch() / SECOND / INTERVAL_SECONDS * INTERVAL_SECONDS
}

impl TrafficAggregator {
    pub fn collect(&mut self, buffers: &[Arc<ThreadUsageBuffer>], now: UnixMicros) {
        let sample = self
            .points
            .entry(get_interval_start(now))
            .or_insert(TrafficSample { time: get_interval_start(now), ..TrafficSample::default() });
        let previous_count = sample.get_request_count();
        buffers.iter().for_each(|buffer| sample.add_sample(&buffer.take_traffic()));
        self.has_new_traffic |= sample.get_request_count() > previous_count;
        self.points.retain(|time, _| *time > get_interval_start(now - REPORT_WINDOW));
    }

    pub(super) fn add_key(&mut self, id: &Arc<str>, counts: Counts, now: UnixMicros) {
        self.expire_buckets(now);
        let bucket = &mut self.keys.entry(id.clone()).or_default()[self.bucket_number as usize % BUCKET_COUNT];
        *bucket = (bucket.0 + counts.allowed, bucket.1 + counts.limited);
        self.top_keys = None;
    }

    /// Returns a report if the traffic has changed, at most once per second.
    pub fn report_if_new(&mut self, now: UnixMicros) -> Option<TrafficReport> {
        self.expire_buckets(now);
        if (now - self.last_report_at).abs() < SECOND || (!self.has_new_traffic && self.top_keys.is_some()) {
            return None;
        }
        (self.has_new_traffic, self.last_report_at) = (false, now);
        let sums = self.keys.iter().map(|(id, buckets)| {
            (&**id, buckets.iter().map(|bucket| bucket.0).sum(), buckets.iter().map(|bucket| bucket.1).sum())
        });
        let (busiest, most_limited) =
            self.top_keys.get_or_insert_with(|| find_top_keys(sums.collect(), PUBLISHED_KEY_COUNT)).clone();
        let points = self.points.values().filter(|sample| sample.get_request_count() > 0);
        Some(TrafficReport { points: points.copied().collect(), busiest, most_limited })
    }

    fn expire_buckets(&mut self, now: UnixMicros) {
        let bucket = now.since_epoch() / (REPORT_WINDOW / BUCKET_COUNT as i64);
        for new_bucket in (self.bucket_number + 1..=bucket).take(BUCKET_COUNT) {
            self.keys.retain(|_, buckets| {
                buckets[new_bucket as usize % BUCKET_COUNT] = (0, 0);
                *buckets != [(0, 0); BUCKET_COUNT]
            });
            self.top_keys = None;
        }
        self.bucket_number = bucket;
    }
}

impl TrafficReport {
    /// Sums the `reports` of all instances. The result has a sample for every interval, even without traffic.
    pub fn merge(reports: &[Self], now: UnixMicros) -> Self {
        let times = (get_interval_start(now - REPORT_WINDOW) + INTERVAL_SECONDS..=get_interval_start(now))
            .step_by(INTERVAL_SECONDS as usize);
        let mut points: BTreeMap<_, _> =
            times.map(|time| (time, TrafficSample { time, ..TrafficSample::default() })).collect();
        let mut keys: AHashMap<&str, (u64, u64)> = AHashMap::new();
        for report in reports {
            report
                .points
                .iter()
                .for_each(|sample| points.get_mut(&sample.time).into_iter().for_each(|sum| sum.add_sample(sample)));
            let reported_keys: AHashMap<_, _> =
                report.busiest.iter().chain(&report.most_limited).map(|key| (key.key.as_str(), key)).collect();
            for (id, key) in reported_keys {
                let sum = keys.entry(id).or_default();
                *sum = (sum.0 + key.allowed, sum.1 + key.limited);
            }
        }
        let (busiest, most_limited) =
            find_top_keys(keys.into_iter().map(|(id, sum)| (id, sum.0, sum.1)).collect(), DISPLAYED_KEY_COUNT);
        Self { points: points.into_values().collect(), busiest, most_limited }
    }
}

/// Returns the `count` busiest and the `count` most limited of `keys`, which are (id, allowed, limited).
fn find_top_keys(mut keys: Vec<(&str, u64, u64)>, count: usize) -> (Vec<KeyTraffic>, Vec<KeyTraffic>) {
    let mut select_top = |score: fn(u64, u64) -> u64| {
        let compare =
            |a: &(&str, u64, u64), b: &(&str, u64, u64)| score(b.1, b.2).cmp(&score(a.1, a.2)).then(a.0.cmp(b.0));
        let count = count.min(keys.len());
        if count < keys.len() {
            keys.select_nth_unstable_by(count, compare);
        }
        keys[..count].sort_unstable_by(compare);
        let nonzero_keys = keys[..count].iter().filter(|key| score(key.1, key.2) > 0);
        nonzero_keys.map(|&(key, allowed, limited)| KeyTraffic { key: key.to_owned(), allowed, limited }).collect()
    };
    (select_top(|allowed, limited| allowed + limited), select_top(|_, limited| limited))
}
