//! Issuing, changing and revoking keys while instances run.

mod import;
mod import_columns;
mod import_conflicts;

use sha2::{Digest, Sha256};

use crate::support::{
    ASH, Config, Redis, RequestBuilderExt, Store, TestEnvironment, Tollgate, Upstream, get_auth_status, on_both_stores,
    run_cli_err, run_cli_for_secret, run_cli_json, run_cli_list, run_cli_ok, start_instances_on, wait_for_auth_status,
    wait_until,
};

on_both_stores!(
    created_and_revoked_keys_take_effect_on_every_instance,
    rotated_key_keeps_its_counts_and_its_old_secret_ends_with_grace,
    key_expires_and_can_be_extended,
    key_limits_replace_plan_limits_and_reset_clears_counts,
    secrets_are_random_prefixed_and_stored_only_as_hashes,
    config_keys_are_listed_beside_stored_ones_and_are_read_only,
);

async fn created_and_revoked_keys_take_effect_on_every_instance(store: Store) {
    let upstream = Upstream::start();
    let instances = start_instances_on(&store, &Config::with_two_plans(&upstream.url())).await;
    let key = run_cli_for_secret(&instances[0], "keys create acme").await;
    wait_for_auth_status(&instances, &key, 200).await;
    run_cli_ok(&instances[0], "keys revoke acme").await;
    wait_for_auth_status(&instances, &key, 401).await;
    assert_eq!(instances[0].get_statuses("/", &key, 1).await, [401]);
}

async fn rotated_key_keeps_its_counts_and_its_old_secret_ends_with_grace(store: Store) {
    let upstream = Upstream::start();
    let instances = start_instances_on(&store, &Config::with_two_plans(&upstream.url())).await;
    let first = run_cli_for_secret(&instances[0], "keys create acme").await;
    wait_for_auth_status(&instances, &first, 200).await;
    assert_eq!(instances[0].get_statuses("/", &first, 1).await, [200]);

    let second = run_cli_for_secret(&instances[0], "keys rotate acme --grace 1h").await;
    wait_for_auth_status(&instances, &second, 200).await;
    assert_eq!(instances[0].get_statuses("/", &first, 1).await, [200]);
    assert_eq!(instances[instances.len() - 1].get_statuses("/", &second, 2).await, [200, 429]);
    assert!(run_cli_json(&instances[0], "keys show acme").await["grace_until"].is_string());

    let third = run_cli_for_secret(&instances[0], "keys rotate acme --grace 1s").await;
    wait_for_auth_status(&instances, &third, 200).await;
    wait_for_auth_status(&instances, &second, 401).await;
    assert_eq!(get_auth_status(&instances[0], &first).await, 401);

    let fourth = run_cli_for_secret(&instances[0], "keys rotate acme").await;
    wait_for_auth_status(&instances, &fourth, 200).await;
    assert_eq!(get_auth_status(&instances[0], &third).await, 401);
    assert_eq!(instances[0].get_statuses("/", &fourth, 1).await, [429]);
}

async fn key_expires_and_can_be_extended(store: Store) {
    let upstream = Upstream::start();
    let instances = start_instances_on(&store, &Config::with_two_plans(&upstream.url())).await;
    let key = run_cli_for_secret(&instances[0], "keys create trial --expires 1h").await;
    wait_for_auth_status(&instances, &key, 200).await;
    run_cli_ok(&instances[0], "keys update trial --expires 1s").await;
    wait_for_auth_status(&instances, &key, 401).await;
    assert_eq!(run_cli_list(&instances[0], "keys list --status expired").await[0]["id"], "trial");
    run_cli_ok(&instances[0], "keys update trial --expires never").await;
    wait_for_auth_status(&instances, &key, 200).await;
}

async fn key_limits_replace_plan_limits_and_reset_clears_counts(store: Store) {
    let upstream = Upstream::start();
    let instances = start_instances_on(&store, &Config::with_two_plans(&upstream.url())).await;
    let (tollgate, key) =
        (&instances[0], run_cli_for_secret(&instances[0], "keys create acme --limit 4/hour --account firm").await);
    wait_for_auth_status(&instances, &key, 200).await;
    assert_eq!(tollgate.get_statuses("/", &key, 5).await, [200, 200, 200, 200, 429]);
    assert_eq!(upstream.last_request().header("x-tollgate-account"), Some("firm"));
    wait_until("the remaining quota is 0", async || {
        run_cli_json(tollgate, "keys show acme").await["usage"][0]["remaining"] == 0
    })
    .await;

    run_cli_ok(tollgate, "keys reset acme").await;
    wait_until("the key is admitted again", async || tollgate.get_statuses("/", &key, 1).await == [200]).await;
    run_cli_ok(tollgate, "keys update acme --limit none").await;
    wait_until("the plan's limit is back", async || {
        tollgate.get("/_tollgate/usage").key(&key).fetch().await.json()["limits"][0]["limit"] == 3
    })
    .await;
    assert_eq!(tollgate.get_statuses("/", &key, 3).await, [200, 200, 429]);
}

