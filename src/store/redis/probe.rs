//! Checks that each master accepts writes, and detects a master that has lost some.
//!
//! Each instance stores an increasing number, its mark, on each master. A mark that has decreased reveals a restart
//! without data or from a snapshot, or a failover to a replica that was behind.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::Instant;

use super::slot_map::Node;
use super::store::RedisStore;
use super::topology::TopologyKind;
use super::{cluster, sentinel};
use crate::store::slots::compute_slot;
use crate::store::{Health, Result, SlotSet, StoreError};

const MARK_INTERVAL: Duration = Duration::from_millis(700);
pub const MARK_TTL: Duration = Duration::from_hours(1);

/// The Redis key of each mark, and the last value that its master acknowledged.
pub type Marks = std::collections::BTreeMap<String, u64>;

/// The state that one instance keeps between probes.
#[derive(Default)]
pub struct Probe {
    /// Set when a master has lost writes. The caller clears it.
    pub has_lost_writes: bool,
    pub marks: Marks,
    /// The marks of the process that wrote the local snapshot. Each is compared once.
    pub inherited_marks: Marks,
    sequence_number: u64,
    marked_at: Option<Instant>,
}

struct MasterProbeResult {
    mark_key: String,
    slots: SlotSet,
    has_lost_writes: bool,
    result: Result<()>,
}

impl RedisStore {
    /// Returns the slots whose master is unusable, which it also reports to `health`.
    pub async fn probe(&self, probe: &mut Probe, instance: &str, health: &Health) -> SlotSet {
        let result = self.probe_masters(probe, instance, health).await;
        result.inspect_err(|error| health.fail(error)).unwrap_or_else(|_| SlotSet::all())
    }

    /// Returns an error if the whole store is unusable.
    async fn probe_masters(&self, probe: &mut Probe, instance: &str, health: &Health) -> Result<SlotSet> {
        // A demoted master still accepts writes for a while. Waiting for an error would split the counts between two
        // servers.
        if let TopologyKind::Sentinel(name) = &self.topology.kind
            && sentinel::refresh_master(&self.client, name, &self.sentinel_epoch, self.get_probe_timeout()).await?
        {
            probe.has_lost_writes = true;
            return Err(StoreError::Unavailable("the Sentinels have chosen another master".into()));
        }
        let unavailable_slots = health.get_unavailable_slots();
        if unavailable_slots.is_empty() && probe.marked_at.is_some_and(|marked_at| marked_at.elapsed() < MARK_INTERVAL)
        {
            return Ok(SlotSet::default());
        }
        // The last slot map stays in use if no node can provide a complete one.
        if self.topology.is_cluster()
            && let Err(error) =
                cluster::refresh_slot_map(&self.client, !unavailable_slots.is_empty(), self.get_probe_timeout()).await
            && self.topology.slot_map.load().ranges.is_empty()
        {
            return Err(error);
        }
        probe.sequence_number += 1;
        let (slot_map, state) = (self.topology.slot_map.load_full(), &*probe);
        let probe_master = async |(master, tag): (Node, u32)| {
            let (key, slots) = (format!("{}:mark:{{{tag}}}:{instance}", self.prefix), slot_map.get_slots(&master));
            let (is_recovering, mut has_lost_writes) = (slots.intersects(&unavailable_slots), false);
            let result = async {
                if is_recovering && slots.contains_records() {
                    self.initialize_connection().await?;
                }
                let inherited_marks = state.inherited_marks.iter().filter(|mark| slots.contains(compute_slot(mark.0)));
                // Marks are read before the write, since a write whose reply is lost would hide the decrease.
                for (key, expected) in state.marks.get_key_value(&key).into_iter().chain(inherited_marks) {
                    let actual: Option<u64> =
                        self.client.call(redis::cmd("GET").arg(key), key, self.get_probe_timeout()).await?;
                    has_lost_writes |= actual < Some(*expected);
                }
                self.write_mark(&master, &key, state.sequence_number, is_recovering).await
            };
            let result = result.await.inspect_err(|error| health.fail_slots(&slots, error));
            MasterProbeResult { mark_key: key, slots, has_lost_writes, result }
        };
        let results = join_all(slot_map.find_master_tags().into_iter().map(&probe_master)).await;

        probe.marks.retain(|key, _| results.iter().any(|result| result.mark_key == *key));
        probe.has_lost_writes |= results.iter().any(|result| result.has_lost_writes);
        probe.marked_at = Some(Instant::now());
        let mut unreachable_slots = SlotSet::default();
        for MasterProbeResult { mark_key, slots, result, .. } in results {
            match result {
                Ok(()) => {
                    probe.marks.insert(mark_key, probe.sequence_number);
                    probe.inherited_marks.retain(|key, _| !slots.contains(compute_slot(key)));
                }
                Err(error @ StoreError::NewerFormat(_)) => return Err(error),
                Err(_) => unreachable_slots.extend(&slots),
            }
        }
        Ok(unreachable_slots)
    }

    async fn write_mark(&self, master: &Node, key: &str, value: u64, is_recovering: bool) -> Result<()> {
        let mut command = redis::cmd("SET");
        command.arg(key).arg(value).arg("EX").arg(MARK_TTL.as_secs());
        self.client.call::<()>(&command, key, self.get_probe_timeout()).await?;
        if is_recovering {
            self.pools.preconnect(master, self.get_probe_timeout()).await;
            // A master that is slower than `timeout` stays unavailable, since every request would time out on it.
            self.client.call::<()>(&redis::cmd("PING"), key, self.timeout).await?;
        }
        Ok(())
    }
}
