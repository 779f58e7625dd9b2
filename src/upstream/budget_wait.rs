//! Acquires a [`SendPermit`]: a position in the fair queue, then a connection, then a reservation in the budget.
//!
//! The connection precedes the reservation, because a handshake after it would delay the request past its deadline.
//! A request that misses the deadline releases the reservation and reserves again.

use std::future::pending;

use tokio_util::sync::CancellationToken;

use super::budget::{Budgets, LimitRequests, build_budget_key, build_limit_requests};
use super::fair_queue::FairQueueEntry;
use super::pool::Pools;
use super::profile::get_profile;
use super::schedule::{self, MAX_RESERVATION_LEAD};
use super::{BodySource, ConcurrencyPermit, SendPermit, UpstreamRequest};
use crate::config::Topic;
use crate::error::{ProxyError, Rejection, UpstreamError};
use crate::limiter::{Decision, LimitRequest, WaiterLimits, WaiterPermit};
use crate::ratelimit::{CounterSetKey, DAY, MILLISECOND, Micros, SECOND, UnixMicros};
use crate::telemetry::{Event, events};

/// A request is rejected once it has missed this many reservations and its timeout has also expired.
const MAX_MISSED_RESERVATIONS: u32 = 8;
/// An upstream that closes this many connections before they are used is treated as unreachable.
const MAX_CLOSED_CONNECTIONS: u32 = 8;

/// How much longer a request may wait.
pub(super) struct WaitTimeout {
    pub remaining: Micros,
    /// The upstream's `max_wait` that `remaining` derives from. With `None`, a reload does not change `remaining`.
    pub max_wait: Option<Micros>,
}

/// Why a `BudgetWait` ended without a permit.
enum Interruption {
    Failed(ProxyError),
    Reloaded,
}

