//! Each resource limit in `[caps]`: its setting, its rejection and its metric.

use serde_json::json;
use socket2::{Domain, Socket, Type};

use super::*;
use crate::support::{Airtable, Config, Port, RawConnection, RequestBuilderExt, Tollgate, Upstream, wait_until};

fn build_chunked_request(start: &str, length: usize) -> String {
    build_head(start, &["Transfer-Encoding: chunked"]) + &format!("{length:x}\r\n{}\r\n0\r\n\r\n", "a".repeat(length))
}

fn build_sized_request(start: &str, length: usize) -> String {
    build_head(start, &[&format!("Content-Length: {length}")]) + &"a".repeat(length)
}

#[tokio::test]
async fn header_size_is_exact() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::public(&upstream.url()).tables("[caps]\nheader_size = \"1KiB\"")).await;
    for (size, status_code) in [(1024, 200), (1025, 431)] {
        let request = build_head(&format!("GET /{}", "a".repeat(size - GET.len())), &[]);
        assert_eq!(read_status(&mut connect_and_send(&tollgate, request).await).await, status_code);
    }
    assert_eq!(
        read_status(&mut connect_and_send(&tollgate, "a".repeat(2000)).await).await,
        431,
        "without waiting for its end"
    );
    assert_eq!(get_cap_hits(&tollgate, "header_size").await, 2);
}

#[tokio::test]
async fn max_body_is_exact_however_body_is_framed_and_route_may_raise_it() {
    let upstream = Upstream::start();
    let settings = "[server]\nmax_body = \"1KiB\"\n[[routes]]\npath = \"/big\"\nauth = \"none\"\nmax_body = \"2KiB\"";
    let tollgate = Tollgate::start(&Config::public(&upstream.url()).tables(settings)).await;
    for build_request in [build_sized_request, build_chunked_request] {
        for (path, size, status_code) in [("/", 1024, 200), ("/", 1025, 413), ("/big", 2048, 200), ("/big", 2049, 413)]
        {
            assert_eq!(
                read_status(&mut connect_and_send(&tollgate, build_request(&format!("PUT {path}"), size)).await).await,
                status_code
            );
        }
    }
    assert_eq!((upstream.request_count(), get_cap_hits(&tollgate, "max_body").await), (4, 4));
}

#[tokio::test]
async fn body_declared_too_large_is_rejected_unread_and_short_one_keeps_its_connection() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::public(&upstream.url()).tables("[server]\nmax_body = \"1KiB\"")).await;
    let mut client = RawConnection::connect(tollgate.address()).await;
    assert_eq!(client.send_and_receive(build_sized_request("PUT /", 2000)).await.status(), 413);
    let response = client.send_and_receive(build_head("PUT /", &["Content-Length: 1000000000000"])).await;
    assert_eq!((response.status(), response.header("connection")), (413, Some("close")));
    assert_eq!((upstream.request_count(), get_cap_hits(&tollgate, "max_body").await), (0, 2));
}

#[tokio::test]
async fn client_that_keeps_uploading_still_receives_rejection() {
    let tollgate = Tollgate::start(&Config::public(&Upstream::start().url())).await;
    let mut client = connect_and_send(&tollgate, build_head("PUT /", &["Content-Length: 1000000000"])).await;
    for _ in 0..30 {
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        assert!(client.send([0; 1000]).await);
    }
    assert_eq!(read_status(&mut client).await, 413);
}

#[tokio::test]
async fn connect_time_covers_full_listen_queue_and_silent_handshake() {
    let (port, silent) = (Port::reserve(), ScriptedUpstream::start());
    let full = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    full.set_reuse_address(true).unwrap();
    full.bind(&port.address().into()).unwrap();
    full.listen(0).unwrap();
    let _backlog_filler = RawConnection::connect(port.address()).await;
    for url in [port.url(), silent.url().replace("http", "https")] {
        let tollgate = Tollgate::start(&Config::public(&url).tables("[caps]\nconnect_time = \"300ms\"")).await;
        assert_eq!(read_status(&mut connect_and_send(&tollgate, GET).await).await, 502);
        assert_eq!(get_cap_hits(&tollgate, "connect_time").await, 1, "{url}");
    }
}

#[tokio::test]
async fn body_larger_than_held_body_is_sent_once_and_never_retried() {
    let upstream = Upstream::with_handler(|_| async { http::StatusCode::SERVICE_UNAVAILABLE });
    let settings = "[caps]\nheld_body = \"100KiB\"";
    let config = Config::public(&upstream.url()).upstream("retry = { attempts = 2, delay = \"1ms\" }").tables(settings);
    let tollgate = Tollgate::start(&config).await;
    for build_request in [build_sized_request, build_chunked_request] {
        for (size, attempts) in [(100 << 10, 2), ((100 << 10) + 1, 1)] {
            let before = upstream.request_count();
            assert_eq!(read_status(&mut connect_and_send(&tollgate, build_request("PUT /", size)).await).await, 503);
            assert_eq!((upstream.request_count() - before, upstream.last_request().body.len()), (attempts, size));
        }
    }
    assert_eq!(get_cap_hits(&tollgate, "held_body").await, 2);
}

