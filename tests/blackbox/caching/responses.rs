//! Which responses are cached, which clients share them, and how they are served.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::http::StatusCode;
use reqwest::Method;

use super::*;
use crate::support::{ASH, MISTY, RequestBuilderExt, Tollgate, Upstream, wait_until};

#[tokio::test]
async fn cache_hit_charges_client_but_not_upstream_budget() {
    let upstream = start_counting_upstream();
    let tollgate = Tollgate::start(&build_cached_config(&upstream, "limits = ['2/hour']", SHARED)).await;
    let miss = send_get(&tollgate, "/a?x=1").await;
    assert_eq!((miss.header("cache-status"), miss.header("age")), (Some("tollgate; fwd=miss; stored"), None));
    for (key, expected_remaining) in [(ASH, 9998), (MISTY, 9999), (ASH, 9997)] {
        let hit = tollgate.get("/a?x=1").key(key).fetch().await;
        assert!(
            has_cache_status(&hit, "; hit; ttl=") && hit.numeric_header("age") < 60 && hit.text() == "0",
            "{hit:?}"
        );
        assert_eq!(hit.numeric_header("x-ratelimit-remaining"), expected_remaining);
    }
    assert_eq!(send_get(&tollgate, "/a?x=2").await.text(), "1");
    assert_eq!(tollgate.scrape_metrics().await.count("tollgate_cache_requests_total", &[("result", "hit")]), 3);
}

#[tokio::test]
async fn users_behind_one_key_never_see_each_others_responses() {
    let upstream = start_counting_upstream();
    let tollgate = Tollgate::start(&build_cached_config(&upstream, "", "{ ttl = '1h' }")).await;
    let users = [
        (ASH, "accept", "*/*"),
        (MISTY, "accept", "*/*"),
        (ASH, "authorization", "Bearer one"),
        (ASH, "authorization", "Bearer two"),
        (ASH, "cookie", "user=one"),
        (ASH, "cookie", "user=two"),
        (ASH, "cookie", "Bearer one"),
    ];
    for _ in 0..2 {
        for (index, (key, name, value)) in users.into_iter().enumerate() {
            assert_eq!(tollgate.get("/me").key(key).header(name, value).fetch().await.text(), index.to_string());
        }
    }
}

#[tokio::test]
async fn vary_keeps_variants_apart() {
    let upstream =
        Upstream::with_handler(|request| async move { ([("vary", "Accept-Language")], request.index.to_string()) });
    let tollgate = Tollgate::start(&build_cached_config(&upstream, "", SHARED)).await;
    for (language, body) in [("de", "0"), ("fr", "1"), ("de", "0"), ("fr", "1")] {
        assert_eq!(tollgate.get("/").key(ASH).header("accept-language", language).fetch().await.text(), body);
    }
    assert_eq!(send_get(&tollgate, "/").await.text(), "2");
}

#[tokio::test]
async fn uncacheable_responses_and_errors_are_not_cached() {
    let upstream = Upstream::with_handler(|request| async move {
        let status = request.header("x-status").unwrap().parse::<StatusCode>().unwrap();
        let (name, value) = request.header("x-reply").unwrap().split_once(": ").unwrap();
        (status, [(name.to_owned(), value.to_owned())], "body")
    });
    let tollgate = Tollgate::start(&build_cached_config(&upstream, "", SHARED)).await;
    let cases = [
        (200, "cache-control: no-store"),
        (200, "cache-control: max-age=60, Private"),
        (200, "cache-control: no-cache"),
        (200, "vary: *"),
        (404, "a: b"),
        (429, "a: b"),
        (500, "a: b"),
    ];
    for (status, reply) in cases {
        let response = tollgate.get("/").key(ASH).header("x-status", status).header("x-reply", reply).fetch().await;
        assert_eq!((response.status, response.header("cache-status")), (status, Some("tollgate; fwd=miss")), "{reply}");
    }
    assert_eq!(upstream.request_count(), cases.len());
}

