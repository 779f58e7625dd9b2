//! Open WebSockets, streamed responses and uploads end when their key or address loses access.

use std::slice::from_ref;
use std::time::Duration;

use super::certificates::{CertificateAuthority, TLS};
use super::*;
use crate::support::{
    ASH, Config, DEFAULT_TIMEOUT, RawConnection, Store, Tollgate, create_key, start_instance_pair, wait_for_auth_status,
};

const FIRST_CHUNK: &str = "1\r\na\r\n";

/// Returns the secret once `tollgate` accepts it.
async fn create_active_key(tollgate: &Tollgate, id: &str) -> String {
    let secret = create_key(tollgate, id).await;
    wait_for_auth_status(from_ref(tollgate), &secret, 200).await;
    secret
}

/// Returns the downstream and the upstream connection of a chunked response.
async fn open_stream(upstream: &ScriptedUpstream, tollgate: &Tollgate, secret: &str) -> (RawConnection, RawConnection) {
    let mut client = connect_and_send(tollgate, build_head("GET /", &[&format!("x-api-key: {secret}")])).await;
    let mut server = upstream.accept_request().await;
    server.send(format!("{CHUNKED_HEAD}{FIRST_CHUNK}")).await;
    client.read_until(FIRST_CHUNK).await.unwrap();
    (client, server)
}

async fn open_websocket(
    upstream: &ScriptedUpstream,
    tollgate: &Tollgate,
    secret: &str,
) -> (RawConnection, RawConnection) {
    let key_header = format!("x-api-key: {secret}");
    let mut client =
        connect_and_send(tollgate, build_head("GET /", &["Connection: Upgrade", "Upgrade: websocket", &key_header]))
            .await;
    let mut server = upstream.accept_request().await;
    server.send("HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n").await;
    assert_eq!(client.read_head().await.unwrap().status(), 101);
    (client, server)
}

/// Both connections close, without a final chunk.
async fn assert_aborted((mut client, mut server): (RawConnection, RawConnection)) {
    assert_eq!((client.read_to_end().await, server.read_to_end().await), (String::new(), String::new()));
}

async fn assert_open((client, server): &mut (RawConnection, RawConnection)) {
    server.send(FIRST_CHUNK).await;
    assert_eq!(client.read_until(FIRST_CHUNK).await.as_deref(), Some(FIRST_CHUNK));
}

#[tokio::test]
async fn command_on_one_instance_ends_streams_on_another() {
    let (upstream, store) = (ScriptedUpstream::start(), Store::redis().await);
    let [tollgate, other_instance] = start_instance_pair(&store, &Config::with_keys(&upstream.url())).await;
    let mut unaffected_stream = open_stream(&upstream, &tollgate, ASH).await;
    for command in [["keys", "revoke", "a"], ["keys", "rotate", "b"], ["bans", "add", "c"]] {
        let secret = create_active_key(&tollgate, command[2]).await;
        let stream = open_stream(&upstream, &tollgate, &secret).await;
        let websocket = open_websocket(&upstream, &tollgate, &secret).await;
        other_instance.run_cli(&command).await.expect_success();
        assert_aborted(stream).await;
        assert_aborted(websocket).await;
    }
    assert_open(&mut unaffected_stream).await;
}

#[tokio::test]
async fn address_ban_ends_stream_without_key() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let stream = open_stream(&upstream, &tollgate, "none").await;
    tollgate.run_cli(&["bans", "add", "127.0.0.1"]).await.expect_success();
    assert_aborted(stream).await;
}

#[tokio::test]
async fn expiry_or_removal_from_config_ends_stream() {
    let upstream = ScriptedUpstream::start();
    let config = Config::with_keys(&upstream.url());
    let expires = jiff::Timestamp::now() + Duration::from_secs(2);
    for new_config in
        [config.clone().key("ash", &format!("expires = '{expires}'")), Config::new(&upstream.url()).plan("limits = []")]
    {
        let mut tollgate = Tollgate::start(&config).await;
        let stream = open_stream(&upstream, &tollgate, ASH).await;
        tollgate.write_config(&new_config);
        assert_aborted(stream).await;
    }
}

#[tokio::test]
async fn revocation_ends_upload_and_long_poll_with_401() {
    let upstream = ScriptedUpstream::start();
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url())).await;
    let key_header = format!("x-api-key: {}", create_active_key(&tollgate, "acme").await);
    let mut upload =
        connect_and_send(&tollgate, build_head("POST /", &[&key_header, "Transfer-Encoding: chunked"]) + FIRST_CHUNK)
            .await;
    let mut upload_server = upstream.accept_request().await;
    let mut long_poll = connect_and_send(&tollgate, build_head("GET /", &[&key_header])).await;
    let mut long_poll_server = upstream.accept_request().await;
    tollgate.run_cli(&["keys", "revoke", "acme"]).await.expect_success();
    assert_eq!((read_status(&mut upload).await, read_status(&mut long_poll).await), (401, 401));
    assert_eq!(upload_server.read_to_end().await, FIRST_CHUNK);
    assert_eq!(long_poll_server.read_to_end().await, "");
}

#[tokio::test]
async fn ban_resets_http2_response_and_ends_http2_upload() {
    let (upstream, authority) = (ScriptedUpstream::start(), CertificateAuthority::new());
    let tollgate = authority.serve(&Config::with_keys(&upstream.url()).tables(TLS)).await;
    let (sender, driver) =
        h2::client::handshake(authority.connect(tollgate.address(), "h2").await.unwrap()).await.unwrap();
    tokio::spawn(driver);
    let start_request = async |method: &str| {
        let request = http::Request::builder().method(method).uri("https://api.test/").header("x-api-key", ASH);
        sender.clone().ready().await.unwrap().send_request(request.body(()).unwrap(), method == "GET").unwrap()
    };
    let (response, _) = start_request("GET").await;
    let mut server = upstream.accept_request().await;
    server.send(format!("{CHUNKED_HEAD}{FIRST_CHUNK}")).await;
    let mut body = response.await.unwrap().into_body();
    assert_eq!(body.data().await.unwrap().unwrap(), "a");
    let (upload_response, _upload) = start_request("POST").await;
    let mut upload_server = upstream.accept_request().await;
    tollgate.run_cli(&["bans", "add", "ash", "--for", "1h"]).await.expect_success();
    let error = timeout(DEFAULT_TIMEOUT, body.data()).await.unwrap().unwrap().unwrap_err();
    assert_eq!(error.reason(), Some(h2::Reason::CANCEL));
    let upload_response = timeout(DEFAULT_TIMEOUT, upload_response).await.unwrap().unwrap();
    assert_eq!((upload_response.status().as_u16(), upload_response.headers().get("retry-after")), (403, None));
    assert_eq!(upload_server.read_to_end().await, "");
}

#[tokio::test]
async fn shadow_mode_ends_no_stream() {
    let upstream = ScriptedUpstream::start();
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).tables("[server]\nshadow = true")).await;
    let mut stream = open_stream(&upstream, &tollgate, ASH).await;
    tollgate.run_cli(&["bans", "add", "ash"]).await.expect_success();
    wait_for_auth_status(from_ref(&tollgate), ASH, 403).await;
    assert!(timeout(Duration::from_secs(3), stream.0.read_exact(1)).await.is_err());
    assert_open(&mut stream).await;
}
