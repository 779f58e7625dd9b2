//! HTTP/2 clients in front of an HTTP/1.1 upstream.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use h2::client::{ResponseFuture, SendRequest};
use h2::{Reason, SendStream};
use tokio::task::JoinHandle;

use super::certificates::{CertificateAuthority, TLS};
use super::*;
use crate::support::{Config, DEFAULT_TIMEOUT, Redis, Signal, Tollgate, Upstream, wait_until};

struct Connection {
    sender: SendRequest<Bytes>,
    driver: JoinHandle<Result<(), h2::Error>>,
}

impl Connection {
    /// Starts tollgate on a config that includes [`TLS`], and connects to it.
    async fn open(config: &Config) -> (Self, Tollgate) {
        let authority = CertificateAuthority::new();
        let tollgate = authority.serve(config).await;
        let stream = authority.connect(tollgate.address(), "h2").await.unwrap();
        let (sender, driver) = h2::client::handshake(stream).await.unwrap();
        (Self { sender, driver: tokio::spawn(driver) }, tollgate)
    }

    /// Sends the request headers. The stream stays open for a body only if `method` is POST.
    async fn start(&self, method: &str, headers: &[(&str, &str)]) -> (ResponseFuture, SendStream<Bytes>) {
        let request = http::Request::builder().method(method).uri("https://api.test/a?b");
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        self.sender.clone().ready().await.unwrap().send_request(request.body(()).unwrap(), method != "POST").unwrap()
    }

    async fn get(&self, headers: &[(&str, &str)]) -> http::Response<Vec<u8>> {
        read_response(self.start("GET", headers).await.0).await.unwrap()
    }

    async fn post(&self, body: Vec<u8>) -> ResponseFuture {
        let (response, mut upload) = self.start("POST", &[]).await;
        upload.send_data(body.into(), true).unwrap();
        response
    }
}

async fn read_response(response: ResponseFuture) -> Result<http::Response<Vec<u8>>, h2::Error> {
    let read = async {
        let ((head, mut body), mut bytes) = (response.await?.into_parts(), Vec::new());
        while let Some(chunk) = body.data().await.transpose()? {
            body.flow_control().release_capacity(chunk.len())?;
            bytes.extend_from_slice(&chunk);
        }
        Ok(http::Response::from_parts(head, bytes))
    };
    timeout(DEFAULT_TIMEOUT, read).await.expect("a response or a reset")
}

#[tokio::test]
async fn request_goes_upstream_as_http_1_1_with_its_cookies_joined() {
    let upstream = ScriptedUpstream::start();
    let (client, _tollgate) = Connection::open(&Config::public(&upstream.url()).tables(TLS)).await;
    let (response, _) = client.start("GET", &[("cookie", "a=1"), ("cookie", "b=2"), ("te", "trailers")]).await;
    let mut server = upstream.accept().await;
    let request = server.read_head().await.unwrap();
    assert_eq!((request.first_line(), request.header("cookie")), ("GET /a?b HTTP/1.1", Some("a=1; b=2")));
    assert_eq!((request.header("x-forwarded-host"), request.header("transfer-encoding")), (Some("api.test"), None));
    server
        .send(
            "HTTP/1.1 200 OK\r\nKeep-Alive: timeout=5\r\nSet-Cookie: a\r\nSet-Cookie: b\r\nContent-Length: 2\r\n\r\nok",
        )
        .await;
    let response = read_response(response).await.unwrap();
    assert_eq!((&response.body()[..], response.headers().get_all("set-cookie").iter().count()), (&b"ok"[..], 2));

    for (method, status_code) in [("HEAD", 200), ("GET", 204), ("GET", 304)] {
        let (response, _) = client.start(method, &[]).await;
        server.read_head().await.unwrap();
        server.send(format!("HTTP/1.1 {status_code} X\r\nContent-Length: 9\r\n\r\n")).await;
        let response = read_response(response).await.unwrap();
        assert_eq!((response.status().as_u16(), response.body().len()), (status_code, 0));
    }
}

#[tokio::test]
async fn streams_on_one_connection_are_each_counted_and_keep_their_own_bodies() {
    let upstream = Upstream::with_handler(|request| async { request.body });
    let config = Config::public(&upstream.url()).tables(TLS).route("limits = [\"30/hour\"]");
    let (client, _tollgate) = Connection::open(&config).await;
    let send_one = async |index: u8| {
        let body = vec![index; usize::from(index) * 10_000];
        let response = read_response(client.post(body.clone()).await).await.unwrap();
        assert!(if response.status() == 200 { *response.body() == body } else { response.status() == 429 });
        response.status()
    };
    assert_eq!(join_all((0..50).map(send_one)).await.into_iter().filter(|status| *status == 200).count(), 30);
}

