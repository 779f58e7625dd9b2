//! Upstreams that stall, disconnect, respond early or send extra bytes.

use futures_util::future::join_all;
use tokio::io::AsyncReadExt;

use super::*;
use crate::support::{
    Config, DEFAULT_TIMEOUT, Port, RawConnection, RawUpstream, RequestBuilderExt, Tollgate, Upstream, build_client,
};

/// Leaves an idle connection in the pool, and returns both its ends.
async fn warm_up_pool(upstream: &ScriptedUpstream, tollgate: &Tollgate) -> (RawConnection, RawConnection) {
    let mut client = connect_and_send(tollgate, GET).await;
    let mut server = upstream.accept_request().await;
    server.send(OK).await;
    assert_eq!(read_status(&mut client).await, 200);
    (client, server)
}

/// Sends a POST, which is never retried, and asserts that it arrives on a new connection.
async fn assert_next_request_uses_new_connection(upstream: &ScriptedUpstream, client: &mut RawConnection) {
    client.send(build_head("POST /", &[])).await;
    upstream.accept_request().await.send("HTTP/1.0 200 OK\r\n\r\nfresh").await;
    assert_eq!(client.read_message().await.unwrap().text(), "fresh");
}

#[tokio::test]
async fn upstream_that_is_down_returns_502_until_it_is_back() {
    let port = Port::reserve();
    let tollgate = Tollgate::start(&Config::public(&port.url())).await;
    let mut client = RawConnection::connect(tollgate.address()).await;
    assert_eq!(client.send_and_receive(build_head("POST /", &["Content-Length: 2"]) + "hi").await.status(), 502);
    tollgate.wait_for_log("cannot connect to the upstream").await;
    let _upstream = Upstream::listen(port.address(), |_| async { "ok" });
    assert_eq!(client.send_and_receive(GET).await.status(), 200);
}

#[tokio::test]
async fn unresponsive_upstream_returns_504_and_late_response_is_discarded() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("timeout = \"500ms\"").await;
    for upstream_bytes in ["", "HTTP/1.1 200 OK\r\nContent-"] {
        let mut client = connect_and_send(&tollgate, build_head("POST /", &[])).await;
        let mut server = upstream.accept_request().await;
        server.send(upstream_bytes).await;
        let response = client.read_message().await.unwrap();
        assert_eq!((response.status(), response.header("retry-after")), (504, None));
        assert_eq!(server.read_to_end().await, "");
    }
}

#[tokio::test]
async fn upstream_that_stops_reading_returns_504() {
    let (_upstream, tollgate) = ScriptedUpstream::start_with_proxy("timeout = \"500ms\"").await;
    let request = build_head("POST /", &[&format!("Content-Length: {}", 32 * MIB)]);
    let mut client = connect_and_send(&tollgate, [request.into_bytes(), vec![0; 32 * MIB]].concat()).await;
    assert_eq!(read_status(&mut client).await, 504);
}

#[tokio::test]
async fn stalled_response_is_aborted_without_final_chunk() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("timeout = \"2s\"").await;
    let mut client = connect_and_send(&tollgate, GET).await;
    let mut server = upstream.accept_request().await;
    server.send(format!("{CHUNKED_HEAD}4\r\nhalf\r\n")).await;
    assert_eq!(client.read_head().await.unwrap().status(), 200);
    assert_eq!(client.read_to_end().await, "4\r\nhalf\r\n");
}

#[tokio::test]
async fn truncated_response_never_looks_complete() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let responses = [
        "HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\nhalf".to_owned(),
        format!("{CHUNKED_HEAD}4\r\nhalf\r\n"),
        format!("{CHUNKED_HEAD}8\r\nhalf"),
        format!("{CHUNKED_HEAD}4\r\nhalf\r\n0\r\n"),
        format!("{CHUNKED_HEAD}4\r\nhalf\r\nzz\r\n0\r\n\r\n"),
    ];
    for response in &responses {
        let mut client = connect_and_send(&tollgate, GET).await;
        upstream.accept_request().await.send(response).await;
        assert!(client.read_message().await.is_none(), "{response:?}");
    }
    let failures = tollgate.scrape_metrics().await.count("tollgate_requests_total", &[("outcome", "upstream_error")]);
    assert_eq!(failures, responses.len() as u64);
}

