//! The nodes of a Redis deployment, and which master serves each hash slot.

use std::sync::Arc;

use crate::store::SlotSet;
use crate::store::slots::{LAST_SLOT, compute_slot};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Node {
    /// The index of a configured URL.
    Seed(usize),
    /// A host and port that a Sentinel or a Cluster node reported.
    Discovered(Arc<str>, u16),
}

/// Maps each hash slot to its master.
#[derive(Default, PartialEq, Eq)]
pub(super) struct SlotMap {
    /// Each range's last slot and its master, in ascending order and without gaps. Empty until the masters are
    /// discovered.
    pub ranges: Vec<(u16, Node)>,
    pub replicas: Vec<Node>,
}

impl SlotMap {
    /// Returns a map in which `master` serves every slot.
    pub fn from_single_master(master: Node) -> Self {
        Self { ranges: vec![(LAST_SLOT, master)], replicas: Vec::new() }
    }

    pub fn get_master(&self, slot: u16) -> Option<&Node> {
        self.ranges.get(self.ranges.partition_point(|range| range.0 < slot)).map(|range| &range.1)
    }

    pub fn get_slots(&self, master: &Node) -> SlotSet {
        let first_slots = std::iter::once(0).chain(self.ranges.iter().map(|range| range.0 + 1));
        let ranges = first_slots.zip(&self.ranges).filter(|(_, range)| range.1 == *master);
        SlotSet(ranges.map(|(first_slot, range)| first_slot..=range.0).collect())
    }

    pub fn list_masters(&self) -> Vec<Node> {
        let mut masters = Vec::new();
        for (_, master) in &self.ranges {
            if !masters.contains(master) {
                masters.push(master.clone());
            }
        }
        masters
    }

    /// Returns each master with a hash tag whose slot it serves.
    pub fn find_master_tags(&self) -> Vec<(Node, u32)> {
        let mut masters = self.list_masters();
        let (mut tags, mut tag) = (Vec::new(), 0);
        while !masters.is_empty() {
            let tag_master = self.get_master(compute_slot(itoa::Buffer::new().format(tag)));
            if let Some(index) = masters.iter().position(|master| Some(master) == tag_master) {
                tags.push((masters.swap_remove(index), tag));
            }
            tag += 1;
        }
        tags
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn master_with_a_single_slot_gets_a_tag() {
        let slot_map = SlotMap { ranges: vec![(0, Node::Seed(0)), (LAST_SLOT, Node::Seed(1))], replicas: Vec::new() };
        assert_eq!(
            slot_map.find_master_tags().iter().filter(|(_, tag)| compute_slot(&tag.to_string()) == 0).count(),
            1
        );
    }
}
