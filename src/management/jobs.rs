//! Lists queues and jobs, and retries or drops jobs.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::error::{ErrorKind, ManagementError, Result};
use super::pagination::{Page, parse_cursor};
use crate::admission::ConfigSnapshot;
use crate::backend::queue::{JobScan, UpdateIndex, mark_jobs_superseded_by};
use crate::store::{Job, JobChange, JobProgress, JobResponse, JobState, JobStore};

#[derive(Debug, Default, Deserialize, IntoParams, clap::Args)]
#[into_params(parameter_in = Query)]
pub struct JobFilter {
    /// Only the queue of the route with this name
    #[arg(long, alias = "route", value_name = "NAME")]
    pub queue: Option<String>,
    /// Only jobs in this state
    #[arg(long)]
    #[param(inline)]
    pub state: Option<JobState>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct JobView {
    pub id: String,
    pub queue: String,
    pub state: JobState,
    #[schema(value_type = String, format = DateTime)]
    pub created: Timestamp,
    pub key: Option<String>,
    pub method: String,
    pub target: String,
    pub attempts: u32,
    /// The status code of the upstream's last response.
    pub status: Option<u16>,
    /// The error that made the job `failed` or `unknown`, or that caused its last attempt to be retried.
    pub error: Option<String>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct JobDetail {
    #[serde(flatten)]
    pub job: JobView,
    /// The request body, decoded as UTF-8. Empty once the job is done.
    pub body: String,
    pub response: Option<JobResponse>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct QueueView {
    pub name: String,
    /// False if its route has been removed. Its jobs are still delivered.
    pub has_route: bool,
    pub queued: u64,
    pub sending: u64,
    pub done: u64,
    pub failed: u64,
    pub unknown: u64,
    /// When the oldest queued job was accepted.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub oldest: Option<Timestamp>,
}

impl From<&Job> for JobView {
    fn from(job: &Job) -> Self {
        Self {
            id: job.id.to_string(),
            queue: job.queue.to_string(),
            state: job.state,
            created: job.request.created,
            key: job.request.key.as_deref().map(str::to_owned),
            method: job.request.method.clone(),
            target: job.request.target.clone(),
            attempts: job.progress.attempts,
            status: job.progress.response.as_ref().map(|response| response.status),
            error: job.progress.error.clone(),
        }
    }
}

pub struct JobService {
    store: Arc<dyn JobStore>,
    /// Provides the routes that have a queue.
    snapshot: Arc<ConfigSnapshot>,
}

impl JobService {
    pub fn new(store: Arc<dyn JobStore>, snapshot: Arc<ConfigSnapshot>) -> Self {
        Self { store, snapshot }
    }

    /// Returns every queue that has a route or contains jobs.
    pub async fn list_queues(&self) -> Result<Vec<QueueView>> {
        let mut views = Vec::new();
        let depths = self.store.list_depths().await?;
        let route_ids: Vec<_> =
            self.snapshot.config.routes.iter().filter(|route| route.queue.is_some()).map(|route| &route.id).collect();
        for name in route_ids
            .iter()
            .copied()
            .chain(depths.iter().map(|depth| &depth.queue).filter(|name| !route_ids.contains(name)))
        {
            let [queued, sending, done, failed, unknown] =
                depths.iter().find(|depth| depth.queue == *name).map_or([0; 5], |depth| depth.jobs);
            let oldest_job = if queued > 0 { self.store.list(name, JobState::Queued, 0, 1).await?.pop() } else { None };
            let (has_route, oldest) = (route_ids.contains(&name), oldest_job.map(|job| job.request.created));
            views.push(QueueView { name: name.to_string(), has_route, queued, sending, done, failed, unknown, oldest });
        }
        Ok(views)
    }

    /// Returns up to `limit` jobs that match `filter`, in order of arrival.
    pub async fn list_jobs(&self, filter: &JobFilter, after: Option<&str>, limit: usize) -> Result<Page<JobView>> {
        let (after, mut jobs) = (parse_cursor(after)?.unwrap_or(0), Vec::new());
        for depth in self
            .store
            .list_depths()
            .await?
            .iter()
            .filter(|depth| filter.queue.as_ref().is_none_or(|queue| *queue == *depth.queue))
        {
            // A job advances through the states in this order, so one that changes state between two reads is listed
            // twice rather than missed. The duplicate with the earlier state is removed below.
            for state in
                JobState::ALL.into_iter().filter(|state| filter.state.is_none_or(|expected| expected == *state))
            {
                jobs.extend(self.store.list(&depth.queue, state, after, limit + 1).await?);
            }
        }
        jobs.sort_by_key(|job| (job.number, std::cmp::Reverse(job.state as u8)));
        jobs.dedup_by_key(|job| job.number);
        let Page { items, next } = Page::from_items(jobs, limit, |job| job.number.to_string());
        Ok(Page { items: items.iter().map(JobView::from).collect(), next })
    }

    pub async fn get_job_detail(&self, id: &str) -> Result<JobDetail> {
        let job = self.read_job(id).await?;
        Ok(JobDetail {
            job: (&job).into(),
            body: String::from_utf8_lossy(&job.body).into_owned(),
            response: job.progress.response,
        })
    }

    /// Requeues failed or unknown jobs at their original positions, and resets their attempt counts.
    ///
    /// Without `force`, no job is queued if one of them would overwrite a newer write.
    pub async fn retry_jobs(&self, ids: &[String], force: bool) -> Result<Vec<JobView>> {
        let (store, mut index, mut jobs) = (&*self.store, UpdateIndex::default(), Vec::new());
        for id in ids {
            let job = self.read_job(id).await?;
            ensure_retryable(&job, None, force)?;
            if !force {
                index.insert(store, &job).await?;
            }
            jobs.push(Job { body: Default::default(), ..job });
        }
        let newer_ids = index.find_newer_writes(store).await?;
        jobs.sort_by_key(|job| job.number);
        jobs.dedup_by_key(|job| job.number);
        jobs.iter().try_for_each(|job| ensure_retryable(job, newer_ids.get(&job.id), force))?;
        let mut views = Vec::new();
        for job in &jobs {
            views.push(self.requeue_job(&job.id, None, force).await?);
        }
        Ok(views)
    }

    /// Retries every failed job. Returns the queued jobs, and the error for each job that was skipped.
    pub async fn retry_failed_jobs(&self, force: bool) -> Result<(Vec<JobView>, Vec<ManagementError>)> {
        let (store, mut index, mut jobs) = (&*self.store, UpdateIndex::default(), Vec::new());
        let mut scan = JobScan::start(store, &[JobState::Failed], 0).await?;
        while let Some(page) = scan.read_page().await? {
            for job in page {
                if !force {
                    index.insert(store, &job).await?;
                }
                jobs.push((job.number, job.id));
            }
        }
        jobs.sort_unstable();
        let newer_ids = index.find_newer_writes(store).await?;
        let (mut views, mut skip_reasons) = (Vec::new(), Vec::new());
        for (_, id) in &jobs {
            match self.requeue_job(id, newer_ids.get(id), force).await {
                Ok(view) => views.push(view),
                Err(error) if matches!(error.get_kind(), ErrorKind::Conflict | ErrorKind::NotFound) => {
                    skip_reasons.push(error)
                }
                Err(error) => return Err(error),
            }
        }
        Ok((views, skip_reasons))
    }

    /// Reads the job again, since a newer job that expired during the scan is named only in `superseded_by`.
    async fn requeue_job(&self, id: &str, newer_id: Option<&Arc<str>>, force: bool) -> Result<JobView> {
        let job = self.read_job(id).await?;
        ensure_retryable(&job, newer_id, force)?;
        let superseded_by = job.progress.superseded_by.clone();
        let progress = JobProgress { superseded_by, is_retried: true, is_forced: force, ..JobProgress::default() };
        let change = JobChange {
            id: job.id.clone(),
            from: job.state,
            to: JobState::Queued,
            progress: progress.clone(),
            expires: None,
        };
        if !self.store.apply_changes(&job.queue, None, &[change]).await? {
            return Err(ManagementError::JobStateChanged { id: job.id, expected_state: job.state });
        }
        Ok((&Job { state: JobState::Queued, progress, ..job }).into())
    }

    pub async fn drop_job(&self, id: &str) -> Result<JobView> {
        let job = self.read_job(id).await?;
        if job.state == JobState::Sending {
            return Err(ManagementError::JobSending(job.id));
        }
        mark_jobs_superseded_by(&*self.store, &job).await?;
        if !self.store.remove(&job).await? {
            return Err(ManagementError::JobStateChanged { id: job.id, expected_state: job.state });
        }
        Ok((&job).into())
    }

    async fn read_job(&self, id: &str) -> Result<Job> {
        self.store.get_job(id).await?.ok_or_else(|| ManagementError::JobNotFound(id.to_owned()))
    }
}

/// `newer_id` is a stored newer job that wrote to the same resource as `job`.
fn ensure_retryable(job: &Job, newer_id: Option<&Arc<str>>, force: bool) -> Result<()> {
    if !matches!(job.state, JobState::Failed | JobState::Unknown) {
        return Err(ManagementError::JobNotRetryable { id: job.id.clone(), state: job.state });
    }
    match newer_id.or(job.progress.superseded_by.as_ref()) {
        Some(newer_id) if !force => {
            Err(ManagementError::JobSuperseded { id: job.id.clone(), newer_id: newer_id.clone() })
        }
        _ => Ok(()),
    }
}
