//! An upstream's `limits` and `concurrency` apply across all clients and instances.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::http::StatusCode;
use futures_util::future::join_all;

use super::grants::{assert_max_rate, assert_within_reservations, build_logging_environment, collect_grants};
use super::*;
use crate::support::{
    ASH, Config, MISTY, RequestBuilderExt, Store, TestEnvironment, Tollgate, Upstream, on_both_stores,
    start_instance_pair, tools, wait_until,
};

on_both_stores!(one_request_in_200_ms_is_minimum_spacing, exhausted_budget_rejects_immediately_without_charging_client);

async fn one_request_in_200_ms_is_minimum_spacing(store: Store) {
    let upstream = Upstream::start();
    let config = Config::quiet(&upstream.url()).upstream("limits = ['1/200ms']");
    let tollgate = build_logging_environment(&config).store(&store).start().await;
    let responses = join_all((0..5).map(|_| tollgate.get("/").key(ASH).fetch())).await;
    assert!(responses.iter().all(|response| response.status == 200));
    let grants = collect_grants(&[tollgate], "api", upstream.request_count()).await;
    // The margin is 16 ms, of which half is left for the network.
    assert_within_reservations(&grants, Duration::from_millis(8));
    assert_max_rate(&grants, 1, Duration::from_millis(208));
}

async fn exhausted_budget_rejects_immediately_without_charging_client(store: Store) {
    let upstream = Upstream::start();
    let tables = format!(
        "[upstreams.other]\nurl = '{}'\nlimits = ['2/hour']
        [[routes]]\npath = '/'\nupstream = 'api'\n[[routes]]\npath = '/other'\nupstream = 'other'",
        upstream.url()
    );
    let config =
        Config::quiet(&upstream.url()).upstream("limits = ['2/hour']").plan("limits = ['10/minute']").tables(&tables);
    let tollgate = Tollgate::start_on(&store, &config).await;
    assert_eq!(tollgate.get_statuses("/", ASH, 2).await, [200, 200]);
    let rejection = tollgate.get("/").key(MISTY).fetch().await;
    assert!(
        rejection.status == 429 && (3500..=3601).contains(&rejection.numeric_header("retry-after")),
        "{rejection:?}"
    );
    assert_eq!(rejection.numeric_header("x-ratelimit-remaining"), 10);
    assert_eq!(tollgate.get("/other").key(MISTY).fetch().await.status, 200);

    let metrics = tollgate.scrape_metrics().await;
    let left = |name| metrics.get("tollgate_upstream_budget_remaining", &[("upstream", name), ("limit", "hour")]);
    assert_eq!((left("api"), left("other")), (Some(0.0), Some(1.0)));
}

#[tokio::test]
async fn backlog_beyond_max_wait_is_rejected_without_waiting() {
    let upstream = Upstream::start();
    let budget = "limits = ['2/hour']\nmax_wait = '90m'";
    let tollgate = Tollgate::start(&Config::quiet(&upstream.url()).upstream(budget)).await;
    assert_eq!(tollgate.get_statuses("/", ASH, 2).await, [200, 200]);
    let waiters = [(); 2].map(|()| tokio::spawn(tollgate.get("/").key(ASH).send()));
    tollgate.wait_for_waiters(2).await;
    assert_eq!(tollgate.get("/").key(ASH).fetch().await.status, 429);

    waiters.iter().for_each(|request| request.abort());
    tollgate.wait_for_waiters(0).await;
    assert_eq!(upstream.request_count(), 2);
}

#[tokio::test]
async fn every_attempt_spends_from_budget() {
    let upstream = Upstream::with_handler(|_| async { StatusCode::SERVICE_UNAVAILABLE });
    let budget = "limits = ['4/hour']\nretry = { attempts = 3, delay = '1ms' }";
    let tollgate = Tollgate::start(&Config::quiet(&upstream.url()).upstream(budget)).await;
    assert_eq!(tollgate.get_statuses("/", ASH, 3).await, [503, 503, 429]);
    assert_eq!(upstream.request_count(), 4);
}

