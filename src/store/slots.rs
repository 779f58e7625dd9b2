//! Redis Cluster hash slots, the unit in which a store can be unavailable.

use std::ops::RangeInclusive;

use crate::ratelimit::SubjectId;

pub(super) const LAST_SLOT: u16 = 16_383;
/// The hash tag of every Redis key except counters and health marks.
pub(super) const RECORDS_TAG: &str = "records";

/// A set of hash slots. A store without Cluster is either in the set entirely or not at all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SlotSet(pub(super) Vec<RangeInclusive<u16>>);

impl SlotSet {
    pub fn all() -> Self {
        Self(vec![RangeInclusive::new(0, LAST_SLOT)])
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns true if the set contains the slot of `subject`'s counters.
    pub fn contains_subject(&self, subject: SubjectId) -> bool {
        !self.is_empty() && self.contains(compute_subject_slot(subject))
    }

    /// Returns true if the set contains the slot of the keys, bans, usage and jobs.
    pub fn contains_records(&self) -> bool {
        self.contains(compute_slot(RECORDS_TAG))
    }

    pub fn extend(&mut self, other: &Self) {
        for range in &other.0 {
            if !self.0.contains(range) {
                self.0.push(range.clone());
            }
        }
    }

    pub(super) fn contains(&self, slot: u16) -> bool {
        self.0.iter().any(|range| range.contains(&slot))
    }

    pub(super) fn intersects(&self, other: &Self) -> bool {
        self.0.iter().any(|left| other.0.iter().any(|right| left.start() <= right.end() && right.start() <= left.end()))
    }
}

/// Returns the slot of `key`: the CRC16 (XMODEM) of its `{hash tag}`, or else of the whole key, modulo 16,384.
pub(super) fn compute_slot(key: &str) -> u16 {
    let tag = key.split_once('{').and_then(|(_, rest)| rest.split_once('}')).map(|(tag, _)| tag);
    let checksum = tag.filter(|tag| !tag.is_empty()).unwrap_or(key).bytes().fold(0, |checksum: u16, byte| {
        (0..8).fold(checksum ^ u16::from(byte) << 8, |checksum, _| {
            if checksum & 0x8000 == 0 { checksum << 1 } else { checksum << 1 ^ 0x1021 }
        })
    });
    checksum & LAST_SLOT
}

/// A counter key's hash tag is its subject in hex.
pub(super) fn compute_subject_slot(subject: SubjectId) -> u16 {
    compute_slot(&hex::encode(subject.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slot_matches_redis_for_plain_and_tagged_keys() {
        assert_eq!(compute_slot("123456789"), 0x31c3);
        assert_eq!(compute_slot("a{123456789}{b}"), 0x31c3);
        assert_ne!(compute_slot("a{}{123456789}"), 0x31c3);
    }
}
