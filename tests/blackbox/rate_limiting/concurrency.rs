//! A plan's `concurrency`: when a permit is held, and that it is always released.

use std::time::Duration;

use axum::http::StatusCode;
use serde_json::json;

use crate::support::{
    ASH, Config, MISTY, RawConnection, RawUpstream, RequestBuilderExt, Store, Tollgate, Upstream, on_both_stores,
    start_blocking_upstream, wait_until, wait_until_with_timeout,
};

/// The TTL of a concurrency permit that is not renewed.
const LEASE: Duration = Duration::from_secs(10);

on_both_stores!(concurrency_permit_is_released_however_request_ends, concurrency_permit_is_renewed_beyond_its_lease);

async fn concurrency_permit_is_released_however_request_ends(store: Store) {
    let upstream = Upstream::with_handler(|request| async move {
        match request.target.as_str() {
            "/error" => StatusCode::INTERNAL_SERVER_ERROR,
            "/hang" => std::future::pending().await,
            _ => StatusCode::OK,
        }
    });
    let broken = RawUpstream::with_handler(|mut connection, _| async move {
        if connection.read_head().await.is_some_and(|head| head.first_line().contains("/stream")) {
            connection.send("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf").await;
            connection.read_to_end().await;
        }
    });
    let tables = format!(
        "[upstreams.broken]\nurl = '{}'\n[upstreams.short_timeout]\nurl = '{}'\ntimeout = '200ms'\n\
         [[routes]]\npath = '/'\nupstream = 'api'\n\
         [[routes]]\npath = '/broken'\nupstream = 'broken'\n\
         [[routes]]\npath = '/timeout'\nupstream = 'short_timeout'\nupstream_path = '/hang'",
        broken.url(),
        upstream.url(),
    );
    let config = Config::with_keys(&upstream.url()).plan("concurrency = 1").tables(&tables);
    let tollgate = Tollgate::start_on(&store, &config).await;
    for (path, status) in [("/", 200), ("/error", 500), ("/broken", 502), ("/timeout", 504)] {
        assert_eq!(tollgate.get_statuses(path, ASH, 2).await, [status; 2], "{path}");
    }
    for path in ["/hang", "/broken/stream"] {
        let (mut connection, before) = (RawConnection::connect(tollgate.address()).await, upstream.request_count());
        connection.send(format!("GET {path} HTTP/1.1\r\nHost: a\r\nx-api-key: {ASH}\r\n\r\n")).await;
        if path == "/hang" {
            wait_until("the request is at the upstream", async || upstream.request_count() > before).await;
        } else {
            assert_eq!(connection.read_head().await.unwrap().status(), 200);
        }
        let rejection = tollgate.get("/").key(ASH).fetch().await;
        assert_eq!((rejection.status, rejection.numeric_header("retry-after")), (429, 1));
        assert_eq!(rejection.json()["violated-policies"], json!(["concurrency"]));
        assert_eq!(tollgate.get_statuses("/", MISTY, 1).await, [200]);
        drop(connection);
        wait_until_with_timeout(LEASE / 2, "the concurrency permit is released", async || {
            tollgate.get_statuses("/", ASH, 1).await == [200]
        })
        .await;
    }
}

async fn concurrency_permit_is_renewed_beyond_its_lease(store: Store) {
    let (upstream, release_handle) = start_blocking_upstream(|request| request.target == "/long", |_| ());
    let tollgate = Tollgate::start_on(&store, &Config::with_keys(&upstream.url()).plan("concurrency = 1")).await;
    let long = tokio::spawn(tollgate.get("/long").key(ASH).fetch());
    wait_until("the request is at the upstream", async || upstream.request_count() == 1).await;
    while upstream.last_request().received_at.elapsed() < LEASE + Duration::from_secs(2) {
        assert_eq!(tollgate.get_statuses("/", ASH, 1).await, [429]);
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    release_handle.release();
    assert_eq!(long.await.unwrap().status, 200);
    assert_eq!(tollgate.get_statuses("/", ASH, 2).await, [200; 2]);
}
