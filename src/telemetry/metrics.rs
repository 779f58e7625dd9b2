//! Declares every metric. No label value is controlled by a client.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use prometheus::core::{Collector, Desc, Describer};
use prometheus::proto::MetricFamily;
use prometheus::{
    GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    TextEncoder,
};

const LATENCY_BUCKETS: &[f64] =
    &[0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0];
const WAIT_BUCKETS: &[f64] = &[0.01, 0.05, 0.25, 1.0, 2.5, 5.0, 15.0, 30.0, 60.0, 300.0];

const CAP_LABELS: &[&str] = &[
    "addresses",
    "bans",
    "connect_time",
    "header_size",
    "header_time",
    "held_bodies",
    "held_body",
    "idle_time",
    "max_body",
    "max_jobs",
    "open_files",
    "stall_time",
    "streams",
    "table_size",
    "waiters",
];

/// The label of a request that has no route or no plan.
pub const NONE: &str = "none";

macro_rules! metrics {
    ($($name:ident: $kind:ty = $make:expr;)*) => {
        $(pub static $name: LazyLock<$kind> = LazyLock::new(|| register_metric($make));)*

        fn register_all() -> Vec<&'static dyn Collector> {
            vec![$(&*$name),*]
        }
    };
}

metrics! {
    // The registry hashes label values without a separator, so `outcome` separates the two user-defined names.
    REQUESTS: IntCounterVec = IntCounterVec::new(build_opts("requests_total", "Requests, by outcome."), &["route", "outcome", "plan"]);
    REQUEST_DURATION: HistogramVec = HistogramVec::new(build_histogram_opts("request_duration", "Time from the request headers to the last byte of the response.", LATENCY_BUCKETS), &["route"]);
    SHADOW_REJECTIONS: IntCounterVec = IntCounterVec::new(build_opts("shadow_refusals_total", "Requests that a limit in shadow mode would have rejected."), &["limit"]);
    CAP_HITS: IntCounterVec = IntCounterVec::new(build_opts("cap_hits_total", "Requests and connections that reached a resource limit or timeout."), &["cap"]);
    CONNECTIONS: IntGauge = IntGauge::with_opts(build_opts("connections", "Open client connections."));
    WAITERS: IntGaugeVec = IntGaugeVec::new(build_opts("waiters", "Requests waiting for a client's limit or an upstream's budget."), &["for"]);
    WAIT_DURATION: HistogramVec = HistogramVec::new(build_histogram_opts("wait_duration", "Wait time of the requests that waited.", WAIT_BUCKETS), &["for"]);
    UPSTREAM_REQUESTS: IntCounterVec = IntCounterVec::new(build_opts("upstream_requests_total", "Upstream attempts, by response status or error kind."), &["upstream", "status"]);
    UPSTREAM_RETRIES: IntCounterVec = IntCounterVec::new(build_opts("upstream_retries_total", "Upstream attempts other than a request's first."), &["upstream"]);
    UPSTREAM_PAUSES: IntCounterVec = IntCounterVec::new(build_opts("upstream_pauses_total", "Pauses caused by a 429 response from the upstream."), &["upstream"]);
    UPSTREAM_BUDGET: UpstreamLimitGauge = UpstreamLimitGauge::new(build_opts("upstream_budget_remaining", "Remaining quota of an upstream limit."));
    UPSTREAM_QUOTA: UpstreamLimitGauge = UpstreamLimitGauge::new(build_opts("upstream_budget_quota", "Total quota of an upstream limit."));
    CACHE_REQUESTS: IntCounterVec = IntCounterVec::new(build_opts("cache_requests_total", "Reads on cached routes, by result: hit, stale or miss."), &["route", "result"]);
    CACHE_SIZE: IntGauge = IntGauge::with_opts(build_opts("cache_size_bytes", "Size of the response cache in bytes."));
    JOBS: IntGaugeVec = IntGaugeVec::new(build_opts("queue_depth", "Stored jobs in a state other than done."), &["queue", "state"]);
    OLDEST_JOB: GaugeVec = GaugeVec::new(build_opts("queue_oldest_job_age_seconds", "Age of the oldest queued job."), &["queue"]);
    JOBS_FINISHED: IntCounterVec = IntCounterVec::new(build_opts("jobs_finished_total", "Jobs that reached the state done, failed or unknown."), &["queue", "state"]);
    STORE_UP: IntGauge = IntGauge::with_opts(build_opts("store_up", "1 if the store is available, otherwise 0."));
    STORE_DURATION: Histogram = Histogram::with_opts(build_histogram_opts("store_duration", "Duration of one batch of counter updates in Redis, or of one save of the embedded store's counters.", LATENCY_BUCKETS));
    INSTANCES: IntGauge = IntGauge::with_opts(build_opts("instances", "Instances registered in the store."));
    ALERTS: IntCounterVec = IntCounterVec::new(build_opts("alerts_total", "Alert messages, by result: sent, failed or dropped."), &["result"]);
    LOG_LINES_DROPPED: IntCounter = IntCounter::with_opts(build_opts("log_lines_dropped_total", "Log lines dropped because the log consumer was too slow."));
    RELOAD_SUCCESS: IntGauge = IntGauge::with_opts(build_opts("config_reload_success", "0 if the last config reload failed, otherwise 1."));
    BUILD_INFO: IntGaugeVec = IntGaugeVec::new(build_opts("build_info", "Always 1, with the version as a label."), &["version"]);
}

