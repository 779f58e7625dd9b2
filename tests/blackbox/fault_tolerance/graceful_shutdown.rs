//! SIGTERM and SIGINT.

use std::slice::from_ref;
use std::time::{Duration, Instant};

use super::{count_admitted, wait_for_store};
use crate::support::{
    Config, Redis, RequestBuilderExt, Signal, Store, Tollgate, Upstream, build_secret, on_both_stores,
    start_blocking_upstream, start_instances, wait_until, wait_until_with_timeout,
};

/// Far below the 21 s of a drain that waits for something.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

async fn assert_exits_within(tollgate: &mut Tollgate, timeout: Duration) {
    wait_until_with_timeout(timeout, "tollgate exits", async || !tollgate.process.is_running()).await;
    tollgate.process.wait_for_exit().await.expect_success();
}

async fn idle_instance_exits_immediately_with_its_counts_saved(store: Store) {
    let upstream = Upstream::start();
    let config = Config::with_keys(&upstream.url()).plan("limits = [\"5/hour\"]");
    let mut tollgate = Tollgate::start_on(&store, &config).await;
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        // This also leaves an idle connection open.
        assert_eq!(count_admitted(from_ref(&tollgate), "ash", 2).await, 2);
        tollgate.signal(signal);
        assert_exits_within(&mut tollgate, EXIT_TIMEOUT).await;
        tollgate.restart().await;
    }
    assert_eq!(count_admitted(from_ref(&tollgate), "ash", 3).await, 1);
}

async fn drain_finishes_requests_in_flight_and_rejects_waiters(store: Store) {
    let (upstream, release_handle) = start_blocking_upstream(|request| request.target == "/held", |_| "whole");
    let plan = "limits = [\"1/minute\"]\nmax_wait = \"2m\"";
    let mut tollgate = Tollgate::start_on(&store, &Config::with_keys(&upstream.url()).plan(plan)).await;
    let in_flight = tokio::spawn(tollgate.get("/held").key(&build_secret("ash")).fetch());
    wait_until("the request arrives", async || upstream.request_count() == 1).await;
    let waiter = tokio::spawn(tollgate.get("/").key(&build_secret("ash")).fetch());
    wait_until("the second request is waiting", async || {
        tollgate.scrape_metrics().await.count("tollgate_waiters", &[]) == 1
    })
    .await;

    tollgate.signal(Signal::SIGTERM);
    let rejection = waiter.await.unwrap();
    assert!(rejection.status == 429 && rejection.numeric_header("retry-after") >= 1, "{rejection:?}");
    assert!(!tollgate.is_ready().await);
    release_handle.release();
    let response = in_flight.await.unwrap();
    assert_eq!((response.status, response.text().as_str()), (200, "whole"));
    assert_exits_within(&mut tollgate, EXIT_TIMEOUT).await;
}

on_both_stores!(
    idle_instance_exits_immediately_with_its_counts_saved,
    drain_finishes_requests_in_flight_and_rejects_waiters
);

#[tokio::test]
async fn during_drain_delay_instance_is_unready_and_still_serves() {
    let upstream = Upstream::start();
    let config = Config::with_keys(&upstream.url()).tables("[server]\ndrain_delay = \"3s\"");
    let mut tollgate = Tollgate::start(&config).await;
    let signalled_at = Instant::now();
    tollgate.signal(Signal::SIGTERM);
    wait_until("it is unready", async || !tollgate.is_ready().await).await;
    assert_eq!(count_admitted(from_ref(&tollgate), "ash", 1).await, 1);
    assert_eq!(tollgate.get("/").key(&build_secret("ash")).fetch().await.status, 200);
    assert_exits_within(&mut tollgate, Duration::from_secs(3) + EXIT_TIMEOUT).await;
    assert!(signalled_at.elapsed() >= Duration::from_secs(3));
}

#[tokio::test]
async fn request_that_never_ends_and_suspended_redis_delay_exit_by_under_25_seconds() {
    let ((upstream, _release_handle), mut redis) =
        (start_blocking_upstream(|request| request.target == "/held", |_| "whole"), Redis::start().await);
    let config = Config::with_keys(&upstream.url()).plan("limits = [\"5/hour\"]").redis_url(&redis.url());
    let mut instances = start_instances(&config, 1).await;
    let aborted_request = tokio::spawn(instances[0].get("/held").key(&build_secret("ash")).send());
    wait_until("the request arrives", async || upstream.request_count() == 1).await;
    redis.suspend();
    assert_eq!(count_admitted(&instances, "brock", 1).await, 1);
    instances[0].signal(Signal::SIGTERM);
    assert_exits_within(&mut instances[0], Duration::from_secs(25)).await;
    assert!(aborted_request.await.unwrap().is_err());
}

#[tokio::test]
async fn second_interrupt_ends_drain() {
    let (upstream, _release_handle) = start_blocking_upstream(|request| request.target == "/held", |_| "whole");
    let mut tollgate = Tollgate::start(&Config::with_keys(&upstream.url())).await;
    tokio::spawn(tollgate.get("/held").key(&build_secret("ash")).send());
    wait_until("the request arrives", async || upstream.request_count() == 1).await;
    tollgate.signal(Signal::SIGINT);
    tollgate.wait_for_log("draining").await;
    tollgate.signal(Signal::SIGINT);
    assert_exits_within(&mut tollgate, EXIT_TIMEOUT).await;
}

#[tokio::test]
async fn stopped_instance_releases_its_share() {
    let (mut redis, upstream) = (Redis::start().await, Upstream::start());
    let config = Config::with_keys(&upstream.url()).plan("limits = [\"10/hour\"]").redis_url(&redis.url());
    let mut instances = start_instances(&config, 2).await;
    instances.pop().unwrap().stop().await.expect_success();
    wait_until("one instance remains", async || {
        instances[0].scrape_metrics().await.count("tollgate_instances", &[]) == 1
    })
    .await;
    redis.kill();
    wait_for_store(&instances, false).await;
    assert_eq!(count_admitted(&instances, "ash", 12).await, 10);
}
