//! Trailers of chunked requests and responses.

use super::*;
use crate::support::ASH;

const DATA_CHUNK: &str = "2\r\nok\r\n";
const CHECKSUM: &str = "X-Checksum: abc\r\n";

fn build_chunked_body(trailer_lines: &str) -> String {
    format!("{DATA_CHUNK}0\r\n{trailer_lines}\r\n")
}

/// Reads a message head, and returns the chunked body that follows it with its framing.
async fn read_raw_body(connection: &mut RawConnection) -> String {
    connection.read_head().await.expect("a head");
    connection.read_until("\r\n\r\n").await.expect("a complete body")
}

#[tokio::test]
async fn trailers_are_forwarded_in_both_directions_and_connections_are_reused() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let body = build_chunked_body(CHECKSUM);
    let request = build_head("PUT /", &["Transfer-Encoding: chunked"]) + &body;
    let mut client = connect_and_send(&tollgate, request.repeat(2)).await;
    let mut server = upstream.accept().await;
    for _ in 0..2 {
        assert_eq!(read_raw_body(&mut server).await, body);
        server.send(format!("{CHUNKED_HEAD}{body}")).await;
        assert_eq!(read_raw_body(&mut client).await, body);
    }
}

#[tokio::test]
async fn trailer_cannot_set_framing_routing_credential_or_identity_header() {
    let upstream = ScriptedUpstream::start();
    let config = Config::with_keys(&upstream.url()).upstream("headers = { X-Token = \"t\" }");
    let tollgate = Tollgate::start(&config).await;
    let build_body = |names: &str| {
        build_chunked_body(&(names.split(' ').map(|name| format!("{name}: 1\r\n")).collect::<String>() + CHECKSUM))
    };
    let authorization = format!("Authorization: Bearer {ASH}");
    let head =
        build_head("POST /", &[&authorization, "X-Tenant: a", "Connection: X-Hop", "Transfer-Encoding: chunked"]);
    let names = "Content-Length Transfer-Encoding Content-Type Host Authorization Cookie X-Api-Key x_api_key X-Token \
                 X-Tollgate-Account X_Tollgate_Plan X-Forwarded-For Forwarded X-Real-IP X-HTTP-Method X-Tenant X-Hop";
    let mut client = connect_and_send(&tollgate, head + &build_body(names)).await;
    let mut server = upstream.accept().await;
    assert_eq!(read_raw_body(&mut server).await, build_chunked_body(CHECKSUM));
    let names = "Content-Length Connection Set-Cookie Location WWW-Authenticate RateLimit X-Request-Id";
    server.send(format!("{CHUNKED_HEAD}{}", build_body(names))).await;
    assert_eq!(read_raw_body(&mut client).await, build_chunked_body(CHECKSUM));
}

#[tokio::test]
async fn retry_resends_request_trailers() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("retry = { attempts = 2 }").await;
    let body = build_chunked_body(CHECKSUM);
    let mut client = connect_and_send(&tollgate, build_head("PUT /", &["Transfer-Encoding: chunked"]) + &body).await;
    for status in [503, 200] {
        let mut server = upstream.accept().await;
        assert_eq!(read_raw_body(&mut server).await, body);
        server
            .send(format!("HTTP/1.1 {status} X\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n{body}"))
            .await;
    }
    assert_eq!(read_raw_body(&mut client).await, body);
}

#[tokio::test]
async fn response_trailers_are_removed_for_http_1_0_client() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let mut client = connect_and_send(&tollgate, "GET / HTTP/1.0\r\n\r\n").await;
    upstream.accept_request().await.send(format!("{CHUNKED_HEAD}{}", build_chunked_body(CHECKSUM))).await;
    client.read_head().await.unwrap();
    assert_eq!(client.read_to_end().await, "ok");
}

#[tokio::test]
async fn response_trailers_of_third_party_are_removed() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("third_party = true").await;
    let mut client = connect_and_send(&tollgate, GET).await;
    upstream.accept_request().await.send(format!("{CHUNKED_HEAD}{}", build_chunked_body(CHECKSUM))).await;
    assert_eq!(read_raw_body(&mut client).await, build_chunked_body(""));
}
