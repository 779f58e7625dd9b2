//! `max_wait` on a plan or route delays a request until the next window.

use futures_util::future::join_all;

use super::*;
use crate::support::{
    ASH, Config, MISTY, RawConnection, Redis, RequestBuilderExt, Store, Tollgate, Upstream, on_both_stores,
};

on_both_stores!(
    waiting_requests_are_forwarded_in_arrival_order,
    request_that_cannot_be_served_in_time_is_rejected_immediately,
    disconnected_client_leaves_wait_queue_and_is_not_charged,
    max_wait_of_one_window_serves_whole_next_window,
    waiting_request_acquires_released_concurrency_permit,
);

async fn waiting_requests_are_forwarded_in_arrival_order(store: Store) {
    let upstream = Upstream::start();
    let plan = "limits = ['1/hour']\nmax_wait = '10h'";
    let tollgate = Tollgate::start_on(&store, &Config::quiet(&upstream.url()).plan(plan)).await;
    tollgate.get("/0").key(ASH).fetch().await;
    let mut waiters = Vec::new();
    for index in 1..=4 {
        waiters.push(tokio::spawn(tollgate.get(&format!("/{index}")).key(ASH).fetch()));
        tollgate.wait_for_waiters(index).await;
    }
    assert_eq!(tollgate.get("/other").key(MISTY).fetch().await.status, 200);
    for request in waiters {
        tollgate.run_cli(&["keys", "reset", "ash"]).await.expect_success();
        assert_eq!(request.await.unwrap().status, 200);
    }
    assert_eq!(get_targets(&upstream.get_requests()), ["/0", "/other", "/1", "/2", "/3", "/4"]);
    assert_eq!(tollgate.scrape_metrics().await.count("tollgate_wait_duration_seconds_count", &[("for", "limit")]), 4);
}

async fn request_that_cannot_be_served_in_time_is_rejected_immediately(store: Store) {
    let upstream = Upstream::start();
    let tables = "[[routes]]\npath = '/'\n[[routes]]\npath = '/hasty'\nmax_wait = '30m'";
    let config = Config::quiet(&upstream.url()).plan("limits = ['2/hour']\nmax_wait = '90m'").tables(tables);
    let tollgate = Tollgate::start_on(&store, &config).await;
    assert_eq!(tollgate.get_statuses("/", ASH, 2).await, [200, 200]);
    let short_wait_response = tollgate.get("/hasty").key(ASH).fetch().await;
    assert!(
        short_wait_response.status == 429 && (3500..=3600).contains(&short_wait_response.numeric_header("retry-after")),
        "{short_wait_response:?}"
    );

    let _waiters = [(); 2].map(|()| tokio::spawn(tollgate.get("/").key(ASH).send()));
    tollgate.wait_for_waiters(2).await;
    let third = tollgate.get("/").key(ASH).fetch().await;
    assert!(third.status == 429 && (7100..=7200).contains(&third.numeric_header("retry-after")), "{third:?}");
    assert_eq!(third.json()["violated-policies"][0], "hour");
}