#[tokio::test]
async fn truncated_response_to_http_1_0_ends_in_reset() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let mut client = connect_and_send(&tollgate, "GET / HTTP/1.0\r\n\r\n").await;
    upstream.accept_request().await.send(format!("{CHUNKED_HEAD}4\r\nhalf\r\n")).await;
    let end = timeout(DEFAULT_TIMEOUT, client.stream.read_to_end(&mut Vec::new())).await.unwrap();
    assert_eq!(end.unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
}

#[tokio::test]
async fn malformed_response_returns_502() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let mut client = RawConnection::connect(tollgate.address()).await;
    for response in [
        "",
        "SSH-2.0-OpenSSH\r\n",
        "HTTP/1.1 200 OK\r\nContent-Le",
        "HTTP/1.1 200 OK\r\nContent-Length: 2\r\nContent-Length: 3\r\n\r\nok!",
        "HTTP/1.1 200 OK\r\nContent-Length: two\r\n\r\nok",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip\r\n\r\nok",
        "HTTP/1.1 200 OK\r\nA: 1\rB: 2\r\n\r\n",
        "HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
        &format!("HTTP/1.1 200 OK\r\nA: {}\r\n\r\n", "a".repeat(4 * MIB)),
    ] {
        client.send(GET).await;
        upstream.accept_request().await.send(response).await;
        assert_eq!(read_status(&mut client).await, 502, "{response:.80}");
    }
}

#[tokio::test]
async fn nonconforming_response_is_normalized() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let mut client = connect_and_send(&tollgate, GET).await;
    let lines = "Folded: a\r\n Content-Length: 9\r\nSpaced : b\r\nContent-Length: 1\r\nTransfer-Encoding: chunked";
    upstream.accept_request().await.send(format!("HTTP/1.1 200\r\n{lines}\r\n\r\n2\r\nok\r\n0\r\n\r\n")).await;
    let response = client.read_message().await.unwrap();
    assert_eq!(
        (&*response.text(), response.header("spaced"), response.header("content-length")),
        ("ok", Some("b"), None)
    );
    assert!(!response.head.contains("\n "), "{response:?}");
}

#[tokio::test]
async fn early_response_reaches_client_that_is_still_uploading() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let mut client =
        connect_and_send(&tollgate, build_head("POST /", &[&format!("Content-Length: {}", 32 * MIB)])).await;
    let reject = async {
        let mut server = upstream.accept_request().await;
        server.read_exact(1).await.unwrap();
        // Closing over unread bytes resets the connection, so that tollgate's next write fails.
        server.send("HTTP/1.1 413 Too Large\r\nContent-Length: 3\r\n\r\nbig").await;
    };
    assert!(tokio::join!(client.send(vec![0; 32 * MIB]), reject).0);
    assert_eq!(client.read_message().await.unwrap().text(), "big");
}

#[tokio::test]
async fn connection_with_partly_sent_request_is_not_pooled() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let mut client = connect_and_send(&tollgate, build_head("POST /", &["Content-Length: 8"]) + "half").await;
    let mut server = upstream.accept_request().await;
    server.read_until("half").await.unwrap();
    server.send(OK).await;
    assert_eq!(read_status(&mut client).await, 200);
    assert_eq!(server.read_to_end().await, "");
    client.send("rest").await;
    assert_next_request_uses_new_connection(&upstream, &mut client).await;
}

#[tokio::test]
async fn bytes_after_upstream_response_are_discarded() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let mut client = RawConnection::connect(tollgate.address()).await;
    for response in [OK, "HTTP/1.1 204 No Content\r\n\r\n", &format!("{CHUNKED_HEAD}0\r\n\r\n")] {
        client.send(GET).await;
        let mut server = upstream.accept_request().await;
        server.send(format!("{response}{OK}")).await;
        client.read_message().await.unwrap();
        assert_next_request_uses_new_connection(&upstream, &mut client).await;
    }
}

#[tokio::test]
async fn idle_connection_that_receives_data_or_eof_is_not_reused() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    for unsolicited_response in [Some("HTTP/1.1 408 Timeout\r\nContent-Length: 0\r\n\r\n"), None] {
        let (mut client, mut server) = warm_up_pool(&upstream, &tollgate).await;
        match unsolicited_response {
            Some(bytes) => assert!(server.send(bytes).await),
            None => drop(server),
        }
        // After a round trip through the same worker thread, tollgate has seen the event on the idle connection.
        client.send_and_receive(build_head("GET /_tollgate/none", &[])).await;
        assert_next_request_uses_new_connection(&upstream, &mut client).await;
    }
}

