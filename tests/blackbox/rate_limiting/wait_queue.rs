//! Requests that wait for a limit while the config, a key or a ban changes.

use std::time::Duration;

use tokio::task::JoinHandle;

use crate::support::{
    ASH, Config, RequestBuilderExt, Response, Store, Tollgate, Upstream, collect_statuses, on_both_stores, wait_until,
};

const PLAN: &str = "limits = ['1/hour']\nmax_wait = '10h'\n";

on_both_stores!(reload_admits_waiters_in_order_of_arrival, reload_rejects_waiters_that_no_longer_fit);

/// Uses up the limit, then starts `count` requests to `/a/0`, `/a/1` and so on, in that order.
async fn start_waiters(tollgate: &Tollgate, count: u64) -> Vec<JoinHandle<Response>> {
    assert_eq!(tollgate.get_statuses("/a", ASH, 1).await, [200]);
    let mut waiters = Vec::new();
    for index in 0..count {
        waiters.push(tokio::spawn(tollgate.get(&format!("/a/{index}")).key(ASH).fetch()));
        tollgate.wait_for_waiters(index + 1).await;
    }
    waiters
}

async fn reload_admits_waiters_in_order_of_arrival(store: Store) {
    let upstream = Upstream::start();
    let mut tollgate = Tollgate::start_on(&store, &Config::with_keys(&upstream.url()).plan(PLAN)).await;
    let mut waiters = start_waiters(&tollgate, 6).await;
    // The second limit has another name, so its counter starts from zero.
    for (limit, expected_remaining) in [("'3/hour'", [1, 0]), ("'2/2h'", [1, 0]), ("'100/2h'", [97, 96])] {
        tollgate.write_config(&Config::with_keys(&upstream.url()).plan(PLAN).plan(&format!("limits = [{limit}]")));
        for (waiter, expected) in waiters.drain(..2).zip(expected_remaining) {
            let response = waiter.await.unwrap();
            assert_eq!((response.status, response.numeric_header("x-ratelimit-remaining")), (200, expected), "{limit}");
        }
        tollgate.wait_for_waiters(waiters.len() as u64).await;
    }
}

async fn reload_rejects_waiters_that_no_longer_fit(store: Store) {
    let upstream = Upstream::start();
    let mut tollgate = Tollgate::start_on(&store, &Config::with_keys(&upstream.url()).plan(PLAN)).await;
    let mut waiters = start_waiters(&tollgate, 4).await;
    tollgate.write_config(&Config::with_keys(&upstream.url()).plan(PLAN).plan("max_wait = '150m'"));
    assert_eq!(collect_statuses(waiters.split_off(2)).await, [429, 429]);
    tollgate.wait_for_waiters(2).await;
    tollgate.write_config(&Config::with_keys(&upstream.url()).plan("limits = ['1/hour']"));
    assert_eq!(collect_statuses(waiters).await, [429, 429]);
}

#[tokio::test]
async fn reload_applies_lowered_limit_to_waiters() {
    let upstream = Upstream::start();
    let build_config =
        |count| Config::with_keys(&upstream.url()).plan(&format!("limits = ['{count}/hour']\nmax_wait = '90m'"));
    let mut tollgate = Tollgate::start(&build_config(2)).await;
    assert_eq!(tollgate.get_statuses("/a", ASH, 1).await, [200]);
    let mut waiters = start_waiters(&tollgate, 2).await;
    tollgate.write_config(&build_config(1));
    assert_eq!(collect_statuses(waiters.split_off(1)).await, [429]);
    tollgate.wait_for_waiters(1).await;
}

#[tokio::test]
async fn max_wait_counts_from_arrival_after_reload() {
    let upstream = Upstream::with_handler(|_| std::future::pending::<()>());
    let build_config = |max_wait| {
        Config::with_keys(&upstream.url()).plan(&format!("limits = []\nconcurrency = 1\nmax_wait = '{max_wait}'"))
    };
    let mut tollgate = Tollgate::start(&build_config("1h".to_owned())).await;
    let _active_request = tokio::spawn(tollgate.get("/").key(ASH).send());
    wait_until("the first request is forwarded", async || upstream.request_count() == 1).await;
    let waiter = tokio::spawn(tollgate.get("/").key(ASH).fetch());
    tollgate.wait_for_waiters(1).await;
    // A deadline that restarted with each reload would never pass.
    for reload_index in 0..20 {
        tollgate.write_config(&build_config(format!("{}ms", 3000 + reload_index)));
        tokio::time::sleep(Duration::from_secs(1)).await;
        if waiter.is_finished() {
            break;
        }
    }
    assert!(waiter.is_finished());
    assert_eq!(collect_statuses([waiter]).await, [429]);
}

#[tokio::test]
async fn reload_rejects_waiters_whose_key_or_route_is_removed() {
    let upstream = Upstream::start();
    let build_config =
        |path| Config::with_keys(&upstream.url()).plan(PLAN).tables(&format!("[[routes]]\npath = '{path}'"));
    let old_config = build_config("/a");
    let rotated_config = old_config.clone().key("ash", "secret = 'another-secret-0123456789'");
    for (new_config, expected) in [(rotated_config, 401), (build_config("/b"), 404)] {
        let mut tollgate = Tollgate::start(&old_config).await;
        let waiters = start_waiters(&tollgate, 3).await;
        tollgate.write_config(&new_config);
        assert_eq!(collect_statuses(waiters).await, [expected; 3]);
    }
    assert_eq!(upstream.request_count(), 2);
}

#[tokio::test]
async fn ban_rejects_waiters() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).plan(PLAN)).await;
    let waiters = start_waiters(&tollgate, 2).await;
    tollgate.run_cli(&["bans", "add", "ash"]).await.expect_success();
    assert_eq!(collect_statuses(waiters).await, [403; 2]);
    assert_eq!(upstream.request_count(), 1);
}

#[tokio::test]
async fn rejection_by_full_wait_queue_is_counted_as_limited() {
    let upstream = Upstream::start();
    let config = Config::with_keys(&upstream.url()).plan(PLAN).tables("[caps]\nwaiters_per_caller = 1");
    let mut tollgate = Tollgate::start(&config).await;
    let waiters = start_waiters(&tollgate, 1).await;
    assert_eq!(tollgate.get_statuses("/a", ASH, 3).await, [429; 3]);
    tollgate.stop().await.expect_success();
    assert_eq!(collect_statuses(waiters).await, [429]);
    assert_eq!(tollgate.run_cli(&["usage", "--json"]).await.json()[0]["limited"], 4);
}
