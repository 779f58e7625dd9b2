//! Stores the state transitions of a queue's jobs, and reports the jobs that finish.

use super::airtable_batch;
use super::context::QueueContext;
use super::retry_policy::DeliveryDecision;
use crate::config::{QueuePolicy, Topic};
use crate::ratelimit::SECOND;
use crate::store::{self, Job, JobChange, JobProgress, JobResponse, JobState};
use crate::telemetry::{Event, events, metrics};

pub(super) struct JobTransitions<'a> {
    context: &'a QueueContext,
    /// The queue's settings when this value was created. A reload does not change them during a delivery.
    pub policy: QueuePolicy,
}

impl<'a> JobTransitions<'a> {
    pub fn new(context: &'a QueueContext) -> Self {
        Self { context, policy: context.find_policy().unwrap_or_default() }
    }

    /// Fails the first of `jobs` that would overwrite a newer write, and returns 1, or 0 if the store rejects that.
    /// Returns `None` if there is no such job.
    pub async fn fail_superseded_job(&self, jobs: &[Job]) -> Option<usize> {
        let (job, newer_id) =
            jobs.iter().find_map(|job| Some((job, self.context.recent_writes.lock().find_newer_write(job)?)))?;
        let error = format!("It was not resent, since the newer job {newer_id} wrote to the same target or record.");
        let progress = JobProgress { error: Some(error), superseded_by: Some(newer_id), ..job.progress.clone() };
        let jobs = std::slice::from_ref(job);
        let changes = self.build_changes(jobs, JobState::Queued, JobState::Failed, std::iter::once(progress));
        let is_failed = self
            .apply_changes(&changes)
            .await
            .inspect_err(|error| self.context.log_store_error(error))
            .unwrap_or(false);
        if is_failed {
            self.report_finished_jobs(jobs, &changes);
        } else {
            self.context.sleep_unless_cancelled(SECOND).await;
        }
        Some(usize::from(is_failed))
    }

    /// Recovers jobs that were `sending` when their instance stopped.
    pub async fn recover_jobs(&self, jobs: &[Job]) -> store::Result<()> {
        let (to, error) = match self.policy.redeliver {
            true => (JobState::Queued, None),
            false => (
                JobState::Unknown,
                Some(
                    "The instance stopped while sending the job, so the upstream may have applied the write."
                        .to_owned(),
                ),
            ),
        };
        let progress = jobs.iter().map(|job| JobProgress {
            attempts: job.progress.attempts + 1,
            response: None,
            error: error.clone(),
            ..job.progress.clone()
        });
        let changes = self.build_changes(jobs, JobState::Sending, to, progress);
        if !self.apply_changes(&changes).await? {
            return Err(store::StoreError::Unavailable(format!(
                "another instance is the leader of the queue {}",
                self.context.queue
            )));
        }
        self.report_finished_jobs(jobs, &changes);
        Ok(())
    }

    /// Moves `sending` jobs to the state that `decision` selects, each with its part of `response`.
    pub async fn record_result(
        &self,
        jobs: &[Job],
        decision: &DeliveryDecision,
        uses_attempt: bool,
        response: Option<JobResponse>,
    ) {
        let (state, error) = match decision {
            DeliveryDecision::Done => (JobState::Done, None),
            DeliveryDecision::DeadLetter(state, reason) => (*state, Some(reason)),
            DeliveryDecision::Retry(reason) => (JobState::Queued, Some(reason)),
            DeliveryDecision::Bisect => (JobState::Queued, None),
        };
        let responses = match response.filter(|_| state != JobState::Queued) {
            Some(JobResponse { status, body }) if state == JobState::Done && jobs.len() > 1 => {
                airtable_batch::split_response(jobs, &body)
                    .into_iter()
                    .map(|body| Some(JobResponse { status, body }))
                    .collect()
            }
            Some(JobResponse { status, body }) if jobs.len() > 1 => {
                vec![Some(JobResponse { status, body: airtable_batch::filter_error(&body) }); jobs.len()]
            }
            response => vec![response; jobs.len()],
        };
        let progress = jobs.iter().zip(responses).map(|(job, response)| JobProgress {
            attempts: job.progress.attempts + u32::from(uses_attempt),
            response,
            error: error.cloned(),
            ..job.progress.clone()
        });
        self.finish_sending(jobs, state, progress.collect()).await;
    }

    /// Returns false if the jobs are still `queued`.
    pub async fn mark_sending(&self, jobs: &[Job]) -> bool {
        let changes =
            self.build_changes(jobs, JobState::Queued, JobState::Sending, jobs.iter().map(|job| job.progress.clone()));
        let result = self.apply_changes(&changes).await;
        if let Err(error) = &result {
            self.context.log_store_error(error);
            self.requeue_jobs(jobs).await;
        }
        result.unwrap_or(false)
    }

    pub async fn requeue_jobs(&self, jobs: &[Job]) {
        self.finish_sending(jobs, JobState::Queued, jobs.iter().map(|job| job.progress.clone()).collect()).await;
    }

    /// Moves `jobs` from `sending` to `to`. Retries store errors indefinitely, since only this instance has the result.
    async fn finish_sending(&self, jobs: &[Job], to: JobState, progress: Vec<JobProgress>) {
        let mut changes = self.build_changes(jobs, JobState::Sending, to, progress.into_iter());
        let is_recorded = loop {
            match self.apply_changes(&changes).await {
                Ok(is_recorded) => break is_recorded,
                Err(error) => self.context.log_store_error(&error),
            }
            tokio::time::sleep((SECOND / 2).to_std()).await;
        };
        if !is_recorded && to != JobState::Queued {
            // A new leader marks the jobs `unknown`, which this result corrects. With `redeliver`, it resends them.
            for from in [JobState::Sending, JobState::Unknown].into_iter().filter(|_| !self.policy.redeliver) {
                changes.iter_mut().for_each(|change| change.from = from);
                let _ = self.context.store.jobs.apply_changes(&self.context.queue, None, &changes).await;
            }
        }
        self.report_finished_jobs(jobs, &changes);
    }

    fn build_changes(
        &self,
        jobs: &[Job],
        from: JobState,
        to: JobState,
        progress: impl Iterator<Item = JobProgress>,
    ) -> Vec<JobChange> {
        let expires = (to == JobState::Done).then(|| self.context.now() + self.policy.keep);
        jobs.iter()
            .zip(progress)
            .map(|(job, progress)| JobChange { id: job.id.clone(), from, to, progress, expires })
            .collect()
    }

    async fn apply_changes(&self, changes: &[JobChange]) -> store::Result<bool> {
        self.context.store.jobs.apply_changes(&self.context.queue, Some(&self.context.instance), changes).await
    }

    fn report_finished_jobs(&self, jobs: &[Job], changes: &[JobChange]) {
        let queue = &*self.context.queue;
        for (job, change) in jobs.iter().zip(changes).filter(|(_, change)| change.to != JobState::Queued) {
            if change.to != JobState::Failed {
                self.context.recent_writes.lock().insert(job);
            }
            let state = change.to.as_str();
            metrics::JOBS_FINISHED.with_label_values(&[queue, state]).inc();
            if let Some(reason) = &change.progress.error {
                tracing::warn!(queue, job = &*job.id, state, "{reason}");
                let message = format!("The job {} of the queue {queue} has the state `{state}`. {reason}", job.id);
                events::emit(
                    Event::new(Topic::Job, format!("{queue} {state}"), message).with_key(job.request.key.as_deref()),
                );
            }
        }
    }
}