async fn disconnected_client_leaves_wait_queue_and_is_not_charged(store: Store) {
    let upstream = Upstream::start();
    let plan = "limits = ['1/3s', '100/hour']\nmax_wait = '4s'";
    let tollgate = Tollgate::start_on(&store, &Config::quiet(&upstream.url()).plan(plan)).await;
    let mut connection = RawConnection::connect(tollgate.address()).await;
    let request = |path| format!("POST {path} HTTP/1.1\r\nHost: a\r\nx-api-key: {ASH}\r\nContent-Length: 2\r\n\r\nhi");
    connection.send_and_receive(request("/first")).await;
    connection.send(request("/gone")).await;
    tollgate.wait_for_waiters(1).await;
    drop(connection);
    tollgate.wait_for_waiters(0).await;

    let next = tollgate.get("/next").key(ASH).fetch().await;
    assert!(next.status == 200 && next.header("ratelimit").unwrap().contains(r#""hour";r=98"#), "{next:?}");
    assert_eq!(get_targets(&upstream.get_requests()), ["/first", "/next"]);
}

async fn max_wait_of_one_window_serves_whole_next_window(store: Store) {
    let upstream = Upstream::start();
    let config = Config::quiet(&upstream.url()).plan("limits = ['30/2s']\nmax_wait = '2s'");
    let tollgate = Tollgate::start_on(&store, &config).await;
    // The second round arrives after the first is counted, so each of its deadlines is after the quota has returned.
    for round in 1..=2 {
        let responses = join_all((0..30).map(|_| tollgate.get("/").key(ASH).fetch())).await;
        let rejected_count = responses.iter().filter(|response| response.status != 200).count();
        assert_eq!(rejected_count, 0, "round {round}");
    }
}

async fn waiting_request_acquires_released_concurrency_permit(store: Store) {
    let upstream = Upstream::with_handler(|_| tokio::time::sleep(Duration::from_millis(50)));
    let plan = "limits = []\nconcurrency = 1\nmax_wait = '30s'";
    let tollgate = Tollgate::start_on(&store, &Config::quiet(&upstream.url()).plan(plan)).await;
    let responses = join_all((0..8).map(|_| tollgate.get("/").key(ASH).fetch())).await;
    assert!(responses.iter().all(|response| response.status == 200));
    assert!(get_min_window_duration(&upstream.get_requests(), 2) >= Duration::from_millis(50));
}

#[tokio::test]
async fn shutdown_rejects_every_waiting_request() {
    let (upstream, settings) = (Upstream::start(), "limits = ['1/hour']\nmax_wait = '10h'");
    let mut tollgate = Tollgate::start(&Config::quiet(&upstream.url()).upstream(settings).plan(settings)).await;
    tollgate.get("/").key(ASH).fetch().await;
    let waiters = [ASH, ASH, MISTY].map(|key| tokio::spawn(tollgate.get("/").key(key).fetch()));
    tollgate.wait_for_waiters(3).await;
    tollgate.stop().await.expect_success();
    for response in join_all(waiters).await.into_iter().map(Result::unwrap) {
        assert!(response.status == 429 && response.numeric_header("retry-after") >= 1, "{response:?}");
    }
}

#[tokio::test]
async fn waiters_are_capped_for_each_client() {
    let upstream = Upstream::start();
    let tables = "[caps]\nwaiters_per_caller = 2";
    let config = Config::quiet(&upstream.url()).plan("limits = ['1/hour']\nmax_wait = '10h'").tables(tables);
    let tollgate = Tollgate::start(&config).await;
    let _waiters = [ASH, ASH, ASH, MISTY, MISTY].map(|key| tokio::spawn(tollgate.get("/").key(key).send()));
    tollgate.wait_for_waiters(3).await;
    assert_eq!(tollgate.get("/").key(ASH).fetch().await.status, 429);
    assert_eq!(tollgate.scrape_metrics().await.count("tollgate_cap_hits_total", &[("cap", "waiters")]), 1);
}

#[tokio::test]
async fn waiting_requests_send_no_redis_commands() {
    let (upstream, redis) = (Upstream::start(), Redis::start().await);
    let settings = "limits = ['1/hour']\nmax_wait = '1000h'";
    let tollgate =
        Tollgate::start(&Config::quiet(&upstream.url()).upstream(settings).plan(settings).redis_url(&redis.url()))
            .await;
    tollgate.get("/").key(ASH).fetch().await;
    let _waiters: Vec<_> =
        [ASH, MISTY].repeat(200).iter().map(|key| tokio::spawn(tollgate.get("/").key(key).send())).collect();
    tollgate.wait_for_waiters(400).await;

    // Excludes PERSIST, which the first usage sweep sends once for each retained period (about 1,250 commands).
    let count_commands = async || {
        let stats: String = redis.command(&["INFO", "commandstats"]).await;
        let rows = stats.lines().filter(|line| !line.starts_with("cmdstat_persist:"));
        let counts = rows.filter_map(|line| line.split_once(":calls=")?.1.split(',').next());
        counts.map(|count| count.parse::<u64>().expect("a count")).sum::<u64>()
    };
    let (before, started) = (count_commands().await, Instant::now());
    tokio::time::sleep(Duration::from_secs(1)).await;
    let per_second = (count_commands().await - before) as f64 / started.elapsed().as_secs_f64();
    // The instance's heartbeat sends the commands below this bound.
    assert!(per_second < 100.0, "{per_second} commands a second");
}
