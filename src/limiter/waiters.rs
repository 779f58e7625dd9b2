//! Bounds and counts the requests that wait.

use ahash::AHashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::wait_queue::WaitQueueEntry;
use crate::config::Caps;
use crate::error::{Rejection, Resource};
use crate::ratelimit::SubjectId;
use crate::telemetry::metrics;

#[derive(Default)]
pub struct WaiterRegistry(Mutex<WaiterCounts>);

#[derive(Default)]
struct WaiterCounts {
    total: usize,
    by_subject: AHashMap<SubjectId, usize>,
}

/// The subject of a waiting request, and the resource limits on the number of waiters.
#[derive(Clone, Copy, Debug)]
pub struct WaiterLimits<'a> {
    pub subject: SubjectId,
    pub caps: &'a Caps,
}

/// Counts one request as waiting until it is dropped.
pub struct WaiterPermit<'a> {
    registry: &'a WaiterRegistry,
    subject: SubjectId,
    reason: &'static str,
    started_at: Instant,
    /// Keeps the request's position in its wait queue while it is admitted again after a reload.
    pub(super) queue_entry: Option<Box<WaitQueueEntry<'a>>>,
}

impl WaiterRegistry {
    /// `reason` is the metrics' label: `limit` or `upstream`.
    pub fn acquire_permit(
        &self,
        WaiterLimits { subject, caps }: WaiterLimits<'_>,
        reason: &'static str,
    ) -> Result<WaiterPermit<'_>, Rejection> {
        let mut counts = self.0.lock();
        if counts.total >= caps.waiters
            || counts.by_subject.get(&subject).is_some_and(|count| *count >= caps.waiters_per_caller)
        {
            return Err(Rejection::CapacityExceeded(Resource::Waiters));
        }
        counts.total += 1;
        *counts.by_subject.entry(subject).or_default() += 1;
        metrics::WAITERS.with_label_values(&[reason]).inc();
        Ok(WaiterPermit { registry: self, subject, reason, started_at: Instant::now(), queue_entry: None })
    }
}

impl Drop for WaiterPermit<'_> {
    fn drop(&mut self) {
        let mut counts = self.registry.0.lock();
        counts.total -= 1;
        if *counts.by_subject.entry(self.subject).and_modify(|count| *count -= 1).or_default() == 0 {
            counts.by_subject.remove(&self.subject);
        }
        metrics::WAITERS.with_label_values(&[self.reason]).dec();
        metrics::WAIT_DURATION.with_label_values(&[self.reason]).observe(self.started_at.elapsed().as_secs_f64());
    }
}
