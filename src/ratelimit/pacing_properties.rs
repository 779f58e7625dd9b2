//! Property tests that a paced limit holds at the upstream for any latency within its margin.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use proptest::prelude::*;

use super::*;
use crate::build_proptest_config;

fn build_paced_limit(count: u64, window: Micros, kind: LimitKind) -> Limit {
    Limit::new("it", Rate { count, window: Window::Duration(window) }, kind).with_latency_margin()
}

fn build_fixed_kind(window: Window) -> LimitKind {
    LimitKind::Fixed(Arc::new(Period::new(window, TimeZone::UTC)))
}

/// Reserves the earliest slot for each request, as the pacer does. Each starts `delay` after the previous slot.
fn reserve_slots(limit: &Limit, start: UnixMicros, delays: impl IntoIterator<Item = Micros>) -> Vec<UnixMicros> {
    let (key, mut counter_sets, mut now) = (CounterSetKey::for_plan(SubjectId::from_name("a")), HashMap::new(), start);
    let reserve_slot = |delay| {
        now += delay;
        let mut reserve = |at| {
            apply_transaction(
                &mut counter_sets,
                &Transaction { scheduled_at: at, ..Transaction::new(now, [limit.build_update(key, 1, at)]) },
            )
        };
        let first_result = reserve(now);
        let slot = first_result.states[0].available_at;
        assert!(first_result.is_allowed || reserve(slot).is_allowed);
        now = slot;
        slot
    };
    delays.into_iter().map(reserve_slot).collect()
}

/// For each request, the gap before it in thousandths of the window, and its latency in percent of the range.
fn generate_requests() -> impl Strategy<Value = Vec<(i64, i64)>> {
    let delay = prop_oneof![8 => Just(0), 2 => 0..100_i64, 1 => 0..2000_i64];
    prop::collection::vec((delay, prop_oneof![Just(0), Just(100), 0..=100_i64]), 1..200)
}

/// The sorted times at which the upstream counts `requests`, from `min_latency` to the margin after their slots.
fn simulate_arrivals(limit: &Limit, min_latency: Micros, requests: &[(i64, i64)]) -> Vec<UnixMicros> {
    let slots = reserve_slots(
        limit,
        UnixMicros::EPOCH + 1000 * DAY,
        requests.iter().map(|(delay, _)| limit.get_window() * *delay / 1000),
    );
    let get_latency = |percent| min_latency + (limit.get_margin() - min_latency) * percent / 100;
    let mut arrivals: Vec<_> =
        slots.iter().zip(requests).map(|(slot, request)| *slot + get_latency(request.1)).collect();
    arrivals.sort_unstable();
    arrivals
}

proptest! {
    #![proptest_config(build_proptest_config(400))]

    #[test]
    fn paced_rolling_window_holds_for_any_latency_within_the_margin(
        count in prop_oneof![1..12_u64, 101..120_u64],
        window in prop::sample::select(vec![20 * MILLISECOND, SECOND, MINUTE]),
        requests in generate_requests(),
    ) {
        let limit = build_paced_limit(count, window, LimitKind::Rolling { margin: Micros::ZERO });
        prop_assert!(limit.get_margin() >= 5 * MILLISECOND);
        let arrivals = simulate_arrivals(&limit, Micros::ZERO, &requests);
        prop_assert!(
            arrivals.windows(count as usize + 1).all(|sequence| sequence[count as usize] - sequence[0] >= window)
        );
    }

    #[test]
    fn paced_fixed_window_holds_for_any_latency_and_clock_skew_within_the_margin(
        count in 1..12_u64,
        window in prop::sample::select(vec![4 * MILLISECOND, 20 * MILLISECOND, SECOND, MINUTE]),
        requests in generate_requests(),
    ) {
        let limit = build_paced_limit(count, window, build_fixed_kind(Window::Duration(window)));
        prop_assert!(limit.get_margin() >= 5 * MILLISECOND);
        let arrivals = simulate_arrivals(&limit, -limit.get_margin(), &requests);
        prop_assert!(
            arrivals
                .chunk_by(|a, b| a.round_down(window) == b.round_down(window))
                .all(|period| period.len() as u64 <= count)
        );
    }

    #[test]
    fn paced_bucket_holds_for_any_latency_within_the_margin(
        count in prop_oneof![1..20_u64, 20..3000_u64],
        burst in 1..30_u64,
        window in prop::sample::select(vec![SECOND, MINUTE]),
        requests in generate_requests(),
    ) {
        let limit = build_paced_limit(count, window, LimitKind::Bucket { burst, margin: Micros::ZERO });
        prop_assert!(limit.get_margin() >= 5 * MILLISECOND);
        let (mut level, mut previous_arrival) = (0.0_f64, UnixMicros::EPOCH);
        for arrival in simulate_arrivals(&limit, Micros::ZERO, &requests) {
            let drained = (arrival - previous_arrival).as_micros() as f64 * count as f64 / window.as_micros() as f64;
            (level, previous_arrival) = ((level - drained).max(0.0) + 1.0, arrival);
            prop_assert!(level <= burst as f64 + 1e-6, "level {level} exceeds burst {burst}");
        }
    }

    #[test]
    fn paced_limit_serves_a_backlog_close_to_the_configured_rate(count in 1..16_u64, burst in 1..30_u64) {
        for (kind, min_ratio) in [
            (LimitKind::Rolling { margin: Micros::ZERO }, 0.92),
            (build_fixed_kind(Window::Duration(SECOND)), 0.99),
            (LimitKind::Bucket { burst, margin: Micros::ZERO }, if burst == 1 { 0.92 } else { 0.99 }),
        ] {
            let limit = build_paced_limit(count, SECOND, kind);
            let slots =
                reserve_slots(&limit, UnixMicros::EPOCH + DAY, std::iter::repeat_n(Micros::ZERO, 30 * count as usize));
            let ratio = 30.0 / (slots[slots.len() - 1] - (UnixMicros::EPOCH + DAY)).as_secs_f64();
            prop_assert!(ratio >= min_ratio, "{limit} reaches {ratio} of its rate");
        }
    }
}

#[test]
fn paced_monthly_quota_keeps_its_counter_and_allows_every_request_each_month() {
    let unpaced = Limit::new("month", Rate { count: 1000, window: Window::Month }, build_fixed_kind(Window::Month));
    let limit = unpaced.clone().with_latency_margin();
    assert_eq!(limit.counter, unpaced.counter);
    let start = UnixMicros::from("2027-01-15T00:00:00Z".parse::<Timestamp>().unwrap());
    let slots = reserve_slots(&limit, start, std::iter::repeat_n(Micros::ZERO, 3000));
    let days: Vec<_> = slots
        .chunk_by(|a, b| a.round_down(DAY) == b.round_down(DAY))
        .map(|day| ((day[0] - start) / DAY, day.len()))
        .collect();
    assert_eq!(days, [(0, 1000), (17, 1000), (45, 1000)]);
}
