//! `preset = "airtable"` against the strict mock.

use futures_util::future::join_all;
use serde_json::json;

use super::grants::{
    assert_max_rate, assert_within_reservations, build_logging_environment, collect_grants, compute_spans,
    start_logging_instances,
};
use super::*;
use crate::support::mock_airtable::{BASE, LoggedRequest, TOKEN};
use crate::support::{
    ASH, Airtable, Config, MISTY, RequestBuilderExt, Store, Tollgate, build_pokemon_path, start_unlimited_airtable,
    wait_until,
};

/// The part of a one-second window's 80 ms margin that a permit must leave for network jitter.
const HALF_MARGIN: Duration = Duration::from_millis(40);
const EVERY_BASE: &str = "[[routes]]\npath = '/v0'";

#[tokio::test]
async fn three_instances_use_full_base_budget_without_exceeding_it() {
    let (airtable, store) = (start_unlimited_airtable(), Store::redis().await);
    airtable.set_jitter(Duration::from_millis(20), 1);
    airtable.add_table("appOther", "Moves", &["name"]);
    let instances = start_logging_instances(&Config::airtable(&airtable).tables(EVERY_BASE).store(&store), 3).await;
    let requests =
        (0..100).map(|index| instances[index % 3].get(&build_pokemon_path("")).key([ASH, MISTY][index % 2]).fetch());
    let other_base = async {
        wait_until("the first base has a backlog", async || airtable.get_requests().len() >= 10).await;
        join_all(instances.iter().map(|tollgate| tollgate.get("/v0/appOther/Moves").key(ASH).fetch())).await
    };
    let (responses, other_responses) = tokio::join!(join_all(requests), other_base);
    assert!(responses.iter().chain(&other_responses).all(|response| response.status == 200));

    let all_grants = collect_grants(&instances, "api", airtable.get_requests().len()).await;
    assert_within_reservations(&all_grants, HALF_MARGIN);
    let (other_grants, grants): (Vec<_>, Vec<_>) =
        all_grants.iter().cloned().partition(|grant| grant.budget_scope.as_deref() == Some("appother"));
    assert_eq!((grants.len(), other_grants.len()), (100, 3));
    assert_max_rate(&grants, 5, Duration::from_secs(1) + HALF_MARGIN);

    // Uses the median, because a missed reservation lengthens a few windows.
    let spans = compute_spans(grants.iter().map(|grant| grant.scheduled_at), 6);
    let utilization = 1.0 / spans[spans.len() / 2].as_secs_f64();
    assert!(utilization >= 0.9, "utilization {utilization:.3}");

    // The other base neither waits for the backlog nor counts against its budget.
    assert!(other_grants[2].granted_at < grants[50].granted_at, "{all_grants:?}");
    let shortest_span = compute_spans(all_grants.iter().map(|grant| grant.scheduled_at), 6)[0];
    assert!(shortest_span < Duration::from_secs(1) + 2 * HALF_MARGIN, "{shortest_span:?}");
}

#[tokio::test]
async fn all_bases_together_stay_within_fifty_per_second() {
    let airtable = start_unlimited_airtable();
    (0..25).for_each(|base| airtable.add_table(&format!("app{base}"), "Moves", &["name"]));
    let tollgate = build_logging_environment(&Config::airtable(&airtable).tables(EVERY_BASE)).start().await;
    join_all((0..100).map(|index| tollgate.get(&format!("/v0/app{}/Moves", index % 25)).key(ASH).fetch())).await;
    assert_eq!(airtable.count_responses(200), 100);
    let grants = collect_grants(&[tollgate], "api", airtable.get_requests().len()).await;
    assert_max_rate(&grants, 50, Duration::from_secs(1) + HALF_MARGIN);
}

#[tokio::test]
async fn lockout_pauses_that_base_for_thirty_seconds() {
    let airtable = Airtable::start();
    airtable.add_table("appOther", "Moves", &["name"]);
    airtable.lock_out(BASE);
    let tollgate = Tollgate::start(&Config::airtable(&airtable).upstream("max_wait = '1s'").tables(EVERY_BASE)).await;
    let first = tollgate.get(&build_pokemon_path("")).key(ASH).fetch().await;
    assert_eq!((first.status, first.numeric_header("retry-after")), (429, 30));
    assert_eq!(first.json()["errors"][0]["error"], "RATE_LIMIT_REACHED");

    let second = tollgate.get(&format!("/v0/meta/bases/{BASE}/tables")).key(MISTY).fetch().await;
    assert!(second.status == 429 && (15..=30).contains(&second.numeric_header("retry-after")), "{second:?}");
    assert_eq!(second.json()["error"]["type"], "RATE_LIMIT_REACHED");
    assert_eq!(airtable.get_requests().len(), 1);
    assert_eq!(tollgate.get("/v0/appOther/Moves").key(ASH).fetch().await.status, 200);
}

#[tokio::test]
async fn monthly_quota_error_is_forwarded_and_not_retried() {
    let airtable = Airtable::start();
    airtable.set_monthly_quota(Some(0));
    airtable.set_always_gzip(true);
    let tollgate = Tollgate::start(&Config::airtable(&airtable).tables(EVERY_BASE)).await;
    let response = tollgate.get(&build_pokemon_path("")).key(ASH).fetch().await;
    assert_eq!((response.status, response.numeric_header("retry-after")), (429, 600));
    assert_eq!(response.json()["errors"][0]["error"], "PUBLIC_API_BILLING_LIMIT_EXCEEDED");
    assert_eq!(tollgate.get(&build_pokemon_path("")).key(ASH).fetch().await.status, 429);
    assert_eq!(airtable.get_requests().len(), 1);
    tollgate.wait_for_log("monthly cap").await;
}

#[tokio::test]
async fn list_records_is_retried_like_read_and_create_is_not() {
    let airtable = Airtable::start();
    airtable.set_unavailable(true);
    let config = Config::airtable(&airtable).upstream("retry = { delay = '10ms' }").tables(EVERY_BASE);
    let tollgate = Tollgate::start(&config).await;
    for (suffix, expected_count) in [("", 1), ("/listRecords", 4)] {
        let response = tollgate.post(&build_pokemon_path(suffix)).key(ASH).json(&json!({})).fetch().await;
        assert_eq!((response.status, airtable.get_requests().len()), (503, expected_count));
    }
}

#[tokio::test]
async fn client_and_upstream_credentials_are_not_leaked_to_each_other() {
    let airtable = Airtable::start();
    let tollgate = Tollgate::start(&Config::airtable(&airtable).tables(EVERY_BASE)).await;
    for (path, key, status) in [
        (&*build_pokemon_path(""), ASH, 200),
        ("/v0/appNone/T", ASH, 403),
        (&build_pokemon_path(""), TOKEN, 401),
        ("/", ASH, 404),
    ] {
        let response = tollgate.get(path).bearer_auth(key).header("cookie", "mine=1").fetch().await;
        assert_eq!((response.status, response.header("set-cookie")), (status, None));
        assert!(
            !format!("{response:?}").contains(TOKEN) && (status == 200 || response.json()["error"]["type"].is_string())
        );
    }
    let sent: String = (airtable.get_requests().iter())
        .map(|LoggedRequest { method, path, query, headers, body, .. }| {
            format!("{method} {path}?{query} {headers:?} {body:?}\n")
        })
        .collect();
    assert!(!sent.contains(ASH) && !sent.contains("mine=1") && !sent.contains("x-tollgate"), "{sent}");
    assert!(!tollgate.read_logs().contains(TOKEN));
}
