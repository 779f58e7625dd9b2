//! Stores a write request as a job, and reports a job's status to its client.

use std::sync::Arc;

use ahash::AHashMap;
use bytes::Bytes;
use http::StatusCode;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::airtable_wrap::wrap_body;
use super::resource::parse_record_keys;
use super::unconfirmed::{PendingUsage, UnconfirmedJobs};
use crate::config::{Config, Digest, QueuePolicy, Route};
use crate::error::{Rejection, Resource};
use crate::ratelimit::{MILLISECOND, SubjectId, UnixMicros};
use crate::reporting::usage::ThreadUsageBuffer;
use crate::store::{AddResult, DurableData, Job, JobProgress, JobRequest, JobState, Key, Store, StoreError};
use crate::telemetry::log::Throttle;
use crate::upstream::{Response, UpstreamRequest};

const STORE_UNAVAILABLE: Rejection = Rejection::QueueUnavailable("The queue's store is unavailable or full.");

pub struct Submission<'a> {
    pub route: &'a Route,
    pub policy: QueuePolicy,
    pub request: UpstreamRequest,
    pub body: Bytes,
    pub key: Option<Arc<Key>>,
    /// Receives the usage of a job that turns out to be stored after its request failed.
    pub usage: &'a Arc<ThreadUsageBuffer>,
    pub subject: SubjectId,
}

/// Accepts jobs for all queues on this instance.
pub struct Queues {
    pub(super) store: Arc<Store>,
    pub(super) unconfirmed_jobs: UnconfirmedJobs,
    /// By queue name. Each wakes the queue's worker on this instance when a job is accepted.
    job_notifiers: Mutex<AHashMap<Arc<str>, Arc<Notify>>>,
}

impl Queues {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, unconfirmed_jobs: UnconfirmedJobs::default(), job_notifiers: Mutex::default() }
    }

    pub(super) fn get_job_notifier(&self, queue: &Arc<str>) -> Arc<Notify> {
        self.job_notifiers.lock().entry(queue.clone()).or_default().clone()
    }

    /// Returns the 202 response, and false if the request is a duplicate of an existing job.
    pub async fn accept(&self, submission: Submission<'_>, config: &Config) -> Result<(Response, bool), Rejection> {
        let (max_jobs, now) = (submission.policy.max_jobs, self.store.clock.now());
        let pending_usage = submission.key.clone().map(|key| PendingUsage {
            key,
            usage_buffer: submission.usage.clone(),
            cost: submission.route.cost,
            accepted_at: now,
        });
        let job = submission.into_job(config, now)?;
        self.check_durability().await?;
        let (id, state, is_new) = match self.add_job(&job, max_jobs, pending_usage).await.map_err(report_store_error)? {
            AddResult::Full => return Err(Rejection::CapacityExceeded(Resource::Jobs)),
            AddResult::Existing(id) if id != job.id => {
                let existing_job =
                    self.store.jobs.get_job(&id).await.map_err(report_store_error)?.ok_or(STORE_UNAVAILABLE)?;
                if existing_job.request.fingerprint != job.request.fingerprint {
                    return Err(Rejection::IdempotencyConflict);
                }
                (id, existing_job.state, false)
            }
            // The id is random, so only this submission's first insert can have stored it.
            AddResult::New | AddResult::Existing(_) => (job.id, JobState::Queued, true),
        };
        self.get_job_notifier(&job.queue).notify_one();
        let mut response = Response::from_json(StatusCode::ACCEPTED, &json!({ "id": id, "state": state }));
        response.headers.add("Location", format!("/_tollgate/jobs/{id}"));
        Ok((response, is_new))
    }

    /// Inserts `job`, twice if Redis returns an error. If it remains unknown whether Redis stored the job,
    /// `pending_usage` is recorded once the job is found.
    async fn add_job(
        &self,
        job: &Job,
        max_jobs: u64,
        pending_usage: Option<PendingUsage>,
    ) -> Result<AddResult, StoreError> {
        let jobs = &*self.store.jobs;
        let mut result = jobs.add(job, max_jobs).await;
        if result.is_ok() || !self.store.is_shared() {
            return result;
        }
        if self.store.health.is_up() {
            result = jobs.add(job, max_jobs).await;
        }
        if let (Err(_) | Ok(AddResult::Full), Some(usage)) = (&result, pending_usage) {
            self.unconfirmed_jobs.insert(jobs, job.id.clone(), usage).await;
        }
        result
    }

    /// A 202 promises delivery, so it is not sent while the store is down or can lose the job.
    async fn check_durability(&self) -> Result<(), Rejection> {
        if self.store.is_shared() && !self.store.health.is_up() {
            return Err(STORE_UNAVAILABLE);
        }
        self.store.ensure_durable(DurableData::Jobs).await.map_err(report_store_error)
    }
}

fn report_store_error(error: StoreError) -> Rejection {
    static LOG_THROTTLE: Throttle = Throttle::new();
    if LOG_THROTTLE.try_acquire() {
        tracing::error!(%error, "a job could not be stored");
    }
    match error {
        StoreError::NotDurable(_) => {
            Rejection::QueueUnavailable("The queue's store does not have the persistence settings that jobs require.")
        }
        _ => STORE_UNAVAILABLE,
    }
}

impl Submission<'_> {
    fn into_job(self, config: &Config, now: UnixMicros) -> Result<Job, Rejection> {
        let UpstreamRequest { upstream, method, target, mut headers, host, .. } = self.request;
        headers.remove(&[config.auth.header.as_str(), "authorization", "cookie", "accept-encoding"]);
        host.into_iter().for_each(|host| headers.add("Host", host));
        let random_suffix = hex::encode(rand::random::<[u8; 12]>());
        let id = match headers.get("idempotency-key").filter(|value| !value.is_empty()) {
            Some(idempotency_key) => {
                let digest = Digest::compute_from_parts([&self.subject.0, self.route.id.as_bytes(), idempotency_key]);
                hex::encode(&digest.0[..Job::ID_PREFIX_LENGTH / 2]) + &random_suffix
            }
            None => {
                // The timestamp prefix makes ids sort in arrival order, so inserts append to the store's index.
                let id = format!("{:012x}{random_suffix}", now.since_epoch() / MILLISECOND);
                headers.remove(&["idempotency-key"]);
                headers.add("Idempotency-Key", &id);
                id
            }
        };
        let fingerprint = Digest::compute_from_parts([method.as_str().as_bytes(), target.as_bytes(), &self.body]);
        let body = if self.policy.wrap { wrap_body(&self.body, &mut headers)? } else { self.body };
        let request = JobRequest {
            created: now.to_timestamp(),
            key: self.key.map(|key| key.record.id.clone()),
            upstream: upstream.name.clone(),
            method: method.to_string(),
            target,
            headers,
            fingerprint,
            record_keys: Some(parse_record_keys(method.as_str(), &body)),
        };
        Ok(Job {
            id: id.into(),
            queue: self.route.id.clone(),
            number: 0,
            state: JobState::Queued,
            request,
            body,
            progress: JobProgress::default(),
        })
    }
}

/// Returns the fields of `job` that the client that submitted it may read.
pub fn build_client_view(job: &Job) -> Value {
    let mut view = json!({ "id": job.id, "state": job.state });
    if let Some(response) = &job.progress.response {
        view["response"] = json!(response);
    }
    view
}
