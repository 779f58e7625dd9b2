//! Addresses, invalid keys and connections in excess of the resource limits.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::process::Command;

use super::*;
use crate::support::{
    ASH, Config, RawConnection, RequestBuilderExt, Store, TestEnvironment, Tollgate, Upstream, build_client,
    on_both_stores, wait_until,
};

const SETTINGS: &str =
    "[server]\nthreads = 1\ntrusted_proxies = [\"127.0.0.1/32\"]\n[log]\naccess = false\n[caps]\naddresses = 1000";

/// Sends one request per address in `numbers`, each with a unique invalid key and path, and counts the statuses.
async fn send_from_addresses(tollgate: &Tollgate, numbers: Range<u32>) -> BTreeMap<u16, usize> {
    let request = |index: &u32| {
        let forwarded_for = format!("X-Forwarded-For: {}", Ipv4Addr::from((10 << 24) + index));
        build_head(&format!("GET /{index}"), &[&forwarded_for, &format!("x-api-key: wrong-{index}")])
    };
    let (mut client, mut statuses) = (RawConnection::connect(tollgate.address()).await, BTreeMap::new());
    for batch in numbers.collect::<Vec<_>>().chunks(50) {
        client.send(batch.iter().map(request).collect::<String>()).await;
        for _ in batch {
            *statuses.entry(read_status(&mut client).await).or_default() += 1;
        }
    }
    statuses
}

async fn count_series(tollgate: &Tollgate) -> usize {
    tollgate.scrape_metrics().await.samples().count()
}

#[tokio::test]
async fn full_address_table_rejects_new_addresses_and_evicts_none() {
    let upstream = Upstream::start();
    let config = Config::public(&upstream.url())
        .route("limits = ['1/hour']")
        .tables(SETTINGS)
        .plan("limits = ['5/hour']")
        .key("ash", "")
        .tables("[[routes]]\npath = '/keyed'");
    let tollgate = Tollgate::start(&config).await;
    let first = send_from_addresses(&tollgate, 0..3000).await;
    assert!((900..=1000).contains(&first[&200]) && first[&200] + first[&503] == 3000, "{first:?}");
    assert_eq!(get_cap_hits(&tollgate, "addresses").await, first[&503] as u64);

    let before = (tollgate.process.get_rss(), count_series(&tollgate).await);
    assert_eq!(send_from_addresses(&tollgate, 3000..13_000).await, [(503, 10_000)].into());
    assert!(tollgate.process.get_rss() < before.0 + 4 * MIB as u64 && count_series(&tollgate).await <= before.1 + 5);
    assert_eq!(send_from_addresses(&tollgate, 0..100).await, [(429, 100)].into());
    assert_eq!(tollgate.get("/keyed").key(ASH).fetch().await.status, 200, "a key needs no entry in the address table");
}

#[tokio::test]
async fn wrong_keys_from_many_addresses_leave_capacity_for_clients_without_key() {
    let upstream = Upstream::start();
    let route = "[[routes]]\npath = \"/\"\n[[routes]]\npath = \"/open\"\nauth = \"none\"\nlimits = [\"5/hour\"]";
    let settings = format!("{SETTINGS}\n[bans]\nafter = \"100/10m\"\nduration = \"15m\"\n{route}");
    let mut tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).tables(&settings)).await;
    assert_eq!(send_from_addresses(&tollgate, 0..3000).await, [(401, 3000)].into());
    // Violations are counted in the background, and at the latest during shutdown.
    tollgate.restart().await;
    assert_eq!(tollgate.get("/open").fetch().await.status, 200);
}

on_both_stores!(wrong_keys_from_many_addresses_leave_memory_and_series_bounded);

async fn wrong_keys_from_many_addresses_leave_memory_and_series_bounded(store: Store) {
    let upstream = Upstream::start();
    let settings = format!("{SETTINGS}\n[bans]\nafter = \"100/10m\"\nduration = \"15m\"");
    let config = Config::with_keys(&upstream.url()).plan("limits = [\"5/hour\"]").tables(&settings);
    let tollgate = Tollgate::start_on(&store, &config).await;
    assert_eq!(send_from_addresses(&tollgate, 0..4000).await, [(401, 4000)].into());
    let before = (tollgate.process.get_rss(), count_series(&tollgate).await);
    assert_eq!(send_from_addresses(&tollgate, 4000..14_000).await, [(401, 10_000)].into());
    let after = (tollgate.process.get_rss(), count_series(&tollgate).await);
    assert!(after.0 < before.0 + 20 * MIB as u64 && after.1 <= before.1 + 5, "{before:?} {after:?}");
    assert_eq!(tollgate.get("/").key(ASH).fetch().await.status, 200);
}

/// Starts tollgate with a hard limit of 128 open files.
async fn start_with_file_limit(upstream: &str) -> Tollgate {
    let config = Config::public(upstream).tables("[server]\nthreads = 2\n[caps]\nheader_time = \"1h\"");
    let mut tollgate = TestEnvironment::new(&config).spawn();
    tollgate.restart_wrapped(Command::new("sh").args(["-c", "ulimit -n 128 && exec \"$@\"", "sh"]).env_clear()).await;
    tollgate
}

#[tokio::test]
async fn clients_beyond_file_limit_queue_while_open_connections_and_probes_are_served() {
    let upstream = Upstream::start();
    let tollgate = start_with_file_limit(&upstream.url()).await;
    let (mut early, mut idle) = (connect_and_send(&tollgate, "").await, Vec::new());
    for _ in 0..200 {
        idle.push(connect_and_send(&tollgate, "").await);
    }
    tollgate.wait_for_log("cannot accept a connection").await;
    let mut late = connect_and_send(&tollgate, GET).await;
    assert_eq!(early.send_and_receive(GET).await.status(), 200);
    assert_eq!(build_client().get(tollgate.metrics_url("/live")).fetch().await.status, 200);
    wait_for_cap_hit(&tollgate, "open_files").await;
    drop(idle);
    assert_eq!(read_status(&mut late).await, 200);
}

#[tokio::test]
async fn file_descriptor_exhaustion_returns_502_and_service_resumes() {
    let upstream = Upstream::start();
    let tollgate = start_with_file_limit(&upstream.url()).await;
    let mut client = connect_and_send(&tollgate, build_head("GET /_tollgate/none", &[])).await;
    client.read_message().await.unwrap();
    let mut scrapers = Vec::new();
    for _ in 0..128 {
        scrapers.push(RawConnection::connect(tollgate.metrics_url("")["http://".len()..].parse().unwrap()).await);
    }
    let files = || std::fs::read_dir(format!("/proc/{}/fd", tollgate.process.id())).unwrap().count();
    wait_until("every file descriptor is in use", async || files() >= 128).await;
    assert_eq!(client.send_and_receive(GET).await.status(), 502);
    let mut late = connect_and_send(&tollgate, GET).await;
    tollgate.wait_for_log("cannot accept a connection").await;
    drop(scrapers);
    late.read_message().await.expect("a response, once it is accepted");
    wait_until("requests are forwarded", async || client.send_and_receive(GET).await.status() == 200).await;
}
