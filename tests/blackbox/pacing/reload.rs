//! A reload applies to requests that wait for an upstream's budget.

use tokio::task::JoinHandle;

use super::*;
use crate::support::{
    ASH, Config, RequestBuilderExt, Response, Signal, Store, Tollgate, Upstream, collect_statuses, on_both_stores,
    wait_until,
};

const EXHAUSTED: &str = "limits = ['1/hour']\nmax_wait = '10h'";

on_both_stores!(raised_limit_releases_waiting_requests_in_order_with_new_url_and_credentials);

/// Sends `/1` to `/{request_count}`, each after the previous one has started to wait.
async fn start_waiting_requests(tollgate: &Tollgate, request_count: u64) -> Vec<JoinHandle<Response>> {
    let mut requests = Vec::new();
    for index in 1..=request_count {
        requests.push(tokio::spawn(tollgate.get(&format!("/{index}")).key(ASH).header("x-token", "client").fetch()));
        tollgate.wait_for_waiters(index).await;
    }
    requests
}

async fn reload_upstream(tollgate: &mut Tollgate, upstream: &Upstream, settings: &str) {
    let count_reloads = |tollgate: &Tollgate| tollgate.read_logs().matches("the config is reloaded").count();
    let previous_count = count_reloads(tollgate);
    tollgate.write_config(&Config::quiet(&upstream.url()).upstream(settings));
    tollgate.signal(Signal::SIGHUP);
    wait_until("the config is reloaded", async || count_reloads(tollgate) > previous_count).await;
}

async fn start_with_exhausted_budget(upstream: &Upstream, store: &Store) -> Tollgate {
    let tollgate = Tollgate::start_on(store, &Config::quiet(&upstream.url()).upstream(EXHAUSTED)).await;
    assert_eq!(tollgate.get_statuses("/0", ASH, 1).await, [200]);
    tollgate
}

async fn raised_limit_releases_waiting_requests_in_order_with_new_url_and_credentials(store: Store) {
    let (old_upstream, new_upstream) = (Upstream::start(), Upstream::start());
    let mut tollgate = start_with_exhausted_budget(&old_upstream, &store).await;
    let requests = start_waiting_requests(&tollgate, 4).await;
    // Each reload adds capacity for one request, so the arrival order is the order of the fair queue.
    for released_count in 1..=4 {
        let settings =
            format!("limits = ['{}/hour']\nmax_wait = '10h'\nheaders = {{ X-Token = 'new' }}", released_count + 1);
        reload_upstream(&mut tollgate, &new_upstream, &settings).await;
        wait_until("one more request is sent", async || new_upstream.request_count() == released_count).await;
    }
    assert_eq!(collect_statuses(requests).await, [200; 4]);
    let requests = new_upstream.get_requests();
    assert_eq!((get_targets(&requests), old_upstream.request_count()), (vec!["/1", "/2", "/3", "/4"], 1));
    assert!(requests.iter().all(|request| request.headers.get_all("x-token").iter().eq(["new"])), "{requests:?}");
}

#[tokio::test]
async fn lower_max_wait_or_another_forwarding_mode_rejects_waiting_requests() {
    for settings in ["limits = ['1/hour']\nmax_wait = '1m'", "limits = ['9/hour']\nthird_party = true"] {
        let upstream = Upstream::start();
        let mut tollgate = start_with_exhausted_budget(&upstream, &Store::Embedded).await;
        let requests = start_waiting_requests(&tollgate, 3).await;
        reload_upstream(&mut tollgate, &upstream, settings).await;
        assert_eq!((collect_statuses(requests).await, upstream.request_count()), (vec![429; 3], 1), "{settings}");
    }
}

#[tokio::test]
async fn removed_limits_release_waiting_requests() {
    let upstream = Upstream::start();
    let mut tollgate = start_with_exhausted_budget(&upstream, &Store::Embedded).await;
    let requests = start_waiting_requests(&tollgate, 3).await;
    reload_upstream(&mut tollgate, &upstream, "").await;
    assert_eq!(collect_statuses(requests).await, [200; 3]);
}

#[tokio::test]
async fn raised_concurrency_and_lowered_limit_apply_to_waiting_requests() {
    let upstream = Upstream::with_handler(|request| async move {
        if request.index == 0 {
            std::future::pending::<()>().await;
        }
    });
    let config = Config::quiet(&upstream.url()).upstream("limits = ['9/hour']\nconcurrency = 1");
    let mut tollgate = Tollgate::start(&config).await;
    let _blocking_request = tokio::spawn(tollgate.get("/0").key(ASH).send());
    wait_until("the first request is in flight", async || upstream.request_count() == 1).await;
    let requests = start_waiting_requests(&tollgate, 3).await;
    reload_upstream(&mut tollgate, &upstream, "limits = ['2/hour']\nconcurrency = 5").await;
    assert_eq!(collect_statuses(requests).await, [200, 429, 429]);
}

#[tokio::test]
async fn request_admitted_in_shadow_mode_does_not_get_new_credentials() {
    let upstream = Upstream::start();
    let config = Config::quiet(&upstream.url()).upstream(EXHAUSTED).tables("[server]\nshadow = true");
    let mut tollgate = Tollgate::start(&config).await;
    assert_eq!(tollgate.get_statuses("/0", ASH, 1).await, [200]);
    let request_without_key = tokio::spawn(tollgate.get("/1").fetch());
    tollgate.wait_for_waiters(1).await;
    reload_upstream(&mut tollgate, &upstream, "limits = ['9/hour']\nheaders = { Authorization = 'Bearer new' }").await;
    assert_eq!((request_without_key.await.unwrap().status, upstream.request_count()), (429, 1));
}