#[tokio::test]
async fn upstream_connection_with_connection_close_is_not_pooled() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let mut client = RawConnection::connect(tollgate.address()).await;
    for value in ["close", "keep-alive, close"] {
        client.send(GET).await;
        let mut server = upstream.accept_request().await;
        server.send(format!("HTTP/1.1 204 No Content\r\nConnection: {value}\r\n\r\n")).await;
        assert_eq!(read_status(&mut client).await, 204);
        assert_next_request_uses_new_connection(&upstream, &mut client).await;
    }
}

#[tokio::test]
async fn pooled_connection_failure_retries_put_but_not_post() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let (mut client, mut server) = warm_up_pool(&upstream, &tollgate).await;
    client.send(build_head("PUT /", &["Content-Length: 2"]) + "hi").await;
    server.read_message().await.unwrap();
    drop(server);
    let mut server = upstream.accept().await;
    assert_eq!(server.read_message().await.unwrap().text(), "hi");
    server.send(OK).await;
    assert_eq!(read_status(&mut client).await, 200);

    client.send(build_head("POST /", &["Content-Length: 2"]) + "hi").await;
    server.read_message().await.unwrap();
    drop(server);
    let response = client.read_message().await.unwrap();
    assert_eq!((response.status(), response.header("retry-after"), upstream.server.connection_count()), (502, None, 2));
}

#[tokio::test]
async fn request_that_breaks_its_connection_is_retried_only_once() {
    const POOLED: usize = 8;
    let (killed, mut kills) = mpsc::unbounded_channel();
    let all_arrived = std::sync::Arc::new(tokio::sync::Barrier::new(POOLED));
    let upstream = RawUpstream::with_handler(move |mut connection, _| {
        let (killed, all_arrived) = (killed.clone(), all_arrived.clone());
        async move {
            while let Some(request) = connection.read_head().await {
                if request.first_line().contains("/fatal") {
                    return killed.send(()).unwrap();
                }
                all_arrived.wait().await;
                connection.send(OK).await;
            }
        }
    });
    let tollgate = Tollgate::start(&Config::public(&upstream.url()).tables("[server]\nthreads = 1")).await;
    join_all((0..POOLED).map(|_| tollgate.get("/").fetch())).await;
    assert_eq!(tollgate.get("/fatal").fetch().await.status, 502);
    assert_eq!(std::iter::from_fn(|| kills.try_recv().ok()).count(), 2);
}

#[tokio::test]
async fn responses_are_never_mixed_between_clients_during_disconnects_and_errors() {
    let upstream = RawUpstream::with_handler(|mut connection, _| async move {
        while let Some(request) = connection.read_message().await {
            let response =
                format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{}", request.body.len(), request.text());
            match request.header("x-fault") {
                Some("0") => {
                    connection.send(&response[..response.len() - 1]).await;
                    return;
                }
                Some("1") => return,
                Some("2") => connection.send(format!("{response}junk")).await,
                _ => connection.send(response).await,
            };
        }
    });
    let tollgate = Tollgate::start(&Config::public(&upstream.url())).await;
    let run_client = async |client_index: usize| {
        let client = build_client();
        for iteration in 0..40 {
            let (body, fault) =
                (format!("{client_index}.{iteration} ").repeat(1 + iteration * 100), (client_index + iteration) % 8);
            if fault == 3 {
                connect_and_send(
                    &tollgate,
                    build_head("POST /", &[&format!("Content-Length: {}", body.len())]) + &body,
                )
                .await;
                continue;
            }
            let response =
                client.post(tollgate.url("/")).header("x-fault", fault).body(body.clone()).send().await.unwrap();
            match (fault, response.status().as_u16(), response.text().await) {
                (0, 200, Err(_)) | (1, 502, Ok(_)) => {}
                (2.., 200, Ok(text)) => assert!(text == body),
                other => panic!("{other:?}"),
            }
        }
    };
    join_all((0..16).map(run_client)).await;
}
