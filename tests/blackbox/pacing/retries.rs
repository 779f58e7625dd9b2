//! Pauses after a 429, and which requests are retried.

use std::sync::Arc;
use std::time::SystemTime;

use axum::http::StatusCode;
use axum::response::IntoResponse;
use parking_lot::Mutex;
use reqwest::Method;

use super::*;
use crate::support::{
    ASH, Config, MISTY, Port, RawConnection, RawUpstream, RequestBuilderExt, Store, TestEnvironment, Tollgate,
    Upstream, on_both_stores, start_instance_pair, wait_until,
};

const FAST_RETRIES: &str = "retry = { attempts = 3, delay = '10ms' }";
const THROTTLED_HEAD: &str =
    "HTTP/1.1 429 Too Many Requests\r\nRetry-After: 0\r\nConnection: close\r\nContent-Length: 2\r\n\r\n";

on_both_stores!(large_post_that_waits_and_is_retried_after_429_arrives_intact);

async fn large_post_that_waits_and_is_retried_after_429_arrives_intact(store: Store) {
    let upstream = start_throttling_upstream(1, "1".into());
    let config = Config::quiet(&upstream.url()).upstream("limits = ['1/500ms']").plan("limits = ['9/hour']");
    let tollgate = Tollgate::start_on(&store, &config).await;
    tollgate.get("/").key(ASH).fetch().await;
    let body: Vec<u8> = (0..5_u32 << 18).flat_map(u32::to_le_bytes).collect();
    let response = tollgate.post("/").key(ASH).body(body.clone()).fetch().await;
    assert_eq!((response.status, response.numeric_header("x-ratelimit-remaining")), (200, 7));
    let requests = upstream.get_requests();
    assert!(requests.len() == 3 && requests[1].body == body && requests[2].body == body);
    assert!(requests[2].received_at - requests[1].received_at >= Duration::from_secs(1));
    let metrics = tollgate.scrape_metrics().await;
    assert_eq!(metrics.count("tollgate_upstream_retries_total", &[("upstream", "api")]), 1);
    assert_eq!(metrics.count("tollgate_upstream_pauses_total", &[("upstream", "api")]), 1);
}

#[tokio::test]
async fn managed_429_pauses_every_instance_for_its_capped_retry_after() {
    let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(900));
    for (retry_after, pause) in [("600".to_owned(), 500..=600), (date, 700..=900), ("99999999".to_owned(), 3500..=3600)]
    {
        let (upstream, store) = (start_throttling_upstream(0, retry_after), Store::redis().await);
        let config = Config::quiet(&upstream.url()).upstream(FAST_RETRIES);
        let [first_instance, second_instance] = start_instance_pair(&store, &config).await;
        let first = first_instance.get("/").key(ASH).fetch().await;
        assert_eq!((first.status, first.text().as_str()), (429, "slow down"));
        let second = second_instance.get("/").key(MISTY).fetch().await;
        assert!(second.status == 429 && pause.contains(&second.numeric_header("retry-after")), "{second:?}");
        assert_eq!(upstream.request_count(), 1);
    }
}

#[tokio::test]
async fn unmanaged_429_passes_through_and_pauses_nobody() {
    for settings in ["", "concurrency = 5"] {
        let upstream = start_throttling_upstream(0, "600".into());
        let tollgate = Tollgate::start(&Config::quiet(&upstream.url()).upstream(settings)).await;
        let rejection = tollgate.get("/").key(ASH).fetch().await;
        assert_eq!(
            (rejection.status, rejection.numeric_header("retry-after"), rejection.text().as_str()),
            (429, 600, "slow down")
        );
        assert_eq!(tollgate.get("/").key(ASH).fetch().await.status, 200);
        assert_eq!(upstream.request_count(), 2);
    }
}

#[tokio::test]
async fn only_idempotent_requests_are_retried_after_503_and_get_last_response() {
    let upstream =
        Upstream::with_handler(|request| async move { (StatusCode::SERVICE_UNAVAILABLE, request.index.to_string()) });
    let tollgate = Tollgate::start(&Config::quiet(&upstream.url()).upstream(FAST_RETRIES)).await;
    for (method, last) in [(Method::GET, "2"), (Method::POST, "3"), (Method::PUT, "6"), (Method::PATCH, "7")] {
        let response = tollgate.request(method, "/").key(ASH).body("body").fetch().await;
        assert_eq!((response.status, response.text().as_str()), (503, last));
    }
    assert!(upstream.get_requests().iter().all(|request| request.body == "body"));
}

