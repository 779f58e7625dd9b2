//! The error of one delivery attempt, classified for the retry policy.

use std::time::Duration;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(super) struct DeliveryError {
    pub kind: ErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum ErrorKind {
    Permanent,
    Transient,
    /// The receiver asked for a pause. `retry_after` is zero if it gave no duration.
    Throttled {
        retry_after: Duration,
    },
}
