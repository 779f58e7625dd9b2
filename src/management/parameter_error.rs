//! Validation errors for the parameters of a command or an admin API request.

use std::fmt::Display;

use jiff::Timestamp;

use crate::config::MAX_KEY_LIMITS;
use crate::ratelimit::{Micros, format_duration};

#[derive(Debug, thiserror::Error)]
pub enum ParameterError {
    #[error("invalid {parameter} {value:?}: {reason}")]
    InvalidValue { parameter: &'static str, value: String, reason: String },
    /// `reason` quotes the value.
    #[error("invalid {parameter}: {reason}")]
    InvalidTimestamp { parameter: &'static str, reason: String },
    /// An invalid id or account, or an unknown plan. The message is the one for a key in the config file.
    #[error("{0}")]
    InvalidName(String),
    #[error("{parameter} is {byte_count} bytes; the maximum is {max_bytes}")]
    TooLong { parameter: &'static str, byte_count: usize, max_bytes: usize },
    #[error("limits has {0} rates; the maximum is {MAX_KEY_LIMITS}")]
    TooManyLimits(usize),
    #[error("the limits `{0}` and `{1}` have the same window; a key can have one limit per window")]
    DuplicateWindow(String, String),
    #[error("`from` ({from}) must be before `to` ({to})")]
    EmptyRange { from: String, to: String },
    #[error(
        "{parameter}={bound} needs hourly usage that is older than usage.keep_hourly ({}); use a UTC date such as {}",
        format_duration(*retention),
        bound.strftime("%Y-%m-%d")
    )]
    HourlyUsageExpired { parameter: &'static str, bound: Timestamp, retention: Micros },
}

impl ParameterError {
    pub(super) fn from_value(parameter: &'static str, value: &str, reason: impl Display) -> Self {
        Self::InvalidValue { parameter, value: value.to_owned(), reason: reason.to_string() }
    }

    pub(super) fn from_timestamp(parameter: &'static str, reason: impl Display) -> Self {
        Self::InvalidTimestamp { parameter, reason: reason.to_string() }
    }

    pub(super) fn from_name(message: impl Display) -> Self {
        Self::InvalidName(message.to_string())
    }
}

pub(super) fn validate_length(parameter: &'static str, value: &str, max_bytes: usize) -> Result<(), ParameterError> {
    if value.len() > max_bytes {
        return Err(ParameterError::TooLong { parameter, byte_count: value.len(), max_bytes });
    }
    Ok(())
}
