//! Retrying an old job never overwrites a newer write without `--force`.

use reqwest::Method;

use super::*;
use crate::support::{
    ADMIN_TOKEN, ASH, Config, RequestBuilderExt, Store, TestEnvironment, Tollgate, Upstream, on_both_stores,
    run_to_completion, tools, wait_until,
};

on_both_stores!(retry_names_newer_job_and_skips_only_conflicts, conflict_outlives_newer_job);

const RECORD_ID: &str = "rec00000000000001";

/// Starts an upstream that rejects its first `rejected_count` requests, behind queues for a table and its records.
async fn start_table(store: &Store, rejected_count: usize, queue: &str) -> (Tollgate, Upstream) {
    let upstream = Upstream::with_handler(move |request| async move {
        if request.index < rejected_count { StatusCode::UNPROCESSABLE_ENTITY } else { StatusCode::OK }
    });
    let config = Config::with_queue(&upstream.url(), queue)
        .tables(&format!("[[routes]]\npath = \"/orders/{{id}}\"\nqueue = {queue}\n"));
    (TestEnvironment::new(&config).store(store).admin().start().await, upstream)
}

/// Returns the job's id once the job has left the queue.
async fn deliver_write(tollgate: &Tollgate, method: Method, target: &str, body: Value) -> String {
    let id = submit_job(tollgate.request(method, target).key(ASH).json(&body)).await;
    let is_finished = async || !matches!(get_job(tollgate, &id).await["state"].as_str(), Some("queued" | "sending"));
    wait_until("the job is finished", is_finished).await;
    id
}

async fn assert_retry_conflicts(tollgate: &Tollgate, id: &str, newer_id: &str) {
    let error = tollgate.run_cli(&["jobs", "retry", id]).await.expect_failure();
    assert!(error.contains(newer_id) && error.contains("--force"), "{error}");
}

async fn retry_names_newer_job_and_skips_only_conflicts(store: Store) {
    let (tollgate, upstream) = start_table(&store, 5, "true").await;
    let write = async |method, target: &str, body| deliver_write(&tollgate, method, target, body).await;
    let put_id = write(Method::PUT, "/orders/1", json!({})).await;
    let patch_id = write(Method::PATCH, &format!("/orders/{RECORD_ID}"), json!({})).await;
    let delete_id = write(Method::DELETE, "/orders?records[]=3", json!({})).await;
    let unrelated_id = write(Method::PATCH, "/orders", json!({ "records": [{ "id": "4" }] })).await;
    let create_id = write(Method::POST, "/orders", json!({})).await;
    let newer_id = write(Method::PATCH, "/orders/1?notify=true", json!({})).await;
    let batch_id = write(Method::PATCH, "/orders", json!({ "records": [{ "id": RECORD_ID }, { "id": 3 }] })).await;
    write(Method::POST, "/orders", json!({})).await;

    for (id, newer_id) in [(&put_id, &newer_id), (&patch_id, &batch_id), (&delete_id, &batch_id)] {
        assert_retry_conflicts(&tollgate, id, newer_id).await;
    }
    let output = tollgate.run_cli(&["jobs", "retry", "--failed"]).await;
    assert!([&put_id, &patch_id, &delete_id].iter().all(|id| output.stderr.contains(*id)), "{}", output.stderr);
    assert_eq!(output.expect_success().trim(), "Requeued: 2 jobs. Skipped: 3 jobs.");
    wait_for_job_state(&tollgate, &unrelated_id, "done").await;
    wait_for_job_state(&tollgate, &create_id, "done").await;
    assert_eq!(upstream.request_count(), 10);

    tollgate.run_cli(&["jobs", "retry", "--force", &put_id]).await.expect_success();
    wait_for_job_state(&tollgate, &put_id, "done").await;
    let post_retry =
        |query| tollgate.admin_request(Method::POST, &format!("/api/jobs/{patch_id}/retry{query}")).fetch();
    assert_eq!((post_retry("").await.status, post_retry("?force=true").await.status), (409, 200));
    wait_for_job_state(&tollgate, &patch_id, "done").await;
}

async fn conflict_outlives_newer_job(store: Store) {
    let (tollgate, _upstream) = start_table(&store, 2, r#"{ keep = "3s" }"#).await;
    let put = async |target| deliver_write(&tollgate, Method::PUT, target, json!({})).await;
    let (first_id, second_id) = (put("/orders/1").await, put("/orders/2").await);
    let expired_id = submit_job(tollgate.request(Method::PUT, "/orders/1").key(ASH)).await;
    let location = format!("/_tollgate/jobs/{expired_id}");
    wait_until("the job expires", async || tollgate.get(&location).key(ASH).fetch().await.status == 404).await;
    assert_retry_conflicts(&tollgate, &first_id, &expired_id).await;

    let dropped_id = put("/orders/2").await;
    tollgate.admin_request(Method::DELETE, &format!("/api/jobs/{dropped_id}")).fetch().await;
    assert_eq!(tollgate.get(&format!("/_tollgate/jobs/{dropped_id}")).key(ASH).fetch().await.status, 404);
    assert_retry_conflicts(&tollgate, &second_id, &dropped_id).await;
}

#[tokio::test]
async fn upserts_conflict_only_if_their_merge_fields_are_equal() {
    let (tollgate, _upstream) = start_table(&Store::Embedded, 2, "true").await;
    let upsert = async |email: &str, note: &str| {
        let records = json!([{ "fields": { "email": email, "note": note } }]);
        let body = json!({ "performUpsert": { "fieldsToMergeOn": ["email"] }, "records": records });
        deliver_write(&tollgate, Method::PATCH, "/orders", body).await
    };
    let (older_id, unrelated_id) = (upsert("a@example.com", "old").await, upsert("b@example.com", "old").await);
    let newer_id = upsert("a@example.com", "new").await;
    assert_retry_conflicts(&tollgate, &older_id, &newer_id).await;
    tollgate.run_cli(&["jobs", "retry", &unrelated_id]).await.expect_success();
    wait_for_job_state(&tollgate, &unrelated_id, "done").await;
}

#[tokio::test]
async fn dashboard_asks_before_retry_overwrites_newer_write() {
    let (tollgate, _upstream) = start_table(&Store::Embedded, 1, "true").await;
    let older_id = deliver_write(&tollgate, Method::PUT, "/orders/1", json!({})).await;
    let newer_id = deliver_write(&tollgate, Method::PUT, "/orders/1", json!({})).await;
    let mut command = tools::build_browser_command("dashboard/overwrite.js");
    command.env("ADMIN_URL", tollgate.admin_url("")).env("ADMIN_TOKEN", ADMIN_TOKEN).env("NEWER_ID", newer_id);
    run_to_completion(&mut command).await.expect_success();
    wait_for_job_state(&tollgate, &older_id, "done").await;
}

#[tokio::test]
async fn retry_of_post_conflicts_with_newer_update_of_same_target() {
    let (tollgate, _upstream) = start_table(&Store::Embedded, 1, "true").await;
    let older_id = deliver_write(&tollgate, Method::POST, "/orders/1", json!({})).await;
    let newer_id = deliver_write(&tollgate, Method::PUT, "/orders/1", json!({})).await;
    assert_retry_conflicts(&tollgate, &older_id, &newer_id).await;
}
