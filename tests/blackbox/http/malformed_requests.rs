//! Ambiguous or malformed requests are rejected, the connection is closed, and no pipelined request is served.

use super::*;
use crate::support::{Config, Tollgate, Upstream};

async fn assert_all_rejected(status_code: u16, requests: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::public(&upstream.url())).await;
    for request in requests {
        let escaped_request = request.as_ref().escape_ascii().to_string();
        let mut client = connect_and_send(&tollgate, [request.as_ref(), GET.as_bytes()].concat()).await;
        let response = client.read_message().await.unwrap_or_else(|| panic!("no response to {escaped_request}"));
        assert_eq!(
            (response.status(), response.header("connection")),
            (status_code, Some("close")),
            "{escaped_request}"
        );
        assert_eq!(response.header("content-type"), Some("application/problem+json"), "{escaped_request}");
        assert_eq!((&*client.read_to_end().await, upstream.request_count()), ("", 0), "{escaped_request}");
    }
    assert_eq!(read_status(&mut connect_and_send(&tollgate, GET).await).await, 200);
    assert!(!tollgate.read_logs().contains("panicked"));
}

#[tokio::test]
async fn bad_header_is_rejected() {
    let lines = ["No colon", "Space : x", ": x", "A: 1\r\n folded", "A: \0", "A: 1\rB: 2", "Bäd: 1", " Leading: 1"];
    assert_all_rejected(400, lines.map(|line| build_head("GET /", &[line]))).await;
}

#[tokio::test]
async fn invalid_http_1_request_line_is_rejected() {
    let requests: [&[u8]; _] = [
        b"GET /\r\n\r\n",
        b"GET / HTTP/1.2\r\nHost: x\r\n\r\n",
        b"G(T / HTTP/1.1\r\nHost: x\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"\x16\x03\x01\x02\x00\x01\r\n\r\n",
    ];
    assert_all_rejected(400, requests).await;
}

#[tokio::test]
async fn tls_handshake_on_plain_port_is_rejected_immediately() {
    let config = Config::public(&Upstream::start().url()).tables("[caps]\nheader_time = \"1h\"");
    let tollgate = Tollgate::start(&config).await;
    let response = connect_and_send(&tollgate, b"\x16\x03\x01\x02\x00\x01").await.read_message().await.unwrap();
    assert!(response.status() == 400 && response.text().contains("TLS"), "{response:?}");
}

#[tokio::test]
async fn connect_is_rejected() {
    assert_all_rejected(405, ["CONNECT x:443 HTTP/1.1\r\nHost: x:443\r\n\r\n"]).await;
}

#[tokio::test]
async fn missing_duplicate_or_mismatched_host_is_rejected() {
    let requests = [
        "GET / HTTP/1.1\r\n\r\n".into(),
        build_head("GET /", &["Host: y"]),
        build_head("GET http://y/", &[]),
        build_head("GET http://y@x/", &[]),
        "GET / HTTP/1.1\r\nHost: y@x\r\n\r\n".into(),
    ];
    assert_all_rejected(400, requests).await;
}

#[tokio::test]
async fn target_that_is_not_path_is_rejected() {
    let targets: [&[u8]; _] = [b"*", b"a/b", b"?a", b"x:80", b"ftp://x/", b"http:/a", b"/\xff", b"\\a"];
    assert_all_rejected(400, targets.map(|target| [b"OPTIONS ", target, b" HTTP/1.1\r\nHost: x\r\n\r\n"].concat()))
        .await;
}

#[tokio::test]
async fn spaces_controls_and_fragments_in_target_never_reach_upstream_raw() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    for (target, escaped) in
        [("/a b", "/a%20b"), ("/a HTTP/1.1\rb", "/a%20HTTP/1.1%0Db"), ("/a\tb", "/a%09b"), ("/a#/../b", "/a")]
    {
        let mut client = connect_and_send(&tollgate, build_head(&format!("GET {target}"), &[])).await;
        tokio::select! {
            status_code = read_status(&mut client) => assert_eq!(status_code, 400),
            mut server = upstream.accept() => {
                assert_eq!(server.read_head().await.unwrap().first_line(), format!("GET {escaped} HTTP/1.1"));
                server.send("HTTP/1.0 204 No Content\r\n\r\n").await;
            }
        }
    }
}

#[tokio::test]
async fn ambiguous_length_is_rejected() {
    let framings = [
        "Content-Length: 5\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked\r\ncontent-length: 0",
        "Content-Length: 5\r\nContent-Length: 0",
        "Content-Length: 5, 0",
        "Content-Length: +5",
        "Content-Length: -1",
        "Content-Length: 0x5",
        "Content-Length: ",
        "Content-Length: 18446744073709551621",
        "Transfer-Encoding: identity",
        "Transfer-Encoding: xchunked",
        "Transfer-Encoding: gzip, chunked",
        "Transfer-Encoding: chunked, identity",
        "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: \x0bchunked",
        "Transfer-Encoding: ",
    ];
    let http_1_0_head = "POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n".to_owned();
    let heads = framings.map(|framing| build_head("POST /", &[framing])).into_iter().chain([http_1_0_head]);
    assert_all_rejected(400, heads.map(|head| head + "0\r\n\r\n")).await;
}

#[tokio::test]
async fn malformed_chunk_is_rejected_and_its_request_never_completes() {
    let chunks = [
        "z\r\nhello\r\n",
        "-5\r\nhello\r\n",
        "0x5\r\nhello\r\n",
        "5\nhello\r\n",
        "5\r\nhello\n",
        "3\r\nhello\r\n",
        "ffffffffffffffff\r\n",
        "10000000000000005\r\nhello\r\n",
        "0\r\n\n",
    ];
    let start = build_head("POST /", &["Transfer-Encoding: chunked"]);
    let requests = chunks.map(|chunk| ["", "2\r\nok\r\n"].map(|prefix| format!("{start}{prefix}{chunk}0\r\n\r\n")));
    assert_all_rejected(400, requests.concat()).await;
}

#[tokio::test]
async fn connection_header_that_is_malformed_or_names_vital_header_is_rejected() {
    let values = ["Host", "keep-alive, X-Forwarded-For", "x-forwarded-proto", "a b", "\"close\"", "a;b"];
    assert_all_rejected(400, values.map(|value| build_head("GET /", &[&format!("Connection: {value}")]))).await;
}

#[tokio::test]
async fn oversized_head_is_rejected() {
    let long = "a".repeat(33 << 10);
    let requests = [
        build_head(&format!("GET /{long}"), &[]),
        build_head("GET /", &[&format!("A: {long}")]),
        build_head("GET /", &["A: 1"; 256]),
    ];
    assert_all_rejected(431, requests).await;
}

#[tokio::test]
async fn url_of_16000_characters_and_long_cookie_pass() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::public(&upstream.url())).await;
    let (target, cookie) = (format!("/?{}", "a".repeat(16_000)), format!("Cookie: {}", "b".repeat(15_000)));
    assert_eq!(
        read_status(&mut connect_and_send(&tollgate, build_head(&format!("GET {target}"), &[&cookie])).await).await,
        200
    );
    assert_eq!(upstream.last_request().target, target);
}
