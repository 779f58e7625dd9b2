//! One worker thread's counts, which a background task collects.

use std::sync::Arc;

use ahash::AHashMap;
use parking_lot::Mutex;

use super::TrafficSample;
use crate::http::Address;
use crate::ratelimit::UnixMicros;
use crate::store::{BanTarget, Counts, Granularity, Key};
use crate::telemetry::Outcome;

/// The capacity of `breaches` and `violations` between collections. Further addresses are dropped; keys never are.
const MAX_CLIENT_COUNT: usize = 5000;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ClientIdentity {
    Key(Arc<str>),
    Address(Address),
}

/// The rejected client, the route name and the limit name.
pub(super) type BreachKey = (ClientIdentity, Arc<str>, Arc<str>);
/// An hour since the epoch, a key, and its counts in that hour.
pub(super) type HourlyUsage = (i64, Arc<Key>, Counts);

#[derive(Default)]
pub struct ThreadUsageBuffer(Mutex<UsageCounts>);

#[derive(Default)]
struct UsageCounts {
    /// By the `Key`'s pointer and the hour. The entry's `Arc` prevents reuse of the pointer.
    usage: AHashMap<(usize, i64), (Arc<Key>, Counts)>,
    breaches: AHashMap<BreachKey, u64>,
    violations: AHashMap<ClientIdentity, u64>,
    traffic: TrafficSample,
}

impl ThreadUsageBuffer {
    pub fn record_request(&self, outcome: Outcome, key_usage: Option<(&Arc<Key>, Counts)>, now: UnixMicros) {
        let mut totals = self.0.lock();
        totals.traffic.add_outcome(outcome);
        if let Some((key, counts)) = key_usage {
            let entry_key = (Arc::as_ptr(key).addr(), Granularity::Hour.get_period_index(now));
            totals.usage.entry(entry_key).or_insert_with(|| (key.clone(), Counts::default())).1 += counts;
        }
    }

    pub fn record_cache_read(&self, is_hit: bool) {
        let traffic = &mut self.0.lock().traffic;
        *if is_hit { &mut traffic.cache_hits } else { &mut traffic.cache_misses } += 1;
    }

    pub fn record_breach(&self, client: ClientIdentity, route: &Arc<str>, limit: &Arc<str>) {
        let is_key = matches!(client, ClientIdentity::Key(_));
        increment_count(&mut self.0.lock().breaches, (client, route.clone(), limit.clone()), is_key);
    }

    pub fn record_violation(&self, client: ClientIdentity) {
        let is_key = matches!(client, ClientIdentity::Key(_));
        increment_count(&mut self.0.lock().violations, client, is_key);
    }

    pub fn take_violations(&self) -> impl Iterator<Item = (BanTarget, u64)> + use<> {
        let violations = std::mem::take(&mut self.0.lock().violations);
        violations.into_iter().map(|(client, count)| match client {
            ClientIdentity::Key(id) => (BanTarget::Key(id), count),
            ClientIdentity::Address(address) => (BanTarget::Address(address.to_network()), count),
        })
    }

    pub(super) fn take_usage(&self) -> impl Iterator<Item = HourlyUsage> + use<> {
        let usage = &mut self.0.lock().usage;
        let entries = std::mem::replace(usage, AHashMap::with_capacity(usage.len()));
        entries.into_iter().map(|((_, hour), (key, counts))| (hour, key, counts))
    }

    pub(super) fn take_breaches(&self) -> AHashMap<BreachKey, u64> {
        std::mem::take(&mut self.0.lock().breaches)
    }

    pub(super) fn take_traffic(&self) -> TrafficSample {
        std::mem::take(&mut self.0.lock().traffic)
    }
}

fn increment_count<K: Eq + std::hash::Hash>(counts: &mut AHashMap<K, u64>, entry_key: K, ignores_capacity: bool) {
    if ignores_capacity || counts.len() < MAX_CLIENT_COUNT || counts.contains_key(&entry_key) {
        *counts.entry(entry_key).or_default() += 1;
    }
}
