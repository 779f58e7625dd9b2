//! Accepted jobs survive a crash of an instance or of Redis.

use std::collections::HashSet;
use std::time::Duration;

use super::*;
use crate::support::{
    ASH, Config, Redis, RequestBuilderExt, Signal, Store, Tollgate, Upstream, build_client, on_both_stores,
    start_blocking_upstream, wait_until, wait_until_with_timeout,
};

on_both_stores!(twenty_kills_lose_duplicate_and_reorder_nothing, crash_during_delivery_redelivers_only_with_redeliver);

/// Kills and restarts `tollgate`. Deletes its leader lease, so that the test need not wait for it to expire.
async fn kill_and_restart(tollgate: &mut Tollgate, store: &Store) {
    tollgate.kill();
    if let Store::Redis(redis) = store {
        redis.command::<()>(&["DEL", "tollgate:{records}:jobs:leaders"]).await;
    }
    tollgate.restart().await;
}

async fn twenty_kills_lose_duplicate_and_reorder_nothing(store: Store) {
    const SENDERS: u64 = 8;
    let upstream = Upstream::start();
    let mut tollgate = Tollgate::start_on(&store, &Config::with_queue(&upstream.url(), "true")).await;
    let (url, client) = (tollgate.url("/orders"), build_client());
    let accepted = parking_lot::Mutex::new(Vec::new());
    // Each sender retries a request until it receives a 202, as the docs advise.
    let send = async |sender: u64| {
        for number in (sender..2000).step_by(SENDERS as usize) {
            wait_until("a 202", async || {
                let request = client.post(&url).key(ASH).header("idempotency-key", number).json(&json!({"n": number}));
                let Ok(response) = request.send().await else { return false };
                let id = response.headers().get("location").and_then(|path| path.to_str().ok()?.rsplit('/').next());
                accepted.lock().extend(id.map(|id| (number, id.to_owned())));
                response.status() == 202
            })
            .await;
        }
    };
    let kill = async {
        for round in 1..=20 {
            // Progress counts submissions and deliveries, so that kills interrupt both.
            let is_due = async || (accepted.lock().len() + upstream.request_count()) >= round * 180;
            wait_until("the queue makes progress", is_due).await;
            kill_and_restart(&mut tollgate, &store).await;
        }
    };
    tokio::join!(futures_util::future::join_all((0..SENDERS).map(&send)), kill);
    let is_empty = async || {
        get_queue_depth(&tollgate, "queued").await == Some(0.0)
            && get_queue_depth(&tollgate, "sending").await == Some(0.0)
    };
    wait_until("the queue is empty", is_empty).await;

    let (accepted, numbers) = (accepted.into_inner(), get_received_orders(&upstream));
    let (done, unknown) = (list_job_ids(&tollgate, "done").await, list_job_ids(&tollgate, "unknown").await);
    let delivered: HashSet<_> = numbers.iter().collect();
    assert_eq!((accepted.len(), done.len() + unknown.len()), (2000, 2000));
    assert!(unknown.len() <= 20, "each kill leaves at most one job in the state `unknown`: {unknown:?}");
    assert_eq!(delivered.len(), numbers.len(), "a job was delivered twice");
    for (number, id) in &accepted {
        assert!(delivered.contains(number) || unknown.contains(id), "{number} was lost");
    }
    for sender in 0..SENDERS {
        assert!(numbers.iter().filter(|number| *number % SENDERS == sender).is_sorted(), "{numbers:?}");
    }
}

async fn crash_during_delivery_redelivers_only_with_redeliver(store: Store) {
    let ((upstream, _release_handle), receiver) =
        (start_blocking_upstream(|request| request.index < 2, |_| "ok"), Upstream::start());
    let config = Config::with_queue(&upstream.url(), "true").tables(&build_alerts_table(&receiver));
    let mut tollgate = Tollgate::start_on(&store, &config).await;
    let ids = submit_orders(&tollgate, 0..3).await;
    wait_until("the first arrives", async || upstream.request_count() == 1).await;
    kill_and_restart(&mut tollgate, &store).await;
    wait_for_alert(&receiver, &ids[0], "unknown").await;

    wait_until("the second arrives", async || upstream.request_count() == 2).await;
    tollgate.kill();
    tollgate.write_config(&Config::with_queue(&upstream.url(), "{ redeliver = true }"));
    kill_and_restart(&mut tollgate, &store).await;
    wait_for_job_state(&tollgate, &ids[2], "done").await;
    assert_eq!(get_received_orders(&upstream), [0, 1, 1, 2]);
    assert!(upstream.get_requests()[1..3].iter().all(|request| request.header("idempotency-key") == Some(&ids[1])));
    assert_eq!(list_job_ids(&tollgate, "unknown").await, ids[..1]);
}