#[tokio::test]
async fn bodies_stream_both_ways_chunk_by_chunk() {
    let upstream = ScriptedUpstream::start();
    let (client, _tollgate) = Connection::open(&Config::public(&upstream.url()).tables(TLS)).await;
    let (response, mut upload) = client.start("POST", &[]).await;
    let mut server = upstream.accept_request().await;
    server.send(CHUNKED_HEAD).await;
    let mut body = response.await.unwrap().into_body();
    for word in ["one", "two"] {
        upload.send_data(Bytes::new(), false).unwrap();
        upload.send_data(word.into(), false).unwrap();
        let chunk = server.read_exact(8).await.unwrap();
        server.send(chunk).await;
        assert_eq!(body.data().await.unwrap().unwrap(), word);
    }
}

#[tokio::test]
async fn truncated_response_resets_its_stream_and_no_other() {
    let upstream = ScriptedUpstream::start();
    let (client, _tollgate) = Connection::open(&Config::public(&upstream.url()).tables(TLS)).await;
    for (upstream_bytes, is_complete) in
        [(&*format!("{CHUNKED_HEAD}4\r\nhalf\r\n"), false), (&OK[..OK.len() - 1], false), (OK, true)]
    {
        let (response, _) = client.start("GET", &[]).await;
        upstream.accept_request().await.send(upstream_bytes).await;
        assert_eq!(read_response(response).await.is_ok(), is_complete);
    }
}

#[tokio::test]
async fn reset_stream_closes_upstream_connection_without_ending_its_body() {
    let upstream = ScriptedUpstream::start();
    let (client, _tollgate) = Connection::open(&Config::public(&upstream.url()).tables(TLS)).await;
    for (method, reason) in [("GET", Reason::CANCEL), ("POST", Reason::CANCEL), ("POST", Reason::NO_ERROR)] {
        let (_response, mut upload) = client.start(method, &[]).await;
        let mut server = upstream.accept_request().await;
        upload.send_reset(reason);
        assert_eq!(server.read_to_end().await, "", "{method} {reason}");
    }
}

#[tokio::test]
async fn body_that_mismatches_content_length_never_completes_upstream() {
    let upstream = ScriptedUpstream::start();
    let (client, _tollgate) = Connection::open(&Config::public(&upstream.url()).tables(TLS)).await;
    for body in ["x", GET] {
        let (response, mut upload) = client.start("POST", &[("content-length", "2")]).await;
        let mut server = upstream.accept_request().await;
        upload.send_data(body.into(), true).unwrap();
        assert!(read_response(response).await.is_err() && server.read_to_end().await.len() < 2);
    }
}

#[tokio::test]
async fn blocked_upload_does_not_delay_another() {
    let upstream = ScriptedUpstream::start();
    let (client, _tollgate) = Connection::open(&Config::public(&upstream.url()).tables(TLS)).await;
    let (_response, mut blocked_upload) = client.start("POST", &[]).await;
    let _unread = upstream.accept_request().await;
    // Sends until every buffer is full and the flow-control window stays closed.
    loop {
        blocked_upload.reserve_capacity(64 << 10);
        let capacity = std::future::poll_fn(|cx| blocked_upload.poll_capacity(cx));
        let Ok(capacity) = timeout(std::time::Duration::from_millis(500), capacity).await else { break };
        blocked_upload.send_data(vec![0; capacity.unwrap().unwrap()].into(), false).unwrap();
    }
    let response = client.post(build_pattern(MIB)).await;
    let mut server = upstream.accept().await;
    assert!(server.read_message().await.unwrap().body == build_pattern(MIB));
    server.send(OK).await;
    assert_eq!(read_response(response).await.unwrap().status(), 200);
}

#[tokio::test]
async fn resetting_streams_cannot_cause_unbounded_work() {
    let mut redis = Redis::start().await;
    let config = Config::public("http://127.0.0.1:1").route("limits = ['5/hour']").tables(TLS);
    let (client, tollgate) = Connection::open(&config.redis_url(&redis.url()).redis("timeout = '30s'")).await;
    // With Redis suspended, every request stays in progress even after its client resets the stream.
    redis.suspend();
    for _ in 0..25 {
        let mut streams = join_all((0..10).map(|_| client.start("GET", &[]))).await;
        // Once this request is rejected, the server has accepted all earlier streams.
        let _ = read_response(client.start("GET", &[("a", "1"); 300]).await.0).await;
        streams.iter_mut().for_each(|(_, upload)| upload.send_reset(Reason::CANCEL));
    }
    wait_for_cap_hit(&tollgate, "streams").await;
}

#[tokio::test]
async fn header_and_body_limits_are_enforced() {
    let upstream = Upstream::start();
    let settings = format!("{TLS}\nmax_body = \"1KiB\"\n[caps]\nheader_size = \"2KiB\"\nstall_time = \"1s\"");
    let (client, tollgate) = Connection::open(&Config::public(&upstream.url()).tables(&settings)).await;
    let response = client.get(&[("a", &"a".repeat(3000))]).await;
    assert_eq!((response.status().as_u16(), get_cap_hits(&tollgate, "header_size").await), (431, 1));
    assert_eq!(client.post(build_pattern(2000)).await.await.unwrap().status(), 413);
    let (response, _stalled) = client.start("POST", &[]).await;
    assert_eq!(response.await.unwrap().status(), 408);
    assert_eq!((client.get(&[]).await.status().as_u16(), upstream.request_count()), (200, 1));
}

