//! A failing or throttling upstream holds the backlog, and one bad job blocks nothing.

use std::time::Duration;

use reqwest::Method;

use super::*;
use crate::support::{ASH, Config, RequestBuilderExt, Store, Tollgate, Upstream, on_both_stores, wait_until};

on_both_stores!(job_that_always_fails_is_failed_after_later_jobs_succeed);

const AIRTABLE_SETTINGS: &str = "preset = \"airtable\"\nheaders = { Authorization = \"Bearer token\" }";

fn build_put_order(tollgate: &Tollgate, order_id: u64, number: u64) -> RequestBuilder {
    tollgate.request(Method::PUT, &format!("/orders?id={order_id}")).key(ASH).json(&json!({ "n": number }))
}

/// Accepts `job_count` POST requests before any is delivered, then activates `queue`.
async fn start_with_backlog(
    upstream: &Upstream,
    settings: &str,
    queue: &str,
    job_count: u64,
) -> (Tollgate, Vec<String>) {
    let mut tollgate = Tollgate::start(&Config::with_queue(&upstream.url(), PAUSED_QUEUE).upstream(settings)).await;
    let ids = submit_orders(&tollgate, 0..job_count).await;
    tollgate.write_config(&Config::with_queue(&upstream.url(), queue).upstream(settings));
    (tollgate, ids)
}

