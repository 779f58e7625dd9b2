//! Fault tolerance: Redis failures and topologies, clock skew, reloads, signals and crashes.

mod clock_skew;
mod cluster;
mod crashes;
mod embedded;
mod graceful_shutdown;
mod outage;
mod outage_scenario;
mod redis_access;
mod redis_proxy;
mod reload;
mod restarts;
mod sentinel;
mod sharding;
mod single_server;
mod store_selection;

use crate::support::{
    Redis, RequestBuilderExt, TestEnvironment, Tollgate, build_secret, run_cli_list, sum_field, wait_until,
};

async fn is_store_up(tollgate: &Tollgate) -> bool {
    tollgate.scrape_metrics().await.get("tollgate_store_up", &[]).expect("the gauge") == 1.0
}

async fn wait_for_store(instances: &[Tollgate], is_up: bool) {
    for tollgate in instances {
        wait_until(&format!("tollgate_store_up is {is_up}"), async || is_store_up(tollgate).await == is_up).await;
    }
}

/// Sends `attempts` requests round-robin and returns how many are admitted. The rest must get 429.
async fn count_admitted(instances: &[Tollgate], key: &str, attempts: usize) -> usize {
    let mut admitted_count = 0;
    for tollgate in instances.iter().cycle().take(attempts) {
        let response = tollgate.get("/").key(&build_secret(key)).fetch().await;
        assert!(matches!(response.status, 200 | 429), "{response:?}");
        admitted_count += usize::from(response.status == 200);
    }
    admitted_count
}

/// Returns the sum of `allowed` in the usage report.
async fn get_allowed_count(environment: &TestEnvironment) -> u64 {
    sum_field(&run_cli_list(environment, "usage").await, "allowed")
}

async fn info_contains(redis: &Redis, text: &str) -> bool {
    redis.command::<String>(&["INFO"]).await.contains(text)
}

/// Makes a replica synchronize without the default delay.
const NO_SYNC_DELAY: [&str; 2] = ["--repl-diskless-sync-delay", "0"];
