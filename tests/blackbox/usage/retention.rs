//! Usage in Redis has no TTL: it survives eviction, and the sweep deletes it.

use std::time::Duration;

use jiff::Timestamp;

use crate::support::{
    Config, MISTY, Redis, Store, Tollgate, Upstream, run_cli_list, sum_field, wait_for_sum, wait_until_with_timeout,
};

/// An instance sweeps once a minute.
const SWEEP_TIMEOUT: Duration = Duration::from_secs(100);

fn build_usage_key(name: &str) -> String {
    format!("tollgate:{{records}}:usage:{name}")
}

#[tokio::test]
async fn usage_survives_volatile_eviction() {
    let store = Store::Redis(Box::new(Redis::start_with(&["--maxmemory-policy", "volatile-lru"]).await));
    let (upstream, Store::Redis(redis)) = (Upstream::start(), &store) else { unreachable!() };
    let mut tollgate = Tollgate::start_on(&store, &Config::with_two_plans(&upstream.url())).await;
    tollgate.get_statuses("/", MISTY, 5).await;
    tollgate.stop().await.expect_success();
    let usage_keys: Vec<String> = redis.command(&["KEYS", &build_usage_key("*")]).await;

    redis.command::<()>(&["SET", "other-application", "value", "EX", "3600"]).await;
    redis.command::<()>(&["CONFIG", "SET", "maxmemory", "1"]).await;
    let is_evicted = async || redis.command::<String>(&["INFO", "keyspace"]).await.contains("expires=0");
    wait_until_with_timeout(SWEEP_TIMEOUT, "Redis evicts every key that has a TTL", is_evicted).await;
    redis.command::<()>(&["CONFIG", "SET", "maxmemory", "0"]).await;

    assert_eq!(redis.command::<Vec<String>>(&["KEYS", &build_usage_key("*")]).await.len(), usage_keys.len());
    for command in ["usage", "usage --by hour", "usage --account misty"] {
        assert_eq!(sum_field(&run_cli_list(&tollgate, command).await, "allowed"), 5, "{command}");
    }
}

#[tokio::test]
async fn sweep_deletes_expired_usage_and_removes_ttl_from_retained_usage() {
    let store = Store::redis().await;
    let (upstream, Store::Redis(redis)) = (Upstream::start(), &store) else { unreachable!() };
    let current_hour = Timestamp::now().as_second() / 3600;
    let add_member = async |name: &str, score: i64, member: &str| {
        redis.command::<()>(&["ZADD", &build_usage_key(name), &score.to_string(), member]).await;
    };
    let (mut retained_names, mut expired_names) = (vec!["accounts".to_owned()], Vec::new());
    add_member("accounts", 0, "firm\0acme").await;
    for (granularity, retained, expired) in [
        ("hour", current_hour - 30 * 24, current_hour - 36 * 24),
        ("day", current_hour / 24 - 390, current_hour / 24 - 440),
    ] {
        for (period, names) in [(retained, &mut retained_names), (expired, &mut expired_names)] {
            add_member(&format!("{granularity}:{period}"), 0, "acme\0firm\x007 0 7").await;
            names.push(format!("{granularity}:{period}"));
        }
        add_member(&format!("periods:{granularity}"), expired, &expired.to_string()).await;
    }
    // Version 0.1 sets a TTL, and does not index the period.
    for name in &retained_names {
        redis.command::<()>(&["EXPIRE", &build_usage_key(name), "86400"]).await;
    }
    for (writer, age_days) in [("retained", 390), ("expired", 440)] {
        redis.command::<()>(&["HSET", &build_usage_key("writers"), writer, "1"]).await;
        add_member("writers:hours", current_hour - age_days * 24, writer).await;
    }

    let tollgate = Tollgate::start_on(&store, &Config::with_two_plans(&upstream.url())).await;
    // -1 is a key without a TTL, and -2 a missing key.
    for (names, expected_ttl) in [(&retained_names, -1), (&expired_names, -2)] {
        for name in names {
            let has_ttl = async || redis.command::<i64>(&["TTL", &build_usage_key(name)]).await == expected_ttl;
            wait_until_with_timeout(SWEEP_TIMEOUT, &format!("the TTL of {name} is {expected_ttl}"), has_ttl).await;
        }
    }
    assert_eq!(redis.command::<Vec<String>>(&["HKEYS", &build_usage_key("writers")]).await, ["retained"]);
    let indexed_days: Vec<i64> = redis.command(&["ZRANGE", &build_usage_key("periods:day"), "0", "-1"]).await;
    assert_eq!(indexed_days, [current_hour / 24 - 390]);
    wait_for_sum(&tollgate, "usage --account firm", "allowed", 7).await;
}
