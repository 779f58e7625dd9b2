//! The snapshot and the spool in `data_dir`: restarts while Redis is unavailable, or after it has lost data.

use std::path::Path;
use std::slice::from_ref;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{count_admitted, get_allowed_count, wait_for_store};
use crate::support::{
    Config, Redis, RequestBuilderExt, TestEnvironment, Tollgate, Upstream, build_secret, create_key, get_status,
    start_instances_in, wait_until,
};

const DURABLE_OPTIONS: [&str; 4] = ["--appendonly", "yes", "--appendfsync", "always"];

fn build_redis_config(redis: &Redis, upstream: &Upstream) -> Config {
    Config::with_keys(&upstream.url()).plan("limits = [\"10/hour\"]").redis_url(&redis.url())
}

fn build_shared_environment(config: &Config, data_directory: &TempDir) -> TestEnvironment {
    TestEnvironment::new(config).env("TOLLGATE_DATA_DIR", data_directory.path().to_str().unwrap())
}

/// Parses `state.json` in the subdirectory `index` of `data_directory`. Returns null if it does not exist.
fn read_state(data_directory: &Path, index: usize) -> Value {
    let mut roots = data_directory.read_dir().unwrap().flatten();
    let json = roots.find_map(|root| std::fs::read(root.path().join(format!("{index}/state.json"))).ok());
    json.map_or(Value::Null, |json| serde_json::from_slice(&json).unwrap())
}

/// Waits until a file of the first state directory contains `text`.
async fn wait_for_saved_text(environment: &TestEnvironment, file_name: &str, text: &str) {
    let has_text = async || {
        let mut entries = environment.path("tollgate-data").read_dir().unwrap().flatten();
        entries.any(|entry| {
            std::fs::read_to_string(entry.path().join("0").join(file_name)).is_ok_and(|content| content.contains(text))
        })
    };
    wait_until(&format!("{file_name} contains {text}"), has_text).await;
}

#[tokio::test]
async fn restart_during_outage_keeps_limits_bans_revocations_and_usage() {
    let (mut redis, upstream) = (Redis::start_with(&DURABLE_OPTIONS).await, Upstream::start());
    let environment = TestEnvironment::new(&build_redis_config(&redis, &upstream));
    let (active_secret, revoked_secret) =
        (create_key(&environment, "active").await, create_key(&environment, "revoked").await);
    environment.run_cli(&["keys", "revoke", "revoked"]).await.expect_success();
    environment.run_cli(&["bans", "add", "gary"]).await.expect_success();
    let mut tollgate = environment.start().await;
    assert_eq!(count_admitted(from_ref(&tollgate), "ash", 4).await, 4);

    redis.kill();
    wait_for_store(from_ref(&tollgate), false).await;
    for _ in 0..2 {
        assert_eq!(count_admitted(from_ref(&tollgate), "ash", 2).await, 2);
        tollgate.restart().await;
    }
    assert_eq!(count_admitted(from_ref(&tollgate), "ash", 5).await, 2);
    for (secret, expected) in
        [(&*active_secret, 200), (&revoked_secret, 401), (&build_secret("gary"), 403), ("unknown", 503)]
    {
        assert_eq!(get_status(&tollgate, secret).await, expected);
    }

    redis.restart().await;
    wait_for_store(from_ref(&tollgate), true).await;
    tollgate.restart().await;
    tollgate.stop().await.expect_success();
    assert_eq!(get_allowed_count(&tollgate).await, 11);
    let other_instance = Tollgate::start(&build_redis_config(&redis, &upstream)).await;
    assert_eq!(count_admitted(&[other_instance], "ash", 1).await, 0);
}

#[tokio::test]
async fn crash_during_outage_keeps_spooled_usage_and_counts_it_once() {
    let (mut redis, upstream) = (Redis::start_with(&DURABLE_OPTIONS).await, Upstream::start());
    let mut tollgate = Tollgate::start(&build_redis_config(&redis, &upstream)).await;
    redis.kill();
    wait_for_store(from_ref(&tollgate), false).await;
    assert_eq!(count_admitted(from_ref(&tollgate), "ash", 7).await, 7);
    wait_for_saved_text(&tollgate, "usage.json", "\"allowed\":7").await;
    tollgate.kill();
    let state_directories = tollgate.path("tollgate-data").read_dir().unwrap().flatten().map(|entry| entry.path());
    let spool_path = state_directories.map(|path| path.join("0/usage.json")).find(|path| path.exists()).unwrap();
    let spool = std::fs::read(&spool_path).unwrap();

    redis.restart().await;
    // The second round is a crash between the write to Redis and the removal of the spool.
    for _ in 0..2 {
        std::fs::write(&spool_path, &spool).unwrap();
        tollgate.restart().await;
        wait_until("the spool is removed", async || !spool_path.exists()).await;
        tollgate.stop().await.expect_success();
        assert_eq!(get_allowed_count(&tollgate).await, 7);
    }
}

