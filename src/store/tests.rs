//! Tests that run on both backends. The Redis backend uses a real redis-server.

use std::collections::HashMap;
use std::process::{Child, Command, Stdio};

use jiff::Timestamp;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

use super::record_store::MAX_BREACHES;
use super::*;
use crate::config::{Config, Digest, LoadMode, Loader, Overrides, StoreConfig};
use crate::http::HeaderBlock;
use crate::ratelimit::{
    self, Algorithm, CounterId, CounterSetKey, CounterUpdate, Micros, SECOND, SubjectId, Transaction, UnixMicros,
    UpdateMode,
};

struct Fixture {
    store: Store,
    config: Config,
    server: Option<Child>,
    _directory: TempDir,
}

impl Drop for Fixture {
    fn drop(&mut self) {
        if let Some(server) = &mut self.server {
            let _ = server.kill().and_then(|()| server.wait());
        }
    }
}

async fn open_fixture(is_redis: bool) -> Fixture {
    let directory = TempDir::new().unwrap();
    let socket = directory.path().join("redis.sock");
    let server = is_redis.then(|| {
        let mut command = Command::new("redis-server");
        command.args(["--port", "0", "--save", "", "--unixsocket"]).arg(&socket).stdout(Stdio::null());
        command.spawn().expect("redis-server is installed")
    });
    let redis_url = is_redis.then(|| format!("redis+unix://{}", socket.display()));
    let loader = Loader {
        path: directory.path().join("proxy.toml"),
        overrides: Overrides { redis_url, ..Overrides::default() },
    };
    let text = "[upstreams.api]\nurl = \"http://127.0.0.1:9\"";
    let mut config = loader.parse(text, LoadMode::Server, &|_| None, &mut Vec::new()).unwrap();
    if let StoreConfig::Redis(redis) = &mut config.store {
        redis.timeout = 30 * SECOND;
    }
    let store = Store::open(&config, Role::Server).unwrap();
    while store.initialize_connection().await.is_err() {
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    Fixture { store, config, server, _directory: directory }
}

async fn open_both_backends() -> [Fixture; 2] {
    [open_fixture(false).await, open_fixture(true).await]
}

fn generate_update(rng: &mut StdRng, seed: u64, now: UnixMicros) -> CounterUpdate {
    let modes = [
        UpdateMode::Acquire,
        UpdateMode::Acquire,
        UpdateMode::Acquire,
        UpdateMode::AcquireIfAvailable,
        UpdateMode::ForceAdd,
        UpdateMode::Release,
        UpdateMode::RaiseTo,
        UpdateMode::Read,
    ];
    let counter = rng.random_range(0..4);
    CounterUpdate {
        key: CounterSetKey {
            subject: SubjectId::from_account(&format!("{seed}-{}", rng.random_range(0..2))),
            scope: 7,
        },
        counter: CounterId::new("any", &counter.to_string()),
        mode: modes[rng.random_range(0..modes.len())],
        amount: rng.random_range(0..6).into(),
        capacity: rng.random_range(3..30).into(),
        algorithm: match counter {
            0 => Algorithm::LeakyBucket { rate: f64::from(rng.random_range(1..4)) / 7e7 },
            _ => Algorithm::ExpiryLog {
                expires: now.round_down(30 * SECOND)
                    + rng.random_range(1..9_i64) * 30 * SECOND
                    + Micros::from_micros(123_457),
            },
        },
    }
}

#[tokio::test]
async fn rust_and_lua_counters_agree_on_random_sequences() {
    let fixture = open_fixture(true).await;
    let CounterStore::Redis(batcher) = fixture.store.create_counter_store() else { panic!("this store is Redis") };
    for seed in 0..40 {
        let (mut rng, mut counter_sets, mut now) =
            (StdRng::seed_from_u64(seed), HashMap::new(), UnixMicros::from_micros(1_798_910_848_123_456));
        for _ in 0..30 {
            let mut transactions = Vec::new();
            for _ in 0..rng.random_range(1..12) {
                now +=
                    Micros::from_micros(rng.random_range(0..20 * SECOND.as_micros())) * i64::from(rng.random_bool(0.5));
                let updates: Vec<_> =
                    (0..rng.random_range(1..5)).map(|_| generate_update(&mut rng, seed, now)).collect();
                transactions.push(Transaction {
                    scheduled_at: now
                        + Micros::from_micros(rng.random_range(0..60 * SECOND.as_micros()))
                            * i64::from(rng.random_bool(0.2)),
                    ..Transaction::new(now, updates)
                });
            }
            let redis_results =
                futures_util::future::join_all(transactions.iter().map(|transaction| batcher.apply(transaction))).await;
            for (transaction, redis_result) in transactions.iter().zip(redis_results) {
                assert_eq!(
                    redis_result.unwrap(),
                    ratelimit::apply_transaction(&mut counter_sets, transaction),
                    "seed {seed}: {transaction:?}"
                );
            }
        }
    }
}

#[tokio::test]
async fn documents_are_listed_by_revision_and_writes_check_preconditions() {
    for Fixture { store, config, .. } in &open_both_backends().await {
        let records = &store.records;
        let build_document = |id: &str, body: &str| Document { id: id.into(), body: body.into(), expires: None };
        assert!(records.put(Collection::Keys, build_document("a", "1"), Expect::Absent).await.unwrap());
        assert!(!records.put(Collection::Keys, build_document("a", "2"), Expect::Absent).await.unwrap());
        let first_revision = records.get(Collection::Keys, "a").await.unwrap().unwrap().revision;
        let documents =
            (0..2500).map(|index| build_document(&format!("k{index}"), "new")).chain([build_document("a", "ignored")]);
        records.add_keys(documents.collect(), &|_| ()).await.unwrap();
        assert!(
            records.put(Collection::Keys, build_document("a", "3"), Expect::Revision(first_revision)).await.unwrap()
        );
        assert!(
            !records.put(Collection::Keys, build_document("a", "4"), Expect::Revision(first_revision)).await.unwrap()
        );

        let changes = records.list_changes(Collection::Keys, 0, 3000).await.unwrap();
        assert_eq!((changes.len(), changes[2500].body.as_str()), (2501, "3"));
        assert_eq!(records.list_changes(Collection::Keys, changes[2499].revision, 10).await.unwrap(), changes[2500..]);
        assert_eq!(records.send_heartbeat("me", store.clock.now()).await.unwrap().revision, changes[2500].revision);

        records
            .put(
                Collection::Bans,
                Document { expires: Some(UnixMicros::from_micros(5)), ..build_document("b", "x") },
                Expect::Anything,
            )
            .await
            .unwrap();
        records.remove_expired(store.clock.now(), config.retention).await.unwrap();
        assert_eq!(records.get(Collection::Bans, "b").await.unwrap(), None);
    }
}

#[tokio::test]
async fn adding_a_usage_batch_is_idempotent() {
    for Fixture { store, .. } in &open_both_backends().await {
        let (records, now) = (&store.records, store.clock.now());
        let build_row = |account: &str, count| UsageRow {
            key: "k".into(),
            account: account.into(),
            counts: Counts { allowed: count, limited: 2 * count, cost: 3 * count },
        };
        for number in [1, 1, 2, 1, 2] {
            let batch = UsageBatch {
                writer: "w".into(),
                number,
                hour: Granularity::Hour.get_period_index(now),
                rows: vec![build_row("old", 1), build_row("new", 5)],
            };
            records.add_usage(&batch).await.unwrap();
        }
        let build_query = |granularity: Granularity, key, limit| UsageQuery {
            granularity,
            period: granularity.get_period_index(now),
            key,
            account: None,
            after: ("", ""),
            limit,
        };
        for (granularity, key) in [(Granularity::Hour, None), (Granularity::Day, Some("k"))] {
            let mut rows = records.list_usage_rows(build_query(granularity, key, usize::MAX)).await.unwrap();
            rows.sort_by_key(|row| row.counts.allowed);
            assert_eq!(rows, [build_row("old", 2), build_row("new", 10)]);
        }
        assert_eq!(records.list_usage_rows(build_query(Granularity::Day, Some("other"), 1)).await.unwrap(), []);
    }
}

#[tokio::test]
async fn breaches_are_bounded_and_alerts_are_summed() {
    for Fixture { store, .. } in &open_both_backends().await {
        let build_breach = |count| Breach {
            time: Timestamp::UNIX_EPOCH,
            key: None,
            address: None,
            route: "/".into(),
            limit: "minute".into(),
            count,
        };
        store.records.add_breaches(&(1..=10_050).map(build_breach).collect::<Vec<_>>()).await.unwrap();
        let stored_breaches = store.records.list_breaches().await.unwrap();
        assert_eq!((stored_breaches.len(), stored_breaches[0].count), (MAX_BREACHES, 10_050));

        let (start, mut reported_counts) = (store.clock.now(), Vec::new());
        for (count, seconds) in [(1, 0), (4, 10), (2, 59), (0, 60), (0, 120)] {
            reported_counts.push(
                store.records.deduplicate_alert(9, count, 60 * SECOND, start + seconds * SECOND).await.unwrap().count,
            );
        }
        assert_eq!(reported_counts, [1, 0, 0, 6, 0]);
    }
}

#[tokio::test]
async fn jobs_are_ordered_and_only_the_leader_changes_their_state() {
    for Fixture { store, .. } in &open_both_backends().await {
        let request = JobRequest {
            created: Timestamp::UNIX_EPOCH,
            key: None,
            upstream: "api".into(),
            method: "POST".into(),
            target: "/".into(),
            headers: HeaderBlock::default().with("X-Name", [0xe9, b'!']),
            fingerprint: Digest::compute(b""),
            record_keys: None,
        };
        let build_job = |id: &str| Job {
            id: id.into(),
            queue: "q".into(),
            number: 0,
            state: JobState::Queued,
            request: request.clone(),
            body: vec![0, 255].into(),
            progress: JobProgress::default(),
        };
        let mut add_results = Vec::new();
        for id in ["z", "a", "z", "m"] {
            add_results.push(store.jobs.add(&build_job(id), 2).await.unwrap());
        }
        assert_eq!(add_results, [AddResult::New, AddResult::New, AddResult::Existing("z".into()), AddResult::Full]);
        assert_eq!(store.jobs.get_job("z").await.unwrap(), Some(Job { number: 1, ..build_job("z") }));
        let queued_jobs = store.jobs.list("q", JobState::Queued, 0, 10).await.unwrap();
        assert_eq!(queued_jobs.iter().map(|job| &*job.id).collect::<Vec<_>>(), ["z", "a"]);
        assert_eq!(store.jobs.list("q", JobState::Queued, 1, 10).await.unwrap(), queued_jobs[1..]);

        let done_changes = [JobChange {
            id: "z".into(),
            from: JobState::Queued,
            to: JobState::Done,
            progress: JobProgress::default(),
            expires: Some(UnixMicros::from_micros(50)),
        }];
        assert_eq!(
            store.jobs.acquire_lease("q", "old", UnixMicros::EPOCH, UnixMicros::from_micros(10)).await.unwrap(),
            LeaseResult::Acquired
        );
        assert_eq!(
            store
                .jobs
                .acquire_lease("q", "new", UnixMicros::from_micros(11), UnixMicros::from_micros(20))
                .await
                .unwrap(),
            LeaseResult::Acquired
        );
        assert!(!store.jobs.apply_changes("q", Some("old"), &done_changes).await.unwrap());
        assert!(store.jobs.apply_changes("q", Some("new"), &done_changes).await.unwrap());
        assert!(!store.jobs.apply_changes("q", Some("new"), &done_changes).await.unwrap());
        assert_eq!(store.jobs.list_depths().await.unwrap(), [QueueDepth { queue: "q".into(), jobs: [1, 0, 1, 0, 0] }]);

        assert_eq!(store.jobs.list_expired(UnixMicros::from_micros(49), 10).await.unwrap(), []);
        assert_eq!(&*store.jobs.list_expired(UnixMicros::from_micros(50), 10).await.unwrap()[0].id, "z");
        store.jobs.expire(UnixMicros::from_micros(50)).await.unwrap();
        assert!(store.jobs.remove(&queued_jobs[1]).await.unwrap());
        assert_eq!(store.jobs.list_depths().await.unwrap(), []);

        let prefix = "0".repeat(Job::ID_PREFIX_LENGTH);
        for stored in [build_job(&prefix), build_job(&format!("{prefix}aa"))] {
            assert_eq!(store.jobs.add(&stored, 2).await.unwrap(), AddResult::New);
            let repetition = build_job(&format!("{prefix}bb"));
            assert_eq!(store.jobs.add(&repetition, 2).await.unwrap(), AddResult::Existing(stored.id.clone()));
            assert!(store.jobs.remove(&stored).await.unwrap());
        }
    }
}