#[tokio::test]
async fn max_wait_bounds_retries() {
    let upstream = Upstream::with_handler(|_| async { StatusCode::BAD_GATEWAY });
    let settings = "retry = { attempts = 100, delay = '400ms' }\nmax_wait = '1s'";
    let tollgate = Tollgate::start(&Config::quiet(&upstream.url()).upstream(settings)).await;
    assert_eq!(tollgate.get("/").key(ASH).fetch().await.status, 502);
    assert!((2..=3).contains(&upstream.request_count()), "{} attempts", upstream.request_count());
}

#[tokio::test]
async fn post_whose_connection_broke_after_sending_is_not_retried() {
    let upstream = RawUpstream::with_handler(|mut connection, _| async move { drop(connection.read_message().await) });
    let tollgate = Tollgate::start(&Config::quiet(&upstream.url()).upstream(FAST_RETRIES)).await;
    let response = tollgate.post("/").key(ASH).body("once").fetch().await;
    assert_eq!((response.status, response.header("retry-after"), upstream.connection_count()), (502, None, 1));
    assert_eq!((tollgate.get("/").key(ASH).fetch().await.status, upstream.connection_count()), (502, 4));
}

#[tokio::test]
async fn earlier_429_adds_no_retry_after_to_post_that_may_have_been_applied() {
    let upstream = RawUpstream::with_handler(|mut connection, index| async move {
        connection.read_message().await;
        if index == 0 {
            connection.send(format!("{THROTTLED_HEAD}no")).await;
        }
    });
    let tollgate = Tollgate::start(&Config::quiet(&upstream.url()).upstream(FAST_RETRIES)).await;
    let response = tollgate.post("/").key(ASH).body("once").fetch().await;
    assert_eq!((response.status, response.header("retry-after"), upstream.connection_count()), (502, None, 2));
}

#[tokio::test]
async fn upload_rejected_early_is_never_truncated() {
    let bodies = Arc::<Mutex<Vec<String>>>::default();
    let (recorded, rejection_sent) = (bodies.clone(), Arc::new(tokio::sync::Notify::new()));
    let rejection_notifier = rejection_sent.clone();
    let upstream = RawUpstream::with_handler(move |mut connection, index| {
        let (recorded, rejection_notifier) = (recorded.clone(), rejection_notifier.clone());
        async move {
            connection.read_head().await;
            if index == 0 {
                connection.send(THROTTLED_HEAD).await;
                rejection_notifier.notify_one();
            }
            let body = connection.read_until("\r\n0\r\n\r\n").await;
            recorded.lock().extend(body);
            connection.send(if index == 0 { "no" } else { "HTTP/1.1 204 No Content\r\n\r\n" }).await;
        }
    });
    let tollgate = Tollgate::start(&Config::quiet(&upstream.url()).upstream(FAST_RETRIES)).await;
    let mut connection = RawConnection::connect(tollgate.address()).await;
    let head = format!("POST / HTTP/1.1\r\nHost: a\r\nx-api-key: {ASH}\r\nTransfer-Encoding: chunked\r\n\r\n");
    connection.send(head + "5\r\nfirst\r\n").await;
    rejection_sent.notified().await;
    wait_until("the 429 is seen", async || {
        tollgate.scrape_metrics().await.count("tollgate_upstream_pauses_total", &[]) == 1
    })
    .await;
    assert_eq!(connection.send_and_receive("4\r\nlast\r\n0\r\n\r\n").await.status(), 204);
    let bodies = bodies.lock();
    assert!(
        bodies.len() == 2 && bodies.iter().all(|body| body.contains("first") && body.contains("last")),
        "{bodies:?}"
    );
}

#[tokio::test]
async fn post_that_was_never_sent_is_retried() {
    let port = Port::reserve();
    let settings = "retry = { attempts = 100, delay = '200ms' }";
    let tollgate = Tollgate::start(&Config::quiet(&port.url()).upstream(settings)).await;
    let post = tokio::spawn(tollgate.post("/").key(ASH).body("once").fetch());
    tollgate.wait_for_waiters(1).await;
    let upstream = Upstream::listen(port.address(), |_| async { "ok" });
    assert_eq!((post.await.unwrap().status, upstream.request_count()), (200, 1));
    assert_eq!(upstream.last_request().body, "once");
}

