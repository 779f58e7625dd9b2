//! Cancels a batch's wait for the upstream's budget after a reload, a loss of leadership or a dropped job.

use std::sync::Arc;

use bytes::Bytes;

use super::context::QueueContext;
use crate::admission::ConfigSnapshot;
use crate::error::{DownstreamError, ProxyError};
use crate::ratelimit::Micros;
use crate::store::Job;
use crate::upstream::{BodyLength, BodySource};

const CHECK_INTERVAL: Micros = Micros::from_millis(250);

/// An empty request body that reports a client disconnect, which is what cancels the wait of a live request.
pub(super) struct WaitCancellation<'a> {
    pub context: &'a QueueContext,
    pub snapshot: &'a Arc<ConfigSnapshot>,
    /// The jobs of the batch that are still `queued`.
    pub jobs: &'a [Job],
}

impl WaitCancellation<'_> {
    /// A reload may have changed the budget or the token, and a dropped job's id may have been reused.
    async fn is_outdated(&self) -> bool {
        if self.context.has_lost_leadership() || !Arc::ptr_eq(self.snapshot, &self.context.snapshot.load()) {
            return true;
        }
        for job in self.jobs {
            let result = self.context.store.jobs.list(&job.queue, job.state, job.number - 1, 1).await;
            if result.is_ok_and(|jobs| jobs.first().is_none_or(|first| first.number != job.number)) {
                return true;
            }
        }
        false
    }
}

impl BodySource for WaitCancellation<'_> {
    fn get_length(&self) -> BodyLength {
        BodyLength::Absent
    }

    async fn next_chunk(&mut self) -> Result<Option<Bytes>, ProxyError> {
        Ok(None)
    }

    async fn wait_for_abort(&mut self) -> ProxyError {
        loop {
            tokio::time::sleep(CHECK_INTERVAL.to_std()).await;
            if self.is_outdated().await {
                return ProxyError::Downstream(DownstreamError::Disconnected);
            }
        }
    }

    fn rewind(&mut self) -> bool {
        true
    }
}