#[tokio::test]
async fn stream_that_is_not_read_is_dropped() {
    let upstream = ScriptedUpstream::start();
    let config = Config::public(&upstream.url()).tables(&format!("{TLS}\n[caps]\nstall_time = \"500ms\""));
    let (client, tollgate) = Connection::open(&config).await;
    let _unread = client.start("GET", &[]).await;
    let mut server = upstream.accept_request().await;
    server.send("HTTP/1.1 200 OK\r\n\r\n").await;
    timeout(DEFAULT_TIMEOUT, async { while server.send(vec![0; MIB]).await {} }).await.expect("a close");
    assert_eq!(get_cap_hits(&tollgate, "stall_time").await, 1);
}

#[tokio::test]
async fn connection_is_closed_when_idle_but_not_while_stream_waits() {
    let upstream = Upstream::with_handler(|_| tokio::time::sleep(std::time::Duration::from_millis(2500)));
    let config = Config::public(&upstream.url()).tables(&format!("{TLS}\n[caps]\nidle_time = \"1s\""));
    let (client, tollgate) = Connection::open(&config).await;
    assert_eq!(client.get(&[]).await.status(), 200);
    let _ = timeout(DEFAULT_TIMEOUT, client.driver).await.expect("a close");
    assert_eq!(get_cap_hits(&tollgate, "idle_time").await, 1);
}

#[tokio::test]
async fn drain_rejects_new_streams_and_finishes_open_one() {
    let upstream = ScriptedUpstream::start();
    let (client, mut tollgate) = Connection::open(&Config::public(&upstream.url()).tables(TLS)).await;
    let (response, _) = client.start("GET", &[]).await;
    let mut server = upstream.accept_request().await;
    tollgate.signal(Signal::SIGTERM);
    wait_until("GOAWAY arrives", async || client.sender.clone().ready().await.is_err()).await;
    server.send(OK).await;
    assert_eq!(read_response(response).await.unwrap().body(), b"ok");
    assert!(tollgate.process.wait_for_exit().await.status.success() && !tollgate.read_logs().contains("are aborted"));
}

#[tokio::test]
async fn response_trailers_reach_http_2_client() {
    let upstream = ScriptedUpstream::start();
    let (client, _tollgate) = Connection::open(&Config::public(&upstream.url()).tables(TLS)).await;
    let (response, _) = client.start("GET", &[]).await;
    let chunks = "2\r\nok\r\n0\r\nX-Checksum: abc\r\nSet-Cookie: a\r\n\r\n";
    upstream.accept_request().await.send(format!("{CHUNKED_HEAD}{chunks}")).await;
    let mut body = response.await.unwrap().into_body();
    assert_eq!(body.data().await.unwrap().unwrap(), "ok");
    let trailers = body.trailers().await.unwrap().unwrap();
    assert_eq!((trailers.len(), trailers["x-checksum"].as_bytes()), (1, &b"abc"[..]));
}

#[tokio::test]
async fn small_chunks_for_a_client_that_does_not_read_retain_no_read_buffers() {
    let (upstream, authority) = (ScriptedUpstream::start(), CertificateAuthority::new());
    let tollgate = authority.serve(&Config::public(&upstream.url()).tables(TLS)).await;
    let stream = authority.connect(tollgate.address(), "h2").await.unwrap();
    let mut builder = h2::client::Builder::new();
    builder.initial_window_size(1 << 29).initial_connection_window_size(1 << 30);
    let (mut sender, mut driver) = builder.handshake::<_, Bytes>(stream).await.unwrap();
    let _streams =
        [(); 2].map(|()| sender.send_request(http::Request::get("https://api.test/").body(()).unwrap(), true));
    // The client reads nothing after this, since `driver` is no longer polled.
    let (mut bulk, mut events) = tokio::select! {
        connections = async { (upstream.accept_request().await, upstream.accept_request().await) } => connections,
        result = &mut driver => panic!("the connection ended: {result:?}"),
    };
    bulk.send("HTTP/1.1 200 OK\r\n\r\n").await;
    let filler = vec![0; MIB];
    while tokio::time::timeout(Duration::from_millis(500), bulk.send(&filler)).await.is_ok() {}

    events.stream.set_nodelay(true).unwrap();
    events.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n").await;
    let initial_rss = tollgate.process.get_rss();
    for _ in 0..2000 {
        events.send("5\r\nevent\r\n").await;
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let added_bytes = tollgate.process.get_rss().saturating_sub(initial_rss);
    assert!(added_bytes < 4 * MIB as u64, "{added_bytes} bytes");
}
