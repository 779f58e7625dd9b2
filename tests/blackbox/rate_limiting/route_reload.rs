//! A request that waits for an upstream's budget is checked against the routes of a reloaded config.

use std::sync::Arc;

use tokio::sync::Notify;

use crate::support::{ASH, Config, RequestBuilderExt, Signal, Tollgate, Upstream, wait_until};

const ROUTE: &str = "name = 'a'\npath = '/a'";

fn build_config(upstream: &Upstream, limit: &str, route: &str) -> Config {
    Config::with_two_plans(&upstream.url())
        .upstream(&format!("limits = ['{limit}']\nmax_wait = '10h'"))
        .tables(&format!("[[routes]]\n{route}"))
}

async fn reload_config(tollgate: &mut Tollgate, config: &Config) {
    tollgate.write_config(config);
    tollgate.signal(Signal::SIGHUP);
    tollgate.wait_for_log("the config is reloaded").await;
}

#[tokio::test]
async fn waiting_request_gets_429_if_reload_withdraws_its_route() {
    let public_route = format!("{ROUTE}\nauth = 'none'");
    let cached_route = format!("{ROUTE}\ncache = true");
    let restricted_route = format!("{ROUTE}\nplans = ['pro']");
    for (old_route, new_route, secret) in [
        (ROUTE, "name = 'a'\npath = '/b'", ASH),
        (ROUTE, "name = 'other'\npath = '/'", ASH),
        (ROUTE, &restricted_route, ASH),
        (&cached_route, &restricted_route, ASH),
        (&public_route, ROUTE, "unknown"),
    ] {
        let upstream = Upstream::start();
        let mut tollgate = Tollgate::start(&build_config(&upstream, "1/hour", old_route)).await;
        assert_eq!(tollgate.get_statuses("/a/0", secret, 1).await, [200]);
        let request = tokio::spawn(tollgate.get("/a/1").key(secret).fetch());
        tollgate.wait_for_waiters(1).await;
        // The higher limit alone would release the request.
        reload_config(&mut tollgate, &build_config(&upstream, "9/hour", new_route)).await;
        let response = request.await.unwrap();
        assert_eq!(response.status, 429, "{old_route} -> {new_route}");
        assert_eq!((response.header("retry-after"), upstream.request_count()), (Some("1"), 1));
    }
}

#[tokio::test]
async fn sent_request_completes_after_reload_withdraws_its_route() {
    let response_signal = Arc::new(Notify::new());
    let upstream = Upstream::with_handler({
        let response_signal = response_signal.clone();
        move |_| response_signal.clone().notified_owned()
    });
    let mut tollgate = Tollgate::start(&build_config(&upstream, "1/hour", ROUTE)).await;
    let request = tokio::spawn(tollgate.get("/a").key(ASH).fetch());
    wait_until("the request is sent", async || upstream.request_count() == 1).await;
    reload_config(&mut tollgate, &build_config(&upstream, "1/hour", "path = '/b'")).await;
    response_signal.notify_one();
    assert_eq!(request.await.unwrap().status, 200);
}
