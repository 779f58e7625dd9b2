//! Which parts of requests and responses are forwarded, and which are hop-by-hop.

use reqwest::Method;
use tokio::io::AsyncWriteExt;

use super::*;
use crate::support::{ASH, Config, RawConnection, RequestBuilderExt, Tollgate, Upstream, wait_until};

#[tokio::test]
async fn every_method_arrives_with_its_target_and_body() {
    let upstream = Upstream::with_handler(|request| async { request.body });
    let tollgate = Tollgate::start(&Config::public(&upstream.url())).await;
    for method in ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "PROPFIND", "QUERY"] {
        for body in [build_pattern(0), build_pattern(1), build_pattern(300_000)] {
            let target = "/a%20b/%7Ec;v=1?q=%2f+x&q=&z";
            let response = tollgate.request(Method::from_bytes(method.as_bytes()).unwrap(), target);
            let response = response.body(body.clone()).fetch().await;
            assert_eq!((upstream.last_request().method.as_str(), &*upstream.last_request().target), (method, target));
            assert!(response.status == 200 && response.body == body, "{method} with {} bytes", body.len());
        }
    }
}

#[tokio::test]
async fn trace_cannot_echo_upstream_credential() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).upstream("headers = { X-Token = \"t\" }")).await;
    let response = tollgate.request(Method::TRACE, "/").key(ASH).fetch().await;
    assert_eq!((response.status, upstream.request_count()), (405, 0));
}

#[tokio::test]
async fn headers_keep_their_case_repeats_and_bytes_both_ways() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let lines = "X-lOwEr: café\r\nX-Twice: 1\r\nX-Twice: 2\r\nX-Empty: \r\nContent-Encoding: gzip\r\n";
    let mut client =
        connect_and_send(&tollgate, format!("GET /é?ü=[1]|{{2}} HTTP/1.1\r\nHost: x\r\n{lines}\r\n")).await;
    let mut server = upstream.accept().await;
    let request = server.read_head().await.unwrap();
    assert_eq!(request.first_line(), "GET /é?ü=[1]|{2} HTTP/1.1");
    assert!(request.head.contains(lines), "{request:?}");
    assert_eq!((request.header("content-length"), request.header("transfer-encoding")), (None, None));

    let lines = format!("{lines}Set-Cookie: a=1\r\nSet-Cookie: b=2\r\nLocation: /there\r\n");
    server.send(format!("HTTP/1.1 302 Found\r\n{lines}Content-Length: 0\r\n\r\n")).await;
    let response = client.read_message().await.unwrap();
    assert!(response.status() == 302 && response.head.contains(&lines), "{response:?}");
}

#[tokio::test]
async fn plain_upstream_errors_pass_through_once() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let mut client = connect_and_send(&tollgate, GET).await;
    let mut server = upstream.accept_request().await;
    for status_code in [404, 429, 500, 503, 599] {
        server.send(format!("HTTP/1.1 {status_code} No\r\nRetry-After: 7\r\nContent-Length: 3\r\n\r\nwhy")).await;
        let response = client.read_message().await.unwrap();
        assert_eq!(
            (response.status(), response.header("retry-after"), &*response.text()),
            (status_code, Some("7"), "why")
        );
        client.send(GET).await;
        server.read_head().await.unwrap();
    }
}

#[tokio::test]
async fn head_204_and_304_have_no_body_and_keep_both_connections() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let mut client = connect_and_send(&tollgate, GET).await;
    let mut server = upstream.accept_request().await;
    server.send(OK).await;
    assert_eq!(read_status(&mut client).await, 200);
    for (method, status_code, framing, length) in [
        ("HEAD", 200, "Content-Length: 500\r\n", Some("500")),
        ("HEAD", 200, "Transfer-Encoding: chunked\r\n", None),
        ("HEAD", 200, "", None),
        ("GET", 204, "", None),
        ("GET", 204, "Content-Length: 0\r\n", None),
        ("GET", 304, "Content-Length: 500\r\n", Some("500")),
        ("GET", 304, "Transfer-Encoding: chunked\r\n", None),
        ("GET", 200, "Content-Length: 0\r\n", Some("0")),
    ] {
        client.send(build_head(&format!("{method} /"), &[])).await;
        server.read_head().await.expect("the same connection");
        server.send(format!("HTTP/1.1 {status_code} X\r\n{framing}\r\n")).await;
        let response = client.read_head().await.unwrap();
        assert!(response.head.starts_with(&format!("HTTP/1.1 {status_code} ")), "{response:?}");
        assert_eq!((response.header("content-length"), response.header("transfer-encoding")), (length, None));
    }
}

