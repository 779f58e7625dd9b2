//! Sends one batch of jobs to the upstream, and records the result in the store and the circuit breaker.
//!
//! A job is marked `sending` only once its request has a send permit, so a crash cannot make a job `unknown` that
//! was only waiting for the upstream's budget.

use super::breaker::{Dispatch, FailedAttempt};
use super::cancellation::WaitCancellation;
use super::context::QueueContext;
use super::message::{build_request, read_response};
use super::retry_policy::{Attempt, DeliveryDecision, UpstreamHealth};
use super::transitions::JobTransitions;
use crate::config::{Topic, Upstream};
use crate::error::{DownstreamError, ProxyError, Rejection, UpstreamError};
use crate::limiter::WaiterLimits;
use crate::ratelimit::{MINUTE, Micros, SECOND, SubjectId};
use crate::store::Job;
use crate::telemetry::log::Throttle;
use crate::telemetry::{Event, events};
use crate::upstream::{AttemptError, Response, SendPermit, UpstreamRequest};

/// The maximum interval at which a delayed job rechecks its config and budget.
const MAX_RETRY_DELAY: Micros = Micros::from_secs(2);

pub(super) struct BatchDelivery<'a> {
    context: &'a QueueContext,
    transitions: JobTransitions<'a>,
}

/// The result of [`BatchDelivery::prepare_send`].
enum SendReadiness {
    Ready,
    /// The jobs are `sending`, but the permit is too late to use.
    PermitLate,
    /// The jobs are still `queued`.
    NotMarked,
}

impl<'a> BatchDelivery<'a> {
    pub fn new(context: &'a QueueContext) -> Self {
        Self { context, transitions: JobTransitions::new(context) }
    }

    /// Returns how many of `jobs` have left the queue. The others are still queued.
    pub async fn deliver(&self, jobs: &[Job], dispatch: Dispatch) -> usize {
        if let Some(failed_count) = self.transitions.fail_superseded_job(jobs).await {
            return failed_count;
        }
        let Some((request, mut result)) = self.send_batch(jobs, dispatch).await else { return 0 };
        let response = match &mut result {
            Ok(response) => Some(read_response(response).await),
            Err(_) => None,
        };
        let attempt = Attempt {
            request: &request,
            result: &result,
            is_final: self.context.breaker.lock().is_poison_job(jobs[0].number),
            is_merged: jobs.len() > 1,
            is_probe: dispatch.is_probe(),
            redeliver: self.transitions.policy.redeliver,
        };
        let (decision, health) = (attempt.decide(), attempt.get_upstream_health());
        if let Some(health) = health {
            self.update_breaker(&attempt, &decision, health, jobs[0].number, dispatch);
        }
        let uses_attempt = health != Some(UpstreamHealth::Throttling) && !matches!(decision, DeliveryDecision::Bisect);
        self.transitions.record_result(jobs, &decision, uses_attempt, response).await;
        match decision {
            DeliveryDecision::Done | DeliveryDecision::DeadLetter(..) => jobs.len(),
            DeliveryDecision::Retry(_) => 0,
            DeliveryDecision::Bisect => {
                let (first_half, second_half) = jobs.split_at(jobs.len() / 2);
                match Box::pin(self.deliver(first_half, dispatch)).await {
                    count if count == first_half.len() => count + Box::pin(self.deliver(second_half, dispatch)).await,
                    count => count,
                }
            }
        }
    }

    fn update_breaker(
        &self,
        attempt: &Attempt<'_>,
        decision: &DeliveryDecision,
        health: UpstreamHealth,
        job_number: i64,
        dispatch: Dispatch,
    ) {
        let (now, upstream) = (self.context.now(), &attempt.request.upstream);
        let is_queued = matches!(decision, DeliveryDecision::Retry(_));
        if health == UpstreamHealth::Healthy && !is_queued {
            if self.context.breaker.lock().record_success(dispatch, now) {
                tracing::info!(queue = &*self.context.queue, "the queue's backoff has ended");
            }
            return;
        }
        let failed_attempt = FailedAttempt {
            health,
            job_number,
            is_queued,
            max_attempts: upstream.retry.attempts,
            requested_delay: attempt.get_requested_delay(now),
            configured_delay: upstream.retry.delay,
            monthly_quota: upstream.find_monthly_limit().map(|limit| limit.get_quota()),
        };
        self.context.breaker.lock().record_failure(dispatch, &failed_attempt, now);
        let cause =
            attempt.result.as_ref().map(|response| format!("responds with status {}", response.status.as_u16()));
        self.report_hold(upstream, cause.as_deref().unwrap_or("does not respond"));
    }

