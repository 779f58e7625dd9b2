//! The rules that divide a limit between instances that cannot coordinate through Redis.

use super::decision::LimitRequest;
use crate::ratelimit::{CounterUpdate, MINUTE, Micros, SECOND, UnixMicros};
use crate::store::Health;

/// After this time without a heartbeat from an instance, the others leave its share of each budget unused.
pub const HEARTBEAT_TIMEOUT: Micros = SECOND;
/// The longest window for which upstream requests are delayed at the start of an outage. A longer delay would itself
/// be an outage.
const MAX_DELAYED_WINDOW: Micros = Micros::from_secs(2);

/// How a limit is divided between instances during an outage.
#[derive(Clone, Copy)]
pub(super) enum SharePolicy<'a> {
    /// Rounded up, so that no client's share is zero.
    Client,
    /// Rounded down, so that the upstream's limit is not exceeded. Each update comes from one of these requests.
    Budget(&'a [LimitRequest<'a>]),
}

/// Returns the earliest time from `scheduled_at` at which an instance in an outage may use its share of a budget.
pub(super) fn compute_share_start(request: &LimitRequest<'_>, scheduled_at: UnixMicros, health: &Health) -> UnixMicros {
    let (instance_count, quota, refill_duration) = (
        u64::from(health.get_instance_count()),
        request.limit.get_quota(),
        request.limit.get_refill_duration(scheduled_at),
    );
    if instance_count == 1 || request.amount == 0 || request.limit.is_concurrency() {
        return scheduled_at;
    }
    // Instances that can reach Redis may use the whole budget until they detect the missing heartbeat, and their
    // requests must leave the window first.
    let detected_at = health.get_last_heartbeat() + HEARTBEAT_TIMEOUT + SECOND / 2;
    let scheduled_at = if refill_duration <= MAX_DELAYED_WINDOW {
        scheduled_at.max(detected_at + refill_duration)
    } else {
        scheduled_at
    };
    if quota >= instance_count {
        return scheduled_at;
    }
    // The quota is below one request per instance, so groups of instances rotate, separated by a whole window.
    let (group_count, group_index) =
        (instance_count.div_ceil(quota) as i64, (u64::from(health.get_rank()) / quota) as i64);
    let (active_duration, stride) = (refill_duration / 4, refill_duration + refill_duration / 4);
    let rotation_period = stride.saturating_mul(group_count);
    let offset = (scheduled_at - stride.saturating_mul(group_index)).since_epoch().rem_euclid(rotation_period);
    if offset <= active_duration {
        scheduled_at
    } else {
        scheduled_at.saturating_add(rotation_period - offset).min(UnixMicros::NEVER - Micros::from_micros(1))
    }
}

/// Builds a budget update whose capacity excludes the shares of silent instances, which may be using them locally.
/// This applies only to windows of up to one minute, since their excess is negligible in a longer one.
pub(super) fn exclude_silent_shares(
    request: &LimitRequest<'_>,
    scheduled_at: UnixMicros,
    silent_count: u32,
    instance_count: u32,
) -> CounterUpdate {
    let mut update = request.build_update(scheduled_at);
    if silent_count > 0
        && update.amount > 0.0
        && request.limit.get_window() <= MINUTE
        && !request.limit.is_concurrency()
    {
        let share = (update.capacity / f64::from(instance_count)).floor().max(1.0);
        // A silent instance has most likely stopped, so it must not reduce the capacity to zero.
        update.capacity = (update.capacity - f64::from(silent_count) * share).max(1.0);
    }
    update
}
