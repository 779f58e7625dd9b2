//! A queue's circuit breaker: holds the backlog while the upstream fails or throttles. Pure: time is an argument.
//!
//! One job's failures cannot show whether the job or the upstream is at fault. So once the first job, the suspect,
//! has failed `retry.attempts` times, each further failure is followed by a probe: one later job. The probe is sent
//! immediately and the backoff comes after it, so the first request to reach a recovered upstream is usually the
//! suspect. A suspect that fails again after a successful probe is isolated: later jobs are then sent as probes
//! throughout its backoff, until one of them fails.

use super::probe::{Dependency, ProbePermit};
use super::retry_policy::UpstreamHealth;
use crate::ratelimit::{DAY, HOUR, MINUTE, Micros, UnixMicros};

const INITIAL_DELAY: Micros = Micros::from_millis(200);
const MAX_DELAY: Micros = Micros::from_mins(5);
/// A hold is reported once it is known to last this long.
const ALERT_THRESHOLD: Micros = MINUTE;
const ALERT_INTERVAL: Micros = HOUR;
/// The consecutive successful probes after which an isolated suspect's failure is attributed to the job. If requests
/// fail at random, at any rate, this happens to about 1 valid job in 100,000 at the default `retry.attempts`.
const MIN_PROBE_SUCCESS_COUNT: u32 = 16;
/// The suspect's failures beyond `retry.attempts` after which a job that depends on it may be the probe.
const DEPENDENT_PROBE_FAILURE_COUNT: u32 = 5;

#[derive(Default)]
pub(super) struct CircuitBreaker {
    /// Incremented by each failure, so that the requests that were in flight with it count as one.
    epoch: u64,
    consecutive_failure_count: u32,
    is_upstream_failing: bool,
    /// The end of the delay that the upstream requested. It also applies to probes.
    requested_resume_at: UnixMicros,
    /// The end of the shortest allowed backoff.
    earliest_retry_at: UnixMicros,
    retry_at: UnixMicros,
    suspect: Option<Suspect>,
    held_since: Option<UnixMicros>,
    alerted_at: Option<UnixMicros>,
}

/// The first queued job, from its first failure until it leaves the queue.
struct Suspect {
    permit: ProbePermit,
    may_probe: bool,
    /// Includes throttled attempts, which the job's stored `attempts` does not.
    failure_count: u32,
    is_exhausted: bool,
    failed_at: UnixMicros,
    /// Reset when a job fails its first probe, which is evidence against the upstream.
    probe_success_count: u32,
    /// True if a probe has succeeded since `failed_at`, and none has failed after it.
    is_upstream_healthy: bool,
}

/// The state of the breaker when a request was dispatched.
#[derive(Clone, Copy)]
pub(super) struct Dispatch {
    epoch: u64,
    /// For a probe, its dependency on the suspect.
    probe_dependency: Option<Dependency>,
}

pub(super) struct FailedAttempt {
    /// `Healthy` for a probe that the upstream rejected.
    pub health: UpstreamHealth,
    pub job_number: i64,
    /// True if the job stays queued.
    pub is_queued: bool,
    /// The upstream's `retry.attempts`.
    pub max_attempts: u32,
    pub requested_delay: Micros,
    /// The upstream's `retry.delay`.
    pub configured_delay: Option<Micros>,
    pub monthly_quota: Option<u64>,
}

impl Dispatch {
    pub fn is_probe(self) -> bool {
        self.probe_dependency.is_some()
    }
}

impl Suspect {
    fn new(job_number: i64, now: UnixMicros) -> Self {
        let permit = ProbePermit {
            suspect_number: job_number,
            max_dependency: Dependency::Independent,
            is_stale: false,
            is_suspect_isolated: false,
            max_failed_number: 0,
            last_failed_number: 0,
        };
        Self {
            permit,
            may_probe: false,
            failure_count: 0,
            is_exhausted: false,
            failed_at: now,
            probe_success_count: 0,
            is_upstream_healthy: false,
        }
    }

    fn record_failure(&mut self, attempt: &FailedAttempt, now: UnixMicros) {
        self.failure_count += 1;
        self.failed_at = now;
        self.is_exhausted = self.failure_count >= attempt.max_attempts;
        self.may_probe = self.is_exhausted;
        self.permit.is_stale = false;
        self.permit.is_suspect_isolated |= std::mem::take(&mut self.is_upstream_healthy);
        self.permit.max_dependency = if self.failure_count < attempt.max_attempts + DEPENDENT_PROBE_FAILURE_COUNT {
            Dependency::Independent
        } else if attempt.health == UpstreamHealth::Throttling || attempt.requested_delay > Micros::ZERO {
            // This probe is sent after a pause, so it can be the first request to reach a recovered upstream.
            // A conflicting one would then supersede a valid job.
            Dependency::Possible
        } else {
            Dependency::Conflicting
        };
    }

