//! Why a request was not served, typed by who is at fault.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::ratelimit::Micros;

#[derive(Clone, Debug, PartialEq)]
pub enum ProxyError {
    Rejected(Rejection),
    Downstream(DownstreamError),
    Upstream(UpstreamError),
}

/// A failure of the client or of its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DownstreamError {
    Disconnected,
    /// The client exceeded `caps.header_time` or `caps.stall_time`.
    Timeout,
}

/// A failure of the upstream or of its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UpstreamError {
    Unreachable,
    /// The connection closed early, or the response is unusable. The text is shown to the client.
    InvalidResponse(&'static str),
    Timeout,
}

/// tollgate's own decision not to serve a request.
#[derive(Clone, Debug, PartialEq)]
pub enum Rejection {
    BadRequest(Cow<'static, str>),
    NoRoute,
    JobNotFound,
    MethodNotAllowed {
        allow: &'static str,
    },
    MissingKey,
    /// Unknown, expired or revoked: the response does not distinguish these.
    InvalidKey,
    /// `wait` is the remaining duration, or `None` if the response must have no `Retry-After`.
    Banned {
        wait: Option<Micros>,
    },
    Forbidden(&'static str),
    /// `policies` names the exceeded limits, and `wait` is the time until the request would be allowed.
    Limited {
        wait: Micros,
        policies: SmallVec<Arc<str>, 2>,
        message: Arc<str>,
    },
    /// The upstream's budget has no capacity for the request within `max_wait`.
    BudgetExhausted {
        wait: Micros,
    },
    IdempotencyConflict,
    BodyTooLarge {
        max: u64,
    },
    HeadersTooLarge,
    CapacityExceeded(Resource),
    StoreUnavailable,
    /// The secret is unknown, and the stored keys have not been read yet.
    KeysLoading,
    QueueUnavailable(&'static str),
}

/// A resource whose use is bounded by a setting. `as_str` returns its metric label.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Addresses,
    Waiters,
    HeldBodies,
    Jobs,
}

impl Resource {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Addresses => "addresses",
            Self::Waiters => "waiters",
            Self::HeldBodies => "held_bodies",
            Self::Jobs => "max_jobs",
        }
    }
}

impl Rejection {
    pub fn bad_request(reason: impl Into<Cow<'static, str>>) -> Self {
        Self::BadRequest(reason.into())
    }

    /// Returns true if the request is invalid, as opposed to unauthorized or over a limit.
    pub fn is_invalid_request(&self) -> bool {
        matches!(
            self,
            Self::BadRequest(_)
                | Self::MethodNotAllowed { .. }
                | Self::IdempotencyConflict
                | Self::BodyTooLarge { .. }
                | Self::HeadersTooLarge
        )
    }
}

impl ProxyError {
    /// Returns true if the client disconnected, stalled or sent an invalid request.
    pub fn is_client_failure(&self) -> bool {
        matches!(self, Self::Downstream(_))
            || matches!(self, Self::Rejected(rejection) if rejection.is_invalid_request())
    }

    /// Like [`Self::is_client_failure`], and also true if the client has lost its access.
    pub fn is_caused_by_client(&self) -> bool {
        self.is_client_failure()
            || matches!(
                self,
                Self::Rejected(
                    Rejection::MissingKey | Rejection::InvalidKey | Rejection::Banned { .. } | Rejection::Forbidden(_)
                )
            )
    }
}

impl From<Rejection> for ProxyError {
    fn from(rejection: Rejection) -> Self {
        Self::Rejected(rejection)
    }
}

impl From<DownstreamError> for ProxyError {
    fn from(error: DownstreamError) -> Self {
        Self::Downstream(error)
    }
}

impl From<UpstreamError> for ProxyError {
    fn from(error: UpstreamError) -> Self {
        Self::Upstream(error)
    }
}
