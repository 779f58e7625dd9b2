//! `airtable` routes.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::*;
use crate::support::mock_airtable::{BASE, TOKEN};
use crate::support::{
    ASH, Airtable, Config, Port, RequestBuilderExt, Response, Store, TestEnvironment, Tollgate, start_instance_pair,
    start_unlimited_airtable, tools, wait_until,
};

const TABLE: &str = "Items / 🎒";

#[tokio::test]
async fn demo_serves_pokemon_at_ten_per_minute() {
    let airtable = Airtable::start();
    let demo = std::fs::read_to_string(tools::get_repository_path("proxy.toml")).unwrap();
    let environment = TestEnvironment::empty();
    let free = Port::reserve();
    let demo = demo.replace("http://127.0.0.1:3001", &airtable.url());
    let tollgate =
        environment.file("proxy.toml", demo.replace("127.0.0.1:9881", &free.address().to_string())).start().await;
    for count in 1..=10 {
        let response = tollgate.get("/pokemon").key("demo-key-for-ash").fetch().await.json();
        assert_eq!(response["message"], format!("Limit consumed: {count}"));
        assert_eq!(response["body"][0], json!({ "name": "bulbasaur", "url": "https://pokedex.example.com/pokemon/1" }));
    }
    let rejection = tollgate.get("/pokemon").key("demo-key-for-ash").fetch().await;
    assert_eq!((rejection.status, rejection.json()["message"].as_str()), (429, Some("You exceeded your limit")));
    assert_eq!(airtable.get_requests().len(), 1);
}

#[tokio::test]
async fn thousand_simultaneous_reads_of_1300_records_cost_13_requests() {
    rlimit::increase_nofile_limit(8192).unwrap();
    let airtable = start_airtable_with_rows(1300);
    let tollgate = start_tollgate(&airtable, "").await;
    let reads = (0..1000).map(|_| tollgate.get("/items").key(ASH).header("accept-encoding", "gzip").fetch());
    let responses = join_all(reads).await;
    assert!(responses.iter().all(|response| response.status == 200 && response.body == responses[0].body));
    assert_eq!(get_row_numbers(&responses[0]), (0..1300).collect::<Vec<_>>());
    assert_eq!(airtable.get_requests().len(), 13);
}

#[tokio::test]
async fn only_listed_fields_are_requested_and_returned() {
    let airtable = start_airtable_with_rows(4);
    airtable.add_view(BASE, TABLE, "Some", "{n}>0");
    let tollgate = start_tollgate(&airtable, ", view = 'Some', filter = '{n}<3', sort = ['-n']").await;
    let response = send_get(&tollgate, "/items").await;
    let rows = json!([{ "n": 2, "kind": "even", "tags": null }, { "n": 1, "kind": "odd", "tags": ["a", "b \"c\""] }]);
    assert_eq!(response.json(), json!({ "message": "Limit consumed: 0", "body": rows }));
    assert!(!airtable.get_requests()[0].query.contains("secret") && response.header("set-cookie").is_none());
    let again = send_get(&tollgate, "/items").await;
    let ttl: u64 = again.header("cache-status").unwrap().rsplit('=').next().unwrap().parse().unwrap();
    assert!((840..=900).contains(&ttl));
    assert_eq!(tollgate.post("/items").key(ASH).fetch().await.status, 405);
}

#[tokio::test]
async fn filters_apply_to_snapshot() {
    let airtable = start_airtable_with_rows(6);
    let tollgate = start_tollgate(&airtable, "").await;
    for (query, expected) in [
        ("kind=odd", &[1, 3, 5][..]),
        ("kind=odd&offset=1&limit=1", &[3]),
        ("kind=odd&n=5", &[5]),
        ("kind=ODD", &[]),
        ("tags=b+%22c%22", &[1, 3, 5]),
        ("tags=", &[0, 2, 4]),
        ("kind=%27),TRUE(),(%27", &[]),
        ("limit=2", &[0, 1]),
        ("limit=0", &[]),
        ("offset=4&limit=18446744073709551615", &[4, 5]),
        ("offset=99", &[]),
    ] {
        assert_eq!(get_row_numbers(&send_get(&tollgate, &format!("/items?{query}")).await), expected, "{query}");
    }
    for query in ["secret=x", "filterByFormula=1", "limit=-1", "offset=a"] {
        assert_eq!(send_get(&tollgate, &format!("/items?{query}")).await.status, 400, "{query}");
    }
    assert_eq!(airtable.get_requests().len(), 1);
}