    /// Returns true if the failure ends the suspect's isolation.
    fn record_probe_failure(&mut self, attempt: &FailedAttempt) -> bool {
        let (was_isolated, permit) = (self.permit.is_suspect_isolated, &mut self.permit);
        // A rejection or a repeated failure can be caused by the probe's job, so neither is evidence of an outage.
        if attempt.job_number > permit.max_failed_number && attempt.health != UpstreamHealth::Healthy {
            (self.probe_success_count, permit.is_suspect_isolated) = (0, false);
        }
        permit.max_failed_number = permit.max_failed_number.max(attempt.job_number);
        (permit.last_failed_number, permit.is_stale) = (attempt.job_number, true);
        (self.may_probe, self.is_upstream_healthy) = (permit.is_suspect_isolated, false);
        was_isolated && !permit.is_suspect_isolated
    }
}

impl CircuitBreaker {
    pub fn is_open(&self) -> bool {
        self.consecutive_failure_count > 0
    }

    /// A failing upstream gets one job per request, since each job sent to it can become `unknown`.
    /// So does a suspect that has used its attempts, so that its failures do not affect other jobs.
    pub fn allows_batching(&self) -> bool {
        !self.is_upstream_failing && self.suspect.as_ref().is_none_or(|suspect| !suspect.is_exhausted)
    }

    pub fn get_failure_count(&self) -> u32 {
        self.consecutive_failure_count
    }

    /// Returns the time until the first job may be sent; 0 or less if it may be sent now.
    pub fn get_remaining_delay(&self, now: UnixMicros) -> Micros {
        self.retry_at.max(self.requested_resume_at) - now
    }

    /// Returns the permit for a probe at `now`. A stale permit ends with the backoff, when the suspect is due.
    pub fn get_probe_permit(&self, now: UnixMicros) -> Option<ProbePermit> {
        let suspect = self.suspect.as_ref().filter(|suspect| suspect.may_probe && now >= self.requested_resume_at)?;
        Some(suspect.permit).filter(|permit| !permit.is_stale || now < self.retry_at)
    }

    pub fn mark_probe_stale(&mut self) {
        if let Some(suspect) = &mut self.suspect {
            suspect.permit.is_stale = true;
        }
    }

    /// Advances the round-robin cycle past the job `job_number`, which the permit does not cover.
    pub fn skip_probe(&mut self, job_number: i64) {
        if let Some(suspect) = &mut self.suspect {
            (suspect.permit.last_failed_number, suspect.permit.is_stale) = (job_number, true);
        }
    }

    /// Call if the suspect is no longer the first queued job.
    pub fn clear_suspect(&mut self) {
        self.suspect = None;
        self.shorten_backoff();
    }

    /// Returns true if the probes show that another failure of the job `job_number` is caused by that job.
    pub fn is_poison_job(&self, job_number: i64) -> bool {
        self.suspect.as_ref().is_some_and(|suspect| {
            suspect.permit.suspect_number == job_number
                && suspect.permit.is_suspect_isolated
                && suspect.is_upstream_healthy
                && suspect.probe_success_count >= MIN_PROBE_SUCCESS_COUNT
        })
    }

    /// Reduces the current backoff to its minimum. A delay that the upstream requested still applies.
    pub fn shorten_backoff(&mut self) {
        self.retry_at = self.retry_at.min(self.earliest_retry_at);
    }

    /// `probe_dependency` is `None` unless the request is a probe.
    pub fn start_dispatch(&self, probe_dependency: Option<Dependency>) -> Dispatch {
        Dispatch { epoch: self.epoch, probe_dependency }
    }

    pub fn has_failed_since(&self, dispatch: Dispatch) -> bool {
        self.epoch != dispatch.epoch
    }

    /// Closes the breaker, unless `dispatch` is a probe. Returns true if that ends a hold that was reported.
    pub fn record_success(&mut self, dispatch: Dispatch, now: UnixMicros) -> bool {
        if self.has_failed_since(dispatch) {
            return false;
        }
        self.is_upstream_failing = false;
        if let Some(dependency) = dispatch.probe_dependency {
            self.record_probe_success(dependency, now);
            return false;
        }
        self.clear_suspect();
        (self.consecutive_failure_count, self.held_since) = (0, None);
        self.alerted_at.take().is_some()
    }

    fn record_probe_success(&mut self, dependency: Dependency, now: UnixMicros) {
        let Some(suspect) = &mut self.suspect else { return };
        suspect.probe_success_count = suspect.probe_success_count.saturating_add(1);
        suspect.is_upstream_healthy = true;
        // After a dependent probe the suspect is next, so that it is checked against that probe's write.
        suspect.may_probe = suspect.permit.is_suspect_isolated && dependency == Dependency::Independent;
        let was_stale = std::mem::replace(&mut suspect.permit.is_stale, true);
        if !suspect.may_probe {
            self.consecutive_failure_count = 1;
            self.shorten_backoff();
        } else if !was_stale {
            // The later jobs get at least as much time as the suspect's failure paused them for.
            self.retry_at = self.retry_at.max(now + (now - suspect.failed_at));
        }
    }

