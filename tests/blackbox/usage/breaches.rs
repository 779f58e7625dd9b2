//! The record of who exceeded which limit.

use futures_util::future::join_all;
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{
    ASH, Config, RequestBuilderExt, Store, TestEnvironment, Tollgate, Upstream, on_both_stores, run_cli_list,
    run_cli_ok, start_instances_on, sum_field, wait_for_sum, wait_until,
};

on_both_stores!(
    flood_leaves_few_entries_that_count_all_of_it,
    only_newest_entries_are_retained,
    pagination_returns_each_entry_once_while_records_are_added
);

const OPEN_ROUTE: &str = r#"
[[routes]]
path = "/"
[[routes]]
name = "open"
path = "/open"
auth = "none"
limits = [{ rate = "1/hour", by = "ip" }]
"#;

fn assert_one_entry_per_minute(entries: &[Value]) {
    let times: Vec<_> = entries.iter().map(|entry| entry["time"].as_str().unwrap()).collect();
    assert!(times.iter().all(|time| time.ends_with(":00Z")) && times.is_sorted_by(|a, b| a > b), "{entries:?}");
}

#[tokio::test]
async fn entries_of_several_instances_are_merged() {
    let (upstream, store) = (Upstream::start(), Store::redis().await);
    let mut instances = start_instances_on(&store, &Config::with_two_plans(&upstream.url())).await;
    assert_eq!(instances[0].get_statuses("/", ASH, 3).await, [200; 3]);
    for tollgate in &instances {
        assert_eq!(tollgate.get_statuses("/", ASH, 5).await, [429; 5]);
    }
    for tollgate in &mut instances {
        tollgate.stop().await.expect_success();
    }
    let entries = run_cli_list(&instances[0], "breaches").await;
    assert_eq!(sum_field(&entries, "count"), 10);
    assert_one_entry_per_minute(&entries);
}

async fn flood_leaves_few_entries_that_count_all_of_it(store: Store) {
    let upstream = Upstream::start();
    let mut tollgate = Tollgate::start_on(&store, &Config::with_two_plans(&upstream.url()).tables(OPEN_ROUTE)).await;
    tollgate.get_statuses("/", ASH, 4).await;
    wait_for_sum(&tollgate, "breaches", "count", 1).await;
    tollgate.get_statuses("/", ASH, 200).await;
    join_all([0, 1].map(|_| tollgate.get("/open").header("x-forwarded-for", "192.0.2.7").fetch())).await;
    tollgate.stop().await.expect_success();

    let key_entries = run_cli_list(&tollgate, "breaches --key ash").await;
    assert_eq!(sum_field(&key_entries, "count"), 201, "{key_entries:?}");
    assert_one_entry_per_minute(&key_entries);
    assert_eq!(json!([key_entries[0]["route"], key_entries[0]["limit"]]), json!(["/", "hour"]));
    let age = jiff::Timestamp::now().duration_since(key_entries[0]["time"].as_str().unwrap().parse().unwrap());
    assert!((0..120).contains(&age.as_secs()), "{age}");
    let table = run_cli_ok(&tollgate, "breaches").await;
    assert!(table.lines().any(|line| line.contains("192.0.2.7") && line.contains("open.hour")), "{table}");
}

async fn only_newest_entries_are_retained(store: Store) {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start_on(&store, &Config::with_two_plans(&upstream.url())).await;
    let old_records = (0..10_000).map(|index| {
        json!({ "time": "2020-01-01T00:00:00Z", "key": format!("old-{index}"), "route": "/", "limit": "hour", "count": 1 })
    });
    add_breach_records(&tollgate, &store, old_records).await;
    tollgate.get_statuses("/", ASH, 4).await;
    wait_until("the new entry comes first", async || {
        let entries = run_cli_list(&tollgate, "breaches").await;
        assert_eq!(entries.len(), 10_000);
        entries[0]["key"] == "ash"
    })
    .await;
}

async fn pagination_returns_each_entry_once_while_records_are_added(store: Store) {
    let config = Config::with_two_plans(&Upstream::start().url());
    let tollgate = TestEnvironment::new(&config).store(&store).admin().start().await;
    let build_record = |key: &str, time: &str| json!({ "time": format!("2020-01-01T00:{time}Z"), "key": key, "route": "/", "limit": "hour", "count": 1 });
    let keys = ["a", "b", "c", "d", "e"];
    add_breach_records(&tollgate, &store, keys.map(|key| build_record(key, "00:59"))).await;
    let (mut listed_keys, mut query) = (Vec::new(), String::new());
    for page_index in 0.. {
        let page = tollgate.admin_request(Method::GET, &format!("/api/breaches?limit=2&{query}")).fetch().await.json();
        listed_keys.extend(page["items"].as_array().unwrap().iter().map(|entry| entry["key"].clone()));
        let Some(cursor) = page["next"].as_str() else { break };
        query = url::form_urlencoded::Serializer::new(String::new()).append_pair("after", cursor).finish();
        // A newer entry, and another instance's earlier record for an entry that was listed.
        let records =
            [build_record("new", &format!("1{page_index}:00")), build_record("a", &format!("00:0{page_index}"))];
        add_breach_records(&tollgate, &store, records).await;
    }
    assert_eq!(listed_keys, keys);
}

async fn add_breach_records(environment: &TestEnvironment, store: &Store, records: impl IntoIterator<Item = Value>) {
    let bodies: Vec<_> = records.into_iter().map(|record| record.to_string()).collect();
    match store {
        Store::Redis(redis) => {
            let words = ["LPUSH", "tollgate:{records}:breaches"].into_iter().chain(bodies.iter().map(String::as_str));
            redis.command::<()>(&words.collect::<Vec<_>>()).await;
        }
        Store::Embedded => {
            let database = rusqlite::Connection::open(environment.path("tollgate-data/tollgate.db")).unwrap();
            let insert = "INSERT INTO breaches (body) SELECT value FROM json_each(?)";
            database.execute(insert, [json!(bodies).to_string()]).unwrap();
        }
    }
}
