//! The metrics port: `/metrics`, `/live` and `/ready`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;

use crate::frontend::admin::Admin;
use crate::ratelimit::{Micros, UnixMicros};
use crate::telemetry::metrics::{self, LimitValues};

/// After this timeout, the gauges that need the store keep their previous values and the scrape still succeeds.
const COLLECT_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(super) struct Probes {
    admin: Admin,
    is_ready: Arc<AtomicBool>,
}

impl Probes {
    pub fn new(admin: Admin) -> Self {
        Self { admin, is_ready: Arc::default() }
    }

    pub fn set_ready(&self, is_ready: bool) {
        self.is_ready.store(is_ready, Ordering::Release);
    }

    pub fn build_router(&self) -> Router {
        Router::new()
            .route("/", get("tollgate serves /metrics, /live and /ready on this port.\n"))
            .route("/metrics", get(scrape_metrics))
            .route("/live", get("live\n"))
            .route("/ready", get(get_readiness))
            .with_state(self.clone())
    }

    /// Sets the remaining amount of each budget. For a per-base Airtable limit, it is the minimum over the recent bases.
    async fn update_budget_gauges(&self) {
        let (mut remaining, mut quotas) = (LimitValues::new(), LimitValues::new());
        for upstream in &self.admin.shared.snapshot.load_full().config.upstreams {
            for limit in self.admin.client.read_budgets(upstream).await.into_iter().flat_map(|budget| budget.limits) {
                let labels = (upstream.name.to_string(), limit.name);
                if remaining.get(&labels).is_none_or(|minimum| limit.remaining < *minimum) {
                    remaining.insert(labels.clone(), limit.remaining);
                    quotas.insert(labels, limit.quota);
                }
            }
        }
        metrics::UPSTREAM_BUDGET.replace(remaining);
        metrics::UPSTREAM_QUOTA.replace(quotas);
    }

    /// Exports the counters of rare events as zero, so that `increase()` detects their first increment.
    fn initialize_counters(&self) {
        let config = &self.admin.shared.snapshot.load().config;
        for upstream in config.upstreams.iter().filter(|upstream| upstream.is_managed) {
            metrics::UPSTREAM_PAUSES.with_label_values(&[&upstream.name]);
            metrics::UPSTREAM_RETRIES.with_label_values(&[&upstream.name]);
        }
        for route in config.routes.iter().filter(|route| route.queue.is_some()) {
            for state in ["done", "failed", "unknown"] {
                metrics::JOBS_FINISHED.with_label_values(&[&*route.name, state]);
            }
        }
    }

    async fn update_queue_gauges(&self) {
        let store = &self.admin.store;
        if store.is_shared() && !store.health.is_up() {
            return;
        }
        let Ok(queues) = self.admin.create_job_service().list_queues().await else { return };
        metrics::JOBS.reset();
        metrics::OLDEST_JOB.reset();
        for queue in queues {
            for (state, job_count) in [
                ("queued", queue.queued),
                ("sending", queue.sending),
                ("failed", queue.failed),
                ("unknown", queue.unknown),
            ] {
                metrics::JOBS.with_label_values(&[&queue.name, state]).set(job_count as i64);
            }
            let age = queue.oldest.map_or(Micros::ZERO, |oldest| store.clock.now() - UnixMicros::from(oldest));
            metrics::OLDEST_JOB.with_label_values(&[&queue.name]).set(age.max(Micros::ZERO).as_secs_f64());
        }
    }
}

async fn get_readiness(State(probes): State<Probes>) -> impl IntoResponse {
    if probes.is_ready.load(Ordering::Acquire) {
        (StatusCode::OK, "ready\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "not ready\n")
    }
}

async fn scrape_metrics(State(probes): State<Probes>) -> impl IntoResponse {
    probes.initialize_counters();
    metrics::CACHE_SIZE.set(probes.admin.shared.cache.get_size() as i64);
    let _ = tokio::time::timeout(COLLECT_TIMEOUT, async {
        tokio::join!(probes.update_budget_gauges(), probes.update_queue_gauges())
    })
    .await;
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], metrics::render())
}
