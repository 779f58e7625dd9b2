//! The permits that an attempt holds.

use std::sync::Arc;

use tokio::sync::Notify;

use super::pool::Connection;
use super::request::UpstreamRequest;
use crate::limiter::{Decision, Lease};
use crate::ratelimit::UnixMicros;

/// Permits sending one request on `connection` until `send_deadline`.
pub struct SendPermit {
    pub(super) connection: Connection,
    pub(super) slot: Option<ConcurrencyPermit>,
    /// A later send would use more than half of a limit's latency margin, and could arrive in the next window.
    pub(super) send_deadline: UnixMicros,
    /// See [`Self::is_paced`].
    pub(super) is_paced: bool,
    pub(super) reservation: Option<Box<Decision>>,
    /// Replaces the request if a reload has changed its upstream.
    pub(super) updated_request: Option<Box<UpstreamRequest>>,
}

/// One unit of the upstream's `concurrency`. Dropping it releases `lease` and then notifies `release_notifier`.
pub(super) struct ConcurrencyPermit {
    lease: Option<Lease>,
    release_notifier: Arc<Notify>,
}

impl SendPermit {
    /// Returns a permit for an upstream that has no budget.
    pub(super) fn without_budget(connection: Connection) -> Self {
        Self {
            connection,
            slot: None,
            send_deadline: UnixMicros::NEVER,
            is_paced: false,
            reservation: None,
            updated_request: None,
        }
    }

    /// Whether the request must be written immediately, without being batched with the thread's other writes.
    pub(super) fn is_paced(&self) -> bool {
        self.is_paced
    }

    /// Whether `now` is outside the reservation. An expired permit must be cancelled, not used.
    pub fn has_expired(&self, now: UnixMicros) -> bool {
        now > self.send_deadline
    }

    /// Whether the permit has expired or the upstream has closed its connection.
    pub fn is_late(&self, now: UnixMicros) -> bool {
        self.has_expired(now) || !self.connection.stream.is_reusable()
    }
}

impl ConcurrencyPermit {
    pub fn new(lease: Lease, release_notifier: Arc<Notify>) -> Self {
        Self { lease: Some(lease), release_notifier }
    }

    /// Unlike a drop, completes the release before it returns, so that the caller's next reservation finds the slot free.
    pub async fn release(mut self) {
        if let Some(lease) = self.lease.take() {
            lease.release().await;
            self.release_notifier.notify_waiters();
        }
    }
}

impl Drop for ConcurrencyPermit {
    fn drop(&mut self) {
        if let (Some(lease), Ok(runtime)) = (self.lease.take(), tokio::runtime::Handle::try_current()) {
            let release_notifier = self.release_notifier.clone();
            runtime.spawn(async move {
                lease.release().await;
                release_notifier.notify_waiters();
            });
        }
    }
}
