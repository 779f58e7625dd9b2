//! A write through tollgate invalidates what was cached.

use std::time::Duration;

use axum::http::StatusCode;
use reqwest::Method;

use super::*;
use crate::support::{
    ASH, MISTY, RequestBuilderExt, Store, Tollgate, Upstream, start_blocking_upstream, start_instance_pair, wait_until,
    wait_until_with_timeout,
};

#[tokio::test]
async fn write_invalidates_local_cache_immediately_and_other_instances_within_one_second() {
    let (upstream, store) = (start_counting_upstream(), Store::redis().await);
    let [local_instance, remote_instance] =
        start_instance_pair(&store, &build_cached_config(&upstream, "", SHARED)).await;
    for method in [Method::POST, Method::DELETE] {
        let (old_local_body, old_remote_body) =
            (send_get(&local_instance, "/list").await.text(), send_get(&remote_instance, "/list").await.text());
        assert!(has_cache_status(&send_get(&remote_instance, "/list").await, "hit"));
        let written = local_instance.request(method, "/list/1").key(MISTY).fetch().await;
        assert_eq!(written.header("cache-status"), Some("tollgate; fwd=method"));
        assert_ne!(send_get(&local_instance, "/list").await.text(), old_local_body);
        let is_invalidated = async || send_get(&remote_instance, "/list").await.text() != old_remote_body;
        wait_until_with_timeout(Duration::from_secs(1), "the other instance invalidates its entry", is_invalidated)
            .await;
    }
}

#[tokio::test]
async fn read_in_flight_during_write_is_neither_cached_nor_shared() {
    let (upstream, release_handle) =
        start_blocking_upstream(|request| request.index == 0, |request| request.index.to_string());
    let tollgate = Tollgate::start(&build_cached_config(&upstream, "", SHARED)).await;
    let slow = tokio::spawn(tollgate.get("/").key(ASH).fetch());
    wait_until("the read is sent", async || upstream.request_count() == 1).await;
    tollgate.post("/").key(ASH).fetch().await;
    assert_eq!(send_get(&tollgate, "/").await.text(), "2");
    release_handle.release();
    let slow = slow.await.unwrap();
    assert!(slow.text() == "0" && !has_cache_status(&slow, "stored"));
    assert_eq!(send_get(&tollgate, "/").await.text(), "2");
}

#[tokio::test]
async fn rejected_write_invalidates_nothing() {
    let upstream = Upstream::with_handler(|request| async move {
        if request.method == Method::GET { StatusCode::OK } else { StatusCode::FORBIDDEN }
    });
    let tollgate = Tollgate::start(&build_cached_config(&upstream, "", SHARED)).await;
    send_get(&tollgate, "/").await;
    assert_eq!(tollgate.post("/").key(ASH).fetch().await.status, 403);
    assert!(has_cache_status(&send_get(&tollgate, "/").await, "hit"));
}

#[tokio::test]
async fn write_that_may_have_been_applied_invalidates_though_its_retry_is_rejected() {
    let statuses = [StatusCode::OK, StatusCode::GATEWAY_TIMEOUT, StatusCode::NOT_FOUND, StatusCode::NOT_FOUND];
    let upstream = Upstream::with_handler(move |request| async move { statuses[request.index] });
    let tollgate = Tollgate::start(&build_cached_config(&upstream, "retry = { delay = '1ms' }", SHARED)).await;
    send_get(&tollgate, "/").await;
    assert_eq!(tollgate.request(Method::DELETE, "/").key(ASH).fetch().await.status, 404);
    assert_eq!(send_get(&tollgate, "/").await.status, 404);
}

#[tokio::test]
async fn write_applied_after_its_client_disconnected_still_invalidates() {
    let (upstream, _release_handle) =
        start_blocking_upstream(|request| request.index == 0, |request| request.index.to_string());
    let tollgate = Tollgate::start(&build_cached_config(&upstream, "", SHARED)).await;
    let write = tokio::spawn(tollgate.post("/").key(ASH).fetch());
    wait_until("the write is sent", async || upstream.request_count() == 1).await;
    write.abort();
    let abandoned =
        async || tollgate.scrape_metrics().await.count("tollgate_requests_total", &[("outcome", "abandoned")]);
    wait_until("the write is recorded as abandoned", async || abandoned().await == 1).await;
    let before = send_get(&tollgate, "/").await.text();
    wait_until("the response cached during the write is invalidated", async || {
        send_get(&tollgate, "/").await.text() != before
    })
    .await;
}
