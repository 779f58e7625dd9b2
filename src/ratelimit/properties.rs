//! Property tests that compare every kind of limit, on a simulated clock, with a model that logs every request.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use proptest::prelude::*;

use super::*;
use crate::build_proptest_config;

const ZONE: &str = "Europe/Berlin";
/// Shortly before a 23-hour day, a 25-hour day, the end of a leap day and the end of a year.
const START_TIMES: [&str; 4] =
    ["2027-03-27T12:00:00Z", "2027-10-30T12:00:00Z", "2028-02-28T12:00:00Z", "2027-12-31T12:00:00Z"];

#[derive(Clone, Copy, Debug)]
enum TestKind {
    Rolling,
    Day,
    Month,
    Bucket,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    /// Sends a request. Its cost is this percentage of a third of the quota, plus 1.
    Request(u64),
    /// Advances the clock by this many thousandths of the window.
    AdvanceTime(i64),
    Release(usize),
    ChangeQuota(u64),
}

fn build_limit(kind: TestKind, quota: u64) -> Limit {
    let build_fixed_limit = |window| {
        let period = Period::new(window, TimeZone::get(ZONE).unwrap());
        Limit::new("it", Rate { count: quota, window }, LimitKind::Fixed(Arc::new(period)))
    };
    match kind {
        TestKind::Rolling => Limit::rolling("it", quota, MINUTE),
        TestKind::Day => build_fixed_limit(Window::Duration(DAY)),
        TestKind::Month => build_fixed_limit(Window::Month),
        TestKind::Bucket => {
            let rate = Rate { count: 7, window: Window::Duration(SECOND) };
            Limit::new("it", rate, LimitKind::Bucket { burst: quota, margin: Micros::ZERO })
        }
    }
}

/// Returns the usage at `now` of the requests in `log`. In a rolling window, each expires `expiry_delay` later.
fn compute_model_usage(
    kind: TestKind,
    log: &[(CounterUpdate, UnixMicros)],
    now: UnixMicros,
    expiry_delay: Micros,
) -> f64 {
    let get_date = |at: UnixMicros| TimeZone::get(ZONE).unwrap().to_datetime(at.to_timestamp()).date();
    let sum_amounts = |predicate: &dyn Fn(UnixMicros) -> bool| {
        log.iter().filter(|(_, at)| predicate(*at)).map(|(update, _)| update.amount).sum::<f64>()
    };
    match kind {
        TestKind::Rolling => sum_amounts(&|at| at + MINUTE + expiry_delay > now),
        TestKind::Day => sum_amounts(&|at| get_date(at) == get_date(now)),
        TestKind::Month => sum_amounts(&|at| get_date(at).first_of_month() == get_date(now).first_of_month()),
        TestKind::Bucket => log
            .iter()
            .map(|&(_, since)| sum_amounts(&|at| at >= since) - 7.0 * (now - since).as_secs_f64())
            .fold(0.0, f64::max),
    }
}

/// Generates durations from zero up to but excluding `end`.
fn generate_duration(end: Micros) -> impl Strategy<Value = Micros> {
    (0..end.as_micros()).prop_map(Micros::from_micros)
}

fn generate_steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        12 => (0..100_u64).prop_map(Step::Request),
        5 => (0..400_i64).prop_map(Step::AdvanceTime),
        2 => any::<usize>().prop_map(Step::Release),
        1 => (1..300_u64).prop_map(Step::ChangeQuota),
    ];
    prop::collection::vec(step, 1..120)
}

