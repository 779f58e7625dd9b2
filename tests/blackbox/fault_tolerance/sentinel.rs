//! A master that Sentinel replaces.

use super::outage_scenario::OutageScenario;
use super::{NO_SYNC_DELAY, count_admitted, info_contains, wait_for_store};
use crate::support::{Config, Port, Redis, TestEnvironment, Upstream, start_instances, wait_until};

struct SentinelDeployment {
    master: Redis,
    replica: Redis,
    sentinel: Redis,
}

impl SentinelDeployment {
    /// The Sentinel starts no failover until the test triggers one.
    async fn start() -> Self {
        let (master, replica) = (Redis::start_with(&NO_SYNC_DELAY).await, Redis::start().await);
        let port = master.address().port().to_string();
        replica.command::<()>(&["REPLICAOF", "127.0.0.1", &port]).await;
        wait_until("the replica is in sync", async || info_contains(&replica, "master_link_status:up").await).await;
        let sentinel = Redis::start_with(&["--sentinel"]).await;
        sentinel.command::<()>(&["SENTINEL", "MONITOR", "main", "127.0.0.1", &port, "1"]).await;
        sentinel.command::<()>(&["SENTINEL", "SET", "main", "failover-timeout", "5000"]).await;
        wait_until("the Sentinel knows the replica", async || info_contains(&sentinel, "slaves=1").await).await;
        Self { master, replica, sentinel }
    }

    async fn wait_for_promotion(&self) {
        let reported_port = async || {
            let (_, port): (String, u16) =
                self.sentinel.command(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main"]).await;
            port == self.replica.address().port()
        };
        wait_until("the replica is promoted", reported_port).await;
    }
}

fn build_sentinel_setting(urls: &[String], settings: &str) -> String {
    format!("sentinel = {{ urls = {urls:?}, name = \"main\"{settings} }}")
}

#[tokio::test]
async fn limits_hold_through_loss_of_master_and_of_two_sentinels() {
    let (mut deployment, mut suspended, closed_port) =
        (SentinelDeployment::start().await, Redis::start().await, Port::reserve());
    suspended.suspend();
    let scenario = OutageScenario::start(&build_sentinel_setting(
        &[suspended.url(), format!("redis://{}", closed_port.address()), deployment.sentinel.url()],
        "",
    ))
    .await;
    deployment.master.kill();
    scenario.assert_outage_behavior().await;
    deployment.sentinel.command::<()>(&["SENTINEL", "SET", "main", "down-after-milliseconds", "1000"]).await;
    deployment.wait_for_promotion().await;
    scenario.assert_recovery().await;
}

#[tokio::test]
async fn instances_leave_old_master_that_still_takes_writes() {
    let deployment = SentinelDeployment::start().await;
    for server in [&deployment.master, &deployment.replica] {
        server.command::<()>(&["ACL", "SETUSER", "ping-only", "on", ">ping-only", "+ping"]).await;
    }
    // With these credentials it receives no updates from the other Sentinel, so it keeps reporting the old master.
    let port = deployment.master.address().port().to_string();
    let settings = format!(
        "--sentinel monitor main 127.0.0.1 {port} 9 --sentinel auth-user main ping-only --sentinel auth-pass main ping-only --sentinel"
    );
    let stale = Redis::start_with(&settings.split(' ').collect::<Vec<_>>()).await;
    let scenario = OutageScenario::start(&build_sentinel_setting(&[stale.url(), deployment.sentinel.url()], "")).await;
    let fail_over = async || deployment.sentinel.try_command::<()>(&["SENTINEL", "FAILOVER", "main"]).await.is_ok();
    wait_until("the failover begins", fail_over).await;
    deployment.wait_for_promotion().await;
    for tollgate in &scenario.instances {
        tollgate.wait_for_log("another master").await;
    }
    let count_counters = async || deployment.replica.command::<Vec<String>>(&["KEYS", "*:count:*"]).await.len();
    let before = count_counters().await;
    wait_for_store(&scenario.instances, true).await;
    assert_eq!(count_admitted(&scenario.instances, "gary", 1).await, 1);
    assert!(count_counters().await > before);
    let (_, reported_port): (String, String) = stale.command(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main"]).await;
    assert_eq!(reported_port, port);
    scenario.finish().await;
}

#[tokio::test]
async fn master_uses_its_own_credentials_and_works_without_sentinel() {
    let (master, upstream) = (Redis::start().await, Upstream::start());
    let mut sentinel = Redis::start_with(&["--sentinel"]).await;
    master.command::<()>(&["ACL", "SETUSER", "gate", "on", ">sesame", "~*", "+@all"]).await;
    let port = master.address().port().to_string();
    sentinel.command::<()>(&["SENTINEL", "MONITOR", "main", "127.0.0.1", &port, "1"]).await;
    let location = build_sentinel_setting(&[sentinel.url() + "/3"], ", username = \"gate\", password = \"sesame\"");
    let config = Config::with_keys(&upstream.url()).plan("limits = [\"5/hour\"]").redis(&location);

    let error = TestEnvironment::new(&config.clone().redis("sentinel.name = 'other'"))
        .run_cli(&["keys", "list"])
        .await
        .expect_failure();
    assert!(error.contains("no Sentinel names a master called \"other\""), "{error}");

    let instances = start_instances(&config, 2).await;
    sentinel.kill();
    assert_eq!(count_admitted(&instances, "ash", 10).await, 5);
    let clients: String = master.command(&["CLIENT", "LIST"]).await;
    assert!(clients.lines().any(|client| client.contains("user=gate") && client.contains("db=3")), "{clients}");
}