async fn secrets_are_random_prefixed_and_stored_only_as_hashes(store: Store) {
    let environment = TestEnvironment::new(&Config::with_two_plans(&Upstream::start().url())).store(&store);
    let (first_secret, second_secret) = (
        run_cli_for_secret(&environment, "keys create one").await,
        run_cli_for_secret(&environment, "keys create other").await,
    );
    assert!(
        first_secret.starts_with("tg_") && first_secret.len() == 43 && first_secret != second_secret,
        "{first_secret} {second_secret}"
    );
    let stored = match &store {
        Store::Redis(redis) => redis.command::<Vec<String>>(&["HVALS", "tollgate:{records}:keys"]).await.concat(),
        Store::Embedded => {
            let files = std::fs::read_dir(environment.path("tollgate-data")).unwrap();
            files
                .map(|file| String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap()).into_owned())
                .collect()
        }
    };
    assert!(stored.contains(&hex::encode(Sha256::digest(&first_secret))) && !stored.contains(&first_secret[3..]));
    for command in ["keys list", "keys list --json", "keys show one", "keys show one --json"] {
        assert!(!run_cli_ok(&environment, command).await.contains(&first_secret[3..]), "{command}");
    }
}

async fn config_keys_are_listed_beside_stored_ones_and_are_read_only(store: Store) {
    let environment = TestEnvironment::new(&Config::with_two_plans(&Upstream::start().url())).store(&store);
    environment
        .run_cli(&["keys", "create", "brock", "--plan", "pro", "--note", "Pewter\u{1b}[2J gym"])
        .await
        .expect_success();
    let table = run_cli_ok(&environment, "keys list").await;
    let expected = [
        "ID     PLAN     ACCOUNT  STATUS  SOURCE  EXPIRES  NOTE",
        "ash    default  ash      active  config  never",
        "brock  pro      brock    active  store   never    Pewter\\u{1b}[2J gym",
        "misty  pro      misty    active  config  never",
    ];
    assert_eq!(table.lines().collect::<Vec<_>>(), expected);
    assert_eq!(run_cli_list(&environment, "keys list --search PEWTER").await[0]["note"], "Pewter\u{1b}[2J gym");
    for command in ["keys revoke ash", "keys rotate ash", "keys update ash --plan pro", "keys create ash"] {
        assert!(run_cli_err(&environment, command).await.contains("in the config file"), "{command}");
    }
}

#[tokio::test]
async fn invalid_key_commands_fail_with_their_cause() {
    let environment = TestEnvironment::new(&Config::with_two_plans(&Upstream::start().url()));
    for command in ["keys create acme", "keys create gone", "keys revoke gone"] {
        run_cli_ok(&environment, command).await;
    }
    for (command, cause) in [
        ("keys create acme", "exists already; rotate it"),
        ("keys create gone", "it is revoked"),
        ("keys rotate gone", "is revoked"),
        ("keys create new --plan por", "pro"),
        ("keys create new --expires soon", "invalid expires: `soon` is not a date"),
        ("keys create new --limit fast", "invalid limit \"fast\""),
        (&format!("keys create new --note {}", "x".repeat(2001)), "note is 2001 bytes; the maximum is 2000"),
        ("keys rotate acme --grace soon", "invalid grace \"soon\""),
        ("keys create new --limit 5/hour --limit 6/hour", "`5/hour` and `6/hour` have the same window"),
        ("keys create new\tline", "control character"),
        ("keys rotate acme --grace 5", "needs a unit"),
        ("keys update acme", "nothing to change"),
        ("keys revoke nobody", "no key has the id `nobody`"),
    ] {
        let error = run_cli_err(&environment, command).await;
        assert!(error.contains(cause), "{command}: {error}");
    }
    assert_eq!(run_cli_list(&environment, "keys list").await.len(), 4);
}

#[tokio::test]
async fn stored_key_accepts_16_limits_like_config_key() {
    let environment = TestEnvironment::new(&Config::with_two_plans(&Upstream::start().url()));
    let build_flags = |count: usize| (1..=count).map(|hours| format!(" --limit 5/{hours}h")).collect::<String>();
    run_cli_ok(&environment, &format!("keys create acme{}", build_flags(16))).await;
    assert_eq!(run_cli_json(&environment, "keys show acme").await["usage"].as_array().unwrap().len(), 16);
    let error = run_cli_err(&environment, &format!("keys update acme{}", build_flags(17))).await;
    assert!(error.contains("limits has 17 rates; the maximum is 16"), "{error}");
}

