//! Starts several instances that share a Redis.

use super::config::Config;
use super::environment::TestEnvironment;
use super::store::Store;
use super::tollgate::Tollgate;

/// Starts one instance in each environment, and waits until each has discovered all the others.
pub async fn start_instances_in(environments: impl IntoIterator<Item = TestEnvironment>) -> Vec<Tollgate> {
    let mut instances: Vec<_> = environments.into_iter().map(TestEnvironment::spawn).collect();
    let instance_count = instances.len() as u64;
    for tollgate in &mut instances {
        tollgate.wait_until_ready().await;
        tollgate.wait_for_gauge("tollgate_instances", instance_count).await;
    }
    instances
}

/// Starts `instance_count` instances with `config`, which must have a `[redis]` table.
pub async fn start_instances(config: &Config, instance_count: usize) -> Vec<Tollgate> {
    start_instances_in((0..instance_count).map(|_| TestEnvironment::new(config))).await
}

/// Starts two instances on Redis, or one on the embedded store, which cannot be shared.
pub async fn start_instances_on(store: &Store, config: &Config) -> Vec<Tollgate> {
    match store {
        Store::Embedded => vec![Tollgate::start(config).await],
        Store::Redis(_) => start_instances(&config.clone().store(store), 2).await,
    }
}

/// Like [`start_instances_on`] for a Redis `store`, as an array that can be destructured.
pub async fn start_instance_pair(store: &Store, config: &Config) -> [Tollgate; 2] {
    start_instances_on(store, config).await.try_into().unwrap_or_else(|_| panic!("`store` must be Redis"))
}
