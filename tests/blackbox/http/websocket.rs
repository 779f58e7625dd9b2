//! WebSockets are counted once and hold a concurrency permit while open. No other upgrade is forwarded.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::certificates::{CertificateAuthority, TLS};
use super::*;
use crate::support::{
    ASH, Config, DEFAULT_TIMEOUT, RawConnection, RequestBuilderExt, Store, TestEnvironment, Tollgate, on_both_stores,
    wait_until,
};

const UPGRADE_RESPONSE: &str = "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: yes\r\n\r\n";

fn build_handshake() -> String {
    let key = format!("x-api-key: {ASH}");
    build_head("GET /chat", &["Connection: keep-alive, Upgrade", "Upgrade: WebSocket", "Sec-WebSocket-Key: k", &key])
}

/// Completes a WebSocket handshake, and returns the downstream and the upstream connection.
async fn open_websocket(upstream: &ScriptedUpstream, tollgate: &Tollgate) -> (RawConnection, RawConnection) {
    let mut client = connect_and_send(tollgate, build_handshake()).await;
    let mut server = upstream.accept_request().await;
    server.send(UPGRADE_RESPONSE).await;
    assert_eq!(client.read_head().await.unwrap().status(), 101);
    (client, server)
}

#[tokio::test]
async fn frames_pass_both_ways_even_those_sent_with_handshake() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let mut client = connect_and_send(&tollgate, build_handshake() + "eager").await;
    let mut server = upstream.accept().await;
    let request = server.read_head().await.unwrap();
    assert_eq!((request.header("upgrade"), request.header("sec-websocket-key")), (Some("websocket"), Some("k")));
    server.send(format!("{UPGRADE_RESPONSE}welcome")).await;
    let response = client.read_head().await.unwrap();
    let headers =
        ["connection", "upgrade", "sec-websocket-accept", "transfer-encoding"].map(|name| response.header(name));
    assert_eq!((response.status(), headers), (101, [Some("upgrade"), Some("websocket"), Some("yes"), None]));
    assert_eq!(client.read_exact(7).await.unwrap(), b"welcome");
    assert_eq!(server.read_exact(5).await.unwrap(), b"eager");

    let frames = build_pattern(16 * MIB);
    assert!(tokio::join!(client.send(&frames), server.read_exact(frames.len())).1.unwrap() == frames);
    assert!(tokio::join!(server.send(&frames), client.read_exact(frames.len())).1.unwrap() == frames);
    server.send("bye").await;
    drop(server);
    assert_eq!(client.read_to_end().await, "bye");
}

on_both_stores!(websocket_is_counted_once_and_holds_concurrency_permit_until_closed);

async fn websocket_is_counted_once_and_holds_concurrency_permit_until_closed(store: Store) {
    let upstream = ScriptedUpstream::start();
    let config = Config::with_keys(&upstream.url()).plan("limits = [\"10/hour\"]\nconcurrency = 1");
    let tollgate = TestEnvironment::new(&config).store(&store).start().await;
    for client_closes in [true, false] {
        let (mut client, mut server) = open_websocket(&upstream, &tollgate).await;
        client.send(GET.repeat(20)).await;
        server.read_exact(GET.len() * 20).await.unwrap();
        assert_eq!(tollgate.get("/").key(ASH).fetch().await.status, 429);
        let mut other = if client_closes { (drop(client), server).1 } else { (drop(server), client).1 };
        assert_eq!(other.read_to_end().await, "");

        let respond = async { upstream.accept_request().await.send("HTTP/1.0 204 No Content\r\n\r\n").await };
        let admitted = wait_until("the concurrency permit is free", async || {
            let response = tollgate.get("/").key(ASH).fetch().await;
            response.status == 204
                && response.numeric_header("x-ratelimit-remaining") == if client_closes { 8 } else { 6 }
        });
        tokio::join!(respond, admitted);
    }
}

#[tokio::test]
async fn websocket_works_over_tls() {
    let (authority, upstream) = (CertificateAuthority::new(), ScriptedUpstream::start());
    let tollgate = authority.serve(&Config::public(&upstream.url()).tables(TLS)).await;
    let mut client = authority.connect(tollgate.address(), "http/1.1").await.unwrap();
    client.write_all(build_handshake().as_bytes()).await.unwrap();
    let mut server = upstream.accept_request().await;
    server.send(UPGRADE_RESPONSE).await;
    client.write_all(b"ping").await.unwrap();
    assert_eq!(server.read_exact(4).await.unwrap(), b"ping");
    server.send("pong").await;
    drop(server);
    let mut received = String::new();
    timeout(DEFAULT_TIMEOUT, client.read_to_string(&mut received)).await.unwrap().unwrap();
    assert!(received.starts_with("HTTP/1.1 101 ") && received.ends_with("\r\n\r\npong"), "{received}");
}

#[tokio::test]
async fn idle_websocket_survives_every_timeout_and_reload() {
    let settings = "timeout = \"2s\"\n[caps]\nstall_time = \"2s\"\nidle_time = \"2s\"";
    let (upstream, mut tollgate) = ScriptedUpstream::start_with_proxy(settings).await;
    let (mut client, mut server) = open_websocket(&upstream, &tollgate).await;
    tollgate.write_config(&Config::public(&upstream.url()).tables("[server]\nthreads = 1"));
    assert!(timeout(std::time::Duration::from_secs(3), client.read_exact(1)).await.is_err());
    client.send("ping").await;
    assert_eq!(server.read_exact(4).await.unwrap(), b"ping");
}

#[tokio::test]
async fn websocket_is_closed_when_client_stops_reading() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("[caps]\nstall_time = \"500ms\"").await;
    let (_client, mut server) = open_websocket(&upstream, &tollgate).await;
    timeout(DEFAULT_TIMEOUT, async { while server.send(vec![0; MIB]).await {} }).await.expect("a close");
    wait_for_cap_hit(&tollgate, "stall_time").await;
}

#[tokio::test]
async fn declined_handshake_opens_no_tunnel() {
    let upstream = ScriptedUpstream::start();
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url())).await;
    for (upstream_bytes, status_code) in [
        ("HTTP/1.1 426 Upgrade Required\r\nConnection: close\r\nContent-Length: 0\r\n\r\n", 426),
        ("HTTP/1.1 101 Switching Protocols\r\n\r\n", 502),
        ("HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n", 502),
    ] {
        let mut client = connect_and_send(&tollgate, build_handshake() + GET).await;
        let mut server = upstream.accept_request().await;
        server.send(upstream_bytes).await;
        assert_eq!([read_status(&mut client).await, read_status(&mut client).await], [status_code, 401]);
        assert_eq!(server.read_to_end().await, "");
    }
}

#[tokio::test]
async fn no_other_upgrade_is_forwarded() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    for request in [
        build_head("GET /", &["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AA"]),
        build_head("GET /", &["Upgrade: websocket"]),
        build_handshake().replace("HTTP/1.1", "HTTP/1.0"),
        build_handshake().replace("GET", "POST"),
        build_handshake().replace("Host: x", "Host: x\r\nContent-Length: 2") + "hi",
    ] {
        let mut client = connect_and_send(&tollgate, &request).await;
        let mut server = upstream.accept().await;
        assert_eq!(server.read_message().await.unwrap().header("upgrade"), None, "{request}");
        server.send(UPGRADE_RESPONSE).await;
        assert_eq!(read_status(&mut client).await, 502, "{request}");
    }
}
