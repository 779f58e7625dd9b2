//! Dispatches the batches of one delivery run, up to the queue's `concurrency` at a time.

use std::sync::Arc;

use ahash::AHashSet;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::context::{POLL_INTERVAL, QueueContext};
use super::delivery::BatchDelivery;
use super::selection::{DeliveryRun, Selection, select_batch};
use crate::ratelimit::{Micros, SECOND, UnixMicros};

/// Delivers jobs until `run` ends or none of its jobs is queued. Always waits for the in-flight deliveries.
pub(super) async fn dispatch_jobs(context: &QueueContext, mut run: DeliveryRun) {
    let (mut in_flight, mut in_flight_ids) = (FuturesUnordered::new(), AHashSet::new());
    let mut snapshot = context.snapshot.load_full();
    loop {
        let previous_snapshot = std::mem::replace(&mut snapshot, context.snapshot.load_full());
        if !Arc::ptr_eq(&previous_snapshot, &snapshot) {
            // The reload may have replaced an expired token.
            context.breaker.lock().shorten_backoff();
        }
        let (policy, is_held) = (context.find_policy().unwrap_or_default(), context.breaker.lock().is_open());
        // A held run yields to the next one, whose jobs can serve as probes.
        let is_replaced = |every: Micros| {
            run.accepted_by == UnixMicros::NEVER || (is_held && context.now() - run.accepted_by >= every)
        };
        let is_unscheduled = is_held && policy.every.is_none() && run.accepted_by != UnixMicros::NEVER;
        let has_ended = context.must_stop() || is_unscheduled || policy.every.is_some_and(is_replaced);
        let concurrency = if is_held { 1 } else { policy.concurrency };
        let has_capacity = in_flight.len() < concurrency && run.remaining_job_count > 0 && !has_ended;
        let (is_idle, excluded_ids) = (in_flight.is_empty(), in_flight_ids.clone());
        let next_selection = async {
            let selection = select_batch(context, policy, &run, &excluded_ids).await;
            match &selection {
                Ok(Selection::Empty) if !is_idle => {
                    let _ = tokio::time::timeout(POLL_INTERVAL.to_std(), context.job_notifier.notified()).await;
                }
                Ok(_) => {}
                Err(error) => {
                    context.log_store_error(error);
                    context.sleep_unless_cancelled(SECOND).await;
                }
            }
            selection
        };
        tokio::select! {
            biased;
            Some((ids, finished_count)) = in_flight.next() => {
                let ids: Vec<Arc<str>> = ids;
                run.remaining_job_count = run.remaining_job_count.saturating_add(ids.len() as u64 - finished_count);
                in_flight_ids.retain(|id| !ids.contains(id));
            }
            selection = next_selection, if has_capacity => match selection {
                Ok(Selection::Batch(jobs, dispatch)) => {
                    let ids: Vec<_> = jobs.iter().map(|job| job.id.clone()).collect();
                    in_flight_ids.extend(ids.iter().cloned());
                    run.remaining_job_count -= jobs.len() as u64;
                    in_flight.push(async move { (ids, BatchDelivery::new(context).deliver(&jobs, dispatch).await as u64) });
                }
                Ok(Selection::Empty) if is_idle => return,
                _ => {}
            },
            else => return,
        }
    }
}
