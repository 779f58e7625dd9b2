//! The state that the tasks of one queue share on one instance.

use std::sync::Arc;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use super::breaker::CircuitBreaker;
use super::write_order::RecentWrites;
use crate::admission::ConfigSnapshot;
use crate::backend::cache::Cache;
use crate::config::{Config, QueuePolicy, Upstream};
use crate::ratelimit::{Micros, UnixMicros};
use crate::store::{Job, Store, StoreError};
use crate::telemetry::log::Throttle;
use crate::upstream::UpstreamClient;

/// The interval at which a leader checks for jobs that other instances have accepted.
pub(super) const POLL_INTERVAL: Micros = Micros::from_millis(200);

pub(super) struct QueueContext {
    pub queue: Arc<str>,
    /// This instance's id, under which it holds the leader lease.
    pub instance: Arc<str>,
    pub store: Arc<Store>,
    pub snapshot: Arc<ArcSwap<ConfigSnapshot>>,
    pub client: Arc<UpstreamClient>,
    pub cache: Arc<Cache>,
    pub shutdown_token: CancellationToken,
    /// Notified when this instance accepts a job for the queue.
    pub job_notifier: Arc<Notify>,
    /// True from when another instance is known to have held the lease, until this instance acquires it again.
    pub leadership_lost: watch::Sender<bool>,
    pub breaker: Mutex<CircuitBreaker>,
    pub recent_writes: Mutex<RecentWrites>,
}

impl QueueContext {
    pub fn now(&self) -> UnixMicros {
        self.store.clock.now()
    }

    /// Returns `None` if the queue's route was removed. Its accepted jobs must still be delivered.
    pub fn find_policy(&self) -> Option<QueuePolicy> {
        self.snapshot.load().config.routes.iter().find(|route| route.id == self.queue)?.queue
    }

    /// Returns the upstream that `job` was accepted for or, if `config` has none of that name, the route's upstream.
    pub fn find_upstream<'a>(&self, config: &'a Config, job: &Job) -> Option<&'a Arc<Upstream>> {
        let find_route_upstream =
            || config.routes.iter().find(|route| route.id == self.queue).map(|route| &route.upstream);
        config.find_upstream(&job.request.upstream).or_else(find_route_upstream)
    }

    pub fn has_lost_leadership(&self) -> bool {
        *self.leadership_lost.borrow()
    }

    /// Returns true if no further request may be sent.
    pub fn must_stop(&self) -> bool {
        self.has_lost_leadership() || self.shutdown_token.is_cancelled()
    }

    /// Sleeps for `duration`, or until [`Self::must_stop`] becomes true.
    pub async fn sleep_unless_cancelled(&self, duration: Micros) {
        let mut leadership_lost = self.leadership_lost.subscribe();
        tokio::select! {
            _ = self.shutdown_token.run_until_cancelled(tokio::time::sleep(duration.to_std())) => {}
            _ = leadership_lost.wait_for(|is_lost| *is_lost) => {}
        }
    }

    /// Logs nothing while the store is down, since the store logs its own outage.
    pub fn log_store_error(&self, error: &StoreError) {
        static LOG_THROTTLE: Throttle = Throttle::new();
        if self.store.health.is_up() && LOG_THROTTLE.try_acquire() {
            tracing::warn!(queue = &*self.queue, %error, "job delivery is paused because a store operation failed");
        }
    }
}
