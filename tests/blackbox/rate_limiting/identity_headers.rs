//! The identity headers sent to the upstream, which a client cannot forge.

use super::send_raw_request;
use crate::support::{ASH, Config, RequestBuilderExt, Tollgate, Upstream};

const BY_ADDRESS: &str = "[[routes]]\npath = '/'\nauth = 'none'\nlimits = [{ rate = '1/hour', by = 'ip' }]\n";

const FORGED: [&str; 11] = [
    "X-Tollgate-Key-Id: forged",
    "x-tollgate-account: forged",
    "X-TOLLGATE-PLAN: forged",
    "X_Tollgate_Account: forged",
    "X-Tollgate-Other: forged",
    "X-Forwarded-For: forged",
    "X-Forwarded-Proto: forged",
    "X-Forwarded-Host: forged",
    "X-Real-IP: forged",
    "Forwarded: for=forged",
    "X-Request-Id: forged",
];

#[tokio::test]
async fn client_can_neither_forge_nor_strip_its_identity() {
    let upstream = Upstream::start();
    let tables = "[[keys]]\nid = 'ci'\naccount = 'acme'\nsecret = 's'\n\
                [[routes]]\npath = '/'\n[[routes]]\npath = '/open'\nauth = 'none'";
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).tables(tables)).await;
    let strip = ["x-api-key: s", "Connection: X-Tollgate-Key-Id, X-Tollgate-Account, X-Tollgate-Plan, X-Request-Id"];
    let response = send_raw_request(&tollgate, "GET /", &[&FORGED[..], &strip].concat()).await;
    let received = upstream.last_request();
    for (name, value) in [
        ("x-tollgate-key-id", "ci"),
        ("x-tollgate-account", "acme"),
        ("x-tollgate-plan", "default"),
        ("x-forwarded-for", "127.0.0.1"),
        ("x-forwarded-proto", "http"),
        ("x-forwarded-host", "front.example"),
        ("x-request-id", response.header("x-request-id").unwrap()),
        ("host", &upstream.address().to_string()),
    ] {
        assert_eq!(received.header(name), Some(value), "{name}");
    }
    assert_eq!(send_raw_request(&tollgate, "GET /open", &FORGED).await.status(), 200);
    assert!(!format!("{:?}", upstream.get_requests()).contains("forged"));
    assert_eq!(send_raw_request(&tollgate, "GET /open", &["Connection: X-Forwarded-For"]).await.status(), 400);
    assert_eq!(send_raw_request(&tollgate, "GET /", &["X-Tollgate-Key-Id: ci"]).await.status(), 401);
}

#[tokio::test]
async fn forwarded_addresses_from_untrusted_peer_are_ignored_with_one_log_line() {
    let upstream = Upstream::start();
    let mut tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).tables(BY_ADDRESS)).await;
    for (host, status) in [(1, 200), (2, 429), (3, 429)] {
        let response = tollgate.get("/").header("x-forwarded-for", format!("192.0.2.{host}")).fetch().await;
        assert_eq!(response.status, status);
    }
    tollgate.stop().await.expect_success();
    assert_eq!(tollgate.read_logs().matches("trusted_proxies").count(), 1);
}

#[tokio::test]
async fn behind_trusted_proxies_rightmost_untrusted_address_counts() {
    let upstream = Upstream::start();
    let tables = format!("{BY_ADDRESS}[server]\ntrusted_proxies = ['127.0.0.1', '10.0.0.0/8']");
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).tables(&tables)).await;
    let forwarded_headers =
        ["X-Forwarded-For: 198.51.100.1, 192.0.2.1", "X-Forwarded-Proto: https", "X-Forwarded-Host: a.example"];
    send_raw_request(&tollgate, "GET /", &forwarded_headers).await;
    let received = upstream.last_request();
    let forwarded = ["for", "proto", "host"].map(|name| received.header(&format!("x-forwarded-{name}")).unwrap());
    assert_eq!(forwarded, ["192.0.2.1", "https", "a.example"]);
    for (chain, status) in [
        ("198.51.100.2, 192.0.2.1", 429),
        ("192.0.2.1:5555, 10.1.2.3", 429),
        ("198.51.100.3\r\nX-Forwarded-For: 192.0.2.1", 429),
        ("::ffff:192.0.2.1", 429),
        ("192.0.2.1, 192.0.2.2", 200),
        ("2001:db8::1", 200),
        ("[2001:db8::ffff:2]:443", 429),
        ("2001:db8:0:1::1", 200),
    ] {
        assert_eq!(
            send_raw_request(&tollgate, "GET /", &[&format!("X-Forwarded-For: {chain}")]).await.status(),
            status,
            "{chain}"
        );
    }
}

#[tokio::test]
async fn third_party_receives_no_client_identity() {
    let upstream = Upstream::start();
    let settings = "third_party = true\nheaders = { X-Token = 'ours' }";
    let config =
        Config::with_keys(&upstream.url()).upstream(settings).tables("[server]\ntrusted_proxies = ['127.0.0.1']");
    let tollgate = Tollgate::start(&config).await;
    let key = format!("x-api-key: {ASH}");
    let client_headers = [&key, "Cookie: a=b", "Authorization: Basic eDp5", "x-token: theirs", "Accept: text/csv"];
    send_raw_request(&tollgate, "GET /", &[&FORGED[..], &client_headers].concat()).await;
    let received = upstream.last_request();
    let mut names: Vec<_> = received.headers.iter().map(|(name, _)| name.as_str()).collect();
    names.sort_unstable();
    assert_eq!((names, received.header("x-token")), (vec!["accept", "host", "x-token"], Some("ours")));
}

#[tokio::test]
async fn configured_headers_replace_client_headers_and_host_can_be_preserved() {
    let upstream = Upstream::start();
    let settings = "preserve_host = true\nheaders = { Authorization = 'Bearer ours' }";
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).upstream(settings)).await;
    send_raw_request(
        &tollgate,
        "GET /",
        &[&format!("x-api-key: {ASH}"), "authorization: theirs", "Connection: Authorization"],
    )
    .await;
    let received = upstream.last_request();
    assert_eq!(received.headers.get_all("authorization").iter().collect::<Vec<_>>(), ["Bearer ours"]);
    assert_eq!(received.header("host"), Some("front.example"));
}
