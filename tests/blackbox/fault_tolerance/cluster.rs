//! A Redis Cluster that loses a node and moves slots.

use std::collections::BTreeSet;

use super::outage_scenario::OutageScenario;
use super::{NO_SYNC_DELAY, count_admitted, info_contains};
use crate::support::{
    Config, Redis, RequestBuilderExt, TestEnvironment, Upstream, build_secret, create_key, start_instances, wait_until,
};

pub const SLOTS: usize = 16_384;

pub async fn start_node() -> Redis {
    let arguments =
        ["--cluster-enabled", "yes", "--cluster-node-timeout", "2000", "--cluster-replica-no-failover", "yes"];
    Redis::start_with(&[&arguments[..], &NO_SYNC_DELAY].concat()).await
}

/// Starts three masters with a third of the slots each, and `spare_count` nodes without slots.
pub async fn start_cluster(spare_count: usize) -> Vec<Redis> {
    let mut nodes: Vec<Redis> = Vec::new();
    for index in 0..3 + spare_count {
        let node = start_node().await;
        node.command::<()>(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]).await;
        if index < 3 {
            assign_slots(&node, (0..SLOTS).filter(|slot| slot * 3 / SLOTS == index)).await;
        }
        for other in &nodes {
            node.command::<()>(&["CLUSTER", "MEET", "127.0.0.1", &other.address().port().to_string()]).await;
        }
        nodes.push(node);
    }
    wait_for_cluster_ready(&nodes).await;
    nodes
}

pub async fn assign_slots(node: &Redis, slots: impl Iterator<Item = usize>) {
    let slots: Vec<_> = slots.map(|slot| slot.to_string()).collect();
    let arguments: Vec<_> = ["CLUSTER", "ADDSLOTS"].into_iter().chain(slots.iter().map(String::as_str)).collect();
    node.command::<()>(&arguments).await;
}

pub async fn wait_for_cluster_ready(nodes: &[Redis]) {
    for node in nodes {
        let is_ready = async || {
            let (state, others): (String, String) =
                (node.command(&["CLUSTER", "INFO"]).await, node.command(&["CLUSTER", "NODES"]).await);
            state.contains("cluster_state:ok") && !others.contains("handshake")
        };
        wait_until("the cluster state is ok", is_ready).await;
    }
}

pub async fn get_node_id(node: &Redis) -> String {
    node.command(&["CLUSTER", "MYID"]).await
}

pub fn build_cluster_setting(seed: &Redis) -> String {
    format!("cluster = [\"{}\"]", seed.url())
}

#[tokio::test]
async fn limits_hold_through_loss_of_one_configured_node() {
    let mut nodes = start_cluster(1).await;
    // A node without the records, so that an instance which looked only at those would miss the loss.
    let records: usize = nodes[0].command(&["CLUSTER", "KEYSLOT", "{records}"]).await;
    let lost = (records * 3 / SLOTS + 1) % 3;
    let master = get_node_id(&nodes[lost]).await;
    let replicate = async || nodes[3].try_command::<()>(&["CLUSTER", "REPLICATE", &master]).await.is_ok();
    wait_until("the spare node follows a master", replicate).await;
    wait_until("the replica is in sync", async || info_contains(&nodes[3], "master_link_status:up").await).await;
    for node in &nodes {
        node.command::<()>(&["CONFIG", "SET", "cluster-require-full-coverage", "no"]).await;
    }
    let scenario = OutageScenario::start(&build_cluster_setting(&nodes[lost])).await;

    drop(nodes.remove(lost));
    scenario.assert_exact_during_partial_outage().await;
    nodes[2].command::<()>(&["CONFIG", "SET", "cluster-replica-no-failover", "no"]).await;
    wait_until("the replica is promoted", async || info_contains(&nodes[2], "role:master").await).await;
    scenario.assert_recovery().await;
}

#[tokio::test]
async fn cluster_slots_migrate_without_outage_or_lost_count() {
    let nodes = start_cluster(1).await;
    let scenario = OutageScenario::start(&build_cluster_setting(&nodes[0])).await;
    let (to, to_id, to_port) = (&nodes[3], get_node_id(&nodes[3]).await, nodes[3].address().port().to_string());
    let mut used_count = 0;
    for from in &nodes[..3] {
        let (from_id, mut slots) = (get_node_id(from).await, BTreeSet::new());
        for key in from.command::<Vec<String>>(&["KEYS", "*"]).await {
            slots.insert(from.command::<u16>(&["CLUSTER", "KEYSLOT", &key]).await.to_string());
        }
        for slot in &slots {
            to.command::<()>(&["CLUSTER", "SETSLOT", slot, "IMPORTING", &from_id]).await;
            from.command::<()>(&["CLUSTER", "SETSLOT", slot, "MIGRATING", &to_id]).await;
            let keys: Vec<String> = from.command(&["CLUSTER", "GETKEYSINSLOT", slot, "1000"]).await;
            let migrate = ["MIGRATE", "127.0.0.1", &to_port, "", "0", "5000", "KEYS"];
            from.command::<()>(&migrate.into_iter().chain(keys.iter().map(String::as_str)).collect::<Vec<_>>()).await;
            // While its slot is half moved, a key is reached by an ASK redirection.
            used_count += count_admitted(&scenario.instances, "gary", 1).await;
            for node in [to, from] {
                node.command::<()>(&["CLUSTER", "SETSLOT", slot, "NODE", &to_id]).await;
            }
        }
    }
    assert_eq!(used_count + count_admitted(&scenario.instances, "gary", 25).await, 20);
    assert!(scenario.instances.iter().all(|tollgate| !tollgate.read_logs().contains("the store is down")));
    scenario.finish().await;
}

#[tokio::test]
async fn cluster_charges_all_of_request_limits_or_none_and_serves_commands() {
    let (nodes, upstream) = (start_cluster(0).await, Upstream::start());
    let route = "[[routes]]\npath = \"/\"\nlimits = [{ rate = \"3/hour\", by = \"all\" }]\n";
    let config = Config::with_keys(&upstream.url()).plan("limits = [\"10/hour\"]").tables(route);
    let instances = start_instances(&config.clone().redis(&build_cluster_setting(&nodes[0])), 2).await;
    assert_eq!(count_admitted(&instances, "ash", 2).await, 2);
    assert_eq!(count_admitted(&instances, "brock", 4).await, 1);
    let rejection = instances[0].get("/").key(&build_secret("misty")).fetch().await;
    assert!(rejection.header("ratelimit").unwrap().contains("\"hour\";r=10"), "{rejection:?}");

    let secret = create_key(&instances[0], "new").await;
    let is_known = async || instances[1].get_statuses("/", &secret, 1).await == [429];
    wait_until("the new key is known", is_known).await;
    instances[0].run_cli(&["keys", "reset", "ash"]).await.expect_success();
    wait_until("usage is stored", async || instances[0].run_cli(&["usage"]).await.expect_success().contains("brock"))
        .await;

    let records: usize = nodes[0].command(&["CLUSTER", "KEYSLOT", "{records}"]).await;
    let as_single = TestEnvironment::new(&config.redis_url(&nodes[(records * 3 / SLOTS + 1) % 3].url()));
    let error = as_single.run_cli(&["keys", "list"]).await.expect_failure();
    assert!(error.contains("part of a Cluster"), "{error}");
}
