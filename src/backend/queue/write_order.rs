//! Detects that resending a job would overwrite a newer job's write.
//!
//! While the newer job is stored, a scan finds it. Before it is removed, its id is copied to `superseded_by` of
//! the older job. Each operation makes one pass over the jobs, however many of them it checks.

use std::collections::BTreeMap;
use std::sync::Arc;

use ahash::{AHashMap, AHashSet};
use futures_util::future::try_join_all;

use super::resource::{Resources, is_update};
use crate::ratelimit::UnixMicros;
use crate::store::{Job, JobChange, JobProgress, JobState, JobStore, Result};

const PAGE_SIZE: usize = 250;
/// The states in which a write may have been applied, in the order in which a job can pass through them.
const SENT_STATES: [JobState; 3] = [JobState::Sending, JobState::Unknown, JobState::Done];
/// The resources in one generation of [`RecentWrites`].
const RECENT_WRITE_CAPACITY: usize = 20_000;

/// Reads the jobs of several queues and states, one page at a time and without their bodies.
pub struct JobScan<'a> {
    store: &'a dyn JobStore,
    /// The remaining queue and state pairs, each with its cursor. The last is read first.
    ranges: Vec<(Arc<str>, JobState, i64)>,
}

impl<'a> JobScan<'a> {
    /// Scans the jobs in `states` whose number exceeds `after`, in every queue.
    pub async fn start(store: &'a dyn JobStore, states: &[JobState], after: i64) -> Result<Self> {
        let depths = store.list_depths().await?;
        let ranges = depths.iter().flat_map(|depth| states.iter().map(|state| (depth.queue.clone(), *state, after)));
        Ok(Self { store, ranges: ranges.rev().collect() })
    }

    pub async fn read_page(&mut self) -> Result<Option<Vec<Job>>> {
        while let Some((queue, state, after)) = self.ranges.pop() {
            let page = self.store.list(&queue, state, after, PAGE_SIZE).await?;
            if let Some(last) = page.last() {
                self.ranges.push((queue, state, last.number));
                return Ok(Some(page));
            }
        }
        Ok(None)
    }
}

/// Failed and unknown jobs, indexed by protected resource and job number.
#[derive(Default)]
pub struct UpdateIndex(BTreeMap<(u64, i64), Arc<str>>);

impl UpdateIndex {
    /// Ignores a job whose `superseded_by` is set.
    pub async fn insert(&mut self, store: &dyn JobStore, job: &Job) -> Result<()> {
        if job.progress.superseded_by.is_none() {
            let resources = load_resources(store, job).await?.protected;
            self.0.extend(resources.into_iter().map(|resource| ((resource, job.number), job.id.clone())));
        }
        Ok(())
    }

    /// Maps the id of each indexed job to the id of a stored newer job that may have written the same resource.
    pub async fn find_newer_writes(mut self, store: &dyn JobStore) -> Result<AHashMap<Arc<str>, Arc<str>>> {
        let mut newer_ids = AHashMap::new();
        let Some(oldest_number) = self.0.keys().map(|(_, number)| *number).min() else { return Ok(newer_ids) };
        let mut scan = JobScan::start(store, &SENT_STATES, oldest_number).await?;
        while !self.0.is_empty()
            && let Some(page) = scan.read_page().await?
        {
            for newer in &page {
                newer_ids
                    .extend(self.take_superseded(store, newer).await?.into_iter().map(|id| (id, newer.id.clone())));
            }
        }
        Ok(newer_ids)
    }

    async fn load(store: &dyn JobStore) -> Result<Self> {
        let mut index = Self::default();
        let mut scan = JobScan::start(store, &[JobState::Failed, JobState::Unknown], 0).await?;
        while let Some(page) = scan.read_page().await? {
            for job in &page {
                index.insert(store, job).await?;
            }
        }
        Ok(index)
    }

    /// Removes and returns the ids of the older jobs that conflict with `newer`.
    async fn take_superseded(&mut self, store: &dyn JobStore, newer: &Job) -> Result<Vec<Arc<str>>> {
        let mut ids = Vec::new();
        for resource in load_resources(store, newer).await?.written {
            ids.extend(self.0.extract_if((resource, 0)..(resource, newer.number), |_, _| true).map(|(_, id)| id));
        }
        Ok(ids)
    }

