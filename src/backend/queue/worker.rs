//! Runs one queue on one instance: holds the leader lease, and starts delivery runs on the queue's schedule.

use super::breaker::CircuitBreaker;
use super::context::{POLL_INTERVAL, QueueContext};
use super::dispatcher::dispatch_jobs;
use super::selection::DeliveryRun;
use super::transitions::JobTransitions;
use super::write_order::RecentWrites;
use crate::ratelimit::{MILLISECOND, Micros, SECOND, UnixMicros};
use crate::store::{self, JobState, LeaseResult};

/// Also the time for which delivery stops after the leader has crashed.
const LEASE_DURATION: Micros = Micros::from_secs(5);

/// Returns on shutdown, or when the queue has no route and no job that this instance can send.
pub(super) async fn run_worker(context: QueueContext) {
    loop {
        match acquire_lease(&context, LEASE_DURATION).await {
            Ok(lease @ (LeaseResult::Acquired | LeaseResult::Renewed)) => {
                if context.leadership_lost.send_replace(false) || lease == LeaseResult::Acquired {
                    // The upstream's health may have changed under another leader.
                    *context.breaker.lock() = CircuitBreaker::default();
                }
                tokio::select! {
                    () = run_lease_renewal_loop(&context) => {}
                    result = run_schedule(&context) => result.unwrap_or_else(|error| context.log_store_error(&error)),
                }
            }
            Ok(LeaseResult::HeldByOther) => {}
            Err(error) => context.log_store_error(&error),
        }
        let delay = tokio::time::sleep((SECOND / 2).to_std());
        if context.find_policy().is_none() || context.shutdown_token.run_until_cancelled(delay).await.is_none() {
            break;
        }
    }
    // Releases the lease, so that the next leader need not wait for it to expire.
    if context.store.health.is_up() {
        let _ = acquire_lease(&context, Micros::ZERO).await;
    }
}

async fn acquire_lease(context: &QueueContext, duration: Micros) -> store::Result<LeaseResult> {
    let now = context.now();
    context.store.jobs.acquire_lease(&context.queue, &context.instance, now, now + duration).await
}

/// Never returns, so that an in-flight request completes even after another instance has become the leader.
/// A failed renewal is ignored, since the store lets only the leader mark a job as `sending`.
async fn run_lease_renewal_loop(context: &QueueContext) {
    loop {
        tokio::time::sleep((LEASE_DURATION / 5).to_std()).await;
        if !context.has_lost_leadership()
            && matches!(
                acquire_lease(context, LEASE_DURATION).await,
                Ok(LeaseResult::Acquired | LeaseResult::HeldByOther)
            )
        {
            context.leadership_lost.send_replace(true);
        }
    }
}

/// Delivers jobs continuously, or at each multiple of `every`, until the worker must stop or the route is removed.
async fn run_schedule(context: &QueueContext) -> store::Result<()> {
    let mut last_checked_at = None;
    recover_orphaned_jobs(context).await?;
    let mut next_recovery_at = context.now() + LEASE_DURATION;
    let recent_writes = RecentWrites::load(&*context.store.jobs, &context.queue).await?;
    *context.recent_writes.lock() = recent_writes;
    while !context.must_stop() {
        let (policy, now) = (context.find_policy(), context.now());
        // Recovery is periodic, since the store can apply a timed-out change to `sending` after its rollback.
        if now >= next_recovery_at {
            recover_orphaned_jobs(context).await?;
            next_recovery_at = now + LEASE_DURATION;
        }
        let mut delay = POLL_INTERVAL;
        match policy.and_then(|policy| Some((policy.every?, policy.per_run))) {
            None => {
                last_checked_at = None;
                dispatch_jobs(context, DeliveryRun { remaining_job_count: u64::MAX, accepted_by: UnixMicros::NEVER })
                    .await;
            }
            Some((every, per_run)) => {
                let due_at = now.round_down(every);
                // A new leader resumes the latest run only without `per_run`, since the remaining count is not stored.
                if last_checked_at.replace(now).map_or(per_run == u64::MAX, |checked_at| checked_at < due_at) {
                    dispatch_jobs(context, DeliveryRun { remaining_job_count: per_run, accepted_by: due_at }).await;
                }
                delay = (due_at + every - context.now()).clamp(MILLISECOND, POLL_INTERVAL);
            }
        }
        if policy.is_none() {
            break;
        }
        tokio::select! {
            () = context.job_notifier.notified() => {}
            () = context.sleep_unless_cancelled(delay) => {}
        }
    }
    Ok(())
}

/// Call only while this worker has no delivery in flight, so that every `sending` job is orphaned.
async fn recover_orphaned_jobs(context: &QueueContext) -> store::Result<()> {
    while let jobs @ [_, ..] = &context.store.jobs.list(&context.queue, JobState::Sending, 0, 100).await?[..] {
        JobTransitions::new(context).recover_jobs(jobs).await?;
    }
    Ok(())
}
