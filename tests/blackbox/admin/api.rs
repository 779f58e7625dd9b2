//! What the admin API does, checked by its effect on clients and against the commands.

use reqwest::Method;
use serde_json::{Value, json};

use super::fixture::{AdminFixture, CONFIG_KEY_SECRET, assert_problem, build_fixture_config, expect_string};
use crate::support::{RequestBuilderExt, Store, TestEnvironment, on_both_stores, wait_until};

on_both_stores!(
    key_is_created_changed_reset_rotated_and_revoked_and_each_change_is_logged,
    pagination_returns_each_key_once_in_order,
    usage_and_breaches_match_cli_output,
    ban_blocks_until_it_is_removed,
    failed_job_is_retried_or_dropped,
);

async fn key_is_created_changed_reset_rotated_and_revoked_and_each_change_is_logged(store: Store) {
    let fixture = AdminFixture::start(&store).await;
    let (id, path) = ("acme/eu #1", "/api/keys/acme%2Feu%20%231");
    let post_action = async |action: &str, body| fixture.send_ok(Method::POST, &format!("{path}/{action}"), body).await;
    let first = fixture.issue_key(id).await;
    assert_eq!(fixture.tollgate.get_statuses("/", &first, 4).await, [200, 200, 200, 429]);
    assert_eq!(fixture.get_json(path).await["usage"][0]["remaining"], 0);
    assert_eq!(fixture.get_json("/api/keys?search=ACME&usage=true").await["items"][0]["usage"][0]["remaining"], 0);

    post_action("reset", Value::Null).await;
    assert_eq!(fixture.get_status(&first).await, 200);
    fixture.send_ok(Method::PATCH, path, json!({ "plan": "pro", "note": "upgraded" })).await;
    assert_eq!(fixture.tollgate.run_cli(&["keys", "show", id, "--json"]).await.json()["note"], "upgraded");

    let second = expect_string(&post_action("rotate", json!({ "grace": "1h" })).await["secret"]);
    assert_eq!([fixture.get_status(&first).await, fixture.get_status(&second).await], [200, 200]);
    let third = expect_string(&post_action("rotate", Value::Null).await["secret"]);
    assert_eq!([fixture.get_status(&second).await, fixture.get_status(&third).await], [401, 200]);
    assert_eq!(post_action("revoke", Value::Null).await["status"], "revoked");
    assert_eq!(fixture.get_status(&third).await, 401);

    fixture
        .assert_logged(
            &["create key", "reset key", "update key", "rotate key", "revoke key"].map(|action| (action, id)),
        )
        .await;
    let output = fixture.tollgate.read_logs() + &fixture.get_json("/api/keys").await.to_string();
    assert!([first, second, third].iter().all(|secret| !output.contains(secret)));
}

async fn pagination_returns_each_key_once_in_order(store: Store) {
    let fixture = AdminFixture::start(&store).await;
    let mut ids: Vec<_> = (0..250).map(|number| format!("key-{number:03}")).collect();
    let rows: String = ids.iter().map(|id| format!("{id},the-secret-of-{id}\n")).collect();
    let import = fixture.tollgate.admin_request(Method::POST, "/api/imports").body(format!("id,secret\n{rows}"));
    assert_eq!(import.fetch().await.json()["imported"], 250);
    fixture.assert_logged(&[("import keys", "250")]).await;
    ids.push("written".into());
    wait_until("the import is replicated", async || fixture.get_json("/api/status").await["keys"] == ids.len()).await;

    let (mut listed, mut path) = (Vec::new(), Some("/api/keys".to_owned()));
    while let Some(next) = path {
        let page = fixture.get_json(&next).await;
        listed.push(page["items"].as_array().unwrap().iter().map(|key| expect_string(&key["id"])).collect::<Vec<_>>());
        path = page["next"].as_str().map(|after| format!("/api/keys?after={after}"));
    }
    assert_eq!(listed, ids.chunks(100).collect::<Vec<_>>());
    assert_eq!(fixture.get_json("/api/keys?usage=true&limit=1000").await["next"], "key-099");
}

async fn usage_and_breaches_match_cli_output(store: Store) {
    let fixture = AdminFixture::start(&store).await;
    fixture.tollgate.get_statuses("/", &fixture.issue_key("acme").await, 4).await;
    wait_until("the rejection is recorded", async || {
        fixture.get_json("/api/usage?key=acme").await["items"][0]["limited"] == 1
            && fixture.get_json("/api/breaches").await["items"][0]["key"] == "acme"
    })
    .await;
    let usage = fixture.get_json("/api/usage?by=month").await;
    assert_eq!(usage["items"][0]["allowed"], 3);
    assert_eq!(usage["items"], fixture.tollgate.run_cli(&["usage", "--by", "month", "--json"]).await.json());
    assert_eq!(
        fixture.get_json("/api/breaches").await["items"],
        fixture.tollgate.run_cli(&["breaches", "--json"]).await.json()
    );
    let export = fixture.send_request(Method::GET, "/api/usage.csv", Value::Null).await;
    assert_eq!(export.text(), fixture.tollgate.run_cli(&["usage", "--csv"]).await.expect_success());
}

