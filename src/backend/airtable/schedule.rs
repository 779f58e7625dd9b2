//! Computes the refresh interval at which a monthly budget is not exhausted before the month ends. Pure.

use crate::config::{CachePolicy, Upstream};
use crate::ratelimit::{DAY, Micros, UnixMicros};
use crate::upstream::MonthlyBudgetStatus;

/// Returns the time until the next round of refreshes, if each round takes `request_count` requests.
pub(super) fn compute_min_refresh_interval(budget: MonthlyBudgetStatus, request_count: u64, now: UnixMicros) -> Micros {
    let round_count = budget.get_available() / request_count.max(1);
    (budget.end - now) / (round_count as i64 + 1) + Micros::from_micros(1)
}

/// Describes the maximum number of requests that one instance's refreshes of a table send in a month.
pub fn describe_max_requests(policy: CachePolicy, upstream: &Upstream) -> String {
    let refreshes = (31 * DAY + policy.ttl - Micros::from_micros(1)) / policy.ttl;
    let unbounded = format!("{refreshes} calls a month for every 100 records, on each instance");
    match upstream.find_monthly_limit() {
        Some(limit) => format!(
            "at most {} calls a month for all tables: the interval stretches so that {} lasts (else {unbounded})",
            limit.get_quota() - MonthlyBudgetStatus::get_reserve(limit.get_quota()),
            limit.rate
        ),
        None => format!("at most {unbounded}, and a refresh after each write to its base"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ratelimit::{HOUR, MINUTE};

    #[test]
    fn month_of_steady_reads_and_writes_uses_under_1000_requests() {
        for (request_count, instance_count, write_interval_minutes) in
            [(13, 1, 0), (1, 1, 0), (13, 3, 0), (13, 1, 5), (2, 2, 30)]
        {
            let mut budget = MonthlyBudgetStatus {
                quota: 1000,
                remaining: 1000,
                start: UnixMicros::EPOCH,
                end: UnixMicros::EPOCH + 31 * DAY,
            };
            let (mut fresh_until, mut refreshed_at, mut max_age) =
                (vec![UnixMicros::EPOCH; instance_count], vec![UnixMicros::EPOCH; instance_count], Micros::ZERO);
            for minute in 0..31 * 24 * 60 {
                let (now, instance) = (UnixMicros::EPOCH + minute * MINUTE, minute as usize % instance_count);
                let is_invalidated = write_interval_minutes > 0 && minute % write_interval_minutes == 0;
                if now >= fresh_until[instance] || (is_invalidated && budget.can_afford(request_count, now)) {
                    budget.remaining =
                        budget.remaining.checked_sub(request_count).expect("the budget is not exhausted");
                    fresh_until[instance] = now
                        + compute_min_refresh_interval(budget, request_count * instance_count as u64, now)
                            .max(15 * MINUTE);
                    refreshed_at[instance] = now;
                }
                max_age = max_age.max(now - refreshed_at[instance]);
            }
            let uniform_interval = 31 * DAY * request_count as i64 * instance_count as i64 / 900;
            assert!(budget.remaining > 0 && budget.remaining < 200, "{} requests remain", budget.remaining);
            assert!(
                max_age < 2 * uniform_interval + 4 * DAY * write_interval_minutes.min(1) + HOUR,
                "a snapshot was {}h old",
                max_age / HOUR
            );
        }
    }
}
