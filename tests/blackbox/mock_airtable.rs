//! The mock Airtable enforces Airtable's limits and validation, which the other suites rely on.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use crate::support::mock_airtable::{BASE, TOKEN};
use crate::support::{Airtable, RequestBuilderExt, Response, build_client, wait_until};

#[tokio::test]
async fn wrong_token_table_and_path_each_get_their_own_error() {
    let airtable = Airtable::start();
    let url = format!("{}/v0/{BASE}/Pokemon", airtable.url());
    let unauthenticated = build_client().get(url).bearer_auth("wrong").fetch().await;
    assert_error(&unauthenticated, 401, "AUTHENTICATION_REQUIRED");

    let missing = send_get(&airtable, "Digimon").await;
    assert_error(&missing, 403, "INVALID_PERMISSIONS_OR_MODEL_NOT_FOUND");

    let not_found = send_get(&airtable, "Pokemon/a/b").await;
    assert_eq!(not_found.json(), json!({ "error": "NOT_FOUND" }));
}

#[tokio::test]
async fn sixth_request_in_one_second_locks_out_only_that_base() {
    let airtable = Airtable::start();
    let lockout = Duration::from_secs(2);
    airtable.set_lockout(lockout);
    airtable.add_table("appOther", "Moves", &["name"]);

    let started = Instant::now();
    let responses = join_all((0..6).map(|_| send_get(&airtable, "Pokemon"))).await;
    assert_eq!((airtable.count_responses(200), airtable.count_responses(429)), (5, 1));
    let rejection = responses.iter().find(|response| response.status == 429).unwrap();
    assert_eq!(rejection.json()["errors"][0]["error"], "RATE_LIMIT_REACHED");
    assert_eq!(rejection.header("retry-after"), None);

    let other = build_request(&airtable, Method::GET, "appOther/Moves").fetch().await;
    assert_eq!(other.status, 200);
    wait_until("the lockout ends", async || {
        // Stays below the limit of 50 requests per second per user.
        tokio::time::sleep(Duration::from_millis(50)).await;
        send_get(&airtable, "Pokemon").await.status == 200
    })
    .await;
    assert!(started.elapsed() >= lockout);
}

#[tokio::test]
async fn one_user_gets_fifty_requests_per_second_over_all_bases() {
    let airtable = Airtable::start();
    let requests = (0..51).map(|base| {
        airtable.add_table(&format!("app{base}"), "Moves", &["name"]);
        build_request(&airtable, Method::GET, &format!("app{base}/Moves")).fetch()
    });
    join_all(requests).await;
    assert_eq!((airtable.count_responses(200), airtable.count_responses(429)), (50, 1));
}

#[tokio::test]
async fn exhausted_monthly_quota_returns_billing_error() {
    let airtable = Airtable::start();
    airtable.set_monthly_quota(Some(1));
    assert_eq!(send_get(&airtable, "Pokemon").await.status, 200);
    let rejection = send_get(&airtable, "Pokemon").await;
    assert_eq!(rejection.status, 429);
    let code = &rejection.json()["errors"][0]["error"];
    assert_eq!(code, "PUBLIC_API_BILLING_LIMIT_EXCEEDED");
}

#[tokio::test]
async fn pages_have_100_records_and_offsets_expire() {
    let airtable = Airtable::start();
    airtable.add_table(BASE, "Numbers", &["n"]);
    airtable.insert(BASE, "Numbers", (0..150).map(|n| json!({ "n": n })));
    airtable.expire_offsets_after(2);

    let first = send_get(&airtable, "Numbers").await.json();
    assert_eq!(get_column(&first, "n").len(), 100);
    let next = format!("Numbers?offset={}", first["offset"].as_str().unwrap());
    let last = send_get(&airtable, &next).await.json();
    assert_eq!(get_column(&last, "n"), (100..150).collect::<Vec<_>>());
    assert_eq!(last.get("offset"), None);

    let expired = send_get(&airtable, &next).await;
    assert_error(&expired, 422, "LIST_RECORDS_ITERATOR_NOT_AVAILABLE");
}