    pub fn record_failure(&mut self, dispatch: Dispatch, attempt: &FailedAttempt, now: UnixMicros) {
        if !self.has_failed_since(dispatch) || !self.is_open() {
            self.epoch += 1;
            self.consecutive_failure_count += u32::from(!dispatch.is_probe());
        }
        let restarts_backoff = if dispatch.is_probe() {
            self.suspect.as_mut().is_some_and(|suspect| suspect.record_probe_failure(attempt))
        } else {
            let is_dead_lettered_poison = !attempt.is_queued && self.is_poison_job(attempt.job_number);
            let suspect = self.suspect.take().filter(|suspect| suspect.permit.suspect_number == attempt.job_number);
            let mut suspect = suspect.unwrap_or_else(|| Suspect::new(attempt.job_number, now));
            suspect.record_failure(attempt, now);
            self.suspect = attempt.is_queued.then_some(suspect);
            is_dead_lettered_poison
        };
        // The failures so far were the suspect's, so they do not lengthen the backoff of other jobs.
        if restarts_backoff {
            self.consecutive_failure_count = 1;
        }
        self.is_upstream_failing = attempt.health == UpstreamHealth::Failing;
        self.held_since.get_or_insert(now);
        let delay = compute_backoff(self.consecutive_failure_count, attempt.monthly_quota);
        self.requested_resume_at = self.requested_resume_at.max(now + attempt.requested_delay);
        self.earliest_retry_at = now + attempt.configured_delay.unwrap_or(Micros::ZERO).max(INITIAL_DELAY);
        self.retry_at = self
            .earliest_retry_at
            .max(now + delay + Micros::from_micros(rand::random_range(0..=delay.as_micros() / 4)));
    }

    /// A failed connection costs no job and no budget, so it does not lengthen the backoff.
    pub fn record_connect_error(&mut self, now: UnixMicros) {
        self.held_since.get_or_insert(now);
        if let Some(suspect) = &mut self.suspect {
            suspect.is_upstream_healthy = false;
        }
        self.mark_probe_stale();
    }

    /// Returns true if the operator is to be alerted of the hold now.
    pub fn take_alert(&mut self, now: UnixMicros) -> bool {
        let resume_at = now + self.get_remaining_delay(now).max(Micros::ZERO);
        let is_due = self.held_since.is_some_and(|since| resume_at - since >= ALERT_THRESHOLD)
            && self.alerted_at.is_none_or(|alerted_at| now - alerted_at >= ALERT_INTERVAL);
        if is_due {
            self.alerted_at = Some(now);
        }
        is_due
    }
}

/// Doubles up to [`MAX_DELAY`], or up to an hour if one request per delay would exceed 5% of `monthly_quota`.
fn compute_backoff(failure_count: u32, monthly_quota: Option<u64>) -> Micros {
    let quota_delay = monthly_quota
        .map_or(Micros::ZERO, |quota| Micros::from_micros((30 * DAY.as_micros() as u64 * 20 / quota.max(1)) as i64));
    (INITIAL_DELAY * (1 << (failure_count.clamp(1, 20) - 1))).min(quota_delay.clamp(MAX_DELAY, HOUR))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the request and alert counts of an outage in which every allowed request is sent and fails.
    fn simulate_outage(duration: Micros, needs_probe: bool, monthly_quota: Option<u64>) -> (u32, u32) {
        let (mut breaker, mut now, mut request_count, mut alert_count) =
            (CircuitBreaker::default(), UnixMicros::EPOCH, 0, 0);
        let attempt = FailedAttempt {
            health: UpstreamHealth::Failing,
            job_number: 1,
            is_queued: needs_probe,
            max_attempts: 1,
            requested_delay: Micros::ZERO,
            configured_delay: Some(Micros::ZERO),
            monthly_quota,
        };
        while now < UnixMicros::EPOCH + duration {
            let dispatch = breaker.start_dispatch(breaker.get_probe_permit(now).map(|_| Dependency::Independent));
            breaker.record_failure(
                dispatch,
                &FailedAttempt { job_number: 1 + i64::from(dispatch.is_probe()), ..attempt },
                now,
            );
            request_count += 1;
            alert_count += u32::from(breaker.take_alert(now));
            if breaker.get_probe_permit(now).is_none() {
                now += breaker.get_remaining_delay(now);
            }
        }
        (request_count, alert_count)
    }

    #[test]
    fn one_hour_outage_sends_at_most_22_jobs_and_one_alert() {
        let (request_count, alert_count) = simulate_outage(HOUR, false, None);
        assert!((18..=22).contains(&request_count), "{request_count}");
        assert_eq!(alert_count, 1);
    }

    #[test]
    fn one_day_outage_spends_under_a_tenth_of_a_small_monthly_quota() {
        let (request_count, _) = simulate_outage(DAY, true, Some(1000));
        assert!((60..=80).contains(&request_count), "{request_count}");
    }
}
