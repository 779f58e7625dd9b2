//! Shadow limits and shadow mode, which record rejections without enforcing them.

use reqwest::{Method, StatusCode};

use super::send_raw_request;
use crate::support::{ASH, Config, MISTY, RequestBuilderExt, Store, Tollgate, Upstream, on_both_stores, wait_until};

const SHADOW_MODE: &str = "[server]\nshadow = true\nmax_body = '1KiB'\n";

on_both_stores!(shadow_limit_rejects_nothing_and_is_not_advertised);

async fn shadow_limit_rejects_nothing_and_is_not_advertised(store: Store) {
    let upstream = Upstream::start();
    let plan = "limits = ['5/hour', { rate = '2/hour', name = 'stricter', shadow = true }]";
    let tollgate = Tollgate::start_on(&store, &Config::with_keys(&upstream.url()).plan(plan)).await;
    assert_eq!(tollgate.get_statuses("/", ASH, 5).await, [200; 5]);
    assert_eq!(tollgate.scrape_metrics().await.count("tollgate_shadow_refusals_total", &[("limit", "stricter")]), 3);
    tollgate.wait_for_log("stricter").await;
    let rejection = tollgate.get("/").key(ASH).fetch().await;
    assert_eq!((rejection.status, rejection.numeric_header("x-ratelimit-limit")), (429, 5));
    assert!(!format!("{rejection:?}").contains("stricter"));
}

#[tokio::test]
async fn shadow_mode_forwards_and_records_all_that_it_would_reject() {
    let upstream = Upstream::start();
    let tables = format!(
        "[plans.pro]\n{SHADOW_MODE}[bans]\nafter = '1/hour'\n\
         [[routes]]\npath = '/a'\n[[routes]]\npath = '/pro'\nplans = ['pro']"
    );
    let config = Config::with_keys(&upstream.url()).plan("limits = ['1/hour']").tables(&tables);
    let tollgate = Tollgate::start(&config).await;
    for (path, secret) in [("/a", ASH), ("/a", ASH), ("/a", ASH), ("/a", "unknown"), ("/pro", ASH), ("/nowhere", MISTY)]
    {
        assert_eq!(tollgate.get(path).key(secret).fetch().await.status, 200, "{path}");
        assert_eq!(upstream.last_request().header("x-api-key"), Some(secret));
    }
    assert_eq!(send_raw_request(&tollgate, "GET /x/../a", &[]).await.status(), 200);
    assert_eq!(send_raw_request(&tollgate, "GET /a", &["x-api-key: 1", "x-api-key: 2"]).await.status(), 200);
    assert_eq!(tollgate.post("/a").key(ASH).body(vec![0; 2000]).fetch().await.status, 200);
    let expected = [("allowed", 1), ("limited", 3), ("unauthorized", 1), ("forbidden", 1), ("no_route", 1)];
    wait_until("each outcome is recorded", async || {
        let metrics = tollgate.scrape_metrics().await;
        expected
            .iter()
            .all(|(outcome, count)| metrics.count("tollgate_requests_total", &[("outcome", outcome)]) == *count)
    })
    .await;
    assert!(!tollgate.read_logs().contains(ASH));
}

#[tokio::test]
async fn shadow_mode_injects_no_credential_for_unauthenticated_client() {
    let upstream = Upstream::start();
    let tables = format!("{SHADOW_MODE}[[routes]]\npath = '/a'");
    let config = Config::with_keys(&upstream.url())
        .upstream("headers = { X-Token = 'ours' }")
        .plan("limits = ['1/hour']")
        .tables(&tables);
    let tollgate = Tollgate::start(&config).await;
    assert_eq!(tollgate.get_statuses("/a", "unknown", 1).await, [401]);
    assert_eq!(tollgate.get_statuses("/elsewhere", ASH, 1).await, [404]);
    assert_eq!(upstream.request_count(), 0);
    assert_eq!(tollgate.get_statuses("/a", ASH, 3).await, [200; 3]);
}

#[tokio::test]
async fn shadow_mode_leaves_unlisted_origins_to_upstream() {
    let upstream = Upstream::with_handler(|_| async { [("access-control-allow-origin", "https://old.example")] });
    for cors in ["[cors]\norigins = ['https://new.example']", ""] {
        let config = Config::with_keys(&upstream.url())
            .upstream("retry = { attempts = 2 }")
            .tables(&format!("{SHADOW_MODE}{cors}"));
        let tollgate = Tollgate::start(&config).await;
        let preflight = tollgate.request(Method::OPTIONS, "/").header("access-control-request-method", "PUT");
        for request in [preflight, tollgate.get("/").key(ASH)] {
            let response = request.header("origin", "https://old.example").fetch().await;
            assert_eq!(
                (response.status, response.header("access-control-allow-origin")),
                (200, Some("https://old.example"))
            );
        }
        assert_eq!(tollgate.scrape_metrics().await.count("tollgate_requests_total", &[("outcome", "forbidden")]), 1);
    }
}

#[tokio::test]
async fn shadow_mode_forwards_unauthenticated_request_on_cached_or_queued_route() {
    let upstream = Upstream::with_handler(|request| async move {
        if request.header("x-api-key") == Some(ASH) { StatusCode::OK } else { StatusCode::UNAUTHORIZED }
    });
    let tables = format!(
        "{SHADOW_MODE}[[routes]]\npath = '/c'\ncache = {{ shared = true }}\n[[routes]]\npath = '/q'\nqueue = true"
    );
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).tables(&tables)).await;
    assert_eq!(tollgate.get_statuses("/c", ASH, 2).await, [200; 2]);
    assert_eq!(tollgate.get_statuses("/c", "unknown", 1).await, [401]);
    assert_eq!(tollgate.post("/q").key("unknown").body("{}").fetch().await.status, 401);
    assert_eq!(upstream.request_count(), 3);
}
