//! The order, pace and schedule of delivery, and what a change of config does to waiting jobs.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::*;
use crate::support::{
    ASH, Config, MISTY, RequestBuilderExt, Signal, Store, Tollgate, Upstream, on_both_stores, start_blocking_upstream,
    wait_until,
};

on_both_stores!(
    jobs_are_delivered_sequentially_in_order,
    concurrency_keeps_that_many_requests_in_flight,
    backlog_and_live_traffic_share_one_budget,
    each_scheduled_run_delivers_per_run_jobs,
    run_that_restart_interrupts_is_finished,
    jobs_outlive_their_route,
    done_job_expires_and_failed_one_stays,
    drain_waits_for_delivery_in_flight,
);

async fn jobs_are_delivered_sequentially_in_order(store: Store) {
    let (upstream, release_handle) = start_blocking_upstream(|request| request.index == 0, |_| "ok");
    let tollgate = Tollgate::start_on(&store, &Config::with_queue(&upstream.url(), "true")).await;
    let ids = submit_orders(&tollgate, 0..40).await;
    wait_for_job_state(&tollgate, &ids[0], "sending").await;
    assert_eq!(get_queue_depth(&tollgate, "queued").await, Some(39.0));

    release_handle.release();
    wait_for_job_state(&tollgate, &ids[39], "done").await;
    assert_eq!(get_received_orders(&upstream), Vec::from_iter(0..40));
}

async fn concurrency_keeps_that_many_requests_in_flight(store: Store) {
    let (upstream, release_handle) = start_blocking_upstream(|_| true, |_| "ok");
    let tollgate = Tollgate::start_on(&store, &Config::with_queue(&upstream.url(), "{ concurrency = 4 }")).await;
    let ids = submit_orders(&tollgate, 0..40).await;
    wait_until("four requests are in flight", async || upstream.request_count() == 4).await;
    assert_eq!(list_job_ids(&tollgate, "sending").await, ids[..4]);

    release_handle.release();
    wait_until("all are done", async || list_job_ids(&tollgate, "done").await == ids).await;
    let mut numbers = get_received_orders(&upstream);
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..40));
}

