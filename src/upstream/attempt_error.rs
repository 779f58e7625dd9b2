//! The error of an attempt that got no response. It distinguishes an unsent request from one that may have been sent.

use crate::error::{ProxyError, Rejection};

#[derive(Clone, Debug)]
pub struct AttemptError {
    pub error: ProxyError,
    /// Whether the upstream may have acted on the request.
    pub maybe_sent: bool,
    /// The upstream closed a pooled connection just as it was reused.
    pub stale_connection: bool,
}

impl From<Rejection> for AttemptError {
    fn from(rejection: Rejection) -> Self {
        ProxyError::from(rejection).into()
    }
}

impl From<ProxyError> for AttemptError {
    fn from(error: ProxyError) -> Self {
        Self { error, maybe_sent: false, stale_connection: false }
    }
}

impl AttemptError {
    pub fn after_sending(error: ProxyError) -> Self {
        Self { maybe_sent: true, ..error.into() }
    }
}