async fn ban_blocks_until_it_is_removed(store: Store) {
    let fixture = AdminFixture::start(&store).await;
    for (target, path) in [("written", "/api/bans/written"), ("127.0.0.0/24", "/api/bans/127.0.0.0%2F24")] {
        fixture.send_ok(Method::POST, "/api/bans", json!({ "target": target, "duration": "1h" })).await;
        assert_eq!(fixture.get_status(CONFIG_KEY_SECRET).await, 403);
        assert_eq!(fixture.get_json("/api/bans").await["items"][0]["target"], target);
        fixture.send_ok(Method::DELETE, path, Value::Null).await;
        assert_eq!(fixture.get_status(CONFIG_KEY_SECRET).await, 200);
        fixture.assert_logged(&[("add ban", target), ("remove ban", target)]).await;
    }
    assert_eq!(fixture.get_json("/api/bans").await["items"], json!([]));
}

async fn failed_job_is_retried_or_dropped(store: Store) {
    let fixture = AdminFixture::start(&store).await;
    let (retried, dropped) = (fixture.create_failed_job("first").await, fixture.create_failed_job("second").await);
    assert_eq!(fixture.get_json("/api/queues").await[0]["failed"], 2);
    let first = fixture.get_json("/api/jobs?state=failed&limit=1").await;
    let second = fixture.get_json(&format!("/api/jobs?state=failed&after={}", expect_string(&first["next"]))).await;
    assert_eq!(
        [expect_string(&first["items"][0]["id"]), expect_string(&second["items"][0]["id"])],
        [&*retried, &*dropped]
    );

    fixture.send_ok(Method::POST, &format!("/api/jobs/{retried}/retry"), Value::Null).await;
    fixture.wait_for_job(&retried, "done").await;
    assert_problem(
        &fixture.send_request(Method::POST, &format!("/api/jobs/{retried}/retry"), Value::Null).await,
        409,
        "done",
    );
    fixture.send_ok(Method::DELETE, &format!("/api/jobs/{dropped}"), Value::Null).await;
    assert_problem(
        &fixture.send_request(Method::GET, &format!("/api/jobs/{dropped}"), Value::Null).await,
        404,
        &dropped,
    );
    fixture.assert_logged(&[("retry job", &retried), ("drop job", &dropped)]).await;
}

#[tokio::test]
async fn invalid_input_returns_problem_details_with_cause() {
    let fixture = AdminFixture::start(&Store::Embedded).await;
    let secret = fixture.issue_key("acme").await;
    let cases = [
        (Method::POST, "/api/keys", json!({ "id": "acme" }), 409, "exists"),
        (Method::POST, "/api/keys", json!({ "id": "new", "plan": "por" }), 400, "pro"),
        (Method::POST, "/api/keys", json!({ "id": "new", "expiry": "1d" }), 422, "expiry"),
        (Method::POST, "/api/keys", json!({ "id": "x".repeat(70_000) }), 413, "limit"),
        (Method::POST, "/api/keys", Value::Null, 415, "application/json"),
        (Method::PUT, "/api/keys", json!({}), 405, "method"),
        (Method::GET, "/api/keys/nobody", Value::Null, 404, "nobody"),
        (Method::POST, "/api/keys/written/revoke", Value::Null, 409, "config"),
        (Method::POST, "/api/keys/acme/rotate?grace=1h", Value::Null, 400, "`grace` is unknown"),
        (Method::GET, "/api/keys?limit=1001", Value::Null, 400, "1000"),
        (Method::GET, "/api/keys?status=lost", Value::Null, 400, "revoked"),
        (Method::GET, "/api/usage?acount=acme", Value::Null, 400, "account"),
        (Method::GET, "/api/usage.csv?from=soon", Value::Null, 400, "soon"),
        (Method::GET, "/api/jobs?after=x", Value::Null, 400, "cursor"),
    ];
    for (method, path, body, status, cause) in cases {
        assert_problem(&fixture.send_request(method, path, body).await, status, cause);
    }
    assert_eq!(fixture.get_status(&secret).await, 200);
}

#[tokio::test]
async fn reload_applies_valid_config_and_reports_error_of_invalid_config() {
    let mut fixture = AdminFixture::start(&Store::Embedded).await;
    let valid_config = build_fixture_config(&fixture.upstream);
    fixture.tollgate.write_config(&valid_config.clone().tables("[plans.pro]\nlimits = ['1000/huor']"));
    assert_problem(&fixture.send_request(Method::POST, "/api/reload", Value::Null).await, 422, "huor");
    assert!(expect_string(&fixture.get_json("/api/status").await["reload_error"]).contains("huor"));
    assert_eq!(fixture.get_status(CONFIG_KEY_SECRET).await, 200);

    fixture.tollgate.write_config(&valid_config.tables("[server]\nthreads = 37\n[plans.pro]\nlimits = ['1/hour']"));
    assert_eq!(
        fixture.send_ok(Method::POST, "/api/reload", Value::Null).await["needs_restart"],
        json!(["server.threads"])
    );
    assert_eq!(fixture.get_status(CONFIG_KEY_SECRET).await, 429);
    assert!(fixture.get_json("/api/status").await["reload_error"].is_null());
    fixture.assert_logged(&[("reload", "config")]).await;
}

