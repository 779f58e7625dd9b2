//! Airtable writes that share a request, and webhooks that post into a table.

use std::time::Duration;

use reqwest::Method;

use super::*;
use crate::support::mock_airtable::{BASE, TOKEN};
use crate::support::{
    ASH, Airtable, Config, RequestBuilderExt, Store, Tollgate, on_both_stores, wait_until_with_timeout,
};

on_both_stores!(five_hundred_creates_take_about_fifty_requests, only_invalid_jobs_of_batch_fail);

const BATCHED: &str = "{ batch = 10 }";

fn start_airtable() -> Airtable {
    let airtable = Airtable::start();
    airtable.add_table(BASE, "Orders", &["n", "note", "fields", "typecast"]);
    airtable
}

/// Routes `/orders` and `/orders/ID` to the table. The upstream URL ends in `prefix`.
fn build_table_config(airtable: &Airtable, prefix: &str, queue: &str) -> Config {
    let settings = format!("preset = \"airtable\"\nheaders = {{ Authorization = \"Bearer {TOKEN}\" }}");
    let table = &format!("/v0/{BASE}/Orders")[prefix.len()..];
    let route = format!("[[routes]]\npath = \"/orders/{{id}}\"\nupstream_path = \"{table}/{{id}}\"\nqueue = {queue}\n");
    Config::with_queue(&(airtable.url() + prefix), queue)
        .upstream(&settings)
        .route(&format!("upstream_path = '{table}'"))
        .tables(&route)
}

/// Submits all `writes` before any is delivered, so that the batches do not depend on timing.
async fn deliver_together(
    store: &Store,
    airtable: &Airtable,
    prefix: &str,
    writes: Vec<(Method, String, Value)>,
) -> (Tollgate, Vec<String>) {
    let (mut tollgate, mut ids) =
        (Tollgate::start_on(store, &build_table_config(airtable, prefix, PAUSED_QUEUE)).await, Vec::new());
    for (method, path, body) in writes {
        ids.push(submit_job(tollgate.request(method, &path).key(ASH).json(&body)).await);
    }
    tollgate.write_config(&build_table_config(airtable, prefix, BATCHED));
    (tollgate, ids)
}

fn build_create_request(body: Value) -> (Method, String, Value) {
    (Method::POST, "/orders".into(), body)
}

fn get_column(airtable: &Airtable, name: &str) -> Vec<Value> {
    airtable.get_records(BASE, "Orders").iter().map(|record| record["fields"][name].clone()).collect()
}

fn get_batch_sizes(airtable: &Airtable) -> Vec<usize> {
    let size = |body: &[u8]| serde_json::from_slice::<Value>(body).unwrap()["records"].as_array().map_or(1, Vec::len);
    airtable.get_requests().iter().map(|request| size(&request.body)).collect()
}

async fn five_hundred_creates_take_about_fifty_requests(store: Store) {
    let airtable = start_airtable();
    airtable.set_lockout(Duration::from_secs(1));
    let tollgate = Tollgate::start_on(&store, &build_table_config(&airtable, "", BATCHED)).await;
    let post = |number| submit_job(tollgate.post("/orders").key(ASH).json(&json!({ "fields": { "n": number } })));
    let ids: Vec<_> = stream::iter(0..500).map(post).buffered(20).collect().await;
    let is_delivered = async || airtable.get_records(BASE, "Orders").len() >= 500;
    wait_until_with_timeout(Duration::from_secs(30), "all are created", is_delivered).await;

    let requests = airtable.get_requests();
    assert!((50..=55).contains(&requests.len()), "{:?}", get_batch_sizes(&airtable));
    assert_eq!(airtable.count_responses(200), requests.len());
    // Uses the median, because scheduling delays slow a few requests.
    let mut window_durations: Vec<_> =
        requests.windows(6).map(|window| window[5].received_at - window[0].received_at).collect();
    window_durations.sort_unstable();
    assert!(window_durations[window_durations.len() / 2] * 10 < Duration::from_secs(15), "{window_durations:?}");

    let records = airtable.get_records(BASE, "Orders");
    assert_eq!(records.len(), 500);
    for (number, id) in ids.iter().enumerate().step_by(7) {
        let expected_record = records.iter().find(|record| record["fields"]["n"] == number);
        assert_eq!(Some(&wait_for_job_state(&tollgate, id, "done").await["response"]["body"]), expected_record);
    }
}

async fn only_invalid_jobs_of_batch_fail(store: Store) {
    let airtable = start_airtable();
    let cells = |number| if number == 6 { json!({ "no such field": 1 }) } else { json!({ "n": number }) };
    let writes = (0..12).map(|number| build_create_request(json!({ "fields": cells(number) }))).collect();
    let (tollgate, ids) = deliver_together(&store, &airtable, "", writes).await;
    wait_for_job_state(&tollgate, &ids[11], "done").await;

    assert_eq!(get_column(&airtable, "n"), [0, 1, 2, 3, 4, 5, 7, 8, 9, 10, 11]);
    assert_eq!(list_job_ids(&tollgate, "failed").await, ids[6..7]);
    let response = &get_job(&tollgate, &ids[6]).await["response"];
    assert_eq!((&response["status"], &response["body"]["error"]["type"]), (&json!(422), &json!("UNKNOWN_FIELD_NAME")));
}

