//! Clocks that differ, and clocks that step back.

use std::slice::from_ref;
use std::time::{Duration, SystemTime};

use super::count_admitted;
use super::redis_proxy::RedisProxy;
use crate::support::{
    Config, Redis, RequestBuilderExt, Store, TestEnvironment, Tollgate, Upstream, build_secret, on_both_stores,
    run_to_completion, start_instances_in, tools, wait_until_with_timeout,
};

/// Shorter than the skews here, so that a misread clock would free the whole limit.
const PLAN: &str = "limits = [\"10/25s\", { rate = \"10/hour\", burst = 100 }]";

/// Offsets the instance's system clock by the seconds in the file `skew`, which starts with the value `skew`.
async fn apply_clock_skew(environment: TestEnvironment, skew: &str) -> TestEnvironment {
    let library =
        run_to_completion(tools::build_command("faketime").args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]))
            .await
            .expect_success();
    let file = environment.path("skew").display().to_string();
    environment
        .file("skew", skew)
        .env("LD_PRELOAD", library.trim())
        .env("FAKETIME_TIMESTAMP_FILE", &file)
        .env("FAKETIME_NO_CACHE", "1")
        .env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
}

/// Returns the offset in seconds of the instance's log timestamps from the test's clock.
async fn get_logged_skew(tollgate: &Tollgate) -> i64 {
    tollgate.wait_for_log("serving").await;
    let logs = tollgate.read_logs();
    let line: serde_json::Value = serde_json::from_str(logs.lines().last().unwrap()).unwrap();
    let logged = line.as_object().unwrap().values().find_map(|value| value.as_str()?.parse::<jiff::Timestamp>().ok());
    logged.unwrap().as_second() - jiff::Timestamp::now().as_second()
}

#[tokio::test]
async fn instances_whose_clocks_differ_admit_limit_together() {
    let (redis, upstream) = (Redis::start().await, Upstream::start());
    let config = Config::with_keys(&upstream.url()).plan(PLAN).redis_url(&redis.url());
    let instances = start_instances_in([
        apply_clock_skew(TestEnvironment::new(&config), "-30").await,
        apply_clock_skew(TestEnvironment::new(&config), "+30").await,
    ])
    .await;
    assert!(get_logged_skew(&instances[0]).await <= -29 && get_logged_skew(&instances[1]).await > 10);
    assert_eq!(count_admitted(&instances, "ash", 30).await, 10);
    for tollgate in &instances {
        let rejection = tollgate.get("/").key(&build_secret("ash")).fetch().await;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        assert!(rejection.numeric_header("retry-after") <= 25, "{rejection:?}");
        assert!((now..=now + 26).contains(&rejection.numeric_header("x-ratelimit-reset")), "{rejection:?}");
    }
}

async fn backward_clock_step_neither_frees_quota_nor_blocks_clients(store: Store) {
    let upstream = Upstream::start();
    let instances = [apply_clock_skew(
        TestEnvironment::new(&Config::with_keys(&upstream.url()).plan("limits = [\"5/3s\"]")).store(&store),
        "+0",
    )
    .await
    .start()
    .await];
    assert_eq!(count_admitted(&instances, "ash", 3).await, 3);
    instances[0].write_file("skew", "-3600");
    assert_admits_at_configured_rate(&instances, &upstream).await;
}

on_both_stores!(backward_clock_step_neither_frees_quota_nor_blocks_clients);

#[tokio::test]
async fn backward_redis_clock_step_neither_frees_quota_nor_blocks_clients() {
    let (redis, upstream) = (Redis::start().await, Upstream::start());
    let proxies = [RedisProxy::start(&redis), RedisProxy::start(&redis)];
    let build_environment = |proxy: &RedisProxy| {
        TestEnvironment::new(&Config::with_keys(&upstream.url()).plan("limits = [\"5/3s\"]").redis_url(&proxy.url()))
    };
    let first = build_environment(&proxies[0]).start().await;
    proxies[0].wait_for_clock_read().await;
    assert_eq!(count_admitted(from_ref(&first), "ash", 3).await, 3);
    proxies.iter().for_each(|proxy| proxy.set_skew(-3600));
    first.wait_for_log("stepped back").await;
    // An instance that starts after the step must use the same time.
    assert_admits_at_configured_rate(&[build_environment(&proxies[1]).start().await, first], &upstream).await;
}

/// Asserts that a limit of 5 per 3 seconds keeps admitting requests, and never more than 5 in a window.
async fn assert_admits_at_configured_rate(instances: &[Tollgate], upstream: &Upstream) {
    let is_refilled = async || {
        count_admitted(instances, "ash", instances.len()).await;
        upstream.request_count() >= 10
    };
    wait_until_with_timeout(Duration::from_secs(15), "capacity returns", is_refilled).await;
    for window in upstream.get_requests().windows(6) {
        // A scheduling delay between the charge and the upstream can shorten the gap between two arrivals.
        assert!(
            window[5].received_at - window[0].received_at > Duration::from_secs(2),
            "{:?}",
            window[5].received_at - window[0].received_at
        );
    }
}
