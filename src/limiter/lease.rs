//! Concurrency permits. Each is a lease that is renewed while it is held, so it expires after a crash.

use std::sync::Arc;

use super::decision::{Decision, LimitRequest};
use super::handle::Limiter;
use crate::ratelimit::{Micros, Transaction};

/// A held concurrency permit. Dropping it releases the permit in a background task.
pub struct Lease {
    limiter: Arc<Limiter>,
    id: u64,
}

impl Limiter {
    /// Starts to renew the concurrency permit that `decision` acquired. Returns `None` if it acquired none.
    pub fn start_lease(self: &Arc<Self>, requests: &[LimitRequest<'_>], decision: &Decision) -> Option<Lease> {
        let index = requests
            .iter()
            .position(|request| request.limit.is_concurrency())
            .filter(|&index| decision.was_applied(index))?;
        Some(Lease { id: self.leases.insert(decision.transaction.updates[index]), limiter: self.clone() })
    }
}

impl Lease {
    pub async fn release(self) {
        if let Some(transaction) = self.take_release() {
            self.limiter.release_quota(&transaction).await;
        }
    }

    /// Stops the renewal and returns the transaction that releases the permit. A second call returns `None`.
    fn take_release(&self) -> Option<Transaction> {
        let update = self.limiter.leases.remove(self.id)?;
        Some(Transaction::new(self.limiter.get_clock().now(), [update.to_release(Micros::ZERO)]))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let (Some(transaction), Ok(runtime)) = (self.take_release(), tokio::runtime::Handle::try_current()) {
            let limiter = self.limiter.clone();
            runtime.spawn(async move { limiter.release_quota(&transaction).await });
        }
    }
}
