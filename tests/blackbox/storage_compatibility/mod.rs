//! Data stored by earlier releases is readable, and data in a newer format is rejected.

mod fixture;

use serde_json::{Value, json};

use self::fixture::{load_fixture, load_state_directory, set_format_version};
use crate::support::{Redis, RequestBuilderExt, Store, Tollgate, Upstream, on_both_stores, wait_until};

on_both_stores!(
    format_1_keeps_its_keys_and_bans,
    format_1_keeps_its_counts,
    format_1_keeps_its_usage_and_breaches,
    format_1_keeps_its_jobs,
    newer_format_is_rejected,
);

fn build_fixture_secret(key: &str) -> String {
    format!("{key}-secret-0123456789")
}

/// Returns the values of the fields `names` for each item of `list`.
fn select_columns(list: &Value, names: &[&str]) -> Value {
    let row = |item: &Value| names.iter().map(|name| item[name].clone()).collect::<Value>();
    list.as_array().expect("a list").iter().map(row).collect()
}

async fn get_search_status(tollgate: &Tollgate, key: &str) -> u16 {
    tollgate.get("/search").key(&build_fixture_secret(key)).fetch().await.status
}

async fn format_1_keeps_its_keys_and_bans(store: Store) {
    let upstream = Upstream::start();
    let tollgate = load_fixture(1, &store, &upstream).await.start().await;
    for (key, expected) in [("acme", 200), ("rotated", 200), ("revoked", 401), ("banned", 403)] {
        assert_eq!(get_search_status(&tollgate, key).await, expected, "{key}");
    }

    let acme = json!([tollgate.run_cli(&["keys", "show", "acme", "--json"]).await.json()]);
    let expected = json!([["pro", "acme-corp", "2101-01-01T00:00:00Z", "café"]]);
    assert_eq!(select_columns(&acme, &["plan", "account", "expires", "note"]), expected);

    let bans = select_columns(&tollgate.run_cli(&["bans", "list", "--json"]).await.json(), &["kind", "target"]);
    let bans = bans.as_array().unwrap();
    assert_eq!(bans.len(), 2, "{bans:?}");
    assert!(bans.contains(&json!(["key", "banned"])) && bans.contains(&json!(["address", "203.0.113.0/24"])));
}

async fn format_1_keeps_its_counts(store: Store) {
    let upstream = Upstream::start();
    let tollgate = load_fixture(1, &store, &upstream).await.start().await;
    assert_eq!(get_search_status(&tollgate, "spent").await, 429);

    let response = tollgate.get("/search").key(&build_fixture_secret("acme")).fetch().await;
    let header = response.header("ratelimit").unwrap();
    for (limit, remaining) in [("hour", 6), ("month", 96), ("bucket", 16), ("minute", 26), ("search.hour", 44)] {
        assert!(header.contains(&format!("\"{limit}\";r={remaining};")), "{limit}: {header}");
    }
}

async fn format_1_keeps_its_usage_and_breaches(store: Store) {
    let environment = load_fixture(1, &store, &Upstream::start()).await;
    for by in ["hour", "day", "month"] {
        let usage = environment.run_cli(&["usage", "--by", by, "--json"]).await.json();
        let expected =
            json!([["acme", "acme-corp", 3, 0, 3], ["hooks", "hooks", 5, 0, 5], ["spent", "spent", 2, 1, 2]]);
        assert_eq!(select_columns(&usage, &["key", "account", "allowed", "limited", "cost"]), expected, "by {by}");
    }
    let account = environment.run_cli(&["usage", "--account", "acme-corp", "--json"]).await.json();
    assert_eq!(select_columns(&account, &["key", "allowed"]), json!([["acme", 3]]));
    let breaches = environment.run_cli(&["breaches", "--json"]).await.json();
    assert_eq!(select_columns(&breaches, &["key", "route", "limit", "count"]), json!([["spent", "search", "hour", 1]]));
}

