//! Simulates instances that prefetch quota from one store, with crashes, slow responses and window boundaries.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::tz::TimeZone;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::LimitRequest;
use super::local_cache::{CacheLookup, LocalCache};
use crate::ratelimit::{
    self, CounterSet, CounterSetKey, Limit, LimitKind, MILLISECOND, MINUTE, Micros, Period, Rate, SECOND, SubjectId,
    Transaction, UnixMicros, Window,
};

const INSTANCE_COUNT: usize = 3;
const QUOTA: u64 = 20_000;

struct Simulation {
    limit: Limit,
    store: HashMap<CounterSetKey, CounterSet>,
    instances: Vec<LocalCache>,
    now: UnixMicros,
    admission_times: Vec<UnixMicros>,
    store_call_count: usize,
}

impl Simulation {
    fn new(is_fixed: bool, now: UnixMicros) -> Self {
        let window = Window::Duration(MINUTE);
        let kind = if is_fixed {
            LimitKind::Fixed(Arc::new(Period::new(window, TimeZone::UTC)))
        } else {
            LimitKind::Rolling { margin: Micros::ZERO }
        };
        let (limit, instances) = (
            Limit::new("minute", Rate { count: QUOTA, window }, kind),
            (0..INSTANCE_COUNT).map(|_| LocalCache::new(0)).collect(),
        );
        Self { limit, store: HashMap::new(), instances, now, admission_times: Vec::new(), store_call_count: 0 }
    }

    fn send_request(&mut self, instance_index: usize) {
        let requests = [LimitRequest {
            key: CounterSetKey::for_plan(SubjectId::from_account("a")),
            limit: &self.limit,
            amount: 1,
        }];
        let (cache, transaction) =
            (&self.instances[instance_index], Transaction::new(self.now, [requests[0].build_update(self.now)]));
        let mut apply_in_store = |transaction: &Transaction| {
            self.store_call_count += 1;
            ratelimit::apply_transaction(&mut self.store, transaction)
        };
        let cached_decision = match cache.lookup_decision(&requests, &transaction, Some(INSTANCE_COUNT as u32)) {
            CacheLookup::Miss => None,
            CacheLookup::Hit(decision) => Some(decision),
            CacheLookup::Prefetch(prefetch) => {
                let result = apply_in_store(&prefetch.transaction);
                cache.store_prefetched_quota(*prefetch, &result, &transaction)
            }
        };
        let is_allowed = cached_decision.map(|decision| decision.is_allowed).unwrap_or_else(|| {
            let result = apply_in_store(&transaction);
            cache.cache_result(&transaction, &result);
            result.is_allowed
        });
        self.admission_times.extend(is_allowed.then_some(self.now));
    }

    fn release_expired_quota(&mut self) {
        for transaction in self.instances.iter().flat_map(|cache| cache.drain_expired_quota(self.now, false)) {
            ratelimit::apply_transaction(&mut self.store, &transaction);
        }
    }
}

#[test]
fn prefetching_never_admits_more_than_quota() {
    for seed in 0..6 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut simulation = Simulation::new(
            seed % 2 == 0,
            UnixMicros::EPOCH + 1000 * MINUTE + Micros::from_micros(random.random_range(0..MINUTE.as_micros())),
        );
        for _ in 0..700 {
            let (active_count, max_interval) = (random.random_range(1..=INSTANCE_COUNT), random.random_range(1..4000));
            for _ in 0..100 {
                simulation.now += Micros::from_micros(random.random_range(0..max_interval));
                simulation.send_request(random.random_range(0..active_count));
            }
            match random.random_range(0..40) {
                0 => simulation.instances[random.random_range(0..INSTANCE_COUNT)] = LocalCache::new(0),
                1 => simulation.now += Micros::from_micros(random.random_range(0..5 * SECOND.as_micros())),
                2..20 => simulation.release_expired_quota(),
                _ => {}
            }
        }
        let is_in_one_window = |times: &[UnixMicros]| match simulation.limit.kind {
            LimitKind::Fixed(_) => times[0].round_down(MINUTE) == times[QUOTA as usize].round_down(MINUTE),
            _ => times[QUOTA as usize] - times[0] < MINUTE,
        };
        assert!(
            simulation.admission_times.len() > QUOTA as usize && simulation.admission_times.len() < 70_000,
            "seed {seed} never reached the limit"
        );
        assert!(!simulation.admission_times.windows(QUOTA as usize + 1).any(is_in_one_window), "seed {seed}");
    }
}

