//! The `outcome` label of a request, for metrics and logs only.

use crate::error::{DownstreamError, ProxyError, Rejection};

/// The result of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Allowed,
    Limited,
    Unauthorized,
    Banned,
    Forbidden,
    Invalid,
    NoRoute,
    UpstreamLimited,
    UpstreamError,
    Unavailable,
    Abandoned,
    Preflight,
    Status,
}

impl Outcome {
    pub const COUNT: usize = Self::Status as usize + 1;

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::Limited => "limited",
            Self::Unauthorized => "unauthorized",
            Self::Banned => "banned",
            Self::Forbidden => "forbidden",
            Self::Invalid => "invalid",
            Self::NoRoute => "no_route",
            Self::UpstreamLimited => "upstream_limited",
            Self::UpstreamError => "upstream_error",
            Self::Unavailable => "unavailable",
            Self::Abandoned => "abandoned",
            Self::Preflight => "preflight",
            Self::Status => "status",
        }
    }
}

impl From<&Rejection> for Outcome {
    fn from(rejection: &Rejection) -> Self {
        match rejection {
            Rejection::BadRequest(_)
            | Rejection::MethodNotAllowed { .. }
            | Rejection::IdempotencyConflict
            | Rejection::BodyTooLarge { .. }
            | Rejection::HeadersTooLarge => Self::Invalid,
            Rejection::NoRoute | Rejection::JobNotFound => Self::NoRoute,
            Rejection::MissingKey | Rejection::InvalidKey => Self::Unauthorized,
            Rejection::Banned { .. } => Self::Banned,
            Rejection::Forbidden(_) => Self::Forbidden,
            Rejection::Limited { .. } => Self::Limited,
            Rejection::BudgetExhausted { .. } => Self::UpstreamLimited,
            Rejection::CapacityExceeded(_)
            | Rejection::StoreUnavailable
            | Rejection::KeysLoading
            | Rejection::QueueUnavailable(_) => Self::Unavailable,
        }
    }
}

impl From<&ProxyError> for Outcome {
    fn from(error: &ProxyError) -> Self {
        match error {
            ProxyError::Rejected(rejection) => rejection.into(),
            ProxyError::Downstream(DownstreamError::Disconnected) => Self::Abandoned,
            ProxyError::Downstream(DownstreamError::Timeout) => Self::Invalid,
            ProxyError::Upstream(_) => Self::UpstreamError,
        }
    }
}
