//! Selects the jobs of a queue's next request: the oldest batch, or a probe.

use std::sync::Arc;

use ahash::AHashSet;
use futures_util::future::try_join_all;

use super::airtable_batch;
use super::breaker::Dispatch;
use super::context::{POLL_INTERVAL, QueueContext};
use super::probe::{Dependency, ProbePermit, ProbeSearch, refine_dependency};
use crate::config::QueuePolicy;
use crate::ratelimit::{Micros, UnixMicros};
use crate::store::{self, Job, JobState};
use crate::telemetry::log::Throttle;

/// The maximum time that a job waits for later jobs to fill its batch.
const BATCH_LINGER: Micros = Micros::from_millis(200);
/// A probe is searched for in the `PROBE_PAGE_SIZE * MAX_PROBE_PAGE_COUNT` jobs after the first.
const PROBE_PAGE_SIZE: usize = 32;
const MAX_PROBE_PAGE_COUNT: usize = 16;

/// One scheduled run, or the unbounded run of a queue without `every`.
pub(super) struct DeliveryRun {
    pub remaining_job_count: u64,
    /// Jobs accepted after this time belong to a later run.
    pub accepted_by: UnixMicros,
}

pub(super) enum Selection {
    Batch(Vec<Job>, Dispatch),
    /// No job of the run is queued.
    Empty,
    /// Jobs are queued, but none may be sent yet.
    Held,
}

/// Selects the next request as the circuit breaker allows. Sleeps up to [`POLL_INTERVAL`] before it returns `Held`.
pub(super) async fn select_batch(
    context: &QueueContext,
    policy: QueuePolicy,
    run: &DeliveryRun,
    in_flight_ids: &AHashSet<Arc<str>>,
) -> store::Result<Selection> {
    let now = context.now();
    let (permit, delay, allows_batching, dispatch) = {
        let breaker = context.breaker.lock();
        (
            breaker.get_probe_permit(now),
            breaker.get_remaining_delay(now),
            breaker.allows_batching(),
            breaker.start_dispatch(None),
        )
    };
    if permit.is_some() || delay > Micros::ZERO {
        let Some(first) = list_queued_jobs(context, run, 0, 1).await?.pop() else { return Ok(Selection::Empty) };
        match permit {
            Some(permit) if permit.suspect_number != first.number => context.breaker.lock().clear_suspect(),
            Some(permit) => {
                if let Some((job, dependency)) = select_probe(context, run, &first, permit).await? {
                    return Ok(Selection::Batch(vec![job], context.breaker.lock().start_dispatch(Some(dependency))));
                }
            }
            None => {}
        }
    }
    if delay > Micros::ZERO {
        context.sleep_unless_cancelled(delay.min(POLL_INTERVAL)).await;
        return Ok(Selection::Held);
    }
    let batch_size = run.remaining_job_count.min(if allows_batching { policy.batch as u64 } else { 1 }) as usize;
    let jobs = load_batch(context, run, in_flight_ids, batch_size).await?;
    Ok(if jobs.is_empty() { Selection::Empty } else { Selection::Batch(jobs, dispatch) })
}

/// Returns the job that may be sent now ahead of `first`, with its body, and its dependency on `first`.
async fn select_probe(
    context: &QueueContext,
    run: &DeliveryRun,
    first: &Job,
    permit: ProbePermit,
) -> store::Result<Option<(Job, Dependency)>> {
    let (mut search, mut after) = (ProbeSearch::new(first, permit), first.number);
    for _ in 0..MAX_PROBE_PAGE_COUNT {
        let page = list_queued_jobs(context, run, after, PROBE_PAGE_SIZE).await?;
        let is_last_page = page.len() < PROBE_PAGE_SIZE;
        after = page.last().map_or(after, |job| job.number);
        page.into_iter().for_each(|job| search.add_job(job));
        if is_last_page || search.is_complete() {
            break;
        }
    }
    let probe = match search.finish() {
        Some((job, dependency)) => load_probe(context, first, job, dependency).await?,
        None => None,
    };
    let Some((job, dependency)) = probe else {
        context.breaker.lock().mark_probe_stale();
        return Ok(None);
    };
    if dependency > permit.max_dependency {
        context.breaker.lock().skip_probe(job.number);
        return Ok(None);
    }
    if permit.is_stale && !(permit.is_suspect_isolated && dependency == Dependency::Independent) {
        // The first job is retried sooner instead, and its next failure permits this probe.
        context.breaker.lock().shorten_backoff();
        return Ok(None);
    }
    if dependency == Dependency::Commutative {
        context.recent_writes.lock().allow_reordering(first.number, job.number);
    }
    Ok(Some((job, dependency)))
}