#[test]
fn whole_quota_is_usable_with_prefetching() {
    for is_fixed in [false, true] {
        let (mut random, mut simulation) =
            (StdRng::seed_from_u64(7), Simulation::new(is_fixed, UnixMicros::EPOCH + 1000 * MINUTE));
        for request_index in 0..QUOTA + 2000 {
            simulation.now += MILLISECOND;
            // One instance becomes idle while it holds prefetched quota.
            simulation.send_request(
                random.random_range(0..if request_index < 3000 { INSTANCE_COUNT } else { INSTANCE_COUNT - 1 }),
            );
            if request_index % 200 == 0 {
                simulation.release_expired_quota();
            }
        }
        assert_eq!(simulation.admission_times.len(), QUOTA as usize);
        assert!(simulation.store_call_count < QUOTA as usize / 2, "{} store calls", simulation.store_call_count);
    }
}

#[test]
fn overlapping_prefetches_on_slow_store_are_all_released() {
    let mut simulation = Simulation::new(false, UnixMicros::EPOCH + 1000 * MINUTE);
    let (limit, key, mut pending_responses) =
        (simulation.limit.clone(), CounterSetKey::for_plan(SubjectId::from_account("a")), Vec::new());
    let requests = [LimitRequest { key, limit: &limit, amount: 1 }];
    for _ in 0..10 {
        simulation.now += MILLISECOND;
        simulation.send_request(0);
    }
    for _ in 0..200 {
        simulation.now += SECOND / 50;
        let transaction = Transaction::new(simulation.now, [requests[0].build_update(simulation.now)]);
        match simulation.instances[0].lookup_decision(&requests, &transaction, Some(1)) {
            CacheLookup::Hit(_) => {}
            CacheLookup::Miss => assert!(ratelimit::apply_transaction(&mut simulation.store, &transaction).is_allowed),
            CacheLookup::Prefetch(prefetch) => pending_responses.push((
                ratelimit::apply_transaction(&mut simulation.store, &prefetch.transaction),
                prefetch,
                transaction,
            )),
        }
    }
    assert!(pending_responses.len() > 2);
    for (result, prefetch, transaction) in pending_responses {
        assert!(simulation.instances[0].store_prefetched_quota(*prefetch, &result, &transaction).is_some());
    }
    simulation.now += 2 * SECOND;
    simulation.release_expired_quota();
    let read = Transaction::new(
        simulation.now,
        [requests[0].build_update(simulation.now).with_mode(ratelimit::UpdateMode::Read)],
    );
    assert_eq!(ratelimit::apply_transaction(&mut simulation.store, &read).states[0].used, 210.0);
}

#[test]
fn rejections_are_cached_per_cost() {
    let (limit, key) = (Limit::rolling("minute", 2, MINUTE), CounterSetKey::for_plan(SubjectId::from_account("a")));
    let (cache, mut store, mut store_call_count) = (LocalCache::new(0), HashMap::new(), 0);
    for request_index in 0..100 {
        let (requests, now) = (
            [LimitRequest { key, limit: &limit, amount: 2 - request_index % 2 }],
            UnixMicros::EPOCH + MINUTE + Micros::from_micros(request_index as i64),
        );
        let transaction = Transaction::new(now, [requests[0].build_update(now)]);
        if let CacheLookup::Miss = cache.lookup_decision(&requests, &transaction, Some(1)) {
            cache.cache_result(&transaction, &ratelimit::apply_transaction(&mut store, &transaction));
            store_call_count += 1;
        }
    }
    assert_eq!(store_call_count, 3);
}

#[test]
fn export_includes_every_entry_of_shard_larger_than_one_batch() {
    let (limit, now) = (Limit::rolling("minute", 2, MINUTE), UnixMicros::EPOCH + MINUTE);
    let (cache, mut store) = (LocalCache::new(0), HashMap::new());
    for index in 0..20_000 {
        let key = CounterSetKey::for_plan(SubjectId::from_account(&index.to_string()));
        let transaction = Transaction::new(now, [limit.build_update(key, 1, now)]);
        cache.cache_result(&transaction, &ratelimit::apply_transaction(&mut store, &transaction));
    }
    assert_eq!((cache.export_counters(now).len(), cache.get_statistics().entry_count), (20_000, 20_000));
}
