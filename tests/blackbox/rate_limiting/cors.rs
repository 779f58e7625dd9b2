//! CORS preflights and response headers.

use axum::response::Html;
use reqwest::{Method, RequestBuilder};
use serde_json::json;

use super::send_raw_request;
use crate::support::{ASH, Config, RequestBuilderExt, Tollgate, Upstream, run_to_completion, tools};

const APP: &str = "https://app.example.com";
const ALLOW_ORIGIN: &str = "access-control-allow-origin";

fn build_preflight(tollgate: &Tollgate, path: &str, origin: &str) -> RequestBuilder {
    (tollgate.request(Method::OPTIONS, path).header("origin", origin))
        .header("access-control-request-method", "PUT")
        .header("access-control-request-headers", "x-api-key,content-type")
}

/// Starts an upstream that sends its own CORS headers for `origin`.
fn start_cors_upstream(origin: String) -> Upstream {
    Upstream::with_handler(move |_| {
        let headers = [
            (ALLOW_ORIGIN, origin.clone()),
            ("access-control-allow-methods", "PUT".to_owned()),
            ("access-control-allow-headers", "x-api-key".to_owned()),
        ];
        async move { headers }
    })
}

#[tokio::test]
async fn in_chromium_permitted_page_reads_429_and_preflights_cost_nothing() {
    let page = || Upstream::with_handler(|_| async { Html("<title>page</title>") });
    let (permitted, other) = (page(), page());
    let (plain_upstream, cors_upstream) = (Upstream::start(), start_cors_upstream(permitted.url()));
    let cors = format!("[cors]\norigins = ['{}']", permitted.url());
    let config = Config::with_keys(&plain_upstream.url()).plan("limits = ['2/hour']").tables(&cors);
    let with_cors = Tollgate::start(&config).await;
    let without_cors = Tollgate::start(&Config::with_keys(&cors_upstream.url()).plan("limits = ['2/hour']")).await;
    let mut browser = tools::build_browser_command("cors.js");
    let results = run_to_completion(browser.args([
        ASH,
        &with_cors.url(""),
        &without_cors.url(""),
        &other.url(),
        &permitted.url(),
    ]))
    .await
    .json();

    let blocked = json!(vec!["blocked"; 3]);
    let read = json!([
        { "status": 200, "remaining": "1", "waits": false, "violated": null },
        { "status": 200, "remaining": "0", "waits": false, "violated": null },
        { "status": 429, "remaining": "0", "waits": true, "violated": ["hour"] },
    ]);
    assert_eq!(results, json!([blocked, blocked, read, read]));
    assert_eq!(plain_upstream.request_count(), 2);
    assert_eq!(cors_upstream.get_requests().iter().filter(|request| request.method == Method::PUT).count(), 2);
    assert!(with_cors.scrape_metrics().await.count("tollgate_requests_total", &[("outcome", "preflight")]) >= 3);
}

#[tokio::test]
async fn cors_table_applies_to_every_response() {
    let upstream = start_cors_upstream("*".into());
    let cors = "[cors]\norigins = ['HTTPS://App.Example.com:443/']\ncredentials = true";
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).tables(cors)).await;
    let response = build_preflight(&tollgate, "/", APP).fetch().await;
    assert_eq!((response.status, response.header("access-control-allow-methods")), (204, Some("PUT")));
    assert_eq!(response.header("access-control-allow-headers"), Some("x-api-key,content-type"));
    assert_eq!(upstream.request_count(), 0);
    for secret in [ASH, "wrong"] {
        let response = tollgate.get("/").key(secret).header("origin", APP).fetch().await;
        assert_eq!(response.headers.get_all(ALLOW_ORIGIN).iter().collect::<Vec<_>>(), [APP]);
        assert_eq!(response.header("access-control-allow-credentials"), Some("true"));
        assert_eq!(response.header("vary"), Some("Origin"));
    }
    for origin in ["https://app.example.com.evil.example", "http://app.example.com", "null"] {
        assert_eq!(build_preflight(&tollgate, "/", origin).fetch().await.status, 403);
        assert_eq!(tollgate.get("/").key(ASH).header("origin", origin).fetch().await.header(ALLOW_ORIGIN), None);
    }
    assert_eq!(tollgate.request(Method::OPTIONS, "/").header("origin", APP).fetch().await.status, 401);
}

#[tokio::test]
async fn without_cors_preflight_goes_upstream_bodiless_and_under_limit() {
    let upstream = start_cors_upstream(APP.into());
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).tables("[log]\naccess = false")).await;
    assert_eq!(build_preflight(&tollgate, "/_tollgate/usage", APP).fetch().await.status, 403);
    assert_eq!(build_preflight(&tollgate, "/", APP).body("a free call").fetch().await.header(ALLOW_ORIGIN), Some(APP));
    assert!(upstream.last_request().body.is_empty());
    assert_eq!(build_preflight(&tollgate, "/_tollgate/usage", APP).fetch().await.header(ALLOW_ORIGIN), Some(APP));
    for (origin, allowed) in [(APP, Some(APP)), ("https://other.example", None)] {
        assert_eq!(tollgate.get("/").header("origin", origin).fetch().await.header(ALLOW_ORIGIN), allowed);
    }
    let preflight_headers = ["Origin: https://a.example", "Access-Control-Request-Method: GET"];
    assert_eq!(send_raw_request(&tollgate, "OPTIONS /a/../b", &preflight_headers).await.status(), 400);
    while build_preflight(&tollgate, "/", APP).fetch().await.status == 200 {
        assert!(upstream.request_count() <= 600);
    }
    assert_eq!(upstream.request_count(), 600);
    assert_eq!(tollgate.get_statuses("/", ASH, 1).await, [200]);
}

#[tokio::test]
async fn without_cors_preflight_uses_no_upstream_budget_or_credential() {
    let upstream = start_cors_upstream(APP.into());
    for settings in ["limits = ['5/second']", "headers = { X-Token = 'ours' }"] {
        let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).upstream(settings)).await;
        let response = build_preflight(&tollgate, "/", APP).fetch().await;
        assert_eq!((response.status, response.text().contains("[cors]")), (403, true));
    }
    assert_eq!(upstream.request_count(), 0);
}