#[tokio::test]
async fn show_and_reset_cover_route_limits_that_apply_to_key() {
    let upstream = Upstream::start();
    let routes = "[[routes]]\npath = '/search'\nlimits = ['1/hour']\n\
                  [[routes]]\npath = '/closed'\nplans = ['other']\nlimits = ['1/day']\n[plans.other]";
    let tollgate =
        Tollgate::start(&Config::with_keys(&upstream.url()).plan("limits = ['9/hour']").tables(routes)).await;
    assert_eq!(tollgate.get_statuses("/search", ASH, 2).await, [200, 429]);
    let usage = run_cli_json(&tollgate, "keys show ash").await["usage"].to_string();
    assert!(usage.contains("/search.hour") && !usage.contains("/closed"), "{usage}");
    run_cli_ok(&tollgate, "keys reset ash").await;
    wait_until("the key is admitted again", async || tollgate.get_statuses("/search", ASH, 1).await == [200]).await;
}

#[tokio::test]
async fn update_and_reset_report_status_of_banned_key() {
    let environment = TestEnvironment::new(&Config::with_two_plans(&Upstream::start().url()));
    run_cli_ok(&environment, "keys create acme").await;
    run_cli_ok(&environment, "bans add acme").await;
    for command in ["keys update acme --note abuse", "keys reset acme"] {
        assert_eq!(run_cli_json(&environment, command).await["status"], "banned", "{command}");
    }
}

#[tokio::test]
async fn stored_key_stops_working_while_config_has_its_id() {
    let upstream = Upstream::start();
    let mut environment = TestEnvironment::new(&Config::with_two_plans(&upstream.url()));
    let stored = run_cli_for_secret(&environment, "keys create acme").await;
    environment.write_config(
        &Config::with_two_plans(&upstream.url())
            .tables("[[keys]]\nid = \"acme\"\nsecret = \"written\"\nplan = \"pro\""),
    );
    let tollgate = environment.start().await;
    assert_eq!((get_auth_status(&tollgate, "written").await, get_auth_status(&tollgate, &stored).await), (200, 401));
    assert_eq!(run_cli_list(&tollgate, "keys list --search acme --plan default").await.len(), 0);
}

#[tokio::test]
async fn instance_that_starts_without_redis_never_rejects_stored_key_with_401() {
    let (upstream, mut store) = (Upstream::start(), Store::redis().await);
    let environment = TestEnvironment::new(&Config::with_two_plans(&upstream.url())).store(&store);
    let key = run_cli_for_secret(&environment, "keys create acme --plan pro").await;
    let Store::Redis(redis) = &mut store else { unreachable!() };
    redis.kill();
    let tollgate = environment.start().await;
    let response = tollgate.get("/").key(&key).fetch().await;
    assert!(response.status == 503 && response.numeric_header("retry-after") >= 1, "{response:?}");
    assert_eq!(tollgate.get_statuses("/", ASH, 1).await, [200]);

    let served = wait_until("the stored key is served", async || {
        let status = tollgate.get_statuses("/", &key, 1).await[0];
        assert!(status == 503 || status == 200, "{status}");
        status == 200
    });
    tokio::join!(redis.restart(), served);
    assert_eq!(get_auth_status(&tollgate, "unknown").await, 401);
}

#[tokio::test]
async fn redis_restarted_empty_gets_keys_revocations_and_bans_back() {
    let (upstream, mut store) = (Upstream::start(), Store::Redis(Box::new(Redis::start().await)));
    let instances = start_instances_on(&store, &Config::with_two_plans(&upstream.url())).await;
    let key = run_cli_for_secret(&instances[0], "keys create acme --plan pro").await;
    let revoked = run_cli_for_secret(&instances[0], "keys create gone").await;
    run_cli_ok(&instances[0], "keys revoke gone").await;
    run_cli_ok(&instances[0], "bans add ash").await;
    wait_for_auth_status(&instances, ASH, 403).await;

    let Store::Redis(redis) = &mut store else { unreachable!() };
    redis.restart().await;
    wait_until("Redis has them again", async || {
        for tollgate in &instances {
            assert_eq!(tollgate.get_statuses("/", &key, 1).await, [200]);
        }
        run_cli_list(&instances[0], "keys list").await.len() == 4
            && run_cli_list(&instances[0], "bans list").await.len() == 1
    })
    .await;
    drop(instances);
    let new_instance = Tollgate::start_on(&store, &Config::with_two_plans(&upstream.url())).await;
    for (secret, status) in [(key.as_str(), 200), (&revoked, 401), (ASH, 403)] {
        assert_eq!(get_auth_status(&new_instance, secret).await, status);
    }
}

#[tokio::test]
async fn keys_are_not_stored_on_redis_that_may_evict_them() {
    let redis = Redis::start_with(&["--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru"]).await;
    let config = Config::with_two_plans(&Upstream::start().url());
    let environment =
        TestEnvironment::new(&config).env("TOLLGATE_REDIS_URL", &redis.url()).file("keys.csv", "id,secret\nacme,s1\n");
    for command in ["keys create acme", "keys import keys.csv"] {
        let error = run_cli_err(&environment, command).await;
        assert!(error.contains("may evict") && error.contains("noeviction"), "{error}");
    }
    redis.command::<()>(&["CONFIG", "SET", "maxmemory", "0"]).await;
    run_cli_ok(&environment, "keys create acme").await;
}