impl<E: Into<ProxyError>> From<E> for Interruption {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// One request's wait under one config.
struct BudgetWait<'a, 'b, S> {
    budgets: &'a Budgets,
    request: &'b UpstreamRequest,
    limit_requests: LimitRequests<'b>,
    /// The queue for the upstream's configured limits. It differs from `limit_requests[0].key` only with a profile.
    upstream_queue_key: CounterSetKey,
    reload_token: &'b CancellationToken,
    queue_entry: &'b mut FairQueueEntry<'a>,
    waiter_limits: WaiterLimits<'a>,
    waiter_permit: &'b mut Option<WaiterPermit<'a>>,
    source: &'b mut S,
    start: UnixMicros,
    deadline: UnixMicros,
    /// When the request first found the upstream's `concurrency` exhausted.
    polling_since: Option<UnixMicros>,
    /// How often the request has slept because quota was more than `MAX_RESERVATION_LEAD` away.
    long_sleep_count: i64,
}

/// Runs a new `BudgetWait` after each reload. `queue_entry` outlives it, so the request keeps its position.
pub(super) async fn wait_for_budget(
    budgets: &Budgets,
    pools: &Pools,
    original_request: &UpstreamRequest,
    timeout: &mut WaitTimeout,
    waiter_limits: WaiterLimits<'_>,
    source: &mut impl BodySource,
) -> Result<SendPermit, ProxyError> {
    let (queues, start) = (&budgets.fair_queues, budgets.get_clock().now());
    let (mut queue_entry, mut waiter_permit, mut updated_request) = (None, None, None);
    let result = loop {
        let configs = queues.configs.load_full();
        source.check_admission()?;
        updated_request = configs.update_request(original_request)?.or(updated_request);
        let request = updated_request.as_deref().unwrap_or(original_request);
        let (upstream, scope) = (&request.upstream, request.find_budget_scope());
        if let Some(max_wait) = &mut timeout.max_wait {
            timeout.remaining += upstream.max_wait - std::mem::replace(max_wait, upstream.max_wait);
        }
        scope.iter().for_each(|scope| queues.record_scope(&upstream.name, scope));
        let limit_requests = build_limit_requests(upstream, scope.as_deref());
        let shared_key = limit_requests[0].key;
        let upstream_queue_key =
            get_profile(upstream).map_or(shared_key, |_| build_budget_key(upstream.subject, scope.as_deref()));
        let queue_entry = queue_entry.get_or_insert_with(|| {
            let quota = limit_requests[1..].iter().map(|item| item.limit.get_quota()).min().unwrap_or(u64::MAX);
            queues.join_queue(queues.select_queue(shared_key, upstream_queue_key), waiter_limits.subject, quota)
        });
        let mut wait = BudgetWait {
            budgets,
            request,
            limit_requests,
            upstream_queue_key,
            reload_token: &configs.reload_token,
            queue_entry,
            waiter_limits,
            waiter_permit: &mut waiter_permit,
            source,
            start,
            deadline: start + timeout.remaining,
            polling_since: None,
            long_sleep_count: 0,
        };
        match wait.acquire_permit(pools).await {
            Ok(permit) => break Ok(permit),
            Err(Interruption::Failed(error)) => break Err(error),
            Err(Interruption::Reloaded) => {}
        }
    };
    timeout.remaining = (start + timeout.remaining - budgets.get_clock().now()).max(Micros::ZERO);
    result.map(|permit| SendPermit { updated_request, ..permit })
}

impl<S: BodySource> BudgetWait<'_, '_, S> {
    async fn acquire_permit(&mut self, pools: &Pools) -> Result<SendPermit, Interruption> {
        let Budgets { limiter, fair_queues, .. } = self.budgets;
        // `lead` is how far ahead to reserve, so that the response of a slow store precedes the reserved time.
        let mut lead = self.budgets.get_initial_lead();
        let (mut earliest, mut missed_count, mut closed_count) = (UnixMicros::EPOCH, 0, 0);
        loop {
            self.wait_until_active().await?;
            // Requests change queues only while active, one after another, which preserves their order.
            let queue_key = fair_queues.select_queue(self.limit_requests[0].key, self.upstream_queue_key);
            if self.queue_entry.key != queue_key {
                self.queue_entry.move_to_queue(queue_key);
                continue;
            }
            self.check_reload()?;
            let connection = pools.connect(self.request, self.waiter_limits.caps.connect_time).await?;
            let permit_released = fair_queues.release_notifier.notified();
            let requested_at = self.get_time();
            let scheduled_at = std::mem::take(&mut earliest).max(requested_at + lead);
            let mut decision = limiter.reserve(&self.limit_requests, scheduled_at).await?;
            if let Some((blocking, available_at)) =
                decision.find_blocking_limit(&self.limit_requests).filter(|_| !decision.is_allowed)
            {
                connection.return_to_pool();
                earliest = self.wait_for_quota(*blocking, available_at, permit_released).await?;
                continue;
            }
            let concurrency_permit = limiter
                .start_lease(&self.limit_requests, &decision)
                .map(|lease| ConcurrencyPermit::new(lease, fair_queues.release_notifier.clone()));
            let (round_trip, scheduled_at) = (self.get_time() - requested_at, decision.get_scheduled_at());
            self.budgets.record_round_trip(round_trip);
            let send_deadline = schedule::compute_send_deadline(&self.limit_requests, scheduled_at);
            let check_lead = round_trip.max(lead.min(MAX_RESERVATION_LEAD));
            let is_unpaused = self.wait_for_reservation(scheduled_at, check_lead).await;
            let (is_open, now) = (connection.stream.is_reusable(), self.get_time());
            if matches!(is_unpaused, Ok(true)) && is_open && now <= send_deadline {
                self.record_grant(&decision, now);
                return Ok(SendPermit {
                    connection,
                    slot: concurrency_permit,
                    send_deadline,
                    is_paced: schedule::is_timing_critical(&self.limit_requests, &decision),
                    reservation: Some(Box::new(decision)),
                    updated_request: None,
                });
            }
            connection.return_to_pool();
            self.budgets.cancel_reservation(&self.limit_requests, &mut decision, concurrency_permit).await;
            if is_unpaused? && now > send_deadline {
                lead = schedule::compute_lead(round_trip, send_deadline - scheduled_at);
                missed_count += 1;
                if missed_count >= MAX_MISSED_RESERVATIONS && now >= self.deadline {
                    return Err(self.reject_request(SECOND));
                }
            }
            closed_count += u32::from(!is_open);
            if closed_count == MAX_CLOSED_CONNECTIONS {
                return Err(ProxyError::Upstream(UpstreamError::Unreachable).into());
            }
        }
    }

    /// Waits until the fair queue activates this request. Rejects it immediately if that would be after `deadline`.
    async fn wait_until_active(&mut self) -> Result<(), Interruption> {
        let Some((ahead_count, available_at)) = self.queue_entry.get_backlog() else { return Ok(()) };
        let (now, queue_key) = (self.get_time(), self.queue_entry.key);
        // In a shared queue, the requests ahead may not count against this upstream's configured limits.
        let limits = self.limit_requests[1..]
            .iter()
            .filter(|item| queue_key == self.upstream_queue_key || item.key.subject == queue_key.subject);
        let queueing_delay = schedule::estimate_queueing_delay(limits.map(|item| item.limit), ahead_count, now);
        let earliest = available_at.max(now).saturating_add(queueing_delay);
        if earliest > self.deadline.max(now) {
            return Err(self.reject_request(earliest - now));
        }
        // The active requests may only be waiting for the store, so even a `max_wait` of 0 allows them 250 ms.
        let (waiter, deadline) = (self.queue_entry.waiter.clone(), self.deadline.max(self.start + SECOND / 4));
        while let Some((_, available_at)) = self.queue_entry.get_backlog() {
            if self.get_time() >= deadline {
                return Err(self.reject_request((available_at - self.get_time()).max(queueing_delay)));
            }
            self.sleep_until(deadline, waiter.notify.notified()).await?;
        }
        Ok(())
    }