#[tokio::test]
async fn revocation_survives_crash_of_instance_and_of_redis_without_append_only_file() {
    let (mut redis, upstream) = (Redis::start().await, Upstream::start());
    let mut tollgate = Tollgate::start(&build_redis_config(&redis, &upstream)).await;
    let revoked_secret = create_key(&tollgate, "acme").await;
    redis.command::<()>(&["SAVE"]).await;
    tollgate.run_cli(&["keys", "revoke", "acme"]).await.expect_success();
    wait_for_saved_text(&tollgate, "keys.json", "\"revoked\":true").await;
    tollgate.kill();
    redis.restart().await;

    tollgate.restart().await;
    assert_eq!(get_status(&tollgate, &revoked_secret).await, 401);
    assert_eq!(tollgate.run_cli(&["keys", "show", "acme", "--json"]).await.json()["status"], "revoked");
}

#[tokio::test]
async fn counters_are_restored_to_redis_that_restarted_empty_while_instance_was_stopped() {
    let (mut redis, upstream) = (Redis::start().await, Upstream::start());
    let mut tollgate = Tollgate::start(&build_redis_config(&redis, &upstream)).await;
    assert_eq!(count_admitted(from_ref(&tollgate), "ash", 7).await, 7);
    tollgate.stop().await.expect_success();
    redis.restart().await;
    tollgate.restart().await;
    assert_eq!(count_admitted(from_ref(&tollgate), "ash", 10).await, 3);
}

#[tokio::test]
async fn key_revoked_while_instance_was_stopped_is_not_accepted_from_snapshot() {
    let (mut redis, upstream) = (Redis::start_with(&DURABLE_OPTIONS).await, Upstream::start());
    let environment = TestEnvironment::new(&build_redis_config(&redis, &upstream));
    let revoked_secret = create_key(&environment, "acme").await;
    let mut tollgate = environment.start().await;
    tollgate.stop().await.expect_success();
    tollgate.run_cli(&["keys", "revoke", "acme"]).await.expect_success();
    redis.kill();
    for _ in 0..2 {
        tollgate.restart().await;
        assert_eq!(get_status(&tollgate, &revoked_secret).await, 503);
    }
    redis.restart().await;
    wait_until("the revocation is loaded", async || get_status(&tollgate, &revoked_secret).await == 401).await;
}

#[tokio::test]
async fn instances_that_share_directory_share_bans_and_store_stopped_instance_usage() {
    let (mut redis, upstream) = (Redis::start_with(&DURABLE_OPTIONS).await, Upstream::start());
    let shared_directory = TempDir::new().unwrap();
    let build_environment = || build_shared_environment(&build_redis_config(&redis, &upstream), &shared_directory);
    let (environments, late_environment) = ([build_environment(), build_environment()], build_environment());
    late_environment.run_cli(&["bans", "add", "gary"]).await.expect_success();
    let mut instances = start_instances_in(environments).await;
    redis.kill();
    wait_for_store(&instances, false).await;
    assert_eq!(count_admitted(&instances, "ash", 6).await, 6);
    instances[1].restart().await;

    let late_instance = late_environment.start().await;
    assert_eq!(get_status(&late_instance, &build_secret("gary")).await, 403);
    instances[1].stop().await.expect_success();
    redis.restart().await;
    wait_until("all usage is stored", async || get_allowed_count(&late_instance).await == 6).await;
}

#[tokio::test]
async fn instance_without_writable_directory_serves_and_warns() {
    let (redis, upstream) = (Redis::start().await, Upstream::start());
    // A path below a regular file is not writable even for root.
    let environment = TestEnvironment::new(&build_redis_config(&redis, &upstream))
        .file("file", "")
        .env("TOLLGATE_DATA_DIR", "file/data");
    let mut tollgate = environment.start().await;
    assert_eq!(count_admitted(from_ref(&tollgate), "ash", 12).await, 10);
    tollgate.wait_for_log("data_dir is not writable").await;
    tollgate.stop().await.expect_success();
    assert_eq!(get_allowed_count(&tollgate).await, 10);
}

#[tokio::test]
async fn only_instance_that_has_joined_others_spends_budget_during_outage() {
    let (mut redis, upstream) = (Redis::start().await, Upstream::start());
    let config = build_redis_config(&redis, &upstream).upstream("limits = ['100/minute']");
    let mut member = Tollgate::start(&config).await;
    redis.kill();
    wait_for_store(from_ref(&member), false).await;
    member.restart().await;
    assert_eq!(get_status(&member, &build_secret("ash")).await, 200);

    let new_instance = Tollgate::start(&config).await;
    let response = new_instance.get("/").key(&build_secret("ash")).fetch().await;
    assert!(
        response.status == 503 && response.numeric_header("retry-after") > 0 && upstream.request_count() == 1,
        "{response:?}"
    );
    redis.restart().await;
    wait_until("the new instance joins", async || get_status(&new_instance, &build_secret("ash")).await == 200).await;
}

