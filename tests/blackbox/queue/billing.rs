//! A job whose insert timed out is billed exactly once if Redis stored it, and otherwise not at all.

use super::*;
use crate::support::{Config, Redis, RequestBuilderExt, Signal, Tollgate, Upstream, wait_until};

/// With `allow_volatile_jobs` and a key without limits, a submission sends only one Redis command, the insert.
async fn start_with_one_job(redis: &Redis, upstream: &Upstream) -> Tollgate {
    let config = Config::with_queue(&upstream.url(), PAUSED_QUEUE).route("cost = 3");
    let tollgate = Tollgate::start(&config.redis_url(&redis.url()).redis("allow_volatile_jobs = true")).await;
    submit_job(build_order(&tollgate, 0)).await;
    tollgate
}

async fn assert_billed_job_count(tollgate: &Tollgate, expected_count: usize) {
    assert_eq!(list_job_ids(tollgate, "queued").await.len(), expected_count);
    let rows = tollgate.run_cli(&["usage", "--json"]).await.json();
    let sum_column =
        |name| rows.as_array().unwrap().iter().map(|row| row[name].as_u64().unwrap()).sum::<u64>() as usize;
    assert_eq!((sum_column("allowed"), sum_column("cost")), (expected_count, 3 * expected_count));
}

#[tokio::test]
async fn job_stored_after_its_503_is_billed_once() {
    let (mut redis, upstream) = (Redis::start().await, Upstream::start());
    let mut tollgate = start_with_one_job(&redis, &upstream).await;
    redis.suspend();
    assert_eq!(build_order(&tollgate, 1).header("idempotency-key", "a").fetch().await.status, 503);
    redis.resume();
    wait_until("Redis executes the insert", async || list_job_ids(&tollgate, "queued").await.len() == 2).await;
    let is_accepted = async || build_order(&tollgate, 1).header("idempotency-key", "a").fetch().await.status == 202;
    wait_until("the repetition is accepted", is_accepted).await;
    tollgate.stop().await.expect_success();
    assert_billed_job_count(&tollgate, 2).await;
}

#[tokio::test]
async fn job_that_redis_rejected_is_not_billed() {
    let (redis, upstream) = (Redis::start().await, Upstream::start());
    let mut tollgate = start_with_one_job(&redis, &upstream).await;
    redis.command::<()>(&["CONFIG", "SET", "maxmemory", "1"]).await;
    assert_eq!(build_order(&tollgate, 1).fetch().await.status, 503);
    redis.command::<()>(&["CONFIG", "SET", "maxmemory", "0"]).await;
    tollgate.stop().await.expect_success();
    assert_billed_job_count(&tollgate, 1).await;
}

#[tokio::test]
async fn job_that_is_unconfirmed_at_shutdown_is_billed() {
    let (mut redis, upstream) = (Redis::start().await, Upstream::start());
    let mut tollgate = start_with_one_job(&redis, &upstream).await;
    redis.suspend();
    assert_eq!(build_order(&tollgate, 1).fetch().await.status, 503);
    tollgate.signal(Signal::SIGTERM);
    tollgate.wait_for_log("recorded usage for a job that the store has not confirmed").await;
}
