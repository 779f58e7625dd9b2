//! Simultaneous misses.

use axum::http::StatusCode;
use futures_util::future::join_all;

use super::*;
use crate::support::{
    ASH, MISTY, ReleaseHandle, RequestBuilderExt, Response, Tollgate, Upstream, start_blocking_upstream, wait_until,
};

#[tokio::test]
async fn simultaneous_misses_cost_one_request_even_when_it_fails() {
    for status in [StatusCode::OK, StatusCode::INTERNAL_SERVER_ERROR] {
        let (upstream, release_handle) = start_blocking_upstream(
            |request| request.index == 0,
            move |_| (status, [("set-cookie", "user=one")], "body"),
        );
        let responses = send_concurrent_requests(&upstream, release_handle, |_| "de").await;
        assert!(responses.iter().all(|response| response.status == status && response.text() == "body"));
        assert_eq!(responses.iter().filter(|response| response.header("set-cookie").is_some()).count(), 1);
        assert_eq!(upstream.request_count(), 1);
    }
}

#[tokio::test]
async fn private_response_is_not_shared_with_waiters() {
    let (upstream, release_handle) = start_blocking_upstream(
        |request| request.index == 0,
        |request| ([("cache-control", "private")], request.index.to_string()),
    );
    let responses = send_concurrent_requests(&upstream, release_handle, |_| "de").await;
    assert_eq!(responses.iter().map(Response::text).collect::<std::collections::HashSet<_>>().len(), responses.len());
}

#[tokio::test]
async fn each_waiter_gets_its_own_variant() {
    for status in [StatusCode::OK, StatusCode::INTERNAL_SERVER_ERROR] {
        let (upstream, release_handle) = start_blocking_upstream(
            |request| request.index == 0,
            move |request| {
                (status, [("vary", "accept-language")], request.header("accept-language").unwrap().to_owned())
            },
        );
        let language = |reader: usize| ["de", "fr"][reader % 2];
        let responses = send_concurrent_requests(&upstream, release_handle, language).await;
        assert!(responses.iter().enumerate().all(|(reader, response)| response.text() == language(reader)));
    }
}

#[tokio::test]
async fn another_reader_takes_over_when_first_disconnects() {
    let (upstream, _release_handle) = start_blocking_upstream(|request| request.index == 0, |_| "body");
    let tollgate = Tollgate::start(&build_cached_config(&upstream, "", SHARED)).await;
    let first = tokio::spawn(tollgate.get("/").key(ASH).send());
    wait_until("the first is sent", async || upstream.request_count() == 1).await;
    let others = [(); 5].map(|()| tokio::spawn(tollgate.get("/").key(MISTY).fetch()));
    tollgate.wait_for_waiters(5).await;
    first.abort();
    assert!(join_all(others).await.into_iter().all(|response| response.unwrap().text() == "body"));
    assert_eq!(upstream.request_count(), 2);
}

/// Sends 40 requests, releases `upstream` once 39 are waiting, and returns the responses.
async fn send_concurrent_requests(
    upstream: &Upstream,
    release_handle: ReleaseHandle,
    language: fn(usize) -> &'static str,
) -> Vec<Response> {
    let tollgate = Tollgate::start(&build_cached_config(upstream, "", SHARED)).await;
    let reads = (0..40).map(|reader| tollgate.get("/").key(ASH).header("accept-language", language(reader)).fetch());
    let release_handle = async {
        tollgate.wait_for_waiters(39).await;
        release_handle.release();
    };
    tokio::join!(join_all(reads), release_handle).0
}