#[tokio::test]
async fn cookies_and_rate_limit_headers_are_never_replayed() {
    let headers = [("set-cookie", "user=one"), ("x-ratelimit-remaining", "3"), ("ratelimit", "x"), ("x-kept", "yes")];
    let upstream = Upstream::with_handler(move |_| async move { (headers, "body") });
    let tollgate = Tollgate::start(&build_cached_config(&upstream, "", SHARED).route("auth = 'none'")).await;
    assert_eq!(send_get(&tollgate, "/").await.header("set-cookie"), Some("user=one"));
    let hit = send_get(&tollgate, "/").await;
    assert!(has_cache_status(&hit, "hit"));
    assert_eq!(headers.map(|(name, _)| hit.header(name)), [None, None, None, Some("yes")]);
}

#[tokio::test]
async fn conditional_and_head_requests_are_served_from_cache() {
    const LAST_MODIFIED: &str = "Tue, 01 Jan 2019 00:00:00 GMT";
    let upstream = Upstream::with_handler(|_| async { ([("last-modified", LAST_MODIFIED)], "body") });
    let tollgate = Tollgate::start(&build_cached_config(&upstream, "", SHARED)).await;
    let head = tollgate.request(Method::HEAD, "/").key(ASH).fetch().await;
    assert_eq!((head.numeric_header("content-length"), head.body.len()), (4, 0));
    for (name, value, status, body) in [
        ("if-none-match", head.header("etag").unwrap(), 304, ""),
        ("if-none-match", "\"other\"", 200, "body"),
        ("if-modified-since", LAST_MODIFIED, 304, ""),
        ("if-modified-since", "Mon, 01 Jan 2018 00:00:00 GMT", 200, "body"),
    ] {
        let response = tollgate.get("/").key(ASH).header(name, value).fetch().await;
        assert_eq!((response.status, response.text().as_str()), (status, body), "{name}: {value}");
    }
    assert_eq!(upstream.request_count(), 1);
}

#[tokio::test]
async fn cache_size_stays_within_its_limit() {
    let upstream =
        Upstream::with_handler(
            |request| async move { "x".repeat(if request.target == "/big" { 2 << 20 } else { 50_000 }) },
        );
    let tollgate =
        Tollgate::start(&build_cached_config(&upstream, "", SHARED).tables("[caps]\ncache_size = '1MiB'")).await;
    for page in 0..60 {
        send_get(&tollgate, &format!("/{page}")).await;
    }
    let big = send_get(&tollgate, "/big").await;
    assert!(big.body.len() == 2 << 20 && !has_cache_status(&big, "stored"));
    let size = tollgate.scrape_metrics().await.count("tollgate_cache_size_bytes", &[]);
    assert!((500_000..=1 << 20).contains(&size), "{size} bytes");
}

#[tokio::test]
async fn stale_response_is_served_through_errors_until_refresh_succeeds() {
    let is_down = Arc::new(AtomicBool::new(false));
    let state = is_down.clone();
    let upstream = Upstream::with_handler(move |request| {
        let status = if state.load(Ordering::SeqCst) { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::OK };
        async move { (status, request.index.to_string()) }
    });
    let tollgate = Tollgate::start(&build_cached_config(&upstream, "", "{ ttl = '100ms', stale = '1h' }")).await;
    send_get(&tollgate, "/").await;
    is_down.store(true, Ordering::SeqCst);
    wait_until("two refreshes fail", async || {
        let response = tollgate.get("/").key(ASH).header("cache-control", "no-store").fetch().await;
        assert_eq!((response.status, response.text().as_str()), (200, "0"));
        has_cache_status(&response, "detail=stale") && upstream.request_count() >= 3
    })
    .await;
    is_down.store(false, Ordering::SeqCst);
    wait_until("a refresh succeeds", async || {
        let response = tollgate.get("/").key(ASH).header("cache-control", "no-store").fetch().await;
        assert!(has_cache_status(&response, "hit"), "{response:?}");
        response.text() != "0"
    })
    .await;
}

#[tokio::test]
async fn response_past_its_stale_time_is_fetched_again() {
    let upstream = start_counting_upstream();
    let tollgate = Tollgate::start(&build_cached_config(&upstream, "", "{ ttl = '200ms' }")).await;
    send_get(&tollgate, "/").await;
    wait_until("the entry expires", async || {
        let response = send_get(&tollgate, "/").await;
        assert!(!has_cache_status(&response, "stale"));
        has_cache_status(&response, "miss")
    })
    .await;
}
