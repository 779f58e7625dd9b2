//! Two upstreams with one Airtable origin share each base's budget and pause.

use axum::http::StatusCode;
use futures_util::future::join_all;

use super::*;
use crate::support::{ASH, Config, Redis, RequestBuilderExt, Store, Tollgate, Upstream, on_both_stores, wait_until};

on_both_stores!(two_upstreams_share_budget_of_base);

/// The routes `/api` and `/reports` reach one base through two upstreams. `api_settings` apply to the first.
fn build_two_upstream_config(upstream: &Upstream, api_settings: &str, reports_settings: &str) -> Config {
    let routes = ["api", "reports"]
        .map(|name| format!("[[routes]]\npath = '/{name}'\nupstream = '{name}'\nupstream_path = '/v0/appA/{name}'\n"));
    let url = upstream.url();
    let tables =
        format!("[upstreams.reports]\nurl = '{url}/'\npreset = 'airtable'\n{reports_settings}\n{}", routes.concat());
    Config::quiet(&url).upstream(&format!("preset = 'airtable'\n{api_settings}")).tables(&tables)
}

/// 14 requests need three rounds of one shared budget, but only two rounds of separate ones.
async fn assert_shared_budget(tollgate: &Tollgate) {
    let start = Instant::now();
    let responses = join_all((0..14).map(|index| tollgate.get(["/api", "/reports"][index % 2]).key(ASH).fetch())).await;
    assert!(responses.iter().all(|response| response.status == 200), "{responses:?}");
    assert!(start.elapsed() >= Duration::from_secs(2), "14 requests took {:?}", start.elapsed());
}

async fn two_upstreams_share_budget_of_base(store: Store) {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start_on(&store, &build_two_upstream_config(&upstream, "", "")).await;
    assert_shared_budget(&tollgate).await;
}

#[tokio::test]
async fn shared_base_and_own_limit_both_hold_in_redis_cluster() {
    let (upstream, redis) = (Upstream::start(), Redis::start_with(&["--cluster-enabled", "yes"]).await);
    redis.command::<()>(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]).await;
    wait_until("the cluster is up", async || redis.command::<String>(&["CLUSTER", "INFO"]).await.contains("state:ok"))
        .await;
    let redis_settings = format!("cluster = ['{}']\non_failure = 'deny'", redis.url());
    let tollgate =
        Tollgate::start(&build_two_upstream_config(&upstream, "limits = ['7/hour']", "").redis(&redis_settings)).await;
    assert_shared_budget(&tollgate).await;
    assert_eq!(tollgate.get_statuses("/api", ASH, 1).await, [429]);
    assert_eq!(tollgate.get_statuses("/reports", ASH, 1).await, [200]);
}

#[tokio::test]
async fn pause_of_base_applies_to_both_upstreams() {
    let upstream = Upstream::with_handler(|_| async { (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "600")]) });
    let tollgate = Tollgate::start(&build_two_upstream_config(&upstream, "", "")).await;
    for path in ["/api", "/reports"] {
        assert_eq!(tollgate.get_statuses(path, ASH, 1).await, [429]);
    }
    assert_eq!(upstream.request_count(), 1);
}

#[tokio::test]
async fn requests_blocked_by_one_upstream_own_limit_do_not_block_other() {
    let upstream = Upstream::start();
    let tollgate =
        Tollgate::start(&build_two_upstream_config(&upstream, "limits = ['1/hour']\nmax_wait = '10h'", "")).await;
    assert_eq!(tollgate.get_statuses("/api", ASH, 1).await, [200]);
    let _waiting_requests = [(); 3].map(|()| tokio::spawn(tollgate.get("/api").key(ASH).send()));
    tollgate.wait_for_waiters(3).await;
    assert_eq!(tollgate.get_statuses("/reports", ASH, 2).await, [200, 200]);
    assert_eq!(upstream.request_count(), 3);
}
