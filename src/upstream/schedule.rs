//! The pacer's timing calculations: when to reserve, poll and send. No I/O.

use crate::limiter::{Decision, LimitRequest, LimitStatus};
use crate::ratelimit::{Limit, LimitKind, MILLISECOND, Micros, SECOND, UnixMicros};

/// If quota becomes available later than this, a request sleeps first and reserves afterwards.
pub(super) const MAX_RESERVATION_LEAD: Micros = Micros::from_secs(2);

/// Returns the latest send time that every enforced limit allows for a reservation at `scheduled_at`.
pub(super) fn compute_send_deadline(requests: &[LimitRequest<'_>], scheduled_at: UnixMicros) -> UnixMicros {
    let enforced = requests.iter().filter(|request| !request.limit.is_shadow);
    enforced.map(|request| request.limit.get_send_deadline(scheduled_at)).min().unwrap_or(UnixMicros::NEVER)
}

/// Whether a limit with a latency margin is small, at least half used, or a fixed window, whose next period may be.
pub(super) fn is_timing_critical(requests: &[LimitRequest<'_>], decision: &Decision) -> bool {
    decision.list_statuses(requests).any(|LimitStatus { limit, remaining, .. }| {
        let is_nearly_exhausted = limit.get_quota() <= 100 || remaining * 2 <= limit.get_quota();
        limit.get_margin() > Micros::ZERO && (is_nearly_exhausted || matches!(limit.kind, LimitKind::Fixed(_)))
    })
}

/// Returns how far ahead to make a first reservation, so that a slow store responds at about the reserved time.
pub(super) fn compute_initial_lead(last_round_trip: Micros) -> Micros {
    if last_round_trip < 10 * MILLISECOND { Micros::ZERO } else { last_round_trip.min(MAX_RESERVATION_LEAD) }
}

/// Returns how far ahead to reserve after a missed reservation, which allowed a delay of `tolerance`.
///
/// The lead exceeds the store's `round_trip`, however slow that is. It is 0 for a fast store, where the cause was a
/// scheduling delay, which another sleep could repeat.
pub(super) fn compute_lead(round_trip: Micros, tolerance: Micros) -> Micros {
    if round_trip < tolerance / 4 { Micros::ZERO } else { round_trip + round_trip.min(MAX_RESERVATION_LEAD) }
}

/// Returns when to reserve quota that becomes available at `available_at`. Each of the `lost_count` reservations lost
/// to another instance makes it earlier, or the instance with the lowest latency to the store would win them all.
pub(super) fn compute_wakeup_time(available_at: UnixMicros, lost_count: i64) -> UnixMicros {
    available_at - MAX_RESERVATION_LEAD / 2 - lost_count.min(9) * MAX_RESERVATION_LEAD / 20
}

/// Returns a jittered interval for a request that has polled for a concurrency permit for `elapsed`.
pub(super) fn compute_poll_interval(elapsed: Micros) -> Micros {
    let mean = if elapsed > 2 * SECOND { 100 * MILLISECOND } else { 15 * MILLISECOND }.as_micros();
    Micros::from_micros(rand::random_range(mean / 2..=mean * 3 / 2))
}

/// Returns the minimum time that the enforced rate limits in `limits` need to admit `ahead_count` requests.
pub(super) fn estimate_queueing_delay<'a>(
    limits: impl Iterator<Item = &'a Limit>,
    ahead_count: u64,
    now: UnixMicros,
) -> Micros {
    let delays = limits.filter(|limit| !limit.is_shadow && !limit.is_concurrency()).map(|limit| {
        // The current period of a fixed window may be about to end.
        let partial_window_count = u64::from(matches!(limit.kind, LimitKind::Fixed(_)));
        let window_count = (ahead_count / limit.get_quota()).saturating_sub(partial_window_count);
        limit.get_refill_duration(now).saturating_mul(window_count as i64)
    });
    delays.max().unwrap_or(Micros::ZERO)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ratelimit::{CounterSetKey, SubjectId};

    const NOW: UnixMicros = UnixMicros::from_micros(1_798_910_848_000_000);

    #[test]
    fn instance_that_lost_reservation_wakes_before_winner() {
        for lost_count in 0..9 {
            let difference = compute_wakeup_time(NOW, lost_count) - compute_wakeup_time(NOW, lost_count + 1);
            assert_eq!(difference, 100 * MILLISECOND);
        }
        assert!(NOW - compute_wakeup_time(NOW, 1000) < MAX_RESERVATION_LEAD);
    }

    #[test]
    fn lead_exceeds_every_round_trip_that_can_miss_deadline() {
        let tolerance = 40 * MILLISECOND;
        for round_trip in [tolerance, SECOND, 30 * SECOND] {
            assert!(compute_lead(round_trip, tolerance) > round_trip);
        }
        assert_eq!(compute_lead(MILLISECOND, tolerance), Micros::ZERO);
    }

    #[test]
    fn send_deadline_is_half_of_margin_for_any_quota() {
        for quota in [1, 1_000_000] {
            let limit = Limit::rolling("second", quota, SECOND).with_latency_margin();
            let key = CounterSetKey { subject: SubjectId::from_name("api"), scope: 0 };
            let requests = [LimitRequest { key, limit: &limit, amount: 1 }];
            assert_eq!(compute_send_deadline(&requests, NOW), NOW + 40 * MILLISECOND);
        }
    }
}
