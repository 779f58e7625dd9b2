//! A probe that overtakes the first job unblocks the queue, and fails no valid job.

use reqwest::Method;

use super::*;
use crate::support::Config;

/// Accepts every `(method, target, body)` of `writes` before any is delivered. Returns the job ids.
async fn start_with_writes(
    upstream: &Upstream,
    attempts: u32,
    writes: Vec<(Method, String, Value)>,
) -> (Tollgate, Vec<String>) {
    let build_config = |queue: &str| {
        Config::with_queue(&upstream.url(), "true")
            .upstream(&format!("retry = {{ attempts = {attempts} }}"))
            .tables(&format!("[[routes]]\npath = \"/orders/{{id}}\"\nqueue = {queue}\n"))
    };
    let (mut tollgate, mut ids) = (Tollgate::start(&build_config(PAUSED_QUEUE)).await, Vec::new());
    for (method, target, body) in writes {
        ids.push(submit_job(tollgate.request(method, &target).key(ASH).json(&body)).await);
    }
    tollgate.write_config(&build_config("{ redeliver = true }"));
    (tollgate, ids)
}

/// Builds the order `number` as a write to `/orders/{id}`.
fn build_write(method: Method, id: impl std::fmt::Display, number: u64) -> (Method, String, Value) {
    (method, format!("/orders/{id}"), json!({ "n": number }))
}

async fn wait_for_all_done(tollgate: &Tollgate, ids: &[String]) {
    for id in ids {
        wait_for_job_state(tollgate, id, "done").await;
    }
}

#[tokio::test]
async fn job_that_is_always_throttled_stays_queued_and_blocks_nothing() {
    let upstream = start_status_upstream(|_, number| if number == 0 { 429 } else { 200 });
    let writes = (0..25).map(|number| build_write(Method::POST, "new", number)).collect();
    let (tollgate, ids) = start_with_writes(&upstream, 2, writes).await;
    wait_for_all_done(&tollgate, &ids[1..]).await;
    let request_count = upstream.request_count();
    wait_until("the job is retried twice more", async || upstream.request_count() >= request_count + 2).await;

    assert!(list_job_ids(&tollgate, "failed").await.is_empty());
    assert!(get_received_orders(&upstream).starts_with(&[0, 0, 1]));
}

#[tokio::test]
async fn short_outage_does_not_reorder_dependent_writes() {
    let run_outage = async |(first_method, first_id)| {
        let upstream = start_status_upstream(|index, _| if index < 3 { 503 } else { 200 });
        let writes = vec![build_write(first_method, first_id, 0), build_write(Method::PATCH, "a", 1)];
        let (tollgate, ids) = start_with_writes(&upstream, 3, writes).await;
        wait_for_all_done(&tollgate, &ids).await;
        assert_eq!(get_received_orders(&upstream), [0, 0, 0, 0, 1]);
    };
    futures_util::future::join_all([(Method::PATCH, "a"), (Method::PUT, "a"), (Method::POST, "new")].map(run_outage))
        .await;
}

#[tokio::test]
async fn patch_that_is_overtaken_by_patch_of_other_fields_is_delivered() {
    let upstream = start_status_upstream(|index, _| if index < 6 { 503 } else { 200 });
    let writes = ["name", "email"].map(|field| (Method::PATCH, "/orders/a".to_owned(), json!({ field: 1 })));
    let (tollgate, ids) = start_with_writes(&upstream, 1, writes.into()).await;
    wait_for_all_done(&tollgate, &ids).await;
    assert_eq!(upstream.last_request().json(), json!({ "name": 1 }));
}

#[tokio::test]
async fn rejected_probe_is_retried_in_order() {
    let upstream = start_status_upstream(|index, _| [503, 404].get(index).copied().unwrap_or(200));
    let writes = (0..2).map(|number| build_write(Method::POST, "new", number)).collect();
    let (tollgate, ids) = start_with_writes(&upstream, 1, writes).await;
    wait_for_all_done(&tollgate, &ids).await;
    assert_eq!(get_received_orders(&upstream), [0, 1, 0, 1]);
}

#[tokio::test]
async fn intermittent_errors_fail_no_job() {
    // The first job fails both before and after successful probes.
    let upstream = start_status_upstream(|index, _| if [0, 1, 2, 4, 7, 8].contains(&index) { 503 } else { 200 });
    let writes = (0..10)
        .map(|number| build_write([Method::PUT, Method::PATCH][number as usize % 2].clone(), number / 2, number));
    let (tollgate, ids) = start_with_writes(&upstream, 3, writes.collect()).await;
    wait_for_all_done(&tollgate, &ids).await;
    assert!(get_received_orders(&upstream).starts_with(&[0, 0, 0, 2, 0]));
}
