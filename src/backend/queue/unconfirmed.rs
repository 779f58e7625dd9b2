//! Bills the jobs that Redis stored although their insert returned an error, and so their request got a 503.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ahash::AHashMap;
use futures_util::{TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::ratelimit::UnixMicros;
use crate::reporting::usage::ThreadUsageBuffer;
use crate::store::{Counts, JobStore, Key, Result};
use crate::telemetry::Outcome;

const CAPACITY: usize = 50_000;
/// An insert that timed out can still be in transit, so a missing job is looked up again after 1, 2, … 32 seconds.
const MAX_MISS_COUNT: u32 = 7;
const LOOKUP_CONCURRENCY: usize = 32;
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

/// The usage to record if a job exists.
pub(super) struct PendingUsage {
    pub key: Arc<Key>,
    pub usage_buffer: Arc<ThreadUsageBuffer>,
    pub cost: u64,
    pub accepted_at: UnixMicros,
}

struct Entry {
    usage: PendingUsage,
    /// The lookups that did not find the job.
    miss_count: u32,
    next_lookup: Instant,
}

/// Entries by job id. Only the task that removes an entry records its usage, so no job is billed twice.
#[derive(Default)]
pub(super) struct UnconfirmedJobs {
    entries: Mutex<AHashMap<Arc<str>, Entry>>,
    is_closed: AtomicBool,
}

impl PendingUsage {
    fn record(self) {
        let counts = Counts { allowed: 1, cost: self.cost, ..Counts::default() };
        self.usage_buffer.record_request(Outcome::Allowed, Some((&self.key, counts)), self.accepted_at);
    }

    fn record_without_confirmation(self, job_id: &str) {
        let key = &*self.key.record.id;
        tracing::warn!(job = job_id, key, "recorded usage for a job that the store has not confirmed");
        self.record();
    }
}

impl UnconfirmedJobs {
    pub async fn insert(&self, store: &dyn JobStore, job_id: Arc<str>, usage: PendingUsage) {
        {
            let mut entries = self.entries.lock();
            if entries.len() >= CAPACITY {
                entries.retain(|_, entry| entry.miss_count == 0);
            }
            if entries.len() >= CAPACITY {
                return usage.record_without_confirmation(&job_id);
            }
            entries.insert(job_id, Entry { usage, miss_count: 0, next_lookup: Instant::now() });
        }
        // A request can fail during the graceful shutdown, after the background task has ended.
        if self.is_closed.load(Ordering::SeqCst) {
            self.close(store).await;
        }
    }

    /// Looks up the jobs that are due, and bills those that exist. Cancellation-safe.
    pub async fn resolve_due_jobs(&self, store: &dyn JobStore) -> Result<()> {
        let now = Instant::now();
        self.resolve_jobs(store, self.list_ids(|entry| entry.next_lookup <= now)).await
    }

    /// Looks up every job once more. Bills those for which the store never responded.
    pub async fn close(&self, store: &dyn JobStore) {
        self.is_closed.store(true, Ordering::SeqCst);
        let ids = self.list_ids(|_| true);
        let resolve = async {
            while self.resolve_jobs(store, ids.clone()).await.is_err() {
                tokio::time::sleep(SHUTDOWN_TIMEOUT / 10).await;
            }
        };
        let _ = timeout(SHUTDOWN_TIMEOUT, resolve).await;
        for id in ids {
            if let Some(entry) = self.entries.lock().remove(&id).filter(|entry| entry.miss_count == 0) {
                entry.usage.record_without_confirmation(&id);
            }
        }
    }

    fn list_ids(&self, predicate: impl Fn(&Entry) -> bool) -> Vec<Arc<str>> {
        self.entries.lock().iter().filter(|(_, entry)| predicate(entry)).map(|(id, _)| id.clone()).collect()
    }

    async fn resolve_jobs(&self, store: &dyn JobStore, ids: Vec<Arc<str>>) -> Result<()> {
        let ids = stream::iter(ids.into_iter().map(Ok).collect::<Vec<_>>());
        ids.try_for_each_concurrent(LOOKUP_CONCURRENCY, |id| self.resolve_job(store, id)).await
    }

    async fn resolve_job(&self, store: &dyn JobStore, id: Arc<str>) -> Result<()> {
        let is_stored = store.get_job(&id).await?.is_some();
        let mut entries = self.entries.lock();
        let Some(mut entry) = entries.remove(&id) else { return Ok(()) };
        if is_stored {
            entry.usage.record();
        } else if entry.miss_count + 1 < MAX_MISS_COUNT {
            entry.next_lookup = Instant::now() + Duration::from_secs(1 << entry.miss_count);
            entry.miss_count += 1;
            entries.insert(id, entry);
        }
        Ok(())
    }
}