#[tokio::test]
async fn rejected_head_request_gets_no_body() {
    let tollgate = Tollgate::start(&Config::with_keys(&Upstream::start().url())).await;
    let mut client = connect_and_send(&tollgate, build_head("HEAD /", &["Connection: close"])).await;
    assert_eq!(client.read_head().await.unwrap().status(), 401);
    assert_eq!(client.read_to_end().await, "");
}

#[tokio::test]
async fn expect_gets_its_100_only_once_request_is_admitted() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).plan("limits = [\"1/hour\"]")).await;
    let request = build_head("PUT /", &["Expect: 100-continue", "Content-Length: 5", &format!("x-api-key: {ASH}")]);
    let mut client = connect_and_send(&tollgate, &request).await;
    assert_eq!(read_status(&mut client).await, 100);
    assert_eq!(client.send_and_receive("hello").await.status(), 200);
    assert_eq!((&upstream.last_request().body[..], upstream.last_request().header("expect")), (&b"hello"[..], None));

    let rejection = client.send_and_receive(&request).await;
    assert_eq!((rejection.status(), rejection.header("connection")), (429, Some("close")));
    assert_eq!(client.read_to_end().await, "");
}

#[tokio::test]
async fn interim_responses_are_not_treated_as_final() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let mut client = connect_and_send(&tollgate, GET).await;
    let interim = "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n";
    upstream.accept_request().await.send(format!("{interim}{OK}")).await;
    let response = client.read_message().await.unwrap();
    assert_eq!((response.status(), &*response.text(), response.header("link")), (200, "ok", None));
}

#[tokio::test]
async fn pipelined_requests_are_served_in_order_over_one_upstream_connection() {
    let upstream = Upstream::with_handler(|request| async move { format!("{} {:?}", request.target, request.body) });
    let tollgate = Tollgate::start(&Config::public(&upstream.url())).await;
    let requests = [
        build_head("POST /1", &["Content-Length: 3"]) + "one\r\n",
        build_head("POST /2", &["Transfer-Encoding: chunked"]) + "1;x=y\r\nt\r\n2\r\nwo\r\n0\r\nTrailer: 1\r\n\r\n",
        build_head("POST /3", &["Transfer-Encoding: chunked"]) + "0\r\n\r\n",
        build_head("GET /4", &[]),
    ];
    let bytes = requests.concat().into_bytes();
    let mut client = RawConnection::connect(tollgate.address()).await;
    for size in [bytes.len(), 7, 1] {
        for chunk in bytes.chunks(size) {
            client.send(chunk).await;
        }
        for expected in ["/1 b\"one\"", "/2 b\"two\"", "/3 b\"\"", "/4 b\"\""] {
            assert_eq!(client.read_message().await.unwrap().text(), expected);
        }
    }
    assert!(upstream.get_requests().iter().all(|request| request.peer == upstream.last_request().peer));
}

#[tokio::test]
async fn body_of_rejected_request_is_never_parsed_as_request() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url())).await;
    let key = format!("x-api-key: {ASH}");
    let hidden = build_head("GET /hidden", &[&key]);
    let mut client = RawConnection::connect(tollgate.address()).await;
    for request in [
        build_head("POST /", &[&format!("Content-Length: {}", hidden.len())]) + &hidden,
        build_head("POST /", &["Transfer-Encoding: chunked"]) + &format!("{:x}\r\n{hidden}\r\n0\r\n\r\n", hidden.len()),
    ] {
        assert_eq!(client.send_and_receive(request).await.status(), 401);
        assert_eq!(client.send_and_receive(build_head("GET /next", &[&key])).await.status(), 200);
    }
    assert_eq!(upstream.get_requests().iter().map(|request| &*request.target).collect::<Vec<_>>(), ["/next"; 2]);
}

#[tokio::test]
async fn connection_close_header_closes_connection() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::public(&upstream.url())).await;
    for line in ["Connection: close", "Connection: keep-alive, Close"] {
        let mut client = connect_and_send(&tollgate, build_head("GET /", &[line])).await;
        assert_eq!(client.read_message().await.unwrap().header("connection"), Some("close"));
        assert_eq!(client.read_to_end().await, "");
    }
}