#[tokio::test]
async fn only_adjacent_jobs_of_one_kind_are_batched_and_each_gets_its_own_response_format() {
    let airtable = start_airtable();
    airtable.set_always_gzip(true);
    let writes = vec![
        build_create_request(json!({ "fields": { "n": 0 } })),
        build_create_request(json!({ "records": [{ "fields": { "n": 1 } }] })),
        build_create_request(json!({ "fields": { "n": 2 }, "typecast": true })),
        build_create_request(json!({ "fields": { "n": 3 }, "typecast": true })),
        build_create_request(
            json!({ "records": [{ "fields": { "n": 4 } }, { "fields": { "n": 5 } }, { "fields": { "n": 6 } }] }),
        ),
        build_create_request(json!({ "fields": { "n": 7 } })),
    ];
    let (tollgate, ids) = deliver_together(&Store::Embedded, &airtable, "/v0", writes).await;
    wait_for_job_state(&tollgate, &ids[5], "done").await;

    assert_eq!(get_batch_sizes(&airtable), [2, 2, 3, 1]);
    assert!(airtable.get_requests()[1].body.ends_with(br#","typecast":true}"#));
    let records = airtable.get_records(BASE, "Orders");
    assert_eq!(get_job(&tollgate, &ids[0]).await["response"]["body"], records[0]);
    assert_eq!(get_job(&tollgate, &ids[1]).await["response"]["body"], json!({ "records": [records[1]] }));
    assert_eq!(get_job(&tollgate, &ids[4]).await["response"]["body"], json!({ "records": records[4..7] }));
}

#[tokio::test]
async fn updates_are_merged_but_never_two_of_one_record() {
    let airtable = start_airtable();
    let records = airtable.insert(BASE, "Orders", (0..3).map(|number| json!({ "n": number })));
    let update = |(record, note): (usize, &str)| {
        (Method::PATCH, format!("/orders/{}", records[record]), json!({ "fields": { "note": note } }))
    };
    let writes = [(0, "first"), (1, "b"), (2, "c"), (0, "last"), (1, "d")].map(update).into();
    let (tollgate, ids) = deliver_together(&Store::Embedded, &airtable, "", writes).await;

    assert_eq!(wait_for_job_state(&tollgate, &ids[4], "done").await["response"]["body"]["id"], records[1]);
    assert_eq!(get_batch_sizes(&airtable), [3, 2]);
    assert_eq!(get_column(&airtable, "note"), ["last", "d", "c"]);
    assert_eq!(get_column(&airtable, "n"), [0, 1, 2]);
}

#[tokio::test]
async fn outage_makes_only_first_batch_unknown_and_then_sends_single_jobs() {
    let airtable = start_airtable();
    airtable.set_unavailable(true);
    let writes = (0..30).map(|number| build_create_request(json!({ "fields": { "n": number } }))).collect();
    let (tollgate, ids) = deliver_together(&Store::Embedded, &airtable, "", writes).await;
    wait_for_job_state(&tollgate, &ids[11], "unknown").await;
    airtable.set_unavailable(false);
    wait_for_job_state(&tollgate, &ids[29], "done").await;

    assert_eq!(get_batch_sizes(&airtable)[..4], [10, 1, 1, 1]);
    assert_eq!(list_job_ids(&tollgate, "unknown").await.len(), 9 + airtable.count_responses(503));
    assert_eq!(
        get_job(&tollgate, &ids[0]).await["response"]["body"],
        json!({ "error": { "type": "SERVICE_UNAVAILABLE" } })
    );
}

#[tokio::test]
async fn webhook_posts_json_or_form_straight_into_table() {
    let airtable = start_airtable();
    let config = build_table_config(&airtable, "", "{ batch = 10, wrap = true }").route("key_query = 'key'");
    let tollgate = Tollgate::start(&config).await;
    let post = |kind, body| tollgate.post(&format!("/orders?key={ASH}")).header("content-type", kind).body(body);
    let (form, json) = ("application/x-www-form-urlencoded", "application/json");
    let cases = [
        (json, r#"{"n": 9007199254740993, "note": "é\"}"}"#, json!({ "n": 9_007_199_254_740_993_u64, "note": "é\"}" })),
        (form, r#"{"note": "a=b"}"#, json!({ "note": "a=b" })),
        (form, "n=007&note=a+%26&note=b", json!({ "n": "007", "note": ["a &", "b"] })),
        (json, r#"{"fields": {"n": 1}}"#, json!({ "n": 1 })),
        (json, r#"{"fields": {"n": 1}, "typecast": true}"#, json!({ "fields": { "n": 1 }, "typecast": true })),
    ];
    for (kind, body, cells) in cases {
        let id = submit_job(post(kind, body)).await;
        assert_eq!(wait_for_job_state(&tollgate, &id, "done").await["response"]["body"]["fields"], cells, "{body}");
    }

    for body in ["[1]", "", "plain", r#"{"n": 1},"typecast":true"#] {
        let response = post(json, body).fetch().await;
        assert_eq!(response.status, 400, "{body}");
        assert!(response.text().contains("must be a JSON object or a form"), "{response:?}");
    }
    assert_eq!(tollgate.get("/orders").key(ASH).fetch().await.status, 405);
}