proptest! {
    #![proptest_config(build_proptest_config(400))]

    #[test]
    fn limit_is_never_exceeded_and_retry_time_is_exact(
        kind in prop::sample::select(vec![TestKind::Rolling, TestKind::Day, TestKind::Month, TestKind::Bucket]),
        quota in 1..300_u64,
        start in prop::sample::select(START_TIMES.to_vec()),
        steps in generate_steps(),
    ) {
        let key = CounterSetKey::for_plan(SubjectId::from_account("a"));
        let mut counter_sets = HashMap::new();
        let mut limit = build_limit(kind, quota);
        let mut now = UnixMicros::from(start.parse::<Timestamp>().unwrap());
        let mut log: Vec<(CounterUpdate, UnixMicros)> = Vec::new();
        let (mut has_rounded_expiries, mut has_released) = (false, false);
        for step in steps {
            match step {
                Step::AdvanceTime(thousandths) => {
                    now += limit.get_window() * thousandths / 1000 + Micros::from_micros(thousandths)
                }
                Step::ChangeQuota(quota) => limit = build_limit(kind, quota),
                Step::Release(_) if log.is_empty() => {}
                Step::Release(random_index) => {
                    let (update, at) = log.remove(random_index % log.len());
                    apply_transaction(&mut counter_sets, &Transaction::new(now, [update.to_release(now - at)]));
                    has_released = true;
                }
                Step::Request(percent) => {
                    let cost = 1 + limit.get_quota() * percent / 300;
                    let quota = limit.get_quota() as f64;
                    let try_acquire = |counter_sets: &mut HashMap<_, _>, at| {
                        apply_transaction(counter_sets, &Transaction::new(at, [limit.build_update(key, cost, at)]))
                    };
                    has_rounded_expiries |= limit.get_quota() > 100;
                    let result = try_acquire(&mut counter_sets, now);
                    if result.is_allowed {
                        log.push((limit.build_update(key, cost, now), now));
                        prop_assert!(compute_model_usage(kind, &log, now, Micros::ZERO) <= quota + 1e-6);
                        continue;
                    }
                    let expiry_delay = if has_rounded_expiries { MINUTE / 100 } else { Micros::ZERO };
                    let may_retain_released_amount = has_released && matches!(kind, TestKind::Bucket);
                    prop_assert!(
                        may_retain_released_amount
                            || compute_model_usage(kind, &log, now, expiry_delay) + cost as f64 > quota - 1e-6
                    );
                    let available_at = result.states[0].available_at;
                    prop_assert!(try_acquire(&mut counter_sets.clone(), available_at).is_allowed);
                    prop_assert!(
                        !try_acquire(&mut counter_sets.clone(), (available_at - Micros::from_micros(3)).max(now))
                            .is_allowed
                            || available_at - now <= Micros::from_micros(3)
                    );
                }
            }
        }
    }

    #[test]
    fn multiple_limits_update_atomically_and_longest_wait_is_exact(
        quotas in prop::array::uniform4(5..150_u64),
        start in prop::sample::select(START_TIMES.to_vec()),
        requests in prop::collection::vec((1..=5_u64, prop_oneof![9 => generate_duration(SECOND), 1 => generate_duration(DAY)]), 1..150),
    ) {
        let kinds = [TestKind::Rolling, TestKind::Day, TestKind::Month, TestKind::Bucket];
        let build_distinct_limit =
            |(kind, quota)| Limit { counter: CounterId(kind as u64), ..build_limit(kind, quota) };
        let limits: Vec<_> = kinds.into_iter().zip(quotas).map(build_distinct_limit).collect();
        let (key, mut counter_sets, mut log) =
            (CounterSetKey::for_plan(SubjectId::from_account("a")), HashMap::new(), Vec::new());
        let mut now = UnixMicros::from(start.parse::<Timestamp>().unwrap());
        for (cost, delay) in requests {
            now += delay;
            let build_transaction =
                |at| Transaction::new(at, limits.iter().map(|limit| limit.build_update(key, cost, at)));
            let result = apply_transaction(&mut counter_sets, &build_transaction(now));
            if result.is_allowed {
                log.push((build_transaction(now).updates[0], now));
            } else {
                let available_at = result.states.iter().map(|state| state.available_at).max().unwrap();
                let retry_at = now + (available_at - now).ceil_seconds() as i64 * SECOND;
                prop_assert!(apply_transaction(&mut counter_sets.clone(), &build_transaction(retry_at)).is_allowed);
                prop_assert!(
                    !apply_transaction(&mut counter_sets.clone(), &build_transaction((retry_at - 2 * SECOND).max(now)))
                        .is_allowed
                );
            }
            for ((kind, quota), state) in kinds.into_iter().zip(quotas).zip(&result.states) {
                let (min_usage, max_usage) = (
                    compute_model_usage(kind, &log, now, Micros::ZERO),
                    compute_model_usage(kind, &log, now, MINUTE / 100),
                );
                prop_assert!(min_usage - 1e-6 <= state.used && state.used <= max_usage.min(quota as f64) + 1e-6);
            }
        }
    }

    #[test]
    fn active_permits_never_exceed_the_concurrency_limit(
        max_permits in 1..6_u64,
        steps in prop::collection::vec((any::<bool>(), any::<usize>(), generate_duration(100 * MILLISECOND)), 1..90),
    ) {
        let (key, limit) = (CounterSetKey::for_plan(SubjectId::from_account("a")), Limit::concurrency(max_permits));
        let (mut counter_sets, mut now, mut permits) =
            (HashMap::new(), UnixMicros::EPOCH + DAY, Vec::<CounterUpdate>::new());
        for (is_release, random_index, delay) in steps {
            now += delay;
            if is_release && !permits.is_empty() {
                apply_transaction(
                    &mut counter_sets,
                    &Transaction::new(now, [permits.remove(random_index % permits.len()).to_release(Micros::ZERO)]),
                );
                continue;
            }
            let update = limit.build_update(key, 1, now);
            let is_allowed = apply_transaction(&mut counter_sets, &Transaction::new(now, [update])).is_allowed;
            prop_assert_eq!(is_allowed, (permits.len() as u64) < max_permits);
            permits.extend(is_allowed.then_some(update));
        }
    }

    #[test]
    fn every_instant_of_a_fixed_window_has_the_same_end(
        zone in prop::sample::select(vec![ZONE, "Australia/Lord_Howe", "America/Santiago", "America/Havana"]),
        minutes in prop::sample::select(vec![30, 60, 90, 120, 360, 1440, 10_080]),
        transition in 0..4_usize,
        offset in (-DAY.as_micros()..DAY.as_micros()).prop_map(Micros::from_micros),
        thousandths in 0..1000_i64,
    ) {
        let zone = TimeZone::get(zone).unwrap();
        let transition = zone.following(START_TIMES[0].parse().unwrap()).nth(transition).unwrap().timestamp();
        let get_end = |at| Period::new(Window::Duration(minutes * MINUTE), zone.clone()).get_end(at);
        let now = UnixMicros::from(transition) + offset / 4;
        prop_assert!(now < get_end(now) && get_end(now) <= now + minutes * MINUTE + HOUR);
        prop_assert_eq!(get_end(now + (get_end(now) - now) * thousandths / 1000), get_end(now));
        prop_assert_eq!(get_end(get_end(now) - Micros::from_micros(1)), get_end(now));
    }

    #[test]
    fn reserved_slots_never_exceed_the_limit_in_any_window(
        delays in prop::collection::vec(generate_duration(400 * MILLISECOND), 1..80),
    ) {
        let (key, limit) = (CounterSetKey::for_plan(SubjectId::from_name("a")), Limit::rolling("it", 5, SECOND));
        let (mut counter_sets, mut now, mut slots) = (HashMap::new(), UnixMicros::EPOCH + DAY, Vec::new());
        for delay in delays {
            now += delay;
            let mut reserve = |at| {
                apply_transaction(
                    &mut counter_sets,
                    &Transaction { scheduled_at: at, ..Transaction::new(now, [limit.build_update(key, 1, at)]) },
                )
            };
            let first_result = reserve(now);
            prop_assert!(first_result.is_allowed || reserve(first_result.states[0].available_at).is_allowed);
            slots.push(first_result.states[0].available_at);
        }
        slots.sort_unstable();
        prop_assert!(slots.windows(6).all(|sequence| sequence[5] - sequence[0] >= SECOND));
    }
}

