//! Aborts the body of a request whose access has ended.

use std::future::poll_fn;
use std::sync::OnceLock;
use std::task::Poll;

use crate::error::Rejection;

/// Makes a request's body fail with a rejection, so that the code that reads it ends as after a disconnect.
#[derive(Default)]
pub(super) struct RevocationSignal(OnceLock<Rejection>);

impl RevocationSignal {
    /// Wakes no task: the request's own task calls this, and must then poll the request again.
    pub fn set_rejection(&self, rejection: Rejection) {
        let _ = self.0.set(rejection);
    }

    pub fn check_access(&self) -> Result<(), Rejection> {
        self.0.get().cloned().map_or(Ok(()), Err)
    }

    pub fn wait_for_rejection(&self) -> impl Future<Output = Rejection> {
        poll_fn(|_| self.0.get().cloned().map_or(Poll::Pending, Poll::Ready))
    }
}