    /// Marks `jobs` as `sending` and sends their request. Returns `None` if it was not sent and they are still queued.
    async fn send_batch(
        &self,
        jobs: &[Job],
        dispatch: Dispatch,
    ) -> Option<(UpstreamRequest, Result<Response, AttemptError>)> {
        let (context, client, snapshot) = (self.context, &self.context.client, &self.context.snapshot.load_full());
        let upstream = context.find_upstream(&snapshot.config, &jobs[0]).filter(|_| !context.must_stop())?;
        let (request, mut body) = build_request(jobs, upstream)?;
        let waiter_limits = WaiterLimits { subject: SubjectId::from_name(&context.queue), caps: &snapshot.config.caps };
        let (mut is_marked, mut marked_timeout) = (false, MAX_RETRY_DELAY);
        loop {
            // Jobs that are already `sending` wait only briefly, since a crash would make them `unknown`.
            let (mut timeout, queued_jobs) = if is_marked { (marked_timeout, &[][..]) } else { (MINUTE, jobs) };
            let mut cancellation = WaitCancellation { context, snapshot, jobs: queued_jobs };
            let permit =
                match client.acquire_send_permit(&request, &mut timeout, waiter_limits, &mut cancellation).await {
                    Ok(permit) => permit,
                    Err(error) => {
                        if is_marked {
                            self.transitions.requeue_jobs(jobs).await;
                            // With slow commits, other requests could take every reservation that the jobs release.
                            // The second time, the jobs therefore stay `sending` for up to a minute.
                            let is_exhausted = matches!(error, ProxyError::Rejected(Rejection::BudgetExhausted { .. }));
                            if is_exhausted && marked_timeout < MINUTE && !context.must_stop() {
                                (is_marked, marked_timeout) = (false, MINUTE);
                                continue;
                            }
                        }
                        self.back_off(&error, upstream).await;
                        return None;
                    }
                };
            // Another request failed during the wait, so the circuit breaker decides again.
            if !is_marked && context.breaker.lock().has_failed_since(dispatch) {
                client.cancel_send_permit(permit, &request).await;
                return None;
            }
            match self.prepare_send(jobs, &permit, is_marked).await {
                SendReadiness::Ready => {
                    let attempt_number = context.breaker.lock().get_failure_count() + 1;
                    let result = client.send_attempt(permit, &request, &mut body, attempt_number).await;
                    context.cache.invalidation_index.record_attempt(&request, &result);
                    return Some((request, result));
                }
                SendReadiness::PermitLate => {
                    client.cancel_send_permit(permit, &request).await;
                    is_marked = true;
                }
                SendReadiness::NotMarked => {
                    client.cancel_send_permit(permit, &request).await;
                    context.sleep_unless_cancelled(SECOND / 10).await;
                    return None;
                }
            }
        }
    }

    /// Marks `jobs` as `sending`, unless `was_marked`, and checks that `permit` is still usable.
    /// A slow commit can make the permit late. The next permit then needs no commit.
    async fn prepare_send(&self, jobs: &[Job], permit: &SendPermit, was_marked: bool) -> SendReadiness {
        if was_marked {
            if permit.has_expired(self.context.now()) { SendReadiness::PermitLate } else { SendReadiness::Ready }
        } else if !self.transitions.mark_sending(jobs).await {
            SendReadiness::NotMarked
        } else if permit.is_late(self.context.now()) {
            SendReadiness::PermitLate
        } else {
            SendReadiness::Ready
        }
    }

    /// Sleeps after `error` prevented the batch from getting a send permit.
    async fn back_off(&self, error: &ProxyError, upstream: &Upstream) {
        static LOG_THROTTLE: Throttle = Throttle::new();
        if *error == ProxyError::Upstream(UpstreamError::Unreachable) && LOG_THROTTLE.try_acquire() {
            let (queue, upstream) = (&*self.context.queue, &*upstream.name);
            tracing::warn!(queue, upstream, "job delivery is paused because the upstream is unreachable");
        }
        if *error == ProxyError::Upstream(UpstreamError::Unreachable) {
            self.context.breaker.lock().record_connect_error(self.context.now());
            self.report_hold(upstream, "is unreachable");
        }
        let delay = match error {
            ProxyError::Downstream(DownstreamError::Disconnected) => Micros::ZERO,
            ProxyError::Rejected(Rejection::BudgetExhausted { wait }) => *wait.clamp(&(SECOND / 20), &MAX_RETRY_DELAY),
            _ => SECOND,
        };
        self.context.sleep_unless_cancelled(delay).await;
    }

    /// Logs the hold and emits its alert, if one is due.
    fn report_hold(&self, upstream: &Upstream, cause: &str) {
        if self.context.breaker.lock().take_alert(self.context.now()) {
            let queue = &*self.context.queue;
            let message = format!("The queue {queue} is held: the upstream {} {cause}.", upstream.name);
            tracing::warn!(queue, upstream = &*upstream.name, "{message}");
            events::emit(Event::new(Topic::Job, format!("{queue} held"), message));
        }
    }
}
