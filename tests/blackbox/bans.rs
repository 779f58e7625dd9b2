//! Automatic and manual bans of keys and addresses.

use serde_json::json;

use crate::support::{
    ASH, Config, MISTY, RequestBuilderExt, Store, TestEnvironment, Tollgate, Upstream, get_auth_status, on_both_stores,
    run_cli_err, run_cli_json, run_cli_list, run_cli_ok, start_instances_on, wait_for_auth_status, wait_until,
};

on_both_stores!(
    rejections_over_all_instances_ban_key_until_ban_is_removed,
    invalid_keys_ban_address_but_never_valid_key,
    manual_bans_apply_on_all_instances_survive_restart_and_expire,
);

async fn get_status_from(tollgate: &Tollgate, address: &str, secret: &str) -> u16 {
    tollgate.get("/").header("x-forwarded-for", address).key(secret).fetch().await.status
}

async fn rejections_over_all_instances_ban_key_until_ban_is_removed(store: Store) {
    let upstream = Upstream::start();
    let config = Config::with_two_plans(&upstream.url()).tables("[bans]\nafter = \"6/10m\"\nduration = \"1h\"");
    let instances = start_instances_on(&store, &config).await;
    instances[0].get_statuses("/", ASH, 3).await;
    for tollgate in instances.iter().cycle().take(6) {
        assert_eq!(tollgate.get_statuses("/", ASH, 1).await, [429]);
    }
    wait_for_auth_status(&instances, ASH, 403).await;
    assert!((3500..=3600).contains(&instances[0].get("/").key(ASH).fetch().await.numeric_header("retry-after")));
    assert_eq!(instances[0].get_statuses("/", MISTY, 1).await, [200]);
    let ban = &run_cli_list(&instances[0], "bans list").await[0];
    assert_eq!(json!([ban["kind"], ban["target"], ban["automatic"]]), json!(["key", "ash", true]));
    assert_eq!(run_cli_json(&instances[0], "keys show ash").await["status"], "banned");

    run_cli_ok(&instances[0], "bans remove ash").await;
    wait_for_auth_status(&instances, ASH, 200).await;
    assert_eq!(instances[0].get_statuses("/", ASH, 1).await, [429]);
    wait_for_auto_ban_pass(&instances[0]).await;
    assert_eq!(get_auth_status(&instances[0], ASH).await, 200);
}

/// Triggers an automatic ban and waits for it. Violations are processed in order, so all earlier ones are then applied.
async fn wait_for_auto_ban_pass(tollgate: &Tollgate) {
    wait_until("the address that sends invalid keys is banned", async || {
        get_status_from(tollgate, "198.51.100.1", "guess").await == 403
    })
    .await;
}

async fn invalid_keys_ban_address_but_never_valid_key(store: Store) {
    let upstream = Upstream::start();
    let config = Config::with_two_plans(&upstream.url()).tables("[bans]\nafter = \"5/10m\"\nduration = \"forever\"");
    let instances = start_instances_on(&store, &config).await;
    for _ in 0..5 {
        // A key ID is public, so a client may send it as a secret.
        assert_eq!(get_status_from(&instances[0], "2001:db8::1", "misty").await, 401);
    }
    wait_until("the ban is stored", async || run_cli_list(&instances[0], "bans list").await.len() == 1).await;
    for tollgate in &instances {
        wait_until("the network is banned", async || get_status_from(tollgate, "2001:db8::2", "guess").await == 403)
            .await;
        assert_eq!(get_status_from(tollgate, "2001:db8::1", MISTY).await, 200);
        assert_eq!(get_status_from(tollgate, "2001:db8:0:1::1", "guess").await, 401);
    }
    let ban = &run_cli_list(&instances[0], "bans list").await[0];
    assert_eq!(json!([ban["target"], ban["until"]]), json!(["2001:db8::/64", null]));
}

