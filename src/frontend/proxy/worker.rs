//! The state of one worker thread.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::shared_state::SharedState;
use crate::admission::{AccessChecker, Admission};
use crate::limiter::Limiter;
use crate::ratelimit::Clock;
use crate::reporting::usage::ThreadUsageBuffer;
use crate::upstream::UpstreamClient;

pub struct Worker {
    pub(super) shared: Arc<SharedState>,
    pub(super) clock: Arc<Clock>,
    pub(super) admission: Admission,
    pub(super) access_checker: Arc<AccessChecker>,
    pub(super) limiter: Arc<Limiter>,
    pub(super) upstream_client: Arc<UpstreamClient>,
    pub(super) usage_buffer: Arc<ThreadUsageBuffer>,
    /// A child of the server's token, so that polling it takes no lock that other threads contend for.
    pub(super) shutdown_token: CancellationToken,
    /// The tasks of its connections and HTTP/2 streams.
    pub(super) tasks: TaskTracker,
}

impl Worker {
    /// Creates a worker for the current runtime.
    pub fn new(shared: Arc<SharedState>, usage_buffer: Arc<ThreadUsageBuffer>) -> Arc<Self> {
        let (upstream_client, clock) = (shared.create_client(), shared.store.clock.clone());
        let limiter = upstream_client.limiter.clone();
        let access_checker = AccessChecker::start(shared.latest_snapshot.clone(), shared.bans.clone(), clock.clone());
        let admission =
            Admission::new(shared.snapshot.clone(), access_checker.clone(), limiter.clone(), usage_buffer.clone());
        Arc::new(Self {
            shutdown_token: shared.shutdown_token.child_token(),
            tasks: TaskTracker::new(),
            shared,
            clock,
            admission,
            access_checker,
            limiter,
            upstream_client,
            usage_buffer,
        })
    }

    /// Waits until every connection and every request in flight has ended.
    pub async fn wait_until_drained(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }
}
