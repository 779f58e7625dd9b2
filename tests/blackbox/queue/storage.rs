//! A store that is full or not durable accepts no jobs.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use super::*;
use crate::support::{ASH, Config, Redis, RequestBuilderExt, TestEnvironment, Tollgate, Upstream, wait_until};

async fn start_on_redis(redis: &Redis, upstream: &Upstream, queue: &str, settings: &str) -> Tollgate {
    Tollgate::start(&Config::with_queue(&upstream.url(), queue).redis_url(&redis.url()).redis(settings)).await
}

async fn assert_job_rejected(tollgate: &Tollgate, expected_log: &str) {
    let response = build_order(tollgate, 0).fetch().await;
    assert!(response.status == 503 && response.numeric_header("retry-after") > 0, "{response:?}");
    tollgate.wait_for_log(expected_log).await;
    assert!(tollgate.read_logs().contains("allow_volatile_jobs = true"));
}

/// Submits large jobs until one is rejected, and returns the IDs of the accepted jobs.
async fn fill_store(tollgate: &Tollgate) -> Vec<String> {
    let mut ids = Vec::new();
    loop {
        let body = json!({ "n": ids.len(), "padding": "x".repeat(100_000) });
        let response = tollgate.post("/orders").key(ASH).json(&body).fetch().await;
        if response.status != 202 {
            assert!(
                response.status == 503 && response.numeric_header("retry-after") > 0 && !ids.is_empty(),
                "{response:?}"
            );
            return ids;
        }
        ids.push(get_job_id(&response));
        assert!(ids.len() < 200, "the store is not full after 200 jobs");
    }
}

#[tokio::test]
async fn redis_without_append_only_file_accepts_no_jobs_even_with_replica() {
    let (redis, upstream) = (Redis::start_with(&["--repl-diskless-sync-delay", "0"]).await, Upstream::start());
    let _replica = Redis::start_with(&["--replicaof", "127.0.0.1", &redis.address().port().to_string()]).await;
    let is_replica_online = async || redis.command::<String>(&["INFO", "replication"]).await.contains("state=online");
    wait_until("the replica is online", is_replica_online).await;
    let tollgate = start_on_redis(&redis, &upstream, "true", "").await;
    assert_job_rejected(&tollgate, "appendonly yes").await;
    assert_eq!(tollgate.get("/orders").key(ASH).fetch().await.status, 200);

    redis.command::<()>(&["CONFIG", "SET", "appendonly", "yes"]).await;
    wait_until("a job is accepted", async || build_order(&tollgate, 1).fetch().await.status == 202).await;
}

#[tokio::test]
async fn redis_that_may_evict_jobs_accepts_none() {
    let redis = Redis::start_with(&["--appendonly", "yes", "--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru"]);
    let (redis, upstream) = (redis.await, Upstream::start());
    let tollgate = start_on_redis(&redis, &upstream, "true", "").await;
    assert_job_rejected(&tollgate, "noeviction").await;

    redis.command::<()>(&["CONFIG", "SET", "maxmemory-policy", "volatile-lru"]).await;
    wait_until("jobs have no expiry to be evicted by", async || build_order(&tollgate, 1).fetch().await.status == 202)
        .await;
}

#[tokio::test]
async fn allow_volatile_jobs_accepts_jobs_on_volatile_redis() {
    let (redis, upstream) = (Redis::start().await, Upstream::start());
    let tollgate = start_on_redis(&redis, &upstream, "true", "allow_volatile_jobs = true").await;
    wait_for_job_state(&tollgate, &submit_job(build_order(&tollgate, 0)).await, "done").await;
}

#[tokio::test]
async fn full_redis_returns_503_and_is_emptied_by_new_leader() {
    let (redis, upstream) =
        (Redis::start_with(&["--appendonly", "yes", "--maxmemory", "4mb"]).await, Upstream::start());
    let mut paused_instance = start_on_redis(&redis, &upstream, PAUSED_QUEUE, "").await;
    let ids = fill_store(&paused_instance).await;
    paused_instance.kill();
    redis.command::<()>(&["CONFIG", "SET", "maxmemory", "3mb"]).await;

    let tollgate = TestEnvironment::new(&Config::with_queue(&upstream.url(), "true").redis_url(&redis.url())).spawn();
    wait_until("the backlog arrives", async || upstream.request_count() == ids.len()).await;
    assert_eq!(get_received_orders(&upstream), Vec::from_iter(0..ids.len() as u64));
    wait_until("a new job is accepted", async || build_order(&tollgate, 0).fetch().await.status == 202).await;
}

#[tokio::test]
async fn full_disk_returns_503_and_loses_no_accepted_job() {
    let upstream = Upstream::start();
    let mut tollgate = Tollgate::start(&Config::with_queue(&upstream.url(), PAUSED_QUEUE)).await;
    tollgate.stop().await.expect_success();
    // A file size limit makes writes fail as a full disk does, and needs no mount.
    let script = "trap '' XFSZ; ulimit -f 2048; exec \"$@\"";
    tollgate.restart_wrapped(Command::new("/bin/sh").args(["-c", script, "sh"]).env_clear()).await;

    let ids = fill_store(&tollgate).await;
    tollgate.wait_for_log("a job could not be stored").await;
    assert_eq!(tollgate.get("/orders").key(ASH).fetch().await.status, 200);

    tollgate.kill();
    tollgate.write_config(&Config::with_queue(&upstream.url(), "true"));
    tollgate.restart().await;
    wait_until("all are done", async || list_job_ids(&tollgate, "done").await == ids).await;
    assert_eq!(upstream.request_count(), 1 + ids.len());
}

#[tokio::test]
async fn jobs_are_private_in_directory_that_others_can_read() {
    let environment = TestEnvironment::new(&Config::with_queue(&Upstream::start().url(), PAUSED_QUEUE));
    std::fs::create_dir(environment.path("tollgate-data")).unwrap();
    let tollgate = environment.start().await;
    submit_job(build_order(&tollgate, 0)).await;
    for name in ["tollgate.db", "tollgate.db-wal"] {
        let mode = tollgate.path("tollgate-data").join(name).metadata().unwrap().permissions().mode();
        assert_eq!(mode & 0o077, 0, "{name}");
    }
}

#[tokio::test]
async fn commands_that_create_database_concurrently_all_succeed() {
    for _ in 0..3 {
        let environment = TestEnvironment::new(&Config::with_queue(&Upstream::start().url(), PAUSED_QUEUE));
        let lists = futures_util::future::join_all((0..6).map(|_| list_job_ids(&environment, "queued"))).await;
        assert!(lists.iter().all(Vec::is_empty));
    }
}