#[tokio::test]
async fn optional_route_and_admin_api_do_not_respond_from_keys_that_are_not_loaded() {
    let (mut redis, upstream) = (Redis::start_with(&DURABLE_OPTIONS).await, Upstream::start());
    let environment = TestEnvironment::new(
        &build_redis_config(&redis, &upstream).tables("[[routes]]\npath = \"/\"\nauth = \"optional\"\n"),
    )
    .admin();
    let stored_secret = create_key(&environment, "acme").await;
    redis.kill();
    let tollgate = environment.start().await;
    let list_keys = async || tollgate.admin_request(reqwest::Method::GET, "/api/keys").fetch().await.status;
    assert_eq!((get_status(&tollgate, &stored_secret).await, list_keys().await), (503, 503));
    assert_eq!(tollgate.get("/").fetch().await.status, 200);

    redis.restart().await;
    wait_until("the keys are loaded", async || list_keys().await == 200).await;
    assert_eq!(get_status(&tollgate, &stored_secret).await, 200);
    assert_eq!(upstream.last_request().header("x-tollgate-key-id"), Some("acme"));
}

#[tokio::test]
async fn restart_in_shared_directory_keeps_counters_and_membership_of_newest_snapshot() {
    let (mut redis, upstream, data_directory) = (Redis::start().await, Upstream::start(), TempDir::new().unwrap());
    let config = build_redis_config(&redis, &upstream).upstream("limits = ['100/minute']");
    let mut old_instance = build_shared_environment(&config, &data_directory).start().await;
    let mut tollgate = build_shared_environment(&config, &data_directory).start().await;
    old_instance.stop().await.expect_success();
    tollgate.wait_for_gauge("tollgate_instances", 1).await;
    assert_eq!(count_admitted(from_ref(&tollgate), "ash", 3).await, 3);

    redis.kill();
    wait_for_store(from_ref(&tollgate), false).await;
    assert_eq!(count_admitted(from_ref(&tollgate), "ash", 4).await, 4);
    tollgate.restart().await;
    assert_eq!(count_admitted(from_ref(&tollgate), "ash", 10).await, 3);
}

#[tokio::test]
async fn unsynced_counters_of_stopped_instance_apply_during_outage_and_reach_redis_once() {
    let (mut redis, upstream) = (Redis::start_with(&DURABLE_OPTIONS).await, Upstream::start());
    let (config, data_directory) = (build_redis_config(&redis, &upstream), TempDir::new().unwrap());
    let mut stopped = build_shared_environment(&config, &data_directory).start().await;
    let survivor = build_shared_environment(&config, &data_directory).start().await;
    stopped.wait_for_gauge("tollgate_instances", 2).await;
    redis.kill();
    wait_for_store(from_ref(&stopped), false).await;
    wait_for_store(from_ref(&survivor), false).await;
    assert_eq!(count_admitted(from_ref(&stopped), "ash", 3).await, 3);
    stopped.stop().await.expect_success();

    let is_adopted = async || read_state(data_directory.path(), 0)["counters"]["outage"]["unsynced"] == json!([]);
    wait_until("the counters are adopted", is_adopted).await;
    // The survivor's share is 5.
    assert_eq!(count_admitted(from_ref(&survivor), "ash", 10).await, 2);

    redis.restart().await;
    wait_for_store(from_ref(&survivor), true).await;
    stopped.restart().await;
    assert_eq!(count_admitted(from_ref(&stopped), "ash", 10).await, 5);
}

#[tokio::test]
async fn counters_that_changed_while_redis_was_available_survive_crash_of_instance_and_of_redis() {
    let (mut redis, upstream) = (Redis::start().await, Upstream::start());
    let mut tollgate = Tollgate::start(&build_redis_config(&redis, &upstream)).await;
    wait_for_saved_text(&tollgate, "state.json", "\"cached\":[]").await;
    assert_eq!(count_admitted(from_ref(&tollgate), "ash", 7).await, 7);
    let is_saved = async || read_state(&tollgate.path("tollgate-data"), 0)["counters"]["cached"][0][2] == 7.0;
    wait_until("the count is saved", is_saved).await;
    tollgate.kill();
    redis.kill();

    tollgate.restart().await;
    assert_eq!(count_admitted(from_ref(&tollgate), "ash", 10).await, 3);
}