#[tokio::test]
async fn backlog_of_one_key_does_not_delay_another_key() {
    let (upstream, store) = (Upstream::start(), Store::redis().await);
    let config = Config::quiet(&upstream.url()).upstream("limits = ['5/second']");
    let instances = start_instance_pair(&store, &config).await;
    let _backlog: Vec<_> = (0..120).map(|_| tokio::spawn(instances[0].get("/").key(ASH).send())).collect();
    wait_until("80 requests are waiting", async || {
        instances[0].scrape_metrics().await.count("tollgate_waiters", &[]) >= 80
    })
    .await;
    for tollgate in &instances {
        let previous_count = upstream.request_count();
        assert_eq!(tollgate.get("/single").key(MISTY).fetch().await.status, 200);
        let requests = upstream.get_requests();
        let ahead_count = requests[previous_count..].iter().position(|request| request.target == "/single").unwrap();
        // Two windows of the budget. In FIFO order, the whole backlog would be ahead.
        assert!(ahead_count <= 10, "{ahead_count} requests of the backlog were sent first");
    }
}

#[tokio::test]
async fn busy_instances_share_budget_evenly() {
    let (upstream, store) = (Upstream::start(), Store::redis().await);
    let instances = start_instance_pair(&store, &Config::quiet(&upstream.url()).upstream("limits = ['1/50ms']")).await;
    let requests =
        instances.iter().zip(["/a", "/b"]).flat_map(|(tollgate, path)| [(); 30].map(|()| tollgate.get(path)));
    assert!(
        join_all(requests.map(|request| request.key(ASH).fetch())).await.iter().all(|response| response.status == 200)
    );
    let first_half = upstream.get_requests()[..30].iter().filter(|request| request.target == "/a").count();
    assert!((8..=22).contains(&first_half), "{first_half} of 30");
}

#[tokio::test]
async fn no_instance_monopolizes_slow_budget() {
    let (upstream, store) = (Upstream::start(), Store::redis().await);
    let config = Config::quiet(&upstream.url()).upstream("limits = ['1/2s']");
    let instances = start_instance_pair(&store, &config).await;
    let requests = instances.iter().zip(["/a", "/b"]).flat_map(|(tollgate, path)| [(); 6].map(|()| tollgate.get(path)));
    let _waiters: Vec<_> = requests.map(|request| tokio::spawn(request.key(ASH).send())).collect();
    wait_until("six requests are sent", async || upstream.request_count() >= 6).await;
    let requests = upstream.get_requests();
    let order = get_targets(&requests[1..6]);
    // The losing instance wakes 100 ms earlier after each loss, so a scheduling delay can cost it one more.
    assert!(order.windows(3).all(|run| run.contains(&"/a") && run.contains(&"/b")), "{order:?}");
}

#[tokio::test]
async fn concurrency_limit_is_enforced_and_saturated_across_instances() {
    let (active, max_active) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let recorded = max_active.clone();
    let upstream = Upstream::with_handler(move |_| {
        let active = active.clone();
        recorded.fetch_max(active.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
        async move {
            tokio::time::sleep(Duration::from_millis(20)).await;
            active.fetch_sub(1, Ordering::SeqCst);
        }
    });
    let store = Store::redis().await;
    let instances = start_instance_pair(&store, &Config::quiet(&upstream.url()).upstream("concurrency = 2")).await;
    let responses = join_all((0..100).map(|index| instances[index % 2].get("/").key(ASH).fetch())).await;
    assert!(responses.iter().all(|response| response.status == 200));
    assert_eq!(max_active.load(Ordering::SeqCst), 2);
}

#[tokio::test]
async fn example_configs_load() {
    for name in ["airtable", "asana", "sheets", "slack"] {
        let text = std::fs::read_to_string(tools::get_repository_path(&format!("examples/{name}.toml"))).unwrap();
        let variables = text.split("${").skip(1).filter_map(|tables| tables.split('}').next());
        let environment = variables.fold(TestEnvironment::new(&text), |environment, name| {
            environment.env(name, &format!("a-long-value-of-{name}"))
        });
        environment.run_cli(&["check"]).await.expect_success();
    }
}