#[tokio::test]
async fn query_and_list_records_filter_and_sort_identically() {
    let airtable = Airtable::start();
    airtable.add_view(BASE, "Pokemon", "Fire", "{type} = 'fire'");
    let query = "Pokemon?view=Fire&fields[]=name&filterByFormula=NOT({number}=5)\
                 &sort[0][field]=number&sort[0][direction]=desc";
    let by_query = send_get(&airtable, query).await.json();
    assert_eq!(get_column(&by_query, "name"), ["charizard", "charmander"]);
    assert_eq!(get_column(&by_query, "type"), [Value::Null, Value::Null]);

    let body = json!({
        "view": "Fire",
        "fields": ["name"],
        "filterByFormula": "NOT({number}=5)",
        "sort": [{ "field": "number", "direction": "desc" }],
    });
    let by_post = send_post(&airtable, "Pokemon/listRecords", &body).await;
    assert_eq!(by_post.json(), by_query);

    let unknown = send_get(&airtable, "Pokemon?fields[]=colour").await;
    assert_error(&unknown, 422, "UNKNOWN_FIELD_NAME");
}

#[tokio::test]
async fn batch_is_atomic_and_has_at_most_ten_records() {
    let airtable = Airtable::start();
    airtable.add_table(BASE, "In/Out 📦", &["item", "note"]);
    let table = "In%2FOut%20%F0%9F%93%A6";
    let good = json!({ "fields": { "item": "potion", "note": "" } });
    let bad = json!({ "fields": { "colour": "red" } });

    let eleven = send_post(&airtable, table, &json!({ "records": vec![&good; 11] })).await;
    assert_error(&eleven, 422, "INVALID_RECORDS");
    let mixed = send_post(&airtable, table, &json!({ "records": [good, bad] })).await;
    assert_error(&mixed, 422, "UNKNOWN_FIELD_NAME");
    assert!(airtable.get_records(BASE, "In/Out 📦").is_empty());

    let ten = send_post(&airtable, table, &json!({ "records": vec![&good; 10] })).await;
    assert_eq!(ten.json()["records"][9]["fields"], json!({ "item": "potion" }));
    assert_eq!(airtable.get_records(BASE, "In/Out 📦").len(), 10);
}

#[tokio::test]
async fn responses_have_airtable_headers_and_compression() {
    let airtable = Airtable::start();
    airtable.set_always_gzip(true);
    let response = send_get(&airtable, "Pokemon").await;
    assert_eq!(response.header("content-encoding"), Some("gzip"));
    assert_eq!(get_column(&response.json(), "name")[0], "bulbasaur");
    for name in ["set-cookie", "strict-transport-security", "vary"] {
        assert!(response.header(name).is_some(), "{name}");
    }
    for name in ["cache-control", "etag"] {
        assert_eq!(response.header(name), None);
    }
}

fn build_request(airtable: &Airtable, method: Method, path: &str) -> RequestBuilder {
    let url = format!("{}/v0/{path}", airtable.url());
    build_client().request(method, url).bearer_auth(TOKEN)
}

async fn send_get(airtable: &Airtable, path: &str) -> Response {
    let request = build_request(airtable, Method::GET, &format!("{BASE}/{path}"));
    request.fetch().await
}

async fn send_post(airtable: &Airtable, path: &str, body: &Value) -> Response {
    let request = build_request(airtable, Method::POST, &format!("{BASE}/{path}"));
    request.json(body).fetch().await
}

fn get_column(page: &Value, field: &str) -> Vec<Value> {
    let records = page["records"].as_array().expect("records").iter();
    records.map(|record| record["fields"][field].clone()).collect()
}

#[track_caller]
fn assert_error(response: &Response, status: u16, kind: &str) {
    assert_eq!(response.status, status, "{response:?}");
    assert_eq!(response.json()["error"]["type"], kind);
}
