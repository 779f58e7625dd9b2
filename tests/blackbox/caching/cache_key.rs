//! Which request headers are part of a cache key.

use super::*;
use crate::support::{ASH, Config, RequestBuilderExt, Tollgate};

async fn fetch_body(tollgate: &Tollgate, headers: &[(&str, &str)]) -> String {
    let request =
        headers.iter().fold(tollgate.get("/me").key(ASH), |request, (name, value)| request.header(*name, *value));
    request.fetch().await.text()
}

/// `config` must trust the test's address as a proxy.
async fn assert_separate_entries(config: Config, headers: &[(&str, &str)]) {
    let tollgate = Tollgate::start(&config.tables("[server]\ntrusted_proxies = ['127.0.0.1']")).await;
    for _ in 0..2 {
        for (index, header) in headers.iter().enumerate() {
            assert_eq!(fetch_body(&tollgate, &[*header]).await, index.to_string(), "{header:?}");
        }
    }
}

#[tokio::test]
async fn unshared_entry_is_keyed_by_every_forwarded_header() {
    let upstream = start_counting_upstream();
    let headers = [
        ("x-auth-token", "a"),
        ("x-auth-token", "b"),
        ("x-tenant", "a"),
        ("x-forwarded-user", "a"),
        ("x-forwarded-for", "192.0.2.1"),
        ("x-forwarded-for", "192.0.2.2"),
        ("baggage", "sentry-trace_id=1,user=a"),
        ("baggage", "sentry-trace_id=1,user=b"),
    ];
    assert_separate_entries(build_cached_config(&upstream, "", "{ ttl = '1h' }"), &headers).await;
}

#[tokio::test]
async fn shared_entry_is_keyed_by_forwarded_host_and_scheme() {
    let upstream = start_counting_upstream();
    let headers = [
        ("host", "a.test"),
        ("host", "b.test"),
        ("x-forwarded-host", "c.test"),
        ("x-forwarded-proto", "http"),
        ("x-forwarded-proto", "https"),
        ("x-forwarded-prefix", "/v2"),
    ];
    assert_separate_entries(build_cached_config(&upstream, "", SHARED), &headers).await;
}

#[tokio::test]
async fn tracing_headers_and_header_order_do_not_cause_miss() {
    let upstream = start_counting_upstream();
    let tollgate = Tollgate::start(&build_cached_config(&upstream, "", "{ ttl = '1h' }")).await;
    for trace_id in ["1", "2", "3"] {
        let baggage = format!("sentry-trace_id={trace_id}");
        let mut headers = vec![("x-auth-token", "a"), ("x-tenant", "b"), ("baggage", &baggage)];
        headers.extend(["traceparent", "x-b3-spanid", "x-request-id", "if-none-match"].map(|name| (name, trace_id)));
        if trace_id == "2" {
            headers.reverse();
        }
        assert_eq!(fetch_body(&tollgate, &headers).await, "0");
    }
}
