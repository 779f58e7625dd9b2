//! Usage adds up exactly, whatever happens to the instances and the store.

mod breaches;
mod reports;
mod retention;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::{
    ASH, Config, MISTY, Redis, RequestBuilderExt, Store, TestEnvironment, Tollgate, Upstream, build_client,
    on_both_stores, run_cli_for_secret, run_cli_list, run_cli_ok, start_instances_on, sum_field, wait_for_auth_status,
    wait_for_sum, wait_until,
};

on_both_stores!(
    usage_equals_upstream_count_over_restart_under_load,
    usage_records_costs_and_rejections_under_account_at_request_time,
);

async fn usage_equals_upstream_count_over_restart_under_load(store: Store) {
    const REQUESTS: usize = 6000;
    let upstream = Upstream::start();
    let mut instances = start_instances_on(&store, &Config::with_two_plans(&upstream.url())).await;
    let urls: Vec<_> = instances.iter().map(|tollgate| tollgate.url("/")).collect();
    let clients = join_all(urls.iter().cycle().take(8).map(async |url| {
        let client = build_client();
        while upstream.request_count() < REQUESTS {
            if client.get(url).key(MISTY).send().await.is_err() {
                tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            }
        }
    }));
    let restart = async {
        while upstream.request_count() < REQUESTS / 2 {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        instances[0].restart().await;
    };
    tokio::join!(clients, restart);
    for tollgate in &mut instances {
        tollgate.stop().await.expect_success();
    }
    for by in ["hour", "day", "month"] {
        let rows = run_cli_list(&instances[0], &format!("usage --by {by}")).await;
        assert_eq!(
            [sum_field(&rows, "allowed"), sum_field(&rows, "cost")],
            [upstream.request_count() as u64; 2],
            "by {by}"
        );
    }
}

async fn usage_records_costs_and_rejections_under_account_at_request_time(store: Store) {
    let upstream = Upstream::start();
    let config = Config::with_two_plans(&upstream.url())
        .tables("[[routes]]\npath = \"/\"\n[[routes]]\npath = \"/expensive\"\ncost = 2");
    let instances = start_instances_on(&store, &config).await;
    let (tollgate, key) = (&instances[0], run_cli_for_secret(&instances[0], "keys create acme --account before").await);
    wait_for_auth_status(&instances, &key, 200).await;
    assert_eq!(tollgate.get_statuses("/expensive", &key, 3).await, [200, 429, 429]);
    assert_eq!(tollgate.get_statuses("/", ASH, 1).await, [200]);
    assert_eq!(tollgate.get_statuses("/", "unknown", 1).await, [401]);
    run_cli_ok(tollgate, "keys update acme --account after").await;
    wait_until("the key has moved", async || {
        tollgate.get("/_tollgate/usage").key(&key).fetch().await.json()["account"] == "after"
    })
    .await;
    assert_eq!(tollgate.get_statuses("/", &key, 1).await, [200]);

    wait_for_sum(tollgate, "usage", "allowed", 3).await;
    for (filter, expected) in
        [("--key acme", [2, 2, 3]), ("--account before", [1, 2, 2]), ("--key acme --account after", [1, 0, 1])]
    {
        let rows = run_cli_list(tollgate, &format!("usage {filter}")).await;
        assert_eq!(["allowed", "limited", "cost"].map(|field| sum_field(&rows, field)), expected, "{filter}");
    }
}

#[tokio::test]
async fn usage_of_redis_outage_is_stored_when_it_ends() {
    let (upstream, mut store) = (Upstream::start(), Store::redis().await);
    let mut instances = start_instances_on(&store, &Config::with_two_plans(&upstream.url())).await;
    let Store::Redis(redis) = &mut store else { unreachable!() };
    instances[0].get_statuses("/", MISTY, 10).await;
    wait_for_sum(&instances[0], "usage", "allowed", 10).await;
    redis.kill();
    for tollgate in &instances {
        tollgate.wait_for_log("the store is down").await;
        assert_eq!(tollgate.get_statuses("/", MISTY, 20).await, [200; 20]);
    }
    redis.restart().await;
    wait_for_sum(&instances[0], "usage", "allowed", 50).await;
    for tollgate in &mut instances {
        tollgate.stop().await.expect_success();
    }
    assert_eq!(sum_field(&run_cli_list(&instances[0], "usage").await, "allowed"), 50);
}

#[tokio::test]
async fn instance_that_exits_without_redis_or_spool_logs_its_unsaved_usage() {
    let (upstream, mut store) = (Upstream::start(), Store::redis().await);
    let environment = TestEnvironment::new(&Config::with_two_plans(&upstream.url())).store(&store);
    // A `data_dir` below a regular file is not writable, so the usage cannot be spooled either.
    let mut tollgate = environment.file("file", "").env("TOLLGATE_DATA_DIR", "file/data").start().await;
    let Store::Redis(redis) = &mut store else { unreachable!() };
    redis.kill();
    tollgate.wait_for_log("the store is down").await;
    tollgate.get_statuses("/", MISTY, 1).await;
    tollgate.stop().await.expect_success();
    let logs = tollgate.read_logs();
    let line = logs.lines().find(|line| line.contains("usage could not be stored")).expect("a line in the log");
    assert!(line.contains("\"key\":\"misty\"") && line.contains("\"allowed\":1"), "{line}");
}

#[tokio::test]
async fn flush_whose_reply_is_lost_counts_once() {
    let (upstream, redis) = (Upstream::start(), Redis::start().await);
    let (listener, is_reply_dropped) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<AtomicBool>::default());
    let redis_url = format!("redis://{}", listener.local_addr().unwrap());
    let (address, shared_flag) = (redis.address(), is_reply_dropped.clone());
    tokio::spawn(async move {
        while let Ok((downstream, _)) = listener.accept().await {
            tokio::spawn(relay_and_drop_flush_reply(
                downstream,
                TcpStream::connect(address).await.unwrap(),
                shared_flag.clone(),
            ));
        }
    });
    let mut tollgate = Tollgate::start(&Config::with_two_plans(&upstream.url()).redis_url(&redis_url)).await;
    tollgate.get_statuses("/", MISTY, 5).await;
    wait_until("the reply to a flush is dropped", async || is_reply_dropped.load(Ordering::SeqCst)).await;
    wait_for_sum(&tollgate, "usage", "allowed", 5).await;
    tollgate.get_statuses("/", MISTY, 2).await;
    tollgate.stop().await.expect_success();
    assert_eq!(sum_field(&run_cli_list(&tollgate, "usage").await, "allowed"), 7);
}

