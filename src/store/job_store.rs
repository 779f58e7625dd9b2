//! The storage interface of the durable queue.

use std::sync::Arc;

use async_trait::async_trait;

use super::{Job, JobProgress, JobState, Result};
use crate::ratelimit::UnixMicros;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AddResult {
    New,
    /// The id of the stored job that has the same [`Job::get_id_prefix`].
    Existing(Arc<str>),
    Full,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseResult {
    /// The previous lease of this queue, if any, had a different holder.
    Acquired,
    Renewed,
    HeldByOther,
}

/// A compare-and-set of a job's state: it applies only if the state is still `from`.
#[derive(Clone, Debug)]
pub struct JobChange {
    pub id: Arc<str>,
    pub from: JobState,
    pub to: JobState,
    pub progress: JobProgress,
    /// When a done job may be removed.
    pub expires: Option<UnixMicros>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueueDepth {
    pub queue: Arc<str>,
    /// The number of jobs in each state, in the order of [`JobState::ALL`].
    pub jobs: [u64; 5],
}

impl QueueDepth {
    pub fn get_count(&self, state: JobState) -> u64 {
        self.jobs[state as usize]
    }
}

#[async_trait]
pub trait JobStore: Send + Sync {
    /// Stores `job`, durably once this returns. `max_jobs` bounds the number of the queue's jobs that are not done.
    async fn add(&self, job: &Job, max_jobs: u64) -> Result<AddResult>;
    async fn get_job(&self, id: &str) -> Result<Option<Job>>;
    /// Returns the first `limit` jobs of `queue` in `state` whose number exceeds `after_number`, without their bodies.
    async fn list(&self, queue: &str, state: JobState, after_number: i64, limit: usize) -> Result<Vec<Job>>;
    /// Acquires or renews the leader lease of `queue`, the exclusive right to deliver its jobs until `expires_at`.
    async fn acquire_lease(
        &self,
        queue: &str,
        holder: &str,
        now: UnixMicros,
        expires_at: UnixMicros,
    ) -> Result<LeaseResult>;
    /// Applies all of `changes` or none, and returns true if it applied them. If `holder` is given, it must be the most
    /// recent holder of the queue's lease, which fences off a former leader.
    async fn apply_changes(&self, queue: &str, holder: Option<&str>, changes: &[JobChange]) -> Result<bool>;
    /// Removes `job` if its stored state is still `job.state`. Returns true if it was removed.
    async fn remove(&self, job: &Job) -> Result<bool>;
    /// Returns the depth of every queue that has a job.
    async fn list_depths(&self) -> Result<Vec<QueueDepth>>;
    /// Returns up to `limit` done jobs that have expired at `now`, without their bodies.
    async fn list_expired(&self, now: UnixMicros, limit: usize) -> Result<Vec<Job>>;
    /// Removes the done jobs that have expired.
    async fn expire(&self, now: UnixMicros) -> Result<()>;
}

pub(super) fn parse_state(name: &str) -> Result<JobState> {
    let state = JobState::ALL.into_iter().find(|state| state.as_str() == name);
    state.ok_or_else(|| super::StoreError::Unavailable(format!("a stored job has the unknown state {name:?}")))
}
