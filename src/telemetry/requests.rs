//! Caches the per-request metric series for one config, which avoids a locked registry lookup per request.

use std::sync::OnceLock;

use prometheus::{Histogram, IntCounter};

use super::metrics::{CACHE_REQUESTS, NONE, REQUEST_DURATION, REQUESTS};
use crate::config::{Config, Plan, Route};
use crate::telemetry::Outcome;

type OutcomeCounters = [OnceLock<IntCounter>; Outcome::COUNT];

/// Indexed by route and plan index plus 1. Index 0 is for requests without a route or without a plan.
pub struct RequestMetrics {
    routes: Vec<OnceLock<RouteSeries>>,
    plan_count: usize,
}

struct RouteSeries {
    requests: Vec<OnceLock<Box<OutcomeCounters>>>,
    duration: Histogram,
    cache: [OnceLock<IntCounter>; 3],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheResult {
    Hit,
    Stale,
    Miss,
}

impl RequestMetrics {
    pub fn new(config: &Config) -> Self {
        // The last index is for `Config::shadow_route`.
        let metrics = Self {
            routes: (0..config.routes.len() + 2).map(|_| OnceLock::new()).collect(),
            plan_count: config.plans.len(),
        };
        // `rate()` misses the initial value of a new series, so small configs create theirs at zero.
        if config.routes.len() * config.plans.len() <= 100 {
            for (route, plan) in
                config.routes.iter().flat_map(|route| config.plans.values().map(move |plan| (route, plan)))
            {
                if route.auth != crate::config::AuthMode::None && route.allows_plan(Some(&plan.name)) {
                    metrics.get_counter(Some(route), Some(plan), Outcome::Allowed);
                    metrics.get_counter(Some(route), Some(plan), Outcome::Limited);
                }
            }
        }
        metrics
    }

    pub fn record(&self, route: Option<&Route>, plan: Option<&Plan>, outcome: Outcome, seconds: f64) {
        self.get_counter(route, plan, outcome).inc();
        self.get_series(route).duration.observe(seconds);
    }

    pub fn record_cache_read(&self, route: &Route, result: CacheResult) {
        let label = ["hit", "stale", "miss"][result as usize];
        self.get_series(Some(route)).cache[result as usize]
            .get_or_init(|| CACHE_REQUESTS.with_label_values(&[&route.name, label]))
            .inc();
    }

    fn get_counter(&self, route: Option<&Route>, plan: Option<&Plan>, outcome: Outcome) -> &IntCounter {
        let counters = self.get_series(route).requests[plan.map_or(0, |plan| plan.index + 1)].get_or_init(Box::default);
        let build_labels =
            || [route.map_or(NONE, |route| &route.name), outcome.as_str(), plan.map_or(NONE, |plan| &plan.name)];
        counters[outcome as usize].get_or_init(|| REQUESTS.with_label_values(&build_labels()))
    }

    fn get_series(&self, route: Option<&Route>) -> &RouteSeries {
        self.routes[route.map_or(0, |route| route.index + 1)].get_or_init(|| RouteSeries {
            requests: (0..=self.plan_count).map(|_| OnceLock::new()).collect(),
            duration: REQUEST_DURATION.with_label_values(&[route.map_or(NONE, |route| &route.name)]),
            cache: Default::default(),
        })
    }
}
