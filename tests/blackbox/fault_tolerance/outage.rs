//! What `on_failure` does, and the bounds on what an outage admits.

use std::slice::from_ref;
use std::time::{Duration, Instant};

use axum::http::StatusCode;

use super::outage_scenario::{LoadGenerator, assert_airtable_rate, build_airtable_tables};
use super::redis_proxy::RedisProxy;
use super::{count_admitted, is_store_up, wait_for_store};
use crate::pacing::grants::{
    assert_max_rate, assert_within_reservations, build_logging_environment, collect_grants, start_logging_instances,
};
use crate::support::{
    Config, Redis, RequestBuilderExt, Store, TestEnvironment, Tollgate, Upstream, build_secret, create_key,
    mock_airtable, on_both_stores, start_blocking_upstream, start_instances, start_instances_in,
    start_unlimited_airtable, wait_until, wait_until_with_timeout,
};

#[tokio::test]
async fn instance_starts_without_redis_and_joins_it_later() {
    let (mut redis, upstream) = (Redis::start().await, Upstream::start());
    let config = Config::with_keys(&upstream.url()).plan("limits = [\"5/hour\"]").redis_url(&redis.url());
    let stored = &create_key(&TestEnvironment::new(&config), "stored").await;
    redis.command::<()>(&["SAVE"]).await;
    redis.kill();

    let tollgate = TestEnvironment::new(&config).start().await;
    assert!(!is_store_up(&tollgate).await);
    assert_eq!(count_admitted(from_ref(&tollgate), "ash", 8).await, 5);
    let unknown = tollgate.get("/").key(stored).fetch().await;
    assert!(unknown.status == 503 && unknown.numeric_header("retry-after") >= 1, "{unknown:?}");

    redis.restart().await;
    wait_until_with_timeout(Duration::from_secs(5), "the store is up", async || is_store_up(&tollgate).await).await;
    wait_until("the stored key works", async || tollgate.get_statuses("/", stored, 1).await == [200]).await;
    assert_eq!(count_admitted(&[TestEnvironment::new(&config).start().await], "ash", 2).await, 0);
    assert_eq!(tollgate.read_logs().matches("the store is down").count(), 1);
}

#[tokio::test]
async fn suspended_redis_times_out_once_and_later_requests_do_not_wait_for_it() {
    let (mut redis, upstream) = (Redis::start().await, Upstream::start());
    let config = Config::with_keys(&upstream.url())
        .plan("limits = [\"100/hour\"]")
        .tables(&format!("[redis]\nurl = \"{}\"\n", redis.url()));
    let instances = start_instances(&config, 1).await;
    let count_batches =
        async || instances[0].scrape_metrics().await.count("tollgate_store_duration_seconds_count", &[]);
    wait_for_store(&instances, true).await;
    assert_eq!(count_admitted(&instances, "ash", 1).await, 1);
    redis.suspend();
    assert_eq!(count_admitted(&instances, "ash", 1).await, 1);
    wait_for_store(&instances, false).await;
    let batch_count = count_batches().await;
    assert!((1..=2).contains(&batch_count), "{batch_count}");
    assert_eq!(count_admitted(&instances, "ash", 5).await, 5);
    assert_eq!(count_batches().await, batch_count);
}

#[tokio::test]
async fn request_that_misses_its_reservation_is_not_blocked_by_its_own_concurrency_permit() {
    let (redis, upstream) = (Redis::start().await, Upstream::start());
    let proxy = RedisProxy::start(&redis);
    let config = Config::public(&upstream.url())
        .upstream("limits = ['10000/second']\nconcurrency = 1\nmax_wait = '0s'")
        .tables(&format!("[redis]\nurl = '{}'\ntimeout = '5s'", proxy.url()));
    let instances = start_instances(&config, 1).await;
    proxy.set_delay(60);
    assert_eq!(instances[0].get("/").fetch().await.status, 200);
}

#[tokio::test]
async fn redis_slower_than_timeout_is_one_outage_and_counts_each_request_once() {
    let (redis, upstream) = (Redis::start().await, Upstream::start());
    let proxy = RedisProxy::start(&redis);
    let config = Config::with_keys(&upstream.url())
        .plan("limits = [\"20/hour\"]")
        .tables(&format!("[redis]\nurl = \"{}\"\n", proxy.url()));
    let instances = start_instances(&config, 1).await;
    proxy.set_delay(350);
    assert_eq!((count_admitted(&instances, "brock", 1).await, count_admitted(&instances, "ash", 5).await), (1, 5));
    let recoveries = instances[0].read_logs().matches("the store is back").count();
    proxy.wait_for_clock_read().await;
    assert_eq!(instances[0].read_logs().matches("the store is back").count(), recoveries);
    proxy.set_delay(0);
    wait_for_store(&instances, true).await;
    assert_eq!(count_admitted(&instances, "ash", 20).await, 15);
}