    /// Handles a reservation that `blocking` rejected. Returns the time to reserve next, where `UnixMicros::EPOCH`
    /// means as soon as possible.
    async fn wait_for_quota(
        &mut self,
        blocking: LimitRequest<'_>,
        available_at: UnixMicros,
        permit_released: impl Future<Output = ()>,
    ) -> Result<UnixMicros, Interruption> {
        let (now, must_poll) = (self.get_time(), blocking.limit.is_concurrency());
        if (must_poll && now >= self.deadline) || (!must_poll && available_at > self.deadline) {
            return Err(self.reject_request(if must_poll { SECOND } else { available_at - now }));
        }
        // `available_at` must not reach the queue if it was computed from the previous config.
        self.check_reload()?;
        if blocking.key.subject == self.upstream_queue_key.subject && self.queue_entry.key != self.upstream_queue_key {
            self.queue_entry.move_to_queue(self.upstream_queue_key);
            return Ok(UnixMicros::EPOCH);
        }
        if self.queue_entry.requeue_unless_sole_active(if must_poll { UnixMicros::EPOCH } else { available_at }) {
            return Ok(UnixMicros::EPOCH);
        }
        if must_poll {
            // With several instances, waking on a local release would let one instance keep every concurrency permit.
            let is_only_instance = self.budgets.is_only_instance();
            let wakeup = async { if is_only_instance { permit_released.await } else { pending().await } };
            // Time spent in the fair queue does not count, or a long backlog would leave permits unused.
            let poll_at = now + schedule::compute_poll_interval(now - *self.polling_since.get_or_insert(now));
            self.sleep_until(poll_at.min(self.deadline), wakeup).await?;
        } else if available_at > now + MAX_RESERVATION_LEAD {
            let wake_at = schedule::compute_wakeup_time(available_at, self.long_sleep_count);
            self.long_sleep_count += 1;
            self.sleep_until(wake_at, pending()).await?;
        } else {
            return Ok(available_at);
        }
        Ok(UnixMicros::EPOCH)
    }

    /// Sleeps until `scheduled_at`. Returns false if the budget is found paused `check_lead` before that time.
    async fn wait_for_reservation(
        &mut self,
        scheduled_at: UnixMicros,
        check_lead: Micros,
    ) -> Result<bool, Interruption> {
        let check_at = scheduled_at - check_lead - 2 * MILLISECOND;
        if check_at > self.get_time() {
            self.sleep_until(check_at, pending()).await?;
            let pause = &self.limit_requests[..1];
            if self.budgets.limiter.read_counters(pause).await?.list_exceeded(pause).any(|(_, end)| end > scheduled_at)
            {
                return Ok(false);
            }
        }
        if scheduled_at > self.get_time() {
            self.budgets.get_clock().sleep_until(scheduled_at).await;
        }
        self.check_reload()?;
        Ok(true)
    }

    /// Sleeps until `wake_at` or `wakeup`. From its first sleep on, the request counts as a waiter.
    async fn sleep_until(&mut self, wake_at: UnixMicros, wakeup: impl Future<Output = ()>) -> Result<(), Interruption> {
        if self.waiter_permit.is_none() {
            *self.waiter_permit = Some(self.budgets.acquire_waiter_permit(self.waiter_limits)?);
        }
        let duration = wake_at - self.get_time();
        tokio::select! {
            biased;
            () = self.reload_token.cancelled() => Err(Interruption::Reloaded),
            () = wakeup => Ok(()),
            // On shutdown `Retry-After` is 1 s, since another instance can serve the request immediately.
            result = self.budgets.sleep_unless_aborted(duration, SECOND, self.source) => Ok(result?),
        }
    }

    fn check_reload(&self) -> Result<(), Interruption> {
        if self.reload_token.is_cancelled() { Err(Interruption::Reloaded) } else { Ok(()) }
    }

    /// Rejects the request with `retry_after`, unless a reload has replaced the limits that it was computed from.
    fn reject_request(&self, retry_after: Micros) -> Interruption {
        self.check_reload().err().unwrap_or(Rejection::BudgetExhausted { wait: retry_after }.into())
    }

    /// Logs the grant, updates the fair queue, and emits an alert for each long-term limit that is nearly exhausted.
    fn record_grant(&self, decision: &Decision, granted_at: UnixMicros) {
        let name = &*self.request.upstream.name;
        tracing::debug!(
            upstream = name,
            budget_scope = self.request.find_budget_scope(),
            scheduled_at = decision.get_scheduled_at().as_micros(),
            granted_at = granted_at.as_micros(),
            "a send permit was granted"
        );
        let enforced = decision.list_statuses(&self.limit_requests).skip(1).filter(|status| !status.limit.is_shadow);
        self.queue_entry.set_remaining_quota(enforced.map(|status| status.remaining).min().unwrap_or(u64::MAX));
        let nearly_exhausted = decision.list_nearly_exhausted(&self.limit_requests).map(|item| item.limit);
        for limit in nearly_exhausted.filter(|limit| limit.get_window() >= DAY) {
            let message = format!("The upstream {name} has used 80% of its budget of {limit}.");
            events::emit(Event::new(Topic::Upstream, format!("budget {name} {}", limit.name), message));
        }
    }

    fn get_time(&self) -> UnixMicros {
        self.budgets.get_clock().now()
    }
}
