//! The `jobs` commands and the queue's metrics.

use super::*;
use crate::support::{Config, Store, Tollgate, on_both_stores, start_blocking_upstream, wait_until};

on_both_stores!(
    failed_jobs_are_listed_shown_retried_and_dropped,
    commands_reject_what_could_duplicate_or_lose_write,
    metrics_show_depth_and_oldest_job_age,
);

async fn failed_jobs_are_listed_shown_retried_and_dropped(store: Store) {
    let upstream = start_status_upstream(|index, _| if index < 4 { 400 } else { 200 });
    let mut tollgate = Tollgate::start_on(&store, &Config::with_queue(&upstream.url(), "true")).await;
    let ids = submit_orders(&tollgate, 0..4).await;
    wait_for_job_state(&tollgate, &ids[3], "failed").await;

    let table = tollgate.run_cli(&["jobs", "list"]).await.expect_success();
    assert!(ids.iter().all(|id| table.contains(id)) && table.contains("responded with 400"), "{table}");
    assert_eq!(tollgate.run_cli(&["jobs", "list", "--queue", "other", "--json"]).await.json(), json!([]));
    let detail = show_job(&tollgate, &ids[0]).await;
    assert_eq!((&detail["body"], &detail["key"]), (&json!(r#"{"n":0}"#), &json!("ash")));

    tollgate.run_cli(&["jobs", "retry", &ids[2]]).await.expect_success();
    wait_for_job_state(&tollgate, &ids[2], "done").await;

    tollgate.stop().await.expect_success();
    tollgate.run_cli(&["jobs", "drop", &ids[1]]).await.expect_success();
    tollgate.run_cli(&["jobs", "retry", "--failed"]).await.expect_success();
    tollgate.restart().await;
    wait_for_job_state(&tollgate, &ids[3], "done").await;
    assert_eq!(get_received_orders(&upstream), [0, 1, 2, 3, 2, 0, 3]);
    assert!(tollgate.run_cli(&["jobs", "show", &ids[1]]).await.expect_failure().contains("no job has the id"));
}

async fn commands_reject_what_could_duplicate_or_lose_write(store: Store) {
    let (upstream, release_handle) = start_blocking_upstream(|request| request.index == 0, |_| "ok");
    let tollgate = Tollgate::start_on(&store, &Config::with_queue(&upstream.url(), "true")).await;
    let id = submit_job(build_order(&tollgate, 0)).await;
    wait_for_job_state(&tollgate, &id, "sending").await;
    assert!(tollgate.run_cli(&["jobs", "drop", &id]).await.expect_failure().contains("is being sent"));
    assert!(tollgate.run_cli(&["jobs", "retry", &id]).await.expect_failure().contains("is sending"));

    release_handle.release();
    wait_for_job_state(&tollgate, &id, "done").await;
    assert!(tollgate.run_cli(&["jobs", "retry", &id]).await.expect_failure().contains("is done"));
}

async fn metrics_show_depth_and_oldest_job_age(store: Store) {
    let upstream = start_status_upstream(|_, number| if number == 0 { 400 } else { 200 });
    let mut tollgate = Tollgate::start_on(&store, &Config::with_queue(&upstream.url(), PAUSED_QUEUE)).await;
    let age = async |tollgate: &Tollgate| {
        tollgate.scrape_metrics().await.get("tollgate_queue_oldest_job_age_seconds", &[("queue", "orders")])
    };
    submit_orders(&tollgate, 0..3).await;
    wait_until("three are queued", async || get_queue_depth(&tollgate, "queued").await == Some(3.0)).await;
    wait_until("the age of the oldest job increases", async || {
        age(&tollgate).await.is_some_and(|age| (1.0..60.0).contains(&age))
    })
    .await;

    tollgate.write_config(&Config::with_queue(&upstream.url(), "true"));
    let done = [("queue", "orders"), ("state", "done")];
    wait_until("two are done", async || {
        tollgate.scrape_metrics().await.count("tollgate_jobs_finished_total", &done) == 2
    })
    .await;
    wait_until("none is queued", async || get_queue_depth(&tollgate, "queued").await == Some(0.0)).await;
    assert_eq!((get_queue_depth(&tollgate, "failed").await, age(&tollgate).await), (Some(1.0), Some(0.0)));
}