#[tokio::test]
async fn large_responses_are_compressed_for_clients_that_accept_it() {
    let airtable = start_airtable_with_rows(300);
    let tollgate = start_tollgate(&airtable, "").await;
    for (query, accepts, coding) in [
        ("", "br, gzip", Some("gzip")),
        ("?kind=odd", "gzip", Some("gzip")),
        ("?offset=7", "gzip", Some("gzip")),
        ("?limit=1", "gzip", None),
        ("", "gzip;q=0", None),
    ] {
        let path = format!("/items{query}");
        let response = tollgate.get(&path).key(ASH).header("accept-encoding", accepts).fetch().await;
        assert_eq!(response.header("content-encoding"), coding, "{query}");
        assert_eq!(response.json(), send_get(&tollgate, &path).await.json());
    }
}

#[tokio::test]
async fn refresh_restarts_when_offset_expires() {
    let airtable = start_airtable_with_rows(250);
    airtable.expire_offsets_after(2);
    let tollgate = start_tollgate(&airtable, "").await;
    assert_eq!(get_row_numbers(&send_get(&tollgate, "/items").await), (0..250).collect::<Vec<_>>());
    assert_eq!((airtable.count_responses(200), airtable.count_responses(422)), (5, 1));
}

#[tokio::test]
async fn refresh_that_fails_halfway_returns_no_partial_table() {
    let airtable = start_airtable_with_rows(250);
    airtable.set_monthly_quota(Some(2));
    let tollgate = start_tollgate(&airtable, "").await;
    assert_eq!(tollgate.get_statuses("/items", ASH, 3).await, [429; 3]);
    assert_eq!(airtable.get_requests().len(), 3);
}

#[tokio::test]
async fn table_larger_than_table_size_is_rejected() {
    let airtable = start_airtable_with_rows(300);
    let tollgate = Tollgate::start(&build_table_config(&airtable, "", "").tables("[caps]\ntable_size = '4KiB'")).await;
    assert_eq!(send_get(&tollgate, "/items").await.status, 502);
    tollgate.wait_for_log("table_size").await;
}

#[tokio::test]
async fn refresh_outlives_client_that_started_it() {
    let airtable = start_airtable_with_rows(700);
    let tollgate = start_tollgate(&airtable, "").await;
    let first = tokio::spawn(tollgate.get("/items").key(ASH).send());
    wait_until("the refresh starts", async || !airtable.get_requests().is_empty()).await;
    first.abort();
    wait_until("the refresh ends", async || airtable.get_requests().len() == 7).await;
    assert_eq!((get_row_numbers(&send_get(&tollgate, "/items").await).len(), airtable.get_requests().len()), (700, 7));
}

#[tokio::test]
async fn writes_show_in_next_read_at_cost_of_one_refresh() {
    let (airtable, store) = (start_airtable_with_rows(1), Store::redis().await);
    let [local_instance, remote_instance] =
        start_instance_pair(&store, &build_table_config(&airtable, "limits = ['100000/month']", "")).await;
    join_all([&local_instance, &remote_instance].map(|tollgate| send_get(tollgate, "/items"))).await;
    create_record(&local_instance, 1).await;
    let responses = join_all((0..50).map(|_| send_get(&local_instance, "/items"))).await;
    assert!(responses.iter().all(|response| get_row_numbers(response) == [0, 1]));
    wait_until("the other instance serves the new record", async || {
        get_row_numbers(&send_get(&remote_instance, "/items").await) == [0, 1]
    })
    .await;
    assert_eq!(airtable.get_requests().len(), 5);
}