#[test]
fn rejected_request_does_not_count_toward_hourly_limit() {
    let key = CounterSetKey::for_plan(SubjectId::from_account("a"));
    let limits = [Limit::rolling("minute", 10, MINUTE), Limit::rolling("hour", 60, HOUR)];
    let mut counter_sets = HashMap::new();
    let mut try_acquire = |now| {
        apply_transaction(
            &mut counter_sets,
            &Transaction::new(now, limits.iter().map(|limit| limit.build_update(key, 1, now))),
        )
    };
    let results: Vec<_> =
        (0..100).map(|index| try_acquire(UnixMicros::EPOCH + DAY + Micros::from_micros(index))).collect();
    assert_eq!(results.iter().filter(|result| result.is_allowed).count(), 10);
    assert_eq!(limits[1].get_remaining(&results[99].states[1]), 50);
    assert_eq!(CounterSet::decode(&counter_sets[&key].encode(UnixMicros::EPOCH + DAY)).unwrap(), counter_sets[&key]);
}

#[test]
fn backward_clock_step_releases_no_quota() {
    let key = CounterSetKey::for_plan(SubjectId::from_account("a"));
    for kind in [TestKind::Rolling, TestKind::Day, TestKind::Bucket] {
        let (limit, mut counter_sets) = (build_limit(kind, 5), HashMap::new());
        let allowed_requests = [0, 0, 0, -30, -30, -30, 0, 0, -30, 0].into_iter().filter(|&seconds| {
            let now = UnixMicros::EPOCH + 1000 * DAY + seconds * SECOND;
            apply_transaction(&mut counter_sets, &Transaction::new(now, [limit.build_update(key, 1, now)])).is_allowed
        });
        assert_eq!(allowed_requests.count(), 5, "{kind:?}");
    }
}
