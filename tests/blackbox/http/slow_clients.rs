//! Clients that take too long to send or to read, and what a drain does with open connections.

use std::time::Duration;

use super::*;
use crate::support::{Config, DEFAULT_TIMEOUT, RawConnection, Signal, Tollgate, Upstream};

/// Sends `chunk` every 50 ms until a response arrives or the connection closes. Returns the status, if any.
async fn send_slowly(client: &mut RawConnection, chunk: &str) -> Option<u16> {
    let sending = async {
        loop {
            client.send(chunk).await;
            if let Ok(response) = timeout(Duration::from_millis(50), client.read_head()).await {
                return response.map(|response| response.status());
            }
        }
    };
    timeout(DEFAULT_TIMEOUT, sending).await.expect("a response or a close")
}

#[tokio::test]
async fn slow_headers_get_408_on_new_or_reused_connection() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::public(&upstream.url()).tables("[caps]\nheader_time = \"1s\"")).await;
    for first in ["", GET] {
        let mut client = connect_and_send(&tollgate, format!("{first}GET / HTTP/1.1\r\nA: ")).await;
        if !first.is_empty() {
            assert_eq!(read_status(&mut client).await, 200);
        }
        assert_eq!(send_slowly(&mut client, "a").await, Some(408));
    }
    assert_eq!(get_cap_hits(&tollgate, "header_time").await, 2);
}

#[tokio::test]
async fn connection_that_starts_no_request_is_closed_after_header_time() {
    let config = Config::public(&Upstream::start().url()).tables("[caps]\nheader_time = \"300ms\"");
    let tollgate = Tollgate::start(&config).await;
    assert_eq!(connect_and_send(&tollgate, "").await.read_to_end().await, "");
    assert_eq!(send_slowly(&mut connect_and_send(&tollgate, "").await, "\r\n").await, None);
    assert_eq!(get_cap_hits(&tollgate, "header_time").await, 2);
}

#[tokio::test]
async fn idle_connection_is_closed_without_response_even_after_stray_line_break() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::public(&upstream.url()).tables("[caps]\nidle_time = \"300ms\"")).await;
    for stray in ["", "\r\n"] {
        let mut client = connect_and_send(&tollgate, format!("{GET}{stray}")).await;
        assert_eq!(read_status(&mut client).await, 200);
        assert_eq!(client.read_to_end().await, "");
    }
    assert_eq!(get_cap_hits(&tollgate, "idle_time").await, 2);
}

#[tokio::test]
async fn stalled_request_body_gets_408_instead_of_504() {
    let (upstream, tollgate) =
        ScriptedUpstream::start_with_proxy("timeout = \"200ms\"\n[caps]\nstall_time = \"1s\"").await;
    let mut client = connect_and_send(&tollgate, build_head("POST /", &["Content-Length: 8"]) + "half").await;
    assert_eq!(read_status(&mut client).await, 408);
    assert_eq!(client.read_to_end().await, "");
    assert_eq!(upstream.accept_request().await.read_to_end().await, "half");
    assert_eq!(get_cap_hits(&tollgate, "stall_time").await, 1);
}

#[tokio::test]
async fn bodies_that_make_progress_never_time_out() {
    let settings = "timeout = \"2s\"\n[caps]\nstall_time = \"2s\"\nheader_time = \"2s\"\nidle_time = \"2s\"";
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy(settings).await;
    let transfer_slowly = async |from: &mut RawConnection, to: &mut RawConnection| {
        for _ in 0..25 {
            tokio::time::sleep(Duration::from_millis(100)).await;
            from.send("a").await;
            assert_eq!(to.read_exact(1).await.unwrap(), b"a");
        }
    };
    let mut client = connect_and_send(&tollgate, build_head("POST /", &["Content-Length: 25"])).await;
    let mut server = upstream.accept_request().await;
    transfer_slowly(&mut client, &mut server).await;
    server.send("HTTP/1.1 200 OK\r\nContent-Length: 25\r\n\r\n").await;
    assert_eq!(client.read_head().await.unwrap().status(), 200);
    transfer_slowly(&mut server, &mut client).await;
}

#[tokio::test]
async fn slow_body_of_rejected_request_cannot_keep_connection_open() {
    let config = Config::with_keys(&Upstream::start().url()).tables("[caps]\nheader_time = \"1s\"");
    let tollgate = Tollgate::start(&config).await;
    let mut client = connect_and_send(&tollgate, build_head("POST /", &["Content-Length: 100000"])).await;
    assert_eq!(read_status(&mut client).await, 401);
    assert_eq!(send_slowly(&mut client, "a").await, None);
}

#[tokio::test]
async fn client_that_stops_reading_is_dropped_and_its_response_is_not_buffered() {
    let (upstream, tollgate) = ScriptedUpstream::start_with_proxy("[caps]\nstall_time = \"1s\"").await;
    let before = tollgate.process.get_rss();
    let _client = connect_and_send(&tollgate, GET).await;
    let mut server = upstream.accept_request().await;
    server.send("HTTP/1.1 200 OK\r\n\r\n").await;
    let chunk = vec![0; MIB];
    timeout(DEFAULT_TIMEOUT, async { while server.send(&chunk).await {} }).await.expect("a close");
    assert_eq!(get_cap_hits(&tollgate, "stall_time").await, 1);
    assert!(tollgate.process.get_peak_rss() < before + 20 * MIB as u64);
}

#[tokio::test]
async fn hundreds_of_slow_clients_do_not_block_others() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::public(&upstream.url()).tables("[caps]\nheader_time = \"1h\"")).await;
    let mut slow = Vec::new();
    for _ in 0..300 {
        slow.push(connect_and_send(&tollgate, "GET / HTTP/1.1\r\nHo").await);
    }
    tollgate.wait_for_gauge("tollgate_connections", 300).await;
    assert_eq!(read_status(&mut connect_and_send(&tollgate, GET).await).await, 200);
    drop(slow);
    tollgate.wait_for_gauge("tollgate_connections", 0).await;
}

#[tokio::test]
async fn drain_closes_idle_connections_and_finishes_others() {
    let (upstream, mut tollgate) = ScriptedUpstream::start_with_proxy("").await;
    let mut busy = connect_and_send(&tollgate, GET).await;
    let mut server = upstream.accept_request().await;
    let mut idle = connect_and_send(&tollgate, build_head("GET /_tollgate/none", &[])).await;
    idle.read_message().await.unwrap();
    tollgate.signal(Signal::SIGTERM);
    assert_eq!(idle.read_to_end().await, "");
    server.send(OK).await;
    let response = busy.read_message().await.unwrap();
    assert_eq!((&*response.text(), response.header("connection")), ("ok", Some("close")));
    assert!(tollgate.process.wait_for_exit().await.status.success() && !tollgate.read_logs().contains("are aborted"));
}

#[tokio::test]
async fn metrics_port_does_not_wait_indefinitely_for_headers() {
    let config = Config::public(&Upstream::start().url()).tables("[caps]\nheader_time = \"500ms\"");
    let tollgate = Tollgate::start(&config).await;
    let address = tollgate.metrics_url("").trim_start_matches("http://").parse().unwrap();
    let mut scraper = RawConnection::connect(address).await;
    assert!(scraper.send("GET /metrics HTTP/1.1\r\n").await);
    assert!(!scraper.read_to_end().await.contains("tollgate_"));
}