#[tokio::test]
async fn deny_returns_503_until_redis_is_back() {
    let (mut redis, upstream) = (Redis::start().await, Upstream::start());
    let config = Config::with_keys(&upstream.url())
        .plan("limits = [\"5/hour\"]")
        .redis_url(&redis.url())
        .redis("on_failure = \"deny\"");
    let instances = start_instances(&config, 1).await;
    redis.kill();
    let rejection = instances[0].get("/").key(&build_secret("ash")).fetch().await;
    assert!(rejection.status == 503 && rejection.numeric_header("retry-after") >= 1, "{rejection:?}");
    assert_eq!(rejection.header("content-type"), Some("application/problem+json"));
    assert!(instances[0].is_ready().await && upstream.request_count() == 0);
    redis.restart().await;
    wait_for_store(&instances, true).await;
    assert_eq!(count_admitted(&instances, "ash", 8).await, 5);
}

#[tokio::test]
async fn allow_admits_every_client_and_counts_them_afterwards() {
    let (mut redis, upstream) = (Redis::start().await, Upstream::start());
    let config = Config::with_keys(&upstream.url())
        .plan("limits = [\"5/hour\"]")
        .redis_url(&redis.url())
        .redis("on_failure = \"allow\"");
    let instances = start_instances(&config, 1).await;
    redis.kill();
    assert_eq!((count_admitted(&instances, "ash", 12).await, count_admitted(&instances, "brock", 2).await), (12, 2));
    redis.restart().await;
    wait_for_store(&instances, true).await;
    assert_eq!((count_admitted(&instances, "ash", 2).await, count_admitted(&instances, "brock", 6).await), (0, 3));
}

#[tokio::test]
async fn allow_still_keeps_upstream_pause() {
    let upstream = Upstream::with_handler(|_| async { (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "600")]) });
    let mut redis = Redis::start().await;
    let config = Config::with_keys(&upstream.url()).upstream("limits = ['100/minute']").redis_url(&redis.url());
    let instances = start_instances(&config.redis("on_failure = 'allow'"), 1).await;
    redis.kill();
    assert_eq!(count_admitted(&instances, "ash", 3).await, 0);
    assert_eq!(upstream.request_count(), 1);
}

#[tokio::test]
async fn instance_that_never_saw_client_admits_one_share_and_no_more() {
    let (mut redis, upstream) = (Redis::start().await, Upstream::start());
    let config = Config::with_keys(&upstream.url()).plan("limits = [\"10/hour\"]").redis_url(&redis.url());
    let instances = start_instances(&config, 3).await;
    assert_eq!(count_admitted(&instances[..1], "ash", 10).await, 10);
    redis.kill();
    for (tollgate, share) in instances.iter().zip([0, 4, 4]) {
        assert_eq!(count_admitted(from_ref(tollgate), "ash", 10).await, share);
    }
}

