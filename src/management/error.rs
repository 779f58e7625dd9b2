//! The errors of the management services.

use std::sync::Arc;

use super::import::ImportError;
use super::parameter_error::ParameterError;
use crate::store::{BanTarget, JobState, StoreError};

pub(super) type Result<T> = std::result::Result<T, ManagementError>;

#[derive(Debug, thiserror::Error)]
pub enum ManagementError {
    #[error(transparent)]
    Parameter(#[from] ParameterError),
    #[error(transparent)]
    Import(#[from] ImportError),

    #[error("no key has the id `{}`", .0.escape_debug())]
    KeyNotFound(String),
    #[error("no key has the id `{}`, and it is not an IP address or a CIDR range", .0.escape_debug())]
    BanTargetNotFound(String),
    #[error("the {} is not banned", .0.to_string().escape_debug())]
    BanNotFound(BanTarget),
    #[error("no job has the id `{}`; a done job is deleted when it expires", .0.escape_debug())]
    JobNotFound(String),

    #[error("a key with the id `{0}` exists already; rotate it for a new secret")]
    KeyExists(String),
    #[error("a key with the id `{0}` exists already; it is revoked, and an id cannot be reused")]
    RevokedKeyExists(String),
    #[error("a key with the id `{0}` exists already; it is in the config file")]
    ConfigKeyExists(String),
    /// Another process created the key after the import was validated.
    #[error("a key with the id `{0}` exists already; nothing was imported")]
    ImportedKeyExists(String),
    #[error("the key `{0}` is revoked, so it cannot be rotated; create a new key")]
    KeyRevoked(String),
    #[error("the key `{0}` is defined in the config file; change it there")]
    KeyReadOnly(String),
    #[error("the job {id} is {}; only a failed or unknown job can be retried", state.as_str())]
    JobNotRetryable { id: Arc<str>, state: JobState },
    /// The dashboard recognizes this message by `force=true`, and displays the text before the first `;`.
    #[error(
        "the job {id} would overwrite the newer job {newer_id}, which has the same target or record; \
         to retry it anyway, pass --force (force=true in the admin API)"
    )]
    JobSuperseded { id: Arc<str>, newer_id: Arc<str> },
    #[error("the job {0} is being sent, so it cannot be dropped")]
    JobSending(Arc<str>),
    #[error("the job {id} is no longer {}; check its current state", expected_state.as_str())]
    JobStateChanged { id: Arc<str>, expected_state: JobState },

    #[error("the stored keys and bans have not been loaded yet")]
    NotLoaded,
    #[error("the counters cannot be read, because the store is unavailable")]
    CountersUnavailable,
    #[error(transparent)]
    Store(#[from] StoreError),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    InvalidInput,
    NotFound,
    /// The state of a record, or the store's settings, do not allow the change.
    Conflict,
    Unavailable,
}

impl ManagementError {
    pub fn get_kind(&self) -> ErrorKind {
        match self {
            Self::Parameter(_) | Self::Import(_) => ErrorKind::InvalidInput,
            Self::KeyNotFound(_) | Self::BanTargetNotFound(_) | Self::BanNotFound(_) | Self::JobNotFound(_) => {
                ErrorKind::NotFound
            }
            Self::KeyExists(_)
            | Self::RevokedKeyExists(_)
            | Self::ConfigKeyExists(_)
            | Self::ImportedKeyExists(_)
            | Self::KeyRevoked(_)
            | Self::KeyReadOnly(_)
            | Self::JobNotRetryable { .. }
            | Self::JobSuperseded { .. }
            | Self::JobSending(_)
            | Self::JobStateChanged { .. }
            | Self::Store(StoreError::NotDurable(_)) => ErrorKind::Conflict,
            Self::NotLoaded | Self::CountersUnavailable | Self::Store(_) => ErrorKind::Unavailable,
        }
    }
}
