//! A queued request as it is stored.

use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::config::Digest;
use crate::http::HeaderBlock;

#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub id: Arc<str>,
    pub queue: Arc<str>,
    /// The sequence number in order of arrival, assigned by the store.
    pub number: i64,
    pub state: JobState,
    pub request: JobRequest,
    /// Deleted when the job is done.
    pub body: Bytes,
    pub progress: JobProgress,
}

impl Job {
    /// The length of the part of an id that is derived from the `Idempotency-Key`. The remainder is random.
    pub const ID_PREFIX_LENGTH: usize = 36;

    /// Returns the part of `id` that is equal for repetitions of one request.
    pub fn get_id_prefix(&self) -> &str {
        self.id.get(..Self::ID_PREFIX_LENGTH).unwrap_or(&self.id)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    Queued,
    Sending,
    Done,
    Failed,
    Unknown,
}

impl JobState {
    pub const ALL: [Self; 5] = [Self::Queued, Self::Sending, Self::Done, Self::Failed, Self::Unknown];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Queued => "queued",
            Self::Sending => "sending",
            Self::Done => "done",
            Self::Failed => "failed",
            Self::Unknown => "unknown",
        }
    }
}

/// The immutable part of a job. It contains no secret, cookie or `Authorization` header.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobRequest {
    pub created: Timestamp,
    /// The id of the key that may read the job.
    pub key: Option<Arc<str>>,
    pub upstream: Arc<str>,
    pub method: String,
    /// The path and query, relative to the upstream's URL.
    pub target: String,
    #[serde(rename = "fields")]
    pub headers: HeaderBlock,
    /// Distinguishes a repeated request from a different request with the same `Idempotency-Key`.
    pub fingerprint: Digest,
    /// Identifies the items of an update's `records`, and outlives the body. Absent in jobs of earlier releases.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub record_keys: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobProgress {
    pub attempts: u32,
    pub response: Option<JobResponse>,
    /// The reason that the job is `failed` or `unknown`, or that it is still queued after an attempt.
    pub error: Option<String>,
    /// The id of a newer job that wrote to the same resource. That job may have been removed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub superseded_by: Option<Arc<str>>,
    /// An operator queued the job again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_retried: bool,
    /// The operator allowed the job to overwrite newer writes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_forced: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JobResponse {
    pub status: u16,
    /// JSON if the upstream's response body is JSON, otherwise a string.
    pub body: Value,
}