#[tokio::test]
async fn bucket_refills_no_faster_during_outage() {
    let (mut redis, upstream) = (Redis::start().await, Upstream::start());
    let plan = "limits = [{ rate = \"10/second\", burst = 30 }]";
    let instances = start_instances(&Config::with_keys(&upstream.url()).plan(plan).redis_url(&redis.url()), 1).await;
    let start = Instant::now();
    let mut total = count_admitted(&instances, "ash", 30).await;
    redis.kill();
    while total < 45 {
        total += count_admitted(&instances, "ash", 1).await;
        assert!(total as f64 <= 30.0 + 10.0 * start.elapsed().as_secs_f64(), "{total} in {:?}", start.elapsed());
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[tokio::test]
async fn concurrency_permit_taken_before_outage_is_free_once_its_request_ends() {
    let (upstream, release_handle) = start_blocking_upstream(|_| true, |_| ());
    let redis = Redis::start().await;
    let config = Config::with_keys(&upstream.url()).plan("concurrency = 1").redis_url(&redis.url());
    let instances = start_instances(&config, 1).await;
    let blocked_request = tokio::spawn(instances[0].get("/").key(&build_secret("ash")).fetch());
    wait_until("the request arrives", async || upstream.request_count() == 1).await;
    redis.command::<()>(&["CONFIG", "SET", "maxmemory", "1"]).await;
    wait_for_store(&instances, false).await;
    assert_eq!(count_admitted(&instances, "ash", 1).await, 0);

    release_handle.release();
    assert_eq!(blocked_request.await.unwrap().status, 200);
    let is_free = async || count_admitted(&instances, "ash", 1).await == 1;
    wait_until_with_timeout(Duration::from_secs(2), "the concurrency permit is free on this instance", is_free).await;
    redis.command::<()>(&["CONFIG", "SET", "maxmemory", "0"]).await;
    wait_for_store(&instances, true).await;
    wait_until_with_timeout(Duration::from_secs(2), "the concurrency permit is free in Redis", is_free).await;
}

#[tokio::test]
async fn partitioned_instance_does_not_exceed_airtable_rate() {
    let (redis, upstream, airtable) = (Redis::start().await, Upstream::start(), start_unlimited_airtable());
    let proxy = RedisProxy::start(&redis);
    let config = Config::with_keys(&upstream.url()).tables(&build_airtable_tables(&airtable));
    let build_environment =
        |url: String| build_logging_environment(&config.clone().redis_url(&url).redis("timeout = '1s'"));
    let (instances, mut load) =
        (start_instances_in([redis.url(), proxy.url()].map(build_environment)).await, LoadGenerator::default());
    for (index, tollgate) in instances.iter().enumerate() {
        load.add(
            tollgate.url(&format!("/v0/{}/Pokemon?pageSize={}", mock_airtable::BASE, index + 1)),
            "ash",
            Duration::MAX,
        );
    }
    for is_up in [true, false, true] {
        proxy.set_partitioned(!is_up);
        wait_for_store(&instances[1..], is_up).await;
        let count_requests = || airtable.get_requests().iter().filter(|request| request.query == "pageSize=2").count();
        let expected = count_requests() + 4;
        wait_until("the second instance reaches Airtable", async || count_requests() >= expected).await;
    }
    load.finish().await;
    assert_airtable_rate(&instances, &airtable).await;
}

#[tokio::test]
async fn instances_that_outnumber_budget_alternate_during_outage() {
    let (mut redis, upstream) = (Redis::start().await, Upstream::start());
    let config = Config::with_keys(&upstream.url()).upstream("limits = ['1/500ms']");
    let instances = start_logging_instances(&config.redis_url(&redis.url()), 3).await;
    redis.kill();
    wait_for_store(&instances, false).await;
    let requests = instances.iter().map(|tollgate| count_admitted(from_ref(tollgate), "ash", 1));
    assert_eq!(futures_util::future::join_all(requests).await, [1, 1, 1]);
    let grants = collect_grants(&instances, "api", upstream.request_count()).await;
    assert_max_rate(&grants, 1, Duration::from_millis(250));
}

#[tokio::test]
async fn request_is_sent_within_its_reservation_however_slow_redis_is() {
    let (redis, upstream) = (Redis::start().await, Upstream::start());
    let proxy = RedisProxy::start(&redis);
    let config = Config::quiet(&upstream.url()).upstream("limits = ['5/second']").redis_url(&proxy.url());
    let instances = start_logging_instances(&config.redis("timeout = '10s'"), 1).await;
    // Above the 2 s by which a request reserves ahead on a fast store.
    proxy.set_delay(2100);
    assert_eq!(count_admitted(&instances, "ash", 1).await, 1);
    let grants = collect_grants(&instances, "api", upstream.request_count()).await;
    assert_within_reservations(&grants, Duration::from_millis(40));
}

#[tokio::test]
async fn job_whose_commit_outlasts_its_reservation_is_not_starved_by_other_requests() {
    let (redis, upstream) = (Redis::start_with(&["--appendonly", "yes"]).await, Upstream::start());
    let proxy = RedisProxy::start(&redis);
    let config = Config::with_queue(&upstream.url(), "true").tables("[[routes]]\npath = '/'");
    let instances = start_instances(&config.upstream("limits = ['1/3s']").redis_url(&proxy.url()), 1).await;
    // A commit then takes longer than the 120 ms for which a permit is valid.
    proxy.set_delay(150);
    let send_request = || tokio::spawn(instances[0].get("/").key(&build_secret("misty")).send());
    let _competing_requests: Vec<_> = (0..20).map(|_| send_request()).collect();
    assert_eq!(instances[0].post("/orders").key(&build_secret("ash")).body("{}").fetch().await.status, 202);
    let is_delivered = async || upstream.get_requests().iter().any(|request| request.target == "/orders");
    wait_until_with_timeout(Duration::from_secs(60), "the job is delivered", is_delivered).await;
    assert!(upstream.request_count() < 12, "the job must not wait for all competing requests");
}

#[tokio::test]
async fn catching_up_after_fail_open_outage_is_bounded_by_limit() {
    let (mut redis, upstream) = (Redis::start().await, Upstream::start());
    let plan = "limits = [\"10/hour\", { rate = \"10/minute\", burst = 10 }]";
    let config = Config::with_keys(&upstream.url()).plan(plan).redis_url(&redis.url()).redis("on_failure = \"allow\"");
    let instances = start_instances(&config, 1).await;
    redis.kill();
    assert_eq!(count_admitted(&instances, "ash", 500).await, 500);
    redis.restart().await;
    wait_for_store(&instances, true).await;

    let counter_key = redis.command::<Vec<String>>(&["KEYS", "*:count:*"]).await.remove(0);
    assert!(redis.command::<usize>(&["STRLEN", &counter_key]).await < 1024);
    let response = instances[0].get("/").key(&build_secret("ash")).fetch().await;
    assert!(response.status == 429 && (3500..=3600).contains(&response.numeric_header("retry-after")), "{response:?}");
}

#[tokio::test]
async fn request_that_timed_out_is_counted_once_and_leaks_no_concurrency_permit() {
    let (mut redis, upstream) = (Redis::start().await, Upstream::start());
    let config = Config::with_keys(&upstream.url()).plan("limits = [\"10/hour\"]\nconcurrency = 1");
    let config = config.tables("[server]\nthreads = 1").redis_url(&redis.url()).redis("timeout = '1s'");
    let instances = start_instances(&config, 1).await;
    assert_eq!(count_admitted(&instances, "brock", 1).await, 1);
    redis.suspend();
    assert_eq!(count_admitted(&instances, "ash", 1).await, 1);
    redis.resume();
    wait_for_store(&instances, true).await;
    assert_eq!(count_admitted(&instances, "ash", 12).await, 9);
}

#[tokio::test]
async fn addresses_beyond_resource_limit_are_still_limited_during_outage() {
    let (mut redis, upstream) = (Redis::start().await, Upstream::start());
    let sections = "[server]\ntrusted_proxies = [\"127.0.0.1\"]\n[caps]\naddresses = 4\n\
                    [[routes]]\npath = \"/\"\nlimits = [{ rate = \"2/hour\", by = \"ip\" }]\n";
    let config = Config::with_keys(&upstream.url()).tables(sections).redis_url(&redis.url());
    let instances = start_instances(&config, 1).await;
    redis.kill();
    for index in 0..12 {
        for expected in [200, 200, 429] {
            let request =
                instances[0].get("/").key(&build_secret("ash")).header("x-forwarded-for", format!("10.0.0.{index}"));
            assert_eq!(request.fetch().await.status, expected, "address {index}");
        }
    }
}

async fn rejected_requests_do_not_fill_table_of_header_values(store: Store) {
    let upstream = Upstream::start();
    let sections =
        "[caps]\naddresses = 4\n[[routes]]\npath = \"/\"\nlimits = [{ rate = \"1/hour\", by = \"header:x-user\" }]\n";
    let config = Config::with_keys(&upstream.url()).plan("limits = [\"2/hour\"]").tables(sections);
    let tollgate = Tollgate::start_on(&store, &config).await;
    let send_as = async |key: &str, user: usize| {
        tollgate.get("/").key(&build_secret(key)).header("x-user", user).fetch().await.status
    };
    for user in 0..20 {
        assert_eq!(send_as("ash", user).await, if user < 2 { 200 } else { 429 });
    }
    assert_eq!(send_as("brock", 19).await, 200);
    // The last counter state for this value must have been cached, or an outage would reset its limit.
    drop(store);
    assert_eq!(send_as("brock", 19).await, 429);
}

on_both_stores!(rejected_requests_do_not_fill_table_of_header_values);

#[tokio::test]
async fn key_with_too_many_limits_is_config_error() {
    let limits: Vec<_> = (61..78).map(|seconds| format!("\"9/{seconds}s\"")).collect();
    let config = Config::with_keys(&Upstream::start().url()).key("gary", &format!("limits = [{}]", limits.join(", ")));
    assert!(TestEnvironment::new(&config).run_cli(&["check"]).await.expect_failure().contains("at most 16 `limits`"));
}