async fn format_1_keeps_its_jobs(store: Store) {
    let upstream = Upstream::start();
    let environment = load_fixture(1, &store, &upstream).await;
    let jobs = environment.run_cli(&["jobs", "list", "--json"]).await.json();
    let expected =
        json!([["done", 1, 201], ["failed", 1, 422], ["unknown", 1, 503], ["sending", 0, null], ["queued", 0, null]]);
    assert_eq!(select_columns(&jobs, &["state", "attempts", "status"]), expected);
    let get_id = |index: usize| jobs[index]["id"].as_str().unwrap();

    let tollgate = environment.start().await;
    let get_job = async |id| {
        tollgate.get(&format!("/_tollgate/jobs/{id}")).key(&build_fixture_secret("hooks")).fetch().await.json()
    };
    assert_eq!(get_job(get_id(0)).await["response"], json!({ "status": 201, "body": { "answered": 201 } }));
    wait_until("the queued job is delivered", async || get_job(get_id(4)).await["state"] == "done").await;
    assert_eq!(get_job(get_id(3)).await["state"], "unknown");
    let sent = upstream.last_request();
    assert_eq!(
        (upstream.request_count(), &*sent.target, &sent.body[..]),
        (1, "/orders?from=web", &b"queued\0\xff"[..])
    );
    assert_eq!(sent.headers["x-name"].as_bytes(), b"caf\xe9");

    let repeated =
        tollgate.post("/orders?from=web").key(&build_fixture_secret("hooks")).header("idempotency-key", "done");
    assert_eq!(repeated.body(&b"done\0\xff"[..]).fetch().await.json(), json!({ "id": get_id(0), "state": "done" }));

    tollgate.run_cli(&["jobs", "retry", get_id(1)]).await.expect_success();
    wait_until("the failed job is delivered", async || upstream.last_request().body.starts_with(b"failed")).await;
    let new = tollgate.post("/orders").key(&build_fixture_secret("hooks")).body("new").fetch().await.json();
    assert_eq!(tollgate.run_cli(&["jobs", "list", "--json"]).await.json()[5]["id"], new["id"]);
}

#[tokio::test]
async fn state_directory_1_restores_keys_bans_counters_and_usage() {
    let (mut redis, upstream) = (Redis::start().await, Upstream::start());
    // While Redis is unavailable, the fixture is the only source of data.
    redis.kill();
    let mut tollgate = load_state_directory(1, &redis, &upstream).start().await;
    let expected_statuses = [("rotated", 200), ("revoked", 401), ("banned", 403), ("spent", 429)];
    for (key, expected) in expected_statuses {
        assert_eq!(get_search_status(&tollgate, key).await, expected, "{key}");
    }
    // The key acme has 3 requests from before the outage and 2 from during it. This request is the sixth.
    let response = tollgate.get("/search").key(&build_fixture_secret("acme")).fetch().await;
    let header = response.header("ratelimit").unwrap();
    for (limit, remaining) in [("hour", 4), ("month", 94), ("bucket", 14), ("minute", 24)] {
        assert!(header.contains(&format!("\"{limit}\";r={remaining};")), "{limit}: {header}");
    }

    redis.restart().await;
    let is_store_up = async || tollgate.scrape_metrics().await.get("tollgate_store_up", &[]) == Some(1.0);
    wait_until("tollgate_store_up is 1", is_store_up).await;
    tollgate.stop().await.expect_success();
    let usage = tollgate.run_cli(&["usage", "--by", "hour", "--json"]).await.json();
    let rows = usage.as_array().unwrap();
    // The requests of this test are in a later period than the spooled usage.
    let spool_period = rows.iter().filter_map(|row| row["period"].as_str()).min();
    let spooled_rows: Value = rows.iter().filter(|row| row["period"].as_str() == spool_period).cloned().collect();
    let expected = json!([["acme", "acme-corp", 2, 0, 2], ["spent", "spent", 2, 1, 2]]);
    assert_eq!(select_columns(&spooled_rows, &["key", "account", "allowed", "limited", "cost"]), expected);

    // Without `data_dir`, the instance has only the data that was restored to Redis.
    std::fs::remove_dir_all(tollgate.path("tollgate-data")).unwrap();
    tollgate.restart().await;
    for (key, expected) in expected_statuses {
        assert_eq!(get_search_status(&tollgate, key).await, expected, "{key}, from Redis");
    }
}

async fn newer_format_is_rejected(store: Store) {
    let environment = load_fixture(1, &store, &Upstream::start()).await;
    set_format_version(2, &store, &environment).await;
    let mut errors = vec![environment.expect_start_failure().await];
    for command in [&["keys", "create", "new"][..], &["jobs", "drop", "--failed"], &["usage"], &["bans", "list"]] {
        errors.push(environment.run_cli(command).await.expect_failure());
    }
    assert!(errors.iter().all(|error| error.contains("has format 2") && error.contains("upgrade")), "{errors:#?}");

    set_format_version(1, &store, &environment).await;
    assert_eq!(environment.run_cli(&["jobs", "list", "--json"]).await.json().as_array().unwrap().len(), 5);
    environment.run_cli(&["keys", "show", "new"]).await.expect_failure();
}
