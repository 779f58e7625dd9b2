//! Bodies that flow in both directions at once, in bounded memory.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;
use crate::support::{Config, DEFAULT_TIMEOUT, RawConnection, Tollgate};

#[tokio::test]
async fn each_server_sent_event_arrives_before_next_is_sent() {
    for settings in ["", "retry = { attempts = 2 }"] {
        let (upstream, tollgate) = ScriptedUpstream::start_with_proxy(settings).await;
        let mut client = connect_and_send(&tollgate, GET).await;
        let mut server = upstream.accept_request().await;
        server.send("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n").await;
        assert_eq!(client.read_head().await.unwrap().status(), 200);
        for index in 0..3 {
            let chunk = format!("9\r\ndata: {index}\n\n\r\n");
            server.send(&chunk).await;
            assert_eq!(client.read_until("\n\n\r\n").await, Some(chunk));
        }
    }
}

#[tokio::test]
async fn upload_and_response_interleave_chunk_by_chunk() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let mut client = connect_and_send(&tollgate, build_head("POST /", &["Transfer-Encoding: chunked"])).await;
    let mut server = upstream.accept().await;
    assert_eq!(server.read_head().await.unwrap().header("transfer-encoding"), Some("chunked"));
    server.send(CHUNKED_HEAD).await;
    client.read_head().await.unwrap();
    for chunk in ["3\r\none\r\n", "3\r\ntwo\r\n", "0\r\n\r\n"] {
        client.send(chunk).await;
        assert_eq!(server.read_exact(chunk.len()).await.unwrap(), chunk.as_bytes());
        server.send(chunk).await;
        assert_eq!(client.read_exact(chunk.len()).await.unwrap(), chunk.as_bytes());
    }
    client.send(GET).await;
    assert!(server.read_head().await.is_some(), "both connections are reused");
}

#[tokio::test]
async fn pause_inside_chunk_framing_does_not_end_body() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let mut client = connect_and_send(&tollgate, build_head("POST /", &["Transfer-Encoding: chunked"])).await;
    let mut server = upstream.accept_request().await;
    server.send(CHUNKED_HEAD).await;
    client.read_head().await.unwrap();
    // Each write ends where the parser yields no data. Forwarding that as an empty chunk would end the body.
    for (chunk, relayed) in
        [("1\r\na\r\n1", "1\r\na\r\n"), ("\r\nb\r", "1\r\nb\r\n"), ("\n1\r\nc\r\n1\r\n", "1\r\nc\r\n")]
            .into_iter()
            .chain([("d\r\n0\r\n", "1\r\nd\r\n"), ("\r\n", "0\r\n\r\n")])
    {
        client.send(chunk).await;
        assert_eq!(server.read_exact(relayed.len()).await.unwrap(), relayed.as_bytes());
        server.send(chunk).await;
        assert_eq!(client.read_exact(relayed.len()).await.unwrap(), relayed.as_bytes());
    }
}

#[tokio::test]
async fn client_that_reads_after_upload_does_not_deadlock_with_early_response() {
    const SIZE: usize = 24 * MIB;
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let mut client = connect_and_send(&tollgate, build_head("POST /", &[&format!("Content-Length: {SIZE}")])).await;
    let mut server = upstream.accept_request().await;
    let body = build_pattern(SIZE);
    server.send(format!("HTTP/1.1 200 OK\r\nContent-Length: {SIZE}\r\n\r\n")).await;
    let (mut from, mut to) = server.stream.split();
    let (mut uploaded, client_task) = (vec![0; SIZE], async {
        client.send(&body).await;
        client.read_message().await
    });
    // The exchange ends with the response, so the last byte is sent only after the whole upload has arrived.
    let server_task = async {
        tokio::try_join!(from.read_exact(&mut uploaded), to.write_all(&body[..SIZE - 1])).unwrap();
        to.write_all(&body[SIZE - 1..]).await.unwrap();
    };
    let all = async { tokio::join!(client_task, server_task).0 };
    let response = timeout(DEFAULT_TIMEOUT, all).await.expect("no deadlock");
    assert!(response.unwrap().body == body && uploaded == body);
}

#[tokio::test]
async fn client_that_disconnects_closes_upstream_connection() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    for response_so_far in ["", CHUNKED_HEAD] {
        let mut client = connect_and_send(&tollgate, GET).await;
        let mut server = upstream.accept_request().await;
        server.send(response_so_far).await;
        if !response_so_far.is_empty() {
            client.read_head().await.unwrap();
        }
        drop(client);
        assert_eq!(server.read_to_end().await, "");
    }
}

#[tokio::test]
async fn aborted_upload_never_looks_complete() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    for (framing, partial_body) in [("Transfer-Encoding: chunked", "4\r\nhalf\r\n"), ("Content-Length: 8", "half")] {
        let client = connect_and_send(&tollgate, build_head("POST /", &[framing]) + partial_body).await;
        let mut server = upstream.accept_request().await;
        server.read_until(partial_body).await.unwrap();
        drop(client);
        assert_eq!(server.read_to_end().await, "");
    }
}

#[tokio::test]
async fn gibibyte_each_way_adds_under_20_mib_of_memory() {
    const SIZE: usize = 1024 * MIB;
    async fn transfer_body(from: &mut RawConnection, to: &mut RawConnection) {
        let (chunk, mut received) = (build_pattern(MIB), vec![0; MIB]);
        for _ in 0..SIZE / MIB {
            let both = async { tokio::try_join!(from.stream.write_all(&chunk), to.stream.read_exact(&mut received)) };
            timeout(DEFAULT_TIMEOUT, both).await.unwrap().unwrap();
            assert!(received == chunk);
        }
    }
    // With `retry`, tollgate also buffers the start of an upload.
    let upstream = ScriptedUpstream::start();
    let config =
        Config::public(&upstream.url()).upstream("retry = { attempts = 2 }").tables("[server]\nmax_body = \"2GiB\"");
    let tollgate = Tollgate::start(&config).await;
    let mut client = connect_and_send(&tollgate, GET).await;
    let mut server = upstream.accept_request().await;
    server.send(OK).await;
    assert_eq!(read_status(&mut client).await, 200);
    let before = tollgate.process.get_rss();

    client.send(build_head("PUT /", &[&format!("Content-Length: {SIZE}")])).await;
    server.read_head().await.unwrap();
    transfer_body(&mut client, &mut server).await;
    server.send(format!("HTTP/1.1 200 OK\r\nContent-Length: {SIZE}\r\n\r\n")).await;
    client.read_head().await.unwrap();
    transfer_body(&mut server, &mut client).await;
    let added = tollgate.process.get_peak_rss() - before;
    assert!(added < 20 * MIB as u64, "{added} bytes");
}