#[tokio::test]
async fn job_that_only_waited_stays_queued_after_crash() {
    let upstream = Upstream::start();
    let config = Config::with_queue(&upstream.url(), "true").upstream(r#"limits = ["1/50s"]"#);
    let mut tollgate = Tollgate::start(&config).await;
    let ids = submit_orders(&tollgate, 0..2).await;
    wait_for_job_state(&tollgate, &ids[0], "done").await;
    assert_eq!(list_job_ids(&tollgate, "queued").await, ids[1..]);
    tollgate.kill();
    assert_eq!(list_job_ids(&tollgate, "queued").await, ids[1..]);
}

/// Starts two instances. The first is the leader, and is delivering the first of three jobs.
async fn start_leader_and_follower(store: &Store, upstream: &Upstream) -> (Tollgate, Tollgate, Vec<String>) {
    let config = Config::with_queue(&upstream.url(), "true");
    let leader = Tollgate::start_on(store, &config).await;
    let mut ids = submit_orders(&leader, [0]).await;
    wait_until("the first arrives", async || upstream.request_count() == 1).await;
    let follower = Tollgate::start_on(store, &config).await;
    ids.extend(submit_orders(&follower, 1..3).await);
    (leader, follower, ids)
}

#[tokio::test]
async fn another_instance_takes_over_within_fifteen_seconds() {
    let (store, (upstream, _release_handle)) =
        (Store::redis().await, start_blocking_upstream(|request| request.index == 0, |_| "ok"));
    let (mut leader, follower, ids) = start_leader_and_follower(&store, &upstream).await;
    leader.kill();
    wait_until_with_timeout(Duration::from_secs(15), "the rest arrive", async || upstream.request_count() == 3).await;
    assert_eq!(get_received_orders(&upstream), [0, 1, 2]);
    assert_eq!(get_job(&follower, &ids[0]).await["state"], "unknown");
}

#[tokio::test]
async fn stalled_leader_still_records_response_and_sends_nothing_twice() {
    let (store, (upstream, release_handle)) =
        (Store::redis().await, start_blocking_upstream(|request| request.index == 0, |_| "ok"));
    let (mut leader, follower, ids) = start_leader_and_follower(&store, &upstream).await;
    leader.signal(Signal::SIGSTOP);
    wait_for_job_state(&follower, &ids[2], "done").await;
    assert_eq!(get_job(&follower, &ids[0]).await["state"], "unknown");

    leader.signal(Signal::SIGCONT);
    wait_until("the old leader accepts a job", async || build_order(&leader, 3).fetch().await.status == 202).await;
    wait_until("the fourth arrives", async || upstream.request_count() == 4).await;
    release_handle.release();
    wait_for_job_state(&follower, &ids[0], "done").await;
    assert_eq!(get_received_orders(&upstream), [0, 1, 2, 3]);
}

#[tokio::test]
async fn instance_that_lacks_upstream_leaves_queue_to_one_that_has_it() {
    let (store, upstream) = (Store::redis().await, Upstream::start());
    let mut updated = Tollgate::start_on(&store, &Config::with_queue(&upstream.url(), PAUSED_QUEUE)).await;
    let id = submit_job(build_order(&updated, 0)).await;
    updated.stop().await.expect_success();
    let outdated = Tollgate::start_on(&store, &Config::with_keys(&upstream.url()).rename_upstream("other")).await;
    outdated.wait_for_log("job delivery is paused because the upstream is not in the config").await;

    updated.write_config(&Config::with_queue(&upstream.url(), "true"));
    updated.restart().await;
    wait_for_job_state(&updated, &id, "done").await;
}

#[tokio::test]
async fn jobs_and_response_in_flight_survive_crash_of_redis() {
    let mut redis = Redis::start_with(&["--appendonly", "yes", "--appendfsync", "always"]).await;
    let (upstream, release_handle) = start_blocking_upstream(|request| request.index == 0, |_| "ok");

    let tollgate = Tollgate::start(&Config::with_queue(&upstream.url(), "true").redis_url(&redis.url())).await;
    let ids = submit_orders(&tollgate, 0..5).await;
    wait_until("the first arrives", async || upstream.request_count() == 1).await;

    redis.kill();
    release_handle.release();
    let rejection = build_order(&tollgate, 5).fetch().await;
    assert!(rejection.status == 503 && rejection.numeric_header("retry-after") > 0, "{rejection:?}");

    redis.restart().await;
    wait_until("all are done", async || list_job_ids(&tollgate, "done").await == ids).await;
    assert_eq!(get_received_orders(&upstream), [0, 1, 2, 3, 4]);
}
