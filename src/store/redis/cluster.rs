//! Discovers the slot map of a Redis Cluster.
//!
//! The `redis` crate's Cluster client blocks every command while it reconnects to a failed node, so it is not used.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::select_ok;
use rand::seq::SliceRandom;
use redis::Value;

use super::client::RedisClient;
use super::slot_map::{Node, SlotMap};
use super::topology::RedisTopology;
use crate::store::Result;
use crate::store::slots::LAST_SLOT;

/// How long to wait for one node's reply before also querying the next node.
const HEDGE_DELAY: Duration = Duration::from_millis(50);

/// Replaces the slot map with the first complete one that a node returns. Discovered nodes are queried as well as the
/// configured ones, which may be the ones that have failed.
pub(super) async fn refresh_slot_map(client: &RedisClient, is_degraded: bool, timeout: Duration) -> Result<()> {
    let topology = client.get_topology();
    let current_map = topology.slot_map.load_full();
    let mut nodes = current_map.list_masters();
    nodes.extend(current_map.replicas.iter().cloned().chain(topology.list_seeds()));
    if is_degraded {
        // A partitioned node would return the same outdated map indefinitely.
        nodes.shuffle(&mut rand::rng());
    }
    let queries = (0..).zip(&nodes).map(|(index, node)| {
        let query = async move {
            tokio::time::sleep(HEDGE_DELAY * index).await;
            let pipeline = redis::pipe().cmd("CLUSTER").arg("SLOTS").clone();
            let (ranges,) = client.query_node(node, &pipeline, timeout).await?;
            parse_slot_map(topology, node, ranges)
                .ok_or_else(|| topology.build_error(node, &"some slots have no master"))
        };
        query.boxed()
    });
    let (slot_map, _) = select_ok(queries.collect::<Vec<_>>()).await?;
    topology.slot_map.store(Arc::new(slot_map));
    Ok(())
}

/// Parses the reply to `CLUSTER SLOTS`, in which each range is `[first_slot, last_slot, master, replicas...]`. Returns
/// `None` unless the ranges cover every slot exactly once.
fn parse_slot_map(topology: &RedisTopology, source_node: &Node, reply: Vec<Vec<Value>>) -> Option<SlotMap> {
    let parse_u16 = |value: &Value| redis::from_redis_value_ref::<u16>(value).ok();
    let parse_node = |value: &Value| {
        let [host, port, ..] = value.as_sequence()? else { return None };
        let host: Option<String> = redis::from_redis_value_ref(host).ok()?;
        Some(topology.resolve_node(source_node, &host.unwrap_or_default(), parse_u16(port)?))
    };
    let (mut slot_map, mut ranges) = (SlotMap::default(), Vec::new());
    for range in &reply {
        let [first_slot, last_slot, master, replicas @ ..] = &range[..] else { return None };
        ranges.push((parse_u16(first_slot)?, parse_u16(last_slot)?, parse_node(master)?));
        for replica in replicas.iter().filter_map(parse_node) {
            if !slot_map.replicas.contains(&replica) {
                slot_map.replicas.push(replica);
            }
        }
    }
    ranges.sort_by_key(|range| range.0);
    let mut next_slot = 0;
    for (first_slot, last_slot, master) in ranges {
        if first_slot != next_slot || !(first_slot..=LAST_SLOT).contains(&last_slot) {
            return None;
        }
        next_slot = last_slot + 1;
        slot_map.ranges.push((last_slot, master));
    }
    (next_slot > LAST_SLOT).then_some(slot_map)
}
