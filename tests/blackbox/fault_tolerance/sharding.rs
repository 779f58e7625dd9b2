//! A sharded Redis: one endpoint, migrating slots, and the loss of one master.

use std::slice::from_ref;

use super::cluster::{
    SLOTS, assign_slots, build_cluster_setting, get_node_id, start_cluster, start_node, wait_for_cluster_ready,
};
use super::{count_admitted, wait_for_store};
use crate::support::{Config, Redis, Tollgate, Upstream, build_secret, create_key, get_status, wait_until};

const DENY: &str = "on_failure = \"deny\"\n";

#[tokio::test]
async fn sharded_redis_behind_one_endpoint_counts_every_limit() {
    let (redis, upstream) = (start_node().await, Upstream::start());
    assign_slots(&redis, 0..SLOTS).await;
    wait_for_cluster_ready(from_ref(&redis)).await;
    let route = "[[routes]]\npath = \"/\"\nlimits = [{ rate = \"5/hour\", by = \"all\" }]\n";
    let config = Config::with_keys(&upstream.url())
        .plan("limits = [\"3/hour\"]")
        .tables(route)
        .redis_url(&redis.url())
        .redis(DENY);
    let tollgate = Tollgate::start(&config).await;
    let (first_count, second_count) =
        tokio::join!(count_admitted(from_ref(&tollgate), "ash", 2), count_admitted(from_ref(&tollgate), "brock", 5));
    assert_eq!((first_count, second_count, count_admitted(from_ref(&tollgate), "misty", 1).await), (2, 3, 0));
    assert!(!tollgate.read_logs().contains("the store is down"));
}

#[tokio::test]
async fn slots_that_stay_in_migration_are_no_outage() {
    let (nodes, upstream) = (start_cluster(1).await, Upstream::start());
    // The second route's counter key does not exist yet, so its script has one key on each node.
    let routes = "[[routes]]\npath = \"/\"\n[[routes]]\npath = \"/new\"\nlimits = [\"2/hour\"]\n";
    let redis_settings = format!("{}\ntimeout = \"1s\"\n{DENY}", build_cluster_setting(&nodes[0]));
    let config =
        Config::with_keys(&upstream.url()).plan("limits = [\"10/hour\"]").tables(routes).redis(&redis_settings);
    let tollgate = Tollgate::start(&config).await;
    assert_eq!(count_admitted(from_ref(&tollgate), "ash", 1).await, 1);
    for source in &nodes[..3] {
        for key in source.command::<Vec<String>>(&["KEYS", "*"]).await {
            let slot = source.command::<u16>(&["CLUSTER", "KEYSLOT", &key]).await.to_string();
            nodes[3].command::<()>(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &get_node_id(source).await]).await;
            source.command::<()>(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &get_node_id(&nodes[3]).await]).await;
        }
    }
    // Each probe increments the mark, and the heartbeat between two probes waits out its timeout.
    let mark_key = nodes[0].command::<Vec<String>>(&["KEYS", "*:mark:*"]).await.remove(0);
    let expected_mark = nodes[0].command::<u64>(&["GET", &mark_key]).await + 3;
    wait_until("heartbeats have timed out", async || {
        nodes[0].command::<u64>(&["GET", &mark_key]).await >= expected_mark
    })
    .await;

    assert_eq!(tollgate.get_statuses("/new", &build_secret("ash"), 3).await, [200, 200, 429]);
    assert_eq!(count_admitted(from_ref(&tollgate), "ash", 10).await, 7);
    assert!(!tollgate.read_logs().contains("the store is down"));
}

async fn count_counter_keys(node: &Redis) -> usize {
    node.command::<Vec<String>>(&["KEYS", "*:count:*"]).await.len()
}

#[tokio::test]
async fn losing_one_master_affects_only_its_own_slots() {
    for loses_records in [false, true] {
        let (mut nodes, upstream) = (start_cluster(0).await, Upstream::start());
        for node in &nodes {
            node.command::<()>(&[
                "CONFIG",
                "SET",
                "cluster-require-full-coverage",
                "no",
                "cluster-node-timeout",
                "60000",
            ])
            .await;
        }
        let records_index = nodes[0].command::<usize>(&["CLUSTER", "KEYSLOT", "{records}"]).await * 3 / SLOTS;
        let lost_index = (records_index + usize::from(!loses_records)) % 3;
        let secrets: Vec<_> = (0..12).map(|index| format!("secret-{index}")).collect();
        let keys: String =
            secrets.iter().map(|secret| format!("[[keys]]\nid = \"{secret}\"\nsecret = \"{secret}\"\n")).collect();
        let redis_settings = format!("{}\ntimeout = \"1s\"\n{DENY}", build_cluster_setting(&nodes[records_index]));
        let config =
            Config::with_keys(&upstream.url()).plan("limits = [\"3/hour\"]").tables(&keys).redis(&redis_settings);
        let tollgate = Tollgate::start(&config).await;
        let mut is_on_lost_master = Vec::new();
        for secret in &secrets {
            let key_count = count_counter_keys(&nodes[lost_index]).await;
            assert_eq!(get_status(&tollgate, secret).await, 200);
            is_on_lost_master.push(count_counter_keys(&nodes[lost_index]).await > key_count);
        }
        assert!(is_on_lost_master.contains(&true) && is_on_lost_master.contains(&false));

        nodes[lost_index].suspend();
        wait_for_store(from_ref(&tollgate), false).await;
        for (secret, is_lost) in secrets.iter().zip(&is_on_lost_master) {
            assert_eq!(tollgate.get_statuses("/", secret, 3).await, if *is_lost { [503; 3] } else { [200, 200, 429] });
        }
        if !loses_records {
            let new_secret = create_key(&tollgate, "new").await;
            wait_until("the new key is replicated", async || get_status(&tollgate, &new_secret).await != 401).await;
        }

        nodes[lost_index].resume();
        wait_for_store(from_ref(&tollgate), true).await;
        for (secret, _) in secrets.iter().zip(is_on_lost_master).filter(|(_, is_lost)| *is_lost) {
            assert_eq!(tollgate.get_statuses("/", secret, 3).await, [200, 200, 429]);
        }
    }
}