#[tokio::test]
async fn body_too_large_to_buffer_is_not_retried() {
    let upstream = start_throttling_upstream(0, "0".into());
    let config = Config::quiet(&upstream.url()).upstream(FAST_RETRIES).tables("[caps]\nheld_body = '64KiB'");
    let tollgate = Tollgate::start(&config).await;
    let response = tollgate.post("/").key(ASH).body(vec![7; 1 << 20]).fetch().await;
    assert_eq!((response.status, upstream.request_count(), upstream.last_request().body.len()), (429, 1, 1 << 20));
}

#[tokio::test]
async fn upstream_that_closes_every_connection_immediately_returns_502() {
    let (upstream, store) = (RawUpstream::with_handler(|_, _| async {}), Store::redis().await);
    let settings = format!("limits = ['100/second']\n{FAST_RETRIES}");
    let tollgate = Tollgate::start_on(&store, &Config::quiet(&upstream.url()).upstream(&settings)).await;
    assert_eq!(tollgate.get("/").key(ASH).fetch().await.status, 502);
    assert!(upstream.connection_count() <= 24, "{} connections", upstream.connection_count());
}

#[tokio::test]
async fn retry_after_below_backoff_pauses_for_backoff() {
    for retry_after in ["0", "Thu, 01 Jan 2015 00:00:00 GMT"] {
        let upstream = start_throttling_upstream(0, retry_after.into());
        let tollgate = Tollgate::start(&Config::quiet(&upstream.url()).upstream("retry = { delay = '1s' }")).await;
        assert_eq!(tollgate.get_statuses("/", ASH, 1).await, [200]);
        assert!(get_min_window_duration(&upstream.get_requests(), 2) >= Duration::from_secs(1), "{retry_after}");

        let upstream = start_throttling_upstream(0, retry_after.into());
        let settings = "retry = { attempts = 1, delay = '50s' }\nmax_wait = '50s'";
        let tollgate = Tollgate::start(&Config::quiet(&upstream.url()).upstream(settings)).await;
        let response = tollgate.get("/").key(ASH).fetch().await;
        assert_eq!((response.status, response.numeric_header("retry-after")), (429, 50));
    }
}

#[tokio::test]
async fn zero_retry_delay_is_config_error() {
    let environment = TestEnvironment::new(&Config::quiet("http://127.0.0.1:1").upstream("retry = { delay = '0s' }"));
    assert!(environment.run_cli(&["check"]).await.expect_failure().contains("greater than 0"));
}

#[tokio::test]
async fn stale_connection_retries_are_bounded_while_other_requests_refill_pool() {
    let attempt_count = Arc::new(Mutex::new(0));
    let shared_attempt_count = attempt_count.clone();
    let upstream = RawUpstream::with_handler(move |mut connection, _| {
        let attempt_count = shared_attempt_count.clone();
        async move {
            while let Some(request) = connection.read_message().await {
                if request.first_line().contains("/fail") {
                    *attempt_count.lock() += 1;
                    return;
                }
                connection.send("HTTP/1.1 204 No Content\r\n\r\n").await;
            }
        }
    });
    let tollgate = Tollgate::start(&Config::quiet(&upstream.url()).tables("[server]\nthreads = 1")).await;
    tollgate.get_statuses("/", ASH, 1).await;
    let request = tokio::spawn(tollgate.get("/fail").key(ASH).fetch());
    let refill_pool = async || {
        while !request.is_finished() {
            tollgate.get_statuses("/", MISTY, 1).await;
        }
    };
    futures_util::future::join_all((0..8).map(|_| refill_pool())).await;
    assert_eq!(request.await.unwrap().status, 502);
    assert!(*attempt_count.lock() <= 4, "{} attempts", attempt_count.lock());
}

/// Responds with 429 to the request at `index`, and with 200 to the others.
fn start_throttling_upstream(index: usize, retry_after: String) -> Upstream {
    Upstream::with_handler(move |request| {
        let rejection = (StatusCode::TOO_MANY_REQUESTS, [("retry-after", retry_after.clone())], "slow down");
        async move { if request.index == index { rejection.into_response() } else { "ok".into_response() } }
    })
}