#[tokio::test]
async fn http_1_0_is_forwarded_as_1_1_and_response_is_not_chunked() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let mut client = connect_and_send(&tollgate, "GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n").await;
    let mut server = upstream.accept().await;
    let request = server.read_head().await.unwrap();
    assert_eq!((request.first_line(), request.header("host")), ("GET / HTTP/1.1", Some(&upstream.url()[7..])));
    server.send(OK).await;
    assert_eq!(client.read_message().await.unwrap().header("connection"), Some("keep-alive"));

    client.send("GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n").await;
    server.read_head().await.unwrap();
    server.send(format!("{CHUNKED_HEAD}2\r\nok\r\n0\r\n\r\n")).await;
    assert_eq!(client.read_head().await.unwrap().header("transfer-encoding"), None);
    assert_eq!(client.read_to_end().await, "ok");
}

#[tokio::test]
async fn absolute_target_goes_to_configured_upstream_as_path() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::public(&(upstream.url() + "/v1"))).await;
    for (target, sent) in [("http://x/a?b", "/v1/a?b"), ("HTTP://x", "/v1/"), ("http://x?b", "/v1/?b")] {
        assert_eq!(
            read_status(&mut connect_and_send(&tollgate, build_head(&format!("GET {target}"), &[])).await).await,
            200,
            "{target}"
        );
        let request = upstream.last_request();
        assert_eq!((&*request.target, request.header("host")), (sent, Some(&upstream.url()[7..])));
    }
}

#[tokio::test]
async fn preserve_host_passes_client_host_on() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::public(&upstream.url()).upstream("preserve_host = true")).await;
    assert_eq!(read_status(&mut connect_and_send(&tollgate, GET).await).await, 200);
    assert_eq!(upstream.last_request().header("host"), Some("x"));
}

#[tokio::test]
async fn hop_by_hop_headers_stay_on_their_connection() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let lines = [
        "Connection: X-Private",
        "X-Private: 1",
        "Keep-Alive: timeout=9",
        "Proxy-Connection: keep-alive",
        "Proxy-Authorization: Basic eA==",
        "Proxy-Authenticate: Basic",
        "TE: trailers",
        "Trailer: X-Sum",
        "Upgrade: h2c",
    ];
    let mut client = connect_and_send(&tollgate, build_head("GET /", &lines)).await;
    let mut server = upstream.accept().await;
    let request = server.read_head().await.unwrap();
    server.send(format!("HTTP/1.1 200 OK\r\n{}\r\nContent-Length: 0\r\n\r\n", lines.join("\r\n"))).await;
    let response = client.read_message().await.unwrap();
    for line in lines {
        assert!(!request.head.contains(line) && !response.head.contains(line), "{request:?} {response:?}");
    }
}

#[tokio::test]
async fn connection_header_cannot_strip_injected_headers_or_content_length() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).upstream("headers = { X-Token = \"t\" }")).await;
    let named = "Connection: X-Tollgate-Key-Id, X-Request-Id, X-Token, Content-Length";
    let request = build_head("POST /", &[named, &format!("x-api-key: {ASH}"), "Content-Length: 2"]) + "hi";
    assert_eq!(read_status(&mut connect_and_send(&tollgate, request).await).await, 200);
    let request = upstream.last_request();
    assert_eq!((request.header("x-tollgate-key-id"), request.header("x-token")), (Some("ash"), Some("t")));
    assert!(request.header("x-request-id").is_some() && request.body == "hi");
}

#[tokio::test]
async fn unframed_response_is_chunked_and_client_stays_connected() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let mut client = RawConnection::connect(tollgate.address()).await;
    for body in ["until the end", ""] {
        client.send(GET).await;
        upstream.accept_request().await.send(format!("HTTP/1.0 200 OK\r\n\r\n{body}")).await;
        let response = client.read_message().await.unwrap();
        assert_eq!((response.header("transfer-encoding"), &*response.text()), (Some("chunked"), body));
    }
}

#[tokio::test]
async fn half_closed_client_still_gets_response() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::public(&upstream.url())).await;
    // The half-close grace period is short, so a scheduling delay may require another attempt.
    wait_until("the response arrives", async || {
        let mut client = connect_and_send(&tollgate, GET).await;
        client.stream.shutdown().await.unwrap();
        client.read_message().await.is_some_and(|response| response.text() == "ok")
    })
    .await;
}