#[tokio::test]
async fn traffic_is_summed_over_all_instances() {
    let store = Store::redis().await;
    let fixture = AdminFixture::start(&store).await;
    let secret = fixture.issue_key("acme").await;
    let other = TestEnvironment::new(&build_fixture_config(&fixture.upstream)).store(&store).start().await;
    for tollgate in [&fixture.tollgate, &other] {
        tollgate.get_statuses("/", &secret, 2).await;
        tollgate.get_statuses("/cached", CONFIG_KEY_SECRET, 3).await;
    }
    let (acme_counts, config_key_counts) =
        (json!({ "key": "acme", "allowed": 3, "limited": 1 }), json!({ "key": "written", "allowed": 6, "limited": 0 }));
    wait_until("both instances have reported", async || {
        let traffic = fixture.get_json("/api/traffic").await;
        let points = traffic["points"].as_array().unwrap();
        let sum_points = |name| points.iter().map(|point| point[name].as_u64().unwrap()).sum::<u64>();
        ["allowed", "limited", "cache_hits", "cache_misses"].map(sum_points) == [9, 1, 4, 2]
            && traffic["busiest"] == json!([config_key_counts, acme_counts])
            && traffic["most_limited"] == json!([acme_counts])
            && fixture.get_json("/api/status").await["instances"] == 2
    })
    .await;
}

#[tokio::test]
async fn without_store_changes_get_503_and_keys_are_still_listed() {
    let mut store = Store::redis().await;
    let fixture = AdminFixture::start(&store).await;
    fixture.issue_key("acme").await;
    let Store::Redis(redis) = &mut store else { unreachable!() };
    redis.kill();
    wait_until("the outage is noticed", async || fixture.get_json("/api/status").await["store_up"] == false).await;
    assert_problem(&fixture.send_request(Method::POST, "/api/keys", json!({ "id": "new" })).await, 503, "");
    let listed = &fixture.get_json("/api/keys?usage=true").await["items"][0];
    assert!(listed["id"] == "acme" && listed["usage"].is_null(), "{listed}");
}

#[tokio::test]
async fn change_is_finished_and_logged_after_its_client_disconnects() {
    let fixture = AdminFixture::start(&Store::Embedded).await;
    let files = std::fs::read_dir(fixture.tollgate.path("tollgate-data")).unwrap().map(|entry| entry.unwrap().path());
    let database = files.filter_map(|path| Some(path.to_str()?.strip_suffix("-wal")?.to_owned())).next().unwrap();
    // Holding the write lock blocks the change until its client has timed out.
    let lock = rusqlite::Connection::open(database).unwrap();
    lock.execute_batch("BEGIN IMMEDIATE").unwrap();
    let request = fixture.tollgate.admin_request(Method::POST, "/api/keys").json(&json!({ "id": "acme" }));
    assert!(request.timeout(std::time::Duration::from_secs(2)).send().await.unwrap_err().is_timeout());
    fixture.get_json("/api/status").await;
    lock.execute_batch("COMMIT").unwrap();
    fixture.assert_logged(&[("create key", "acme")]).await;
}

#[tokio::test]
async fn ban_pagination_returns_each_ban_once_while_bans_are_added_and_removed() {
    let fixture = AdminFixture::start(&Store::Embedded).await;
    let targets: Vec<_> = (1..=7).map(|index| format!("192.0.2.{index}")).collect();
    for target in targets.iter().rev() {
        fixture.send_ok(Method::POST, "/api/bans", json!({ "target": target })).await;
    }
    let (mut listed_targets, mut query) = (Vec::new(), String::new());
    for page_index in 0.. {
        let page = fixture.get_json(&format!("/api/bans?limit=2&{query}")).await;
        listed_targets.extend(page["items"].as_array().unwrap().iter().map(|ban| expect_string(&ban["target"])));
        let Some(cursor) = page["next"].as_str() else { break };
        query = url::form_urlencoded::Serializer::new(String::new()).append_pair("after", cursor).finish();
        if page_index == 0 {
            fixture.send_ok(Method::POST, "/api/bans", json!({ "target": "198.51.100.1" })).await;
        } else {
            fixture
                .send_ok(Method::DELETE, &format!("/api/bans/{}", listed_targets.last().unwrap()), Value::Null)
                .await;
        }
    }
    assert_eq!(listed_targets, targets);
    for path in ["/api/bans?after=2", "/api/breaches?after=2"] {
        assert_problem(&fixture.send_request(Method::GET, path, Value::Null).await, 400, "cursor");
    }
}