#[tokio::test]
async fn lockout_after_write_delays_only_first_reads() {
    let airtable = start_airtable_with_rows(1);
    let tollgate = start_tollgate(&airtable, "").await;
    send_get(&tollgate, "/items").await;
    create_record(&tollgate, 1).await;
    airtable.lock_out(BASE);
    let started = Instant::now();
    for _ in 0..6 {
        let response = send_get(&tollgate, "/items").await;
        assert!(has_cache_status(&response, "detail=stale") && get_row_numbers(&response) == [0], "{response:?}");
    }
    assert!(started.elapsed() < Duration::from_secs(15));
}

#[tokio::test]
async fn log_names_invalid_setting() {
    let airtable = start_airtable_with_rows(1);
    for (valid_value, invalid_value, expected_text) in [
        (TOKEN, "patWrong", "rejected the token"),
        (BASE, "appWrong", "the base appWrong does not exist"),
        (TABLE, "Wrong", "the base has no table Wrong"),
        ("kind", "knid", "knid"),
    ] {
        let tollgate =
            Tollgate::start(&build_table_config(&airtable, "", "").to_string().replace(valid_value, invalid_value))
                .await;
        let response = send_get(&tollgate, "/items").await;
        assert!(response.status == 502 && !response.text().contains(invalid_value), "{response:?}");
        tollgate.wait_for_log(expected_text).await;
        assert!(!tollgate.read_logs().contains(TOKEN) && !tollgate.read_logs().contains("patWrong"));
    }
}

#[tokio::test]
async fn check_prints_worst_case_requests_per_month() {
    let airtable = start_airtable_with_rows(0);
    for (budget, expected_text) in
        [("", "2976 calls a month"), ("limits = ['1000/month']", "at most 900 calls a month")]
    {
        let output = TestEnvironment::new(&build_table_config(&airtable, budget, ""))
            .run_cli(&["check", "--json"])
            .await
            .expect_success();
        assert!(output.contains(expected_text), "{output}");
    }
    assert!(airtable.get_requests().is_empty());
}

fn start_airtable_with_rows(rows: usize) -> Airtable {
    let airtable = start_unlimited_airtable();
    airtable.add_table(BASE, TABLE, &["n", "kind", "tags", "secret"]);
    let row = |n: usize| match n % 2 {
        0 => json!({ "n": n, "kind": "even", "secret": "x" }),
        _ => json!({ "n": n, "kind": "odd", "tags": ["a", "b \"c\""] }),
    };
    airtable.insert(BASE, TABLE, (0..rows).map(row));
    airtable
}

fn build_table_config(airtable: &Airtable, upstream: &str, table: &str) -> Config {
    let routes = format!(
        "[[routes]]\npath = '/v0'\n[[routes]]\npath = '/items'
        airtable = {{ base = '{BASE}', table = '{TABLE}', fields = ['n', 'kind', 'tags']{table} }}"
    );
    Config::airtable(airtable).upstream(upstream).tables(&routes)
}

async fn start_tollgate(airtable: &Airtable, table: &str) -> Tollgate {
    Tollgate::start(&build_table_config(airtable, "", table)).await
}

async fn create_record(tollgate: &Tollgate, n: u64) {
    let path = format!("/v0/{BASE}/{}", TABLE.replace('/', "%2F"));
    assert_eq!(tollgate.post(&path).key(ASH).json(&json!({ "fields": { "n": n } })).fetch().await.status, 200);
}

#[track_caller]
fn get_row_numbers(response: &Response) -> Vec<u64> {
    let Value::Array(rows) = &response.json()["body"] else { panic!("no rows: {response:?}") };
    rows.iter().map(|row| row["n"].as_u64().expect("a number")).collect()
}

#[tokio::test]
async fn path_parameter_on_table_route_is_config_error() {
    let route = "[[routes]]\npath = '/customers/{name}'\nairtable = { base = 'appA', table = 'T', fields = ['name'] }";
    let config = Config::quiet(&start_counting_upstream().url()).upstream("preset = 'airtable'").tables(route);
    let environment = TestEnvironment::new(&config);
    let error = environment.run_cli(&["check"]).await.expect_failure();
    assert!(error.contains("cannot have the path parameter `{name}`"), "{error}");
}