/// Reads the body of `candidate`, and refines `dependency` with it. Returns `None` if the job cannot be sent.
async fn load_probe(
    context: &QueueContext,
    first: &Job,
    candidate: Job,
    dependency: Dependency,
) -> store::Result<Option<(Job, Dependency)>> {
    let Some(job) = load_mergeable_jobs(context, &[candidate]).await?.pop() else { return Ok(None) };
    if dependency == Dependency::Independent {
        return Ok(Some((job, dependency)));
    }
    let first = context.store.jobs.get_job(&first.id).await?;
    Ok(first.map(|first| refine_dependency(dependency, &first, &job)).map(|dependency| (job, dependency)))
}

/// Returns up to `limit` queued jobs of `run` whose number exceeds `after`, without their bodies.
async fn list_queued_jobs(
    context: &QueueContext,
    run: &DeliveryRun,
    after: i64,
    limit: usize,
) -> store::Result<Vec<Job>> {
    let jobs = context.store.jobs.list(&context.queue, JobState::Queued, after, limit).await?;
    Ok(jobs.into_iter().take_while(|job| UnixMicros::from(job.request.created) <= run.accepted_by).collect())
}

/// Returns up to `batch_size` of the oldest jobs that are not in `in_flight_ids` and can share one request.
async fn load_batch(
    context: &QueueContext,
    run: &DeliveryRun,
    in_flight_ids: &AHashSet<Arc<str>>,
    batch_size: usize,
) -> store::Result<Vec<Job>> {
    let list_jobs = async || {
        let jobs = list_queued_jobs(context, run, 0, in_flight_ids.len() + batch_size).await?;
        store::Result::Ok(
            jobs.into_iter().filter(|job| !in_flight_ids.contains(&job.id)).take(batch_size).collect::<Vec<_>>(),
        )
    };
    let mut jobs = list_jobs().await?;
    if let Some(first) = jobs.first().filter(|_| jobs.len() < batch_size) {
        let delay = UnixMicros::from(first.request.created) + BATCH_LINGER - context.now();
        context.sleep_unless_cancelled(delay.min(BATCH_LINGER)).await;
        jobs = list_jobs().await?;
    }
    load_mergeable_jobs(context, &jobs).await
}

/// Reads the bodies of `listed_jobs`, and returns the leading jobs that are still queued and can share one request.
async fn load_mergeable_jobs(context: &QueueContext, listed_jobs: &[Job]) -> store::Result<Vec<Job>> {
    let jobs = try_join_all(listed_jobs.iter().map(|job| context.store.jobs.get_job(&job.id))).await?;
    let mut jobs: Vec<_> = jobs.into_iter().flatten().filter(|job| job.state == JobState::Queued).collect();
    let (snapshot, Some(first)) = (context.snapshot.load(), jobs.first()) else { return Ok(jobs) };
    let Some(upstream) = context.find_upstream(&snapshot.config, first) else {
        static LOG_THROTTLE: Throttle = Throttle::new();
        if LOG_THROTTLE.try_acquire() {
            let (queue, upstream) = (&*context.queue, &*first.request.upstream);
            tracing::warn!(queue, upstream, "job delivery is paused because the upstream is not in the config");
        }
        return Ok(Vec::new());
    };
    jobs.truncate(if jobs.len() > 1 { airtable_batch::count_mergeable_jobs(&jobs, &upstream.prefix) } else { 1 });
    Ok(jobs)
}
