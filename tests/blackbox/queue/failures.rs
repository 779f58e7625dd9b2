//! How upstream rejections, outages and timeouts affect a job and the jobs after it.

use std::time::Duration;

use super::*;
use crate::support::{Config, Port, Store, Tollgate, Upstream, on_both_stores, start_blocking_upstream};

on_both_stores!(
    rejected_job_fails_alerts_and_blocks_nothing,
    pause_and_unreachable_upstream_use_no_attempts,
    write_that_timed_out_is_unknown_and_not_retried,
    redeliver_repeats_write_with_same_idempotency_key,
);

async fn rejected_job_fails_alerts_and_blocks_nothing(store: Store) {
    let (upstream, receiver) =
        (start_status_upstream(|_, number| if number == 1 { 422 } else { 200 }), Upstream::start());
    let config = Config::with_queue(&upstream.url(), "true").tables(&build_alerts_table(&receiver));
    let tollgate = Tollgate::start_on(&store, &config).await;
    let ids = submit_orders(&tollgate, 0..3).await;
    wait_for_job_state(&tollgate, &ids[2], "done").await;

    let response = json!({ "status": 422, "body": "as scripted" });
    assert_eq!(get_job(&tollgate, &ids[1]).await, json!({ "id": ids[1], "state": "failed", "response": response }));
    assert_eq!(get_received_orders(&upstream), [0, 1, 2]);
    wait_for_alert(&receiver, &ids[1], "failed").await;
}

async fn pause_and_unreachable_upstream_use_no_attempts(store: Store) {
    let port = Port::reserve();
    let settings = "retry = { attempts = 5 }\nlimits = [\"1/300ms\"]\nmax_wait = \"1ms\"";
    let tollgate = Tollgate::start_on(&store, &Config::with_queue(&port.url(), "true").upstream(settings)).await;
    let ids = submit_orders(&tollgate, 0..2).await;
    tollgate.wait_for_log("job delivery is paused because the upstream is unreachable").await;
    assert_eq!(list_job_ids(&tollgate, "queued").await, ids);

    let upstream = Upstream::listen(port.address(), |request| async move {
        if request.index < 4 { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::OK }
    });
    wait_for_job_state(&tollgate, &ids[1], "done").await;
    assert_eq!(get_received_orders(&upstream), [0, 0, 0, 0, 0, 1]);
    assert_eq!(show_job(&tollgate, &ids[0]).await["attempts"], 1);
    let requests = upstream.get_requests();
    assert!(
        requests[4].received_at - requests[3].received_at >= Duration::from_millis(1500),
        "the pause doubles each time"
    );
}

async fn write_that_timed_out_is_unknown_and_not_retried(store: Store) {
    let ((upstream, _release_handle), receiver) =
        (start_blocking_upstream(|request| request.index == 0, |_| "ok"), Upstream::start());
    let config = Config::with_queue(&upstream.url(), "true")
        .upstream("timeout = \"2s\"\nretry = { attempts = 5 }")
        .tables(&build_alerts_table(&receiver));
    let tollgate = Tollgate::start_on(&store, &config).await;
    let ids = submit_orders(&tollgate, 0..2).await;
    wait_for_job_state(&tollgate, &ids[1], "done").await;

    assert_eq!(get_job(&tollgate, &ids[0]).await, json!({ "id": ids[0], "state": "unknown" }));
    assert_eq!(get_received_orders(&upstream), [0, 1]);
    wait_for_alert(&receiver, &ids[0], "unknown").await;
}

async fn redeliver_repeats_write_with_same_idempotency_key(store: Store) {
    let (upstream, _release_handle) = start_blocking_upstream(|request| request.index == 0, |_| "ok");
    let config = Config::with_queue(&upstream.url(), "{ redeliver = true }").upstream("timeout = \"2s\"");
    let tollgate = Tollgate::start_on(&store, &config).await;
    let ids = submit_orders(&tollgate, 0..2).await;
    wait_for_job_state(&tollgate, &ids[1], "done").await;

    assert_eq!(get_received_orders(&upstream), [0, 0, 1]);
    assert!(upstream.get_requests()[..2].iter().all(|request| request.header("idempotency-key") == Some(&ids[0])));
    assert_eq!(get_job(&tollgate, &ids[0]).await["state"], "done");
}

#[tokio::test]
async fn outage_slows_queue_instead_of_using_up_backlog() {
    let upstream = start_status_upstream(|index, _| if index < 4 { 503 } else { 200 });
    let tollgate = Tollgate::start(&Config::with_queue(&upstream.url(), "true")).await;
    let ids = submit_orders(&tollgate, 0..6).await;
    wait_for_job_state(&tollgate, &ids[5], "done").await;

    assert_eq!(get_received_orders(&upstream), [0, 1, 2, 3, 4, 5]);
    assert_eq!(list_job_ids(&tollgate, "unknown").await, ids[..4]);
    let requests = upstream.get_requests();
    assert!(requests[4].received_at - requests[0].received_at >= Duration::from_secs(3));
}

#[tokio::test]
async fn plain_upstream_retry_after_delays_job() {
    let upstream = Upstream::with_handler(|request| async move {
        (if request.index == 0 { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::OK }, [("retry-after", "2")])
    });
    let tollgate = Tollgate::start(&Config::with_queue(&upstream.url(), "true")).await;
    wait_for_job_state(&tollgate, &submit_job(build_order(&tollgate, 0)).await, "done").await;
    let requests = upstream.get_requests();
    assert!(requests[1].received_at - requests[0].received_at >= Duration::from_secs(2));
}