/// Relays to Redis, but disconnects after forwarding the first usage flush, so that its reply is lost.
async fn relay_and_drop_flush_reply(
    mut downstream: TcpStream,
    mut upstream: TcpStream,
    is_reply_dropped: Arc<AtomicBool>,
) -> std::io::Result<()> {
    let (mut command_buffer, mut reply_buffer) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    loop {
        tokio::select! {
            read = downstream.read(&mut command_buffer) => {
                let command = &command_buffer[..read?];
                upstream.write_all(command).await?;
                let is_flush = memchr::memmem::find(command, b"\r\nadd_usage\r\n").is_some();
                if command.is_empty() || (is_flush && !is_reply_dropped.swap(true, Ordering::SeqCst)) {
                    return Ok(());
                }
            }
            read = upstream.read(&mut reply_buffer) => match read? {
                0 => return Ok(()),
                length => downstream.write_all(&reply_buffer[..length]).await?,
            },
        }
    }
}

#[tokio::test]
async fn keys_bans_and_usage_add_no_redis_command_per_request() {
    let (upstream, store) = (Upstream::start(), Store::redis().await);
    let config = Config::with_two_plans(&upstream.url()).tables("[bans]\nafter = \"100000/10m\"");
    let environment = TestEnvironment::new(&config).store(&store);
    let key = run_cli_for_secret(&environment, "keys create acme --plan pro").await;
    run_cli_ok(&environment, "bans add ash").await;
    let (tollgate, Store::Redis(redis)) = (environment.start().await, &store) else { unreachable!() };
    redis.command::<()>(&["CONFIG", "RESETSTAT"]).await;
    let started = std::time::Instant::now();
    for (secret, status) in [(key.as_str(), 200), (ASH, 403), ("unknown", 401)] {
        assert_eq!(tollgate.get_statuses("/", secret, 300).await, [status; 300]);
    }
    let stats: redis::InfoDict = redis.command(&["INFO", "stats"]).await;
    // Heartbeats, violation counts and usage flushes are periodic: about 20 writes per second in total.
    let (write_count, elapsed_seconds) =
        (stats.get::<f64>("total_writes_processed").unwrap(), started.elapsed().as_secs_f64());
    assert!(write_count < 30.0 + 30.0 * elapsed_seconds, "{write_count} Redis writes in {elapsed_seconds} s");
}
