//! The faults of a single Redis server, under load.

use super::outage_scenario::OutageScenario;
use super::{count_admitted, wait_for_store};
use crate::support::{
    Config, Port, Redis, RequestBuilderExt, TestEnvironment, Upstream, create_key, start_instances, wait_until,
};

async fn start_scenario(redis: &Redis) -> OutageScenario {
    OutageScenario::start(&format!("url = \"{}\"", redis.url())).await
}

#[tokio::test]
async fn limits_hold_while_redis_is_killed_and_restarts_empty() {
    let mut redis = Redis::start().await;
    let scenario = start_scenario(&redis).await;
    redis.kill();
    scenario.assert_outage_behavior().await;
    redis.restart().await;
    scenario.assert_recovery().await;
}

#[tokio::test]
async fn limits_hold_while_redis_is_suspended() {
    let mut redis = Redis::start().await;
    let scenario = start_scenario(&redis).await;
    redis.suspend();
    scenario.assert_outage_behavior().await;
    redis.resume();
    scenario.assert_recovery().await;
}

#[tokio::test]
async fn limits_hold_while_redis_is_out_of_memory() {
    let redis = Redis::start().await;
    let scenario = start_scenario(&redis).await;
    redis.command::<()>(&["CONFIG", "SET", "maxmemory", "1"]).await;
    scenario.assert_outage_behavior().await;
    redis.command::<()>(&["CONFIG", "SET", "maxmemory", "0"]).await;
    scenario.assert_recovery().await;
}

#[tokio::test]
async fn limits_hold_while_redis_is_replica_with_its_sockets_open() {
    let (redis, master) = (Redis::start().await, Port::reserve());
    let scenario = start_scenario(&redis).await;
    redis.command::<()>(&["REPLICAOF", "127.0.0.1", &master.number().to_string()]).await;
    scenario.assert_outage_behavior().await;
    redis.command::<()>(&["REPLICAOF", "NO", "ONE"]).await;
    scenario.assert_recovery().await;
}

#[tokio::test]
async fn script_flush_causes_no_outage() {
    let redis = Redis::start().await;
    let scenario = start_scenario(&redis).await;
    for _ in 0..5 {
        redis.command::<()>(&["SCRIPT", "FLUSH"]).await;
        scenario.wait_for_airtable_requests(1).await;
    }
    assert!(scenario.instances.iter().all(|tollgate| !tollgate.read_logs().contains("the store is down")));
    scenario.finish().await;
}

#[tokio::test]
async fn counts_made_after_snapshot_that_redis_restarts_from_are_restored() {
    let (mut redis, upstream) = (Redis::start().await, Upstream::start());
    let config = Config::with_keys(&upstream.url()).plan("limits = [\"10/hour\"]").redis_url(&redis.url());
    let instances = start_instances(&config, 1).await;
    assert_eq!(count_admitted(&instances, "ash", 2).await, 2);
    redis.command::<()>(&["SAVE"]).await;
    assert_eq!(count_admitted(&instances, "ash", 5).await, 5);
    // Only a loss of more than a second is sure to be noticed.
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    let marker_key = redis.command::<Vec<String>>(&["KEYS", "*:mark:*"]).await.remove(0);
    let before: u64 = redis.command(&["GET", &marker_key]).await;
    wait_until("the instance writes again", async || redis.command::<u64>(&["GET", &marker_key]).await > before).await;

    redis.kill();
    wait_for_store(&instances, false).await;
    redis.restart().await;
    wait_for_store(&instances, true).await;
    assert_eq!(count_admitted(&instances, "ash", 10).await, 3);
}

#[tokio::test]
async fn counts_are_restored_after_flushall() {
    let (redis, upstream) = (Redis::start().await, Upstream::start());
    let config = Config::with_keys(&upstream.url()).plan("limits = [\"10/hour\"]").redis_url(&redis.url());
    let instances = start_instances(&config, 1).await;
    assert_eq!(count_admitted(&instances, "ash", 7).await, 7);
    redis.command::<()>(&["FLUSHALL"]).await;
    let has_counter = async || !redis.command::<Vec<String>>(&["KEYS", "*:count:*"]).await.is_empty();
    wait_until("the counter is back", has_counter).await;
    assert_eq!(count_admitted(&instances, "ash", 10).await, 3);
}

#[tokio::test]
async fn stored_keys_and_their_revocation_outlive_redis_that_restarts_empty() {
    let (mut redis, upstream) = (Redis::start().await, Upstream::start());
    let config = Config::with_keys(&upstream.url()).redis_url(&redis.url());
    let (first, mut secrets) = (TestEnvironment::new(&config).start().await, Vec::new());
    for id in ["active", "revoked"] {
        secrets.push(create_key(&first, id).await);
    }
    wait_until("the key is replicated", async || first.get_statuses("/", &secrets[1], 1).await == [200]).await;
    first.run_cli(&["keys", "revoke", "revoked"]).await.expect_success();
    wait_until("the revocation is replicated", async || first.get_statuses("/", &secrets[1], 1).await == [401]).await;

    redis.restart().await;
    first.wait_for_log("are restored from this instance").await;
    let second = TestEnvironment::new(&config).start().await;
    assert_eq!(second.get("/").key(&secrets[0]).fetch().await.status, 200);
    assert_eq!(second.get("/").key(&secrets[1]).fetch().await.status, 401);
}

#[tokio::test]
async fn instance_that_starts_on_full_redis_reads_its_keys_past_damaged_one() {
    let (redis, upstream) = (Redis::start().await, Upstream::start());
    let environment = TestEnvironment::new(&Config::with_keys(&upstream.url()).redis_url(&redis.url()));
    environment.run_cli(&["keys", "create", "damaged"]).await.expect_success();
    let secret = &create_key(&environment, "whole").await;
    assert_eq!(redis.command::<u8>(&["HSET", "tollgate:{records}:keys", "damaged", "{"]).await, 0);
    redis.command::<()>(&["CONFIG", "SET", "maxmemory", "1"]).await;

    let tollgate = environment.start().await;
    wait_until("the stored key works", async || tollgate.get_statuses("/", secret, 1).await == [200]).await;
    tollgate.wait_for_log("a stored record is corrupt").await;
    tollgate.wait_for_log("maxmemory").await;
}