async fn start_with_queue(settings: &str) -> (Upstream, Tollgate) {
    let upstream = Upstream::start();
    let config = Config::public(&upstream.url()).tables(&format!("[caps]\n{settings}")).route("queue = true");
    let tollgate = Tollgate::start(&config).await;
    (upstream, tollgate)
}

#[tokio::test]
async fn job_larger_than_held_body_gets_413() {
    let (_upstream, tollgate) = start_with_queue("held_body = \"1KiB\"").await;
    for build_request in [build_sized_request, build_chunked_request] {
        for (size, status_code) in [(1024, 202), (1025, 413)] {
            assert_eq!(
                read_status(&mut connect_and_send(&tollgate, build_request("POST /", size)).await).await,
                status_code
            );
        }
    }
    assert_eq!(get_cap_hits(&tollgate, "held_body").await, 2);
}

#[tokio::test]
async fn held_bodies_limit_returns_503_until_body_is_released() {
    let (_upstream, tollgate) = start_with_queue("held_body = \"8KiB\"\nheld_bodies = \"8KiB\"").await;
    let unfinished =
        connect_and_send(&tollgate, build_chunked_request("POST /", 8 << 10).strip_suffix("0\r\n\r\n").unwrap()).await;
    wait_until("the buffer capacity is taken", async || {
        let response = tollgate.post("/").body("job").fetch().await;
        response.status == 503 && response.numeric_header("retry-after") == 1
    })
    .await;
    assert_eq!(get_cap_hits(&tollgate, "held_bodies").await, 1);
    drop(unfinished);
    wait_until("the buffer capacity is free", async || tollgate.post("/").body("job").fetch().await.status == 202)
        .await;
}

#[tokio::test]
async fn job_in_tiny_chunks_uses_only_its_size_of_buffer_capacity() {
    let (_upstream, tollgate) = start_with_queue("held_body = \"8KiB\"\nheld_bodies = \"16KiB\"").await;
    let request = build_head("POST /", &["Transfer-Encoding: chunked"]) + &"1\r\na\r\n".repeat(8000) + "0\r\n\r\n";
    assert_eq!(read_status(&mut connect_and_send(&tollgate, request).await).await, 202);
}

#[tokio::test]
async fn waiters_are_capped_for_each_client_and_in_all() {
    let upstream = Upstream::start();
    let settings = "[server]\ntrusted_proxies = [\"127.0.0.1/32\"]\n[caps]\nwaiters_per_caller = 2\nwaiters = 3";
    let route = "limits = [\"1/minute\"]\nmax_wait = \"10m\"";
    let tollgate = Tollgate::start(&Config::public(&upstream.url()).tables(settings).route(route)).await;
    let from = async |address: &str| {
        connect_and_send(&tollgate, build_head("GET /", &[&format!("X-Forwarded-For: {address}")])).await
    };
    let mut waiting = Vec::new();
    for (address, capacity) in [("192.0.2.1", 2), ("192.0.2.2", 1)] {
        assert_eq!(read_status(&mut from(address).await).await, 200);
        for _ in 0..capacity {
            waiting.push(from(address).await);
        }
        tollgate.wait_for_gauge("tollgate_waiters", waiting.len() as u64).await;
        let response = from(address).await.read_message().await.unwrap();
        assert!(response.status() == 429 && response.header("retry-after").is_some(), "{response:?}");
    }
    assert_eq!(get_cap_hits(&tollgate, "waiters").await, 2);
    drop(waiting);
    tollgate.wait_for_gauge("tollgate_waiters", 0).await;
}

#[tokio::test]
async fn cache_stays_within_cache_size() {
    let upstream = Upstream::with_handler(|_| async { build_pattern(20_000) });
    let config =
        Config::public(&upstream.url()).tables("[caps]\ncache_size = \"1MiB\"").route("cache = { ttl = \"1h\" }");
    let tollgate = Tollgate::start(&config).await;
    for index in 0..200 {
        assert!(tollgate.get(&format!("/{index}")).fetch().await.body == build_pattern(20_000));
    }
    let size = async || tollgate.scrape_metrics().await.count("tollgate_cache_size_bytes", &[]);
    wait_until("the cache's size shows", async || size().await > 0).await;
    assert!(size().await <= MIB as u64);
}

#[tokio::test]
async fn table_larger_than_table_size_returns_502_and_is_never_served_in_part() {
    let (airtable, base) = (Airtable::start(), "appTraffic0000001");
    airtable.add_token("token", "user");
    airtable.add_table(base, "Notes", &["text"]);
    airtable.insert(base, "Notes", (0..250).map(|_| json!({ "text": "a".repeat(400) })));
    let settings = "[caps]\ntable_size = \"64KiB\"";
    let route = format!("airtable = {{ base = \"{base}\", table = \"Notes\", fields = [\"text\"] }}");
    let config = Config::public(&airtable.url())
        .upstream("preset = \"airtable\"\nheaders = { Authorization = \"Bearer token\" }")
        .tables(settings)
        .route(&route);
    let tollgate = Tollgate::start(&config).await;
    assert_eq!(tollgate.get("/").fetch().await.status, 502);
    wait_for_cap_hit(&tollgate, "table_size").await;
    tollgate.wait_for_log("table_size").await;
}