    /// Sets `superseded_by` on the older jobs that conflict with `newer`.
    async fn mark_superseded(&mut self, store: &dyn JobStore, newer: &Job) -> Result<()> {
        for id in self.take_superseded(store, newer).await? {
            // The change is rejected if the job's state changed after the read.
            while let Some(job) = store.get_job(&id).await?.filter(|job| job.state != JobState::Done) {
                let progress = JobProgress { superseded_by: Some(newer.id.clone()), ..job.progress };
                let change = JobChange { id: job.id, from: job.state, to: job.state, progress, expires: None };
                if store.apply_changes(&job.queue, None, &[change]).await? {
                    break;
                }
            }
        }
        Ok(())
    }
}

/// Call before removing `job`, so that the older jobs that it superseded still name it.
pub async fn mark_jobs_superseded_by(store: &dyn JobStore, job: &Job) -> Result<()> {
    if SENT_STATES.contains(&job.state) {
        UpdateIndex::load(store).await?.mark_superseded(store, job).await?;
    }
    Ok(())
}

/// Removes the done jobs that have expired at `now`, after marking the jobs that they superseded.
pub(super) async fn expire_jobs(store: &dyn JobStore, now: UnixMicros) -> Result<()> {
    if store.list_expired(now, 1).await?.is_empty() {
        return Ok(());
    }
    let mut index = UpdateIndex::load(store).await?;
    while !index.0.is_empty() {
        let expired_jobs = store.list_expired(now, PAGE_SIZE).await?;
        for job in &expired_jobs {
            index.mark_superseded(store, job).await?;
        }
        if !try_join_all(expired_jobs.iter().map(|job| store.remove(job))).await?.contains(&true) {
            return Ok(());
        }
    }
    store.expire(now).await
}

/// Reads the body of a listed update that was stored without `record_keys`.
async fn load_resources(store: &dyn JobStore, job: &Job) -> Result<Resources> {
    let needs_body = job.request.record_keys.is_none() && job.state != JobState::Done && is_update(&job.request.method);
    let job_with_body = if needs_body { store.get_job(&job.id).await? } else { None };
    Ok(Resources::from_job(job_with_body.as_ref().unwrap_or(job)))
}

/// The number and id of the newest job that a queue's leader has sent to each resource, in two generations.
///
/// It covers a job that is overtaken while it is queued: by a probe, or between `jobs retry` and its delivery.
#[derive(Default)]
pub(super) struct RecentWrites {
    generations: [AHashMap<u64, (i64, Arc<str>)>; 2],
    /// The number of an overtaken job, and the numbers of the probes whose writes commute with it.
    commutative_probes: (i64, AHashSet<i64>),
}

impl RecentWrites {
    /// Restores the writes that overtook the first queued job of `queue` under an earlier leader.
    pub async fn load(store: &dyn JobStore, queue: &Arc<str>) -> Result<Self> {
        let mut writes = Self::default();
        if let Some(first) = store.list(queue, JobState::Queued, 0, 1).await?.pop() {
            let ranges = SENT_STATES[1..].iter().rev().map(|state| (queue.clone(), *state, first.number)).collect();
            let mut scan = JobScan { store, ranges };
            while let Some(page) = scan.read_page().await? {
                page.iter().for_each(|job| writes.insert(job));
            }
        }
        Ok(writes)
    }

    pub fn insert(&mut self, job: &Job) {
        let [current, previous] = &mut self.generations;
        if current.len() >= RECENT_WRITE_CAPACITY {
            *previous = std::mem::take(current);
        }
        for resource in Resources::from_job(job).written {
            if current.get(&resource).is_none_or(|(number, _)| *number < job.number) {
                current.insert(resource, (job.number, job.id.clone()));
            }
        }
    }

    /// Records that the job `probe_number` does not supersede the earlier job `overtaken_number`.
    pub fn allow_reordering(&mut self, overtaken_number: i64, probe_number: i64) {
        if self.commutative_probes.0 != overtaken_number {
            self.commutative_probes = (overtaken_number, AHashSet::new());
        }
        self.commutative_probes.1.insert(probe_number);
    }

    /// Returns the id of the newer job that resending `job` would overwrite. `None` for a first or forced send.
    pub fn find_newer_write(&self, job: &Job) -> Option<Arc<str>> {
        let progress = &job.progress;
        if progress.is_forced || (progress.attempts == 0 && !progress.is_retried) {
            return None;
        }
        let resources = Resources::from_job(job).protected;
        let mut writes =
            resources.iter().flat_map(|resource| self.generations.iter().filter_map(|writes| writes.get(resource)));
        let (overtaken_number, probe_numbers) = &self.commutative_probes;
        let is_commutative = |number| *overtaken_number == job.number && probe_numbers.contains(number);
        let newer_id = writes.find(|(number, _)| *number > job.number && !is_commutative(number)).map(|(_, id)| id);
        newer_id.or(progress.superseded_by.as_ref()).cloned()
    }
}