async fn backlog_and_live_traffic_share_one_budget(store: Store) {
    let upstream = Upstream::start();
    let config = Config::with_queue(&upstream.url(), "{ concurrency = 8 }").upstream(r#"limits = ["1/100ms"]"#);
    let tollgate = Tollgate::start_on(&store, &config).await;
    submit_orders_concurrently(&tollgate, 200).await;

    let reads = (0..15).map(|_| tollgate.get("/orders").key(MISTY).fetch());
    assert!(futures_util::future::join_all(reads).await.iter().all(|response| response.status == 200));

    let requests = upstream.get_requests();
    let reads: Vec<_> =
        requests.iter().filter(|request| request.method == "GET").map(|request| request.index).collect();
    let jobs_between = reads[14] - reads[0] - 14;
    assert!((5..=28).contains(&jobs_between), "the reads came at {reads:?}");
    let span = requests[reads[14]].received_at - requests[0].received_at;
    assert!(span >= Duration::from_millis(80) * reads[14] as u32, "{} requests in {span:?}", reads[14]);
}

async fn submit_orders_concurrently(tollgate: &Tollgate, count: u64) {
    stream::iter(0..count)
        .for_each_concurrent(32, async |number| drop(submit_job(build_order(tollgate, number)).await))
        .await;
}

async fn each_scheduled_run_delivers_per_run_jobs(store: Store) {
    let runs = Arc::new(parking_lot::Mutex::new(Vec::new()));
    let recorded_runs = runs.clone();
    let get_current_run = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() / 2;
    let upstream = Upstream::with_handler(move |_| {
        recorded_runs.lock().push(get_current_run());
        async { "ok" }
    });
    let config = Config::with_queue(&upstream.url(), r#"{ every = "2s", per_run = 2 }"#);
    let tollgate = Tollgate::start_on(&store, &config).await;
    let before = get_current_run();
    let ids = submit_orders(&tollgate, 0..5).await;
    wait_for_job_state(&tollgate, &ids[4], "done").await;

    assert_eq!(get_received_orders(&upstream), [0, 1, 2, 3, 4]);
    // A scheduling delay can only make a job later than its scheduled run.
    let runs = runs.lock();
    assert!(runs.iter().zip([1, 1, 2, 2, 3]).all(|(run, earliest)| *run >= before + earliest), "{before}: {runs:?}");
}

async fn run_that_restart_interrupts_is_finished(store: Store) {
    let upstream = Upstream::start();
    let mut tollgate = Tollgate::start_on(&store, &Config::with_queue(&upstream.url(), PAUSED_QUEUE)).await;
    let due = submit_job(build_order(&tollgate, 1)).await;
    tollgate.stop().await.expect_success();

    // Runs are counted from the epoch, so this schedule has its hundredth now, and the next in months.
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis();
    let every = now() / 100 + 2;
    wait_until("the run has begun", async || now() > (every + 1) * 100).await;
    tollgate.write_config(&Config::with_queue(&upstream.url(), &format!(r#"{{ every = "{every}ms" }}"#)));
    tollgate.restart().await;
    let later = submit_job(build_order(&tollgate, 2)).await;
    wait_for_job_state(&tollgate, &due, "done").await;
    assert_eq!(list_job_ids(&tollgate, "queued").await, [later]);
}

async fn jobs_outlive_their_route(store: Store) {
    let upstream = Upstream::start();
    let mut tollgate = Tollgate::start_on(&store, &Config::with_queue(&upstream.url(), PAUSED_QUEUE)).await;
    let ids = submit_orders(&tollgate, 0..3).await;

    tollgate.write_config(&Config::with_keys(&upstream.url()).rename_upstream("other"));
    tollgate.wait_for_log("job delivery is paused because the upstream is not in the config").await;
    assert_eq!(list_job_ids(&tollgate, "queued").await, ids);

    tollgate.write_config(&Config::with_keys(&upstream.url()));
    tollgate.restart().await;
    wait_for_job_state(&tollgate, &ids[2], "done").await;
    assert_eq!(get_received_orders(&upstream), [0, 1, 2]);
}

async fn done_job_expires_and_failed_one_stays(store: Store) {
    let upstream = start_status_upstream(|_, number| if number == 0 { 400 } else { 200 });
    let tollgate = Tollgate::start_on(&store, &Config::with_queue(&upstream.url(), r#"{ keep = "1s" }"#)).await;
    let ids = submit_orders(&tollgate, 0..2).await;
    let location = format!("/_tollgate/jobs/{}", ids[1]);
    wait_until("the entry expires", async || tollgate.get(&location).key(ASH).fetch().await.status == 404).await;
    assert_eq!(get_received_orders(&upstream), [0, 1]);
    assert_eq!(get_job(&tollgate, &ids[0]).await["state"], "failed");
}

async fn drain_waits_for_delivery_in_flight(store: Store) {
    let (upstream, release_handle) = start_blocking_upstream(|request| request.index == 0, |_| "ok");
    let mut tollgate = Tollgate::start_on(&store, &Config::with_queue(&upstream.url(), "true")).await;
    let ids = submit_orders(&tollgate, 0..2).await;
    wait_until("the first arrives", async || upstream.request_count() == 1).await;

    tollgate.signal(Signal::SIGTERM);
    tollgate.wait_for_log("draining").await;
    release_handle.release();
    tollgate.process.wait_for_exit().await.expect_success();
    assert_eq!(show_job(&tollgate, &ids[0]).await["state"], "done");

    tollgate.restart().await;
    wait_for_job_state(&tollgate, &ids[1], "done").await;
    assert_eq!(get_received_orders(&upstream), [0, 1]);
}

#[tokio::test]
async fn jobs_follow_their_route_to_renamed_upstream_and_its_settings() {
    let upstream = Upstream::start();
    let mut tollgate = Tollgate::start(&Config::with_queue(&upstream.url(), PAUSED_QUEUE)).await;
    let id = submit_job(build_order(&tollgate, 1)).await;
    let renamed = Config::with_queue(&upstream.url(), "true").upstream("third_party = true").rename_upstream("shop");
    tollgate.write_config(&renamed);
    wait_for_job_state(&tollgate, &id, "done").await;
    assert_eq!(
        (upstream.last_request().header("x-tollgate-key-id"), upstream.last_request().header("x-forwarded-for")),
        (None, None)
    );
}

#[tokio::test]
async fn job_that_waits_for_budget_applies_reload() {
    let upstream = Upstream::start();
    let settings = |rate, token| format!("limits = [\"{rate}\"]\nheaders = {{ X-Token = \"{token}\" }}");
    let config = Config::with_queue(&upstream.url(), "true").upstream(&settings("1/50s", "old"));
    let mut tollgate = Tollgate::start(&config).await;
    let ids = submit_orders(&tollgate, 0..2).await;
    wait_for_job_state(&tollgate, &ids[0], "done").await;

    tollgate.write_config(&Config::with_queue(&upstream.url(), "true").upstream(&settings("9/50s", "new")));
    wait_for_job_state(&tollgate, &ids[1], "done").await;
    assert_eq!(upstream.last_request().header("x-token"), Some("new"));
}

#[tokio::test]
async fn job_dropped_while_waiting_is_not_sent_instead_of_its_successor() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::with_queue(&upstream.url(), "true").upstream(r#"limits = ["1/8s"]"#)).await;
    wait_for_job_state(&tollgate, &submit_job(build_order(&tollgate, 0)).await, "done").await;
    let id = submit_job(build_order(&tollgate, 1).header("idempotency-key", "a")).await;
    tollgate.run_cli(&["jobs", "drop", &id]).await.expect_success();

    wait_for_job_state(&tollgate, &submit_job(build_order(&tollgate, 2).header("idempotency-key", "a")).await, "done")
        .await;
    assert_eq!(get_received_orders(&upstream), [0, 2]);
}