async fn manual_bans_apply_on_all_instances_survive_restart_and_expire(store: Store) {
    let upstream = Upstream::start();
    let mut instances = start_instances_on(&store, &Config::with_two_plans(&upstream.url())).await;
    run_cli_ok(&instances[0], "bans add 192.0.2.0/24 --reason scraper").await;
    run_cli_ok(&instances[0], "bans add ash").await;
    wait_for_auth_status(&instances, ASH, 403).await;
    instances[0].restart().await;
    for tollgate in &instances {
        assert_eq!(
            (get_status_from(tollgate, "192.0.2.9", MISTY).await, get_status_from(tollgate, "192.0.3.9", MISTY).await),
            (403, 200)
        );
        assert_eq!(tollgate.get("/").key(ASH).fetch().await.header("retry-after"), None);
    }
    let table = run_cli_ok(&instances[0], "bans list").await;
    assert!(table.contains("192.0.2.0/24") && table.contains("forever") && table.contains("scraper"), "{table}");

    run_cli_ok(&instances[0], "bans add ash --duration 1s").await;
    wait_for_auth_status(&instances, ASH, 200).await;
    assert!(run_cli_err(&instances[0], "bans remove ash").await.contains("is not banned"));
    assert!(run_cli_err(&instances[0], "bans add 192.0.2.300").await.contains("not an IP address or a CIDR range"));
    assert_eq!(upstream.request_count(), instances.len());
}

#[tokio::test]
async fn invalid_ban_error_names_parameter_and_value() {
    let environment = TestEnvironment::new(&Config::with_two_plans(&Upstream::start().url()));
    for (flags, expected) in [
        ("--duration 0s".to_owned(), "error: invalid duration \"0s\": must be greater than 0"),
        (format!("--reason {}", "x".repeat(612)), "error: reason is 612 bytes; the maximum is 500"),
    ] {
        assert_eq!(run_cli_err(&environment, &format!("bans add ash {flags}")).await.trim(), expected);
    }
    assert!(run_cli_list(&environment, "bans list").await.is_empty());
}

#[tokio::test]
async fn shared_limit_exhausted_by_others_does_not_ban_key() {
    let upstream = Upstream::start();
    let rest = r#"
[bans]
after = "3/10m"
[[routes]]
path = "/"
limits = [{ rate = "1/hour", by = "all" }]
"#;
    let tollgate = Tollgate::start(&Config::with_two_plans(&upstream.url()).tables(rest)).await;
    assert_eq!(tollgate.get_statuses("/", ASH, 1).await, [200]);
    assert_eq!(tollgate.get_statuses("/", MISTY, 10).await, [429; 10]);
    wait_for_auto_ban_pass(&tollgate).await;
    assert_eq!(get_auth_status(&tollgate, MISTY).await, 200);
}

#[tokio::test]
async fn automatic_ban_does_not_replace_ban_that_is_not_yet_replicated() {
    let (upstream, store) = (Upstream::start(), Store::redis().await);
    let config = Config::with_two_plans(&upstream.url()).tables("[bans]\nafter = \"2/10m\"\nduration = \"1m\"");
    let tollgate = Tollgate::start_on(&store, &config).await;
    let Store::Redis(redis) = &store else { unreachable!() };
    // Stored under a revision that no instance reads, which simulates a ban that is not yet replicated.
    let manual = r#"{"target":{"key":"ash"},"updated":"2020-01-01T00:00:00Z","automatic":false,"reason":"fraud"}"#;
    redis.command::<()>(&["HSET", "tollgate:{records}:bans", "key ash", manual]).await;
    redis.command::<()>(&["ZADD", "tollgate:{records}:bans:revisions", "0", "key ash"]).await;
    wait_until("the key is banned", async || tollgate.get_statuses("/", ASH, 1).await == [403]).await;
    assert_eq!(tollgate.get("/").key(ASH).fetch().await.header("retry-after"), None);
    assert_eq!(redis.command::<String>(&["HGET", "tollgate:{records}:bans", "key ash"]).await, manual);
}