async fn job_that_always_fails_is_failed_after_later_jobs_succeed(store: Store) {
    let upstream = start_status_upstream(|_, number| if number == 0 { 500 } else { 200 });
    let config = Config::with_queue(&upstream.url(), "true").upstream(r#"retry = { attempts = 2, delay = "300ms" }"#);
    let tollgate = Tollgate::start_on(&store, &config).await;
    let bad_id = submit_job(build_put_order(&tollgate, 0, 0)).await;
    wait_until("the job outlasts its attempts", async || upstream.request_count() >= 3).await;
    let mut number = 0;
    wait_until("the job is failed", async || {
        number += 1;
        let id = submit_job(build_put_order(&tollgate, number, number)).await;
        wait_for_job_state(&tollgate, &id, "done").await;
        get_job(&tollgate, &bad_id).await["state"] == "failed"
    })
    .await;

    let later_orders: Vec<_> = get_received_orders(&upstream).into_iter().filter(|number| *number > 0).collect();
    assert_eq!(later_orders, Vec::from_iter(1..=number));
    assert!(number >= 16, "the job was failed after {number} probes");
    let failed_job = show_job(&tollgate, &bad_id).await;
    assert_eq!((&failed_job["state"], &failed_job["status"]), (&json!("failed"), &json!(500)));
    let requests = upstream.get_requests();
    assert!(requests[1].received_at - requests[0].received_at >= Duration::from_millis(300));
}

#[tokio::test]
async fn overtaken_job_is_not_resent_over_newer_write() {
    let upstream = start_status_upstream(|_, number| if number == 0 { 500 } else { 200 });
    let config = Config::with_queue(&upstream.url(), "true").upstream("retry = { attempts = 1 }");
    let tollgate = Tollgate::start(&config).await;
    let (older_id, newer_id) =
        (submit_job(build_put_order(&tollgate, 7, 0)).await, submit_job(build_put_order(&tollgate, 7, 1)).await);
    wait_for_job_state(&tollgate, &older_id, "failed").await;
    assert_eq!(get_received_orders(&upstream).last(), Some(&1));
    assert!(show_job(&tollgate, &older_id).await["error"].as_str().unwrap().contains(&newer_id));
}

#[tokio::test]
async fn outage_that_outlasts_attempts_fails_no_job_and_keeps_order() {
    let run_outage = async |(status, queue)| {
        let upstream = start_status_upstream(move |index, _| if index < 5 { status } else { 200 });
        let (tollgate, ids) = start_with_backlog(&upstream, "retry = { attempts = 2 }", queue, 4).await;
        wait_for_job_state(&tollgate, &ids[3], "done").await;
        assert_eq!(get_received_orders(&upstream), [0, 0, 1, 0, 2, 0, 1, 2, 3], "status {status}");
        assert_eq!(list_job_ids(&tollgate, "done").await, ids);
    };
    let cases = [(401, "true"), (408, "true"), (500, "{ redeliver = true }"), (529, "{ redeliver = true }")];
    futures_util::future::join_all(cases.map(run_outage)).await;
}

#[tokio::test]
async fn post_that_may_have_been_applied_is_not_resent() {
    let upstream = start_status_upstream(|_, number| number as u16);
    let tollgate = Tollgate::start(&Config::with_queue(&upstream.url(), "true")).await;
    let cases = [(500, "unknown"), (303, "done"), (529, "unknown"), (403, "failed"), (302, "unknown"), (301, "failed")];
    for (status, expected_state) in cases {
        wait_for_job_state(&tollgate, &submit_job(build_order(&tollgate, status)).await, expected_state).await;
    }
    assert_eq!(get_received_orders(&upstream), cases.map(|(status, _)| status));
}

#[tokio::test]
async fn post_that_was_not_applied_is_resent_with_backoff() {
    let run_case = async |(status, header, body): (u16, (&'static str, &'static str), &'static str)| {
        let upstream = Upstream::with_handler(move |request| async move {
            (StatusCode::from_u16(if request.index < 3 { status } else { 200 }).unwrap(), [header], body)
        });
        // Only the Airtable profile recognizes `RETRIABLE_ERROR`.
        let settings = if status == 503 { AIRTABLE_SETTINGS } else { r#"limits = ["1000/second"]"# };
        let (tollgate, ids) = start_with_backlog(&upstream, settings, "true", 1).await;
        wait_for_job_state(&tollgate, &ids[0], "done").await;
        let requests = upstream.get_requests();
        for (pair, min_delay) in requests.windows(2).zip([200, 400, 800]) {
            assert!(
                pair[1].received_at - pair[0].received_at >= Duration::from_millis(min_delay - 10),
                "{status} {header:?}"
            );
        }
        assert_eq!(requests.len(), 4);
    };
    let cases = [
        (429, ("retry-after", "0"), ""),
        (429, ("retry-after", "Thu, 01 Jan 2015 00:00:00 GMT"), ""),
        (403, ("retry-after", "0"), ""),
        (403, ("x-ratelimit-remaining", "0"), ""),
        (403, ("x-ratelimit-remaining", "9"), "You have exceeded a secondary rate limit."),
        (403, ("x-request-id", "1"), r#"{"error": {"errors": [{"reason": "dailyLimitExceeded"}]}}"#),
        (403, ("x-request-id", "1"), r#"{"error": {"errors": [{"reason": "quotaExceeded"}]}}"#),
        (403, ("x-request-id", "1"), r#"[{"errorCode": "REQUEST_LIMIT_EXCEEDED"}]"#),
        (403, ("x-request-id", "1"), "Out of call volume quota. Quota will be replenished in 00:04:21."),
        (503, ("retry-after", "0"), r#"{"error": {"type": "RETRIABLE_ERROR"}}"#),
    ];
    futures_util::future::join_all(cases.map(run_case)).await;
}

#[tokio::test]
async fn held_queue_raises_alert_and_shows_cause() {
    let upstream = Upstream::with_handler(|_| async { (StatusCode::UNAUTHORIZED, [("retry-after", "120")]) });
    let receiver = Upstream::start();
    let config = Config::with_queue(&upstream.url(), "true").tables(&build_alerts_table(&receiver));
    let tollgate = Tollgate::start(&config).await;
    let ids = submit_orders(&tollgate, 0..3).await;
    wait_until("the alert arrives", async || receiver.request_count() > 0).await;
    let message = receiver.last_request().json()["message"].to_string();
    assert!(message.contains("The queue orders is held") && message.contains("401"), "{message}");
    wait_until("every job is queued", async || list_job_ids(&tollgate, "queued").await == ids).await;
    assert_eq!(show_job(&tollgate, &ids[0]).await["error"], "The upstream responded with 401 Unauthorized.");
    assert_eq!(upstream.request_count(), 1);
}

#[tokio::test]
async fn batched_job_gets_partial_success_codes_and_no_other_clients_data() {
    let upstream = Upstream::with_handler(|request| async move {
        let details =
            json!({ "message": "partialSuccess", "reasons": ["attachmentsFailedUploading"], "echo": request.json() });
        axum::Json(json!({ "records": request.json()["records"], "details": details }))
    });

    let build_config = |queue| {
        Config::with_queue(&upstream.url(), queue)
            .upstream(AIRTABLE_SETTINGS)
            .route("upstream_path = \"/v0/appA/Orders\"\n")
    };
    let mut tollgate = Tollgate::start(&build_config(PAUSED_QUEUE)).await;
    let id = submit_job(tollgate.post("/orders").key(ASH).json(&json!({ "fields": { "n": 0 } }))).await;
    submit_job(tollgate.post("/orders").key(ASH).json(&json!({ "fields": { "n": 1 } }))).await;
    tollgate.write_config(&build_config("{ batch = 10 }"));

    let details = json!({ "message": "partialSuccess", "reasons": ["attachmentsFailedUploading"] });
    let body = &wait_for_job_state(&tollgate, &id, "done").await["response"]["body"];
    assert_eq!((body, upstream.request_count()), (&json!({ "fields": { "n": 0 }, "details": details }), 1));
}
