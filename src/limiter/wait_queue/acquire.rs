//! Delays a request until its limits have quota available, and admits waiting requests in order of arrival.

use std::ops::{Range, RangeInclusive};
use std::pin::pin;

use smallvec::SmallVec;

use super::counter_queues::{GRACE_PERIOD, WaitQueueEntry, get_queue_id};
use crate::error::Rejection;
use crate::limiter::{Decision, LimitRequest, Limiter, SharedLimiterState, WaiterLimits, WaiterPermit};
use crate::ratelimit::{Micros, UnixMicros};

/// Another instance sends no notification when it releases a concurrency permit, so the first waiter polls.
/// The interval grows with the time waited.
const POLL_INTERVAL: RangeInclusive<Micros> = Micros::from_millis(20)..=Micros::from_millis(250);

impl SharedLimiterState {
    /// Makes every request that waits for a limit start its admission again. Call it after the config is replaced.
    pub fn readmit_waiters(&self) {
        self.wait_queues.move_to_reload_queues();
    }
}

impl Limiter {
    /// Acquires `requests` as soon as quota is available. `wait_period` runs from the request's arrival to its
    /// deadline, and a request that cannot be admitted within it is rejected immediately. `interrupt` ends the wait.
    ///
    /// Returns `None` after a reload. The request must then be admitted again with the same `waiter_permit`, which
    /// keeps its position. Later requests wait until `waiter_permit` is passed here again or dropped.
    pub async fn acquire_with_timeout<'a, E: From<Rejection>>(
        &'a self,
        requests: &[LimitRequest<'_>],
        wait_period: Range<UnixMicros>,
        waiter_limits: WaiterLimits<'_>,
        waiter_permit: &mut Option<WaiterPermit<'a>>,
        is_config_current: impl Fn() -> bool,
        interrupt: impl Future<Output = E>,
    ) -> Result<Option<Decision>, E> {
        let SharedLimiterState { wait_queues: queues, waiters, shutdown_token, .. } = &*self.shared;
        let Range { start, end: deadline } = wait_period;
        let mut interrupt = pin!(interrupt);
        let mut previous_entry = waiter_permit.as_mut().and_then(|permit| permit.queue_entry.take());
        let arrival = previous_entry
            .as_ref()
            .map_or_else(|| queues.allocate_sequence_number(), |entry| entry.get_arrival_number());
        let mut queue_entry = queues.join_existing_queue(requests, arrival, previous_entry.is_none());
        previous_entry.take_if(|entry| !entry.is_in_reload_queue());
        let mut is_new_in_queue = true;
        loop {
            let mut wake_at = deadline;
            if queue_entry.as_ref().is_some_and(WaitQueueEntry::is_in_reload_queue) {
                wake_at += GRACE_PERIOD;
            } else if let Some(entry) = queue_entry.as_ref().filter(|entry| !entry.is_first()) {
                wake_at += entry.grace_period;
                let must_reject = self.get_clock().now() >= wake_at || shutdown_token.is_cancelled();
                if std::mem::take(&mut is_new_in_queue) || must_reject {
                    let estimate = self.estimate_wait(requests, entry, must_reject).await?;
                    let misses_deadline =
                        estimate.find_blocking_limit(requests).is_some_and(|(request, available_at)| {
                            available_at > deadline && !request.limit.is_concurrency()
                        });
                    if must_reject || misses_deadline {
                        return Ok(Some(estimate));
                    }
                }
            } else {
                let decision = self.try_acquire(requests).await?;
                let blocking_limit = decision.find_blocking_limit(requests).filter(|_| !decision.is_allowed);
                let Some((request, available_at)) = blocking_limit else { return Ok(Some(decision)) };
                let (must_poll, now) = (request.limit.is_concurrency(), decision.get_timestamp());
                if (!must_poll && available_at > deadline) || now >= deadline || shutdown_token.is_cancelled() {
                    return Ok(Some(decision));
                }
                let queue_id = get_queue_id(request);
                if queue_entry.as_ref().is_none_or(|entry| entry.queue_id != queue_id) {
                    is_new_in_queue = true;
                    if !queue_entry.insert(queues.join_queue(queue_id, request, arrival)).is_first() {
                        continue;
                    }
                }
                let poll_at = now + ((now - start) / 4).clamp(*POLL_INTERVAL.start(), *POLL_INTERVAL.end());
                wake_at = wake_at.min(if must_poll { poll_at } else { available_at });
            }
            let permit = match waiter_permit {
                Some(permit) => permit,
                None => waiter_permit.insert(waiters.acquire_permit(waiter_limits, "limit")?),
            };
            drop(previous_entry.take());
            let Some(entry) = &queue_entry else { continue };
            let must_readmit = if entry.is_in_reload_queue() {
                entry.is_first() || self.get_clock().now() >= deadline + GRACE_PERIOD || shutdown_token.is_cancelled()
            } else {
                // A request that joined its queue just after the reload is in no reload queue.
                !is_config_current()
            };
            if must_readmit {
                permit.queue_entry = queue_entry.map(Box::new);
                return Ok(None);
            }
            tokio::select! {
                biased;
                rejection = &mut interrupt => return Err(rejection),
                () = entry.wait_for_wakeup() => {}
                () = self.get_clock().sleep_until(wake_at) => {}
                () = shutdown_token.cancelled() => {}
            }
        }
    }

    /// Returns a rejection whose `available_at` is when the last waiter in the queue of `entry` would be admitted.
    /// With `must_reject`, the queue's limit is reported as exceeded even if it has quota available.
    async fn estimate_wait(
        &self,
        requests: &[LimitRequest<'_>],
        entry: &WaitQueueEntry<'_>,
        must_reject: bool,
    ) -> Result<Decision, Rejection> {
        let queued_amount = entry.get_queued_amount();
        let is_queue_limit = |request: &LimitRequest<'_>| get_queue_id(request) == entry.queue_id;
        // The waiters also need quota from the other limits of the same counter set.
        let get_total_amount = |request: &LimitRequest<'_>| {
            let is_sibling = request.key == entry.queue_id.0 && request.amount == entry.get_amount();
            if is_queue_limit(request) || is_sibling { queued_amount } else { request.amount }
        };
        let to_last_round = |request: &LimitRequest<'_>| request.limit.get_last_round_amount(get_total_amount(request));
        let last_round: SmallVec<_, 4> =
            requests.iter().map(|request| LimitRequest { amount: to_last_round(request), ..*request }).collect();
        let mut decision = self.read_counters(&last_round).await?;
        let now = decision.get_timestamp();
        for (request, state) in requests.iter().zip(&mut decision.states) {
            let served_at = request.limit.estimate_last_served_at(get_total_amount(request), state, now);
            state.available_at = served_at.min(UnixMicros::NEVER - Micros::from_micros(1));
            if must_reject && is_queue_limit(request) {
                state.available_at = state.available_at.max(now + Micros::from_micros(1));
            }
        }
        decision.is_allowed = false;
        Ok(decision)
    }
}