/// A gauge per upstream and limit. `GaugeVec` hashes label values without a separator, so it would merge
/// (`api`, `110s`) with (`api1`, `10s`).
#[derive(Clone)]
pub struct UpstreamLimitGauge {
    opts: Opts,
    desc: Desc,
    values: Arc<Mutex<LimitValues>>,
}

/// Values by upstream name and limit name.
pub type LimitValues = BTreeMap<(String, String), u64>;

impl UpstreamLimitGauge {
    fn new(opts: Opts) -> prometheus::Result<Self> {
        let desc = opts.clone().variable_label("upstream").variable_label("limit").describe()?;
        Ok(Self { opts, desc, values: Arc::default() })
    }

    pub fn replace(&self, values: LimitValues) {
        *self.values.lock() = values;
    }
}

impl Collector for UpstreamLimitGauge {
    fn desc(&self) -> Vec<&Desc> {
        vec![&self.desc]
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let collect_series = |((upstream, limit), value): (&(String, String), &u64)| {
            let opts = self.opts.clone().const_label("upstream", upstream).const_label("limit", limit);
            let gauge = IntGauge::with_opts(opts).expect("the name and labels were described once already");
            gauge.set(*value as i64);
            gauge.collect()
        };
        self.values.lock().iter().flat_map(collect_series).collect()
    }
}

/// Creates the known series at zero, because `rate()` misses the initial value of a new series.
pub fn init() {
    register_all();
    for cap in CAP_LABELS {
        CAP_HITS.with_label_values(&[cap]);
    }
    for result in ["sent", "failed", "dropped"] {
        ALERTS.with_label_values(&[result]);
    }
    for reason in ["limit", "upstream"] {
        WAITERS.with_label_values(&[reason]);
        WAIT_DURATION.with_label_values(&[reason]);
    }
    BUILD_INFO.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
    RELOAD_SUCCESS.set(1);
    STORE_UP.set(1);
}

/// Counts one hit of the resource limit whose setting is named `cap`.
pub fn record_cap_hit(cap: &str) {
    CAP_HITS.with_label_values(&[cap]).inc();
}

/// Returns all metrics in the Prometheus text format.
pub fn render() -> String {
    TextEncoder::new().encode_to_string(&prometheus::gather()).unwrap_or_default()
}

fn build_opts(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("tollgate")
}

fn build_histogram_opts(name: &str, help: &str, buckets: &[f64]) -> HistogramOpts {
    HistogramOpts::from(build_opts(&format!("{name}_seconds"), help)).buckets(buckets.to_vec())
}

fn register_metric<M: Collector + Clone + 'static>(metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("a metric's name and labels are valid");
    prometheus::register(Box::new(metric.clone())).expect("each metric has its own name");
    metric
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_declared_metric_is_documented() {
        let docs = include_str!("../../docs/metrics.md");
        for desc in super::register_all().into_iter().flat_map(|metric| metric.desc()) {
            assert!(docs.contains(&format!("\n| `{}` |", desc.fq_name)), "docs/metrics.md lacks {}", desc.fq_name);
        }
    }
}
