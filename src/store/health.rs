//! The availability of the store, by hash slot, and the instances that share it.
//!
//! A failed command marks all slots of its master unavailable, and requests for those slots then bypass the store
//! without waiting for a timeout. Only [`Health::recover`], after a successful probe, makes them available again.
//! Without Redis Cluster, one master has every slot.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, Ordering};

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use super::{SlotSet, StoreError};
use crate::config::Topic;
use crate::ratelimit::{SubjectId, UnixMicros};
use crate::telemetry::{Event, events, metrics};

#[derive(Debug, Default)]
pub struct Health {
    /// True while `unavailable_slots` is not empty, so that a request normally takes no lock.
    is_degraded: AtomicBool,
    unavailable_slots: RwLock<SlotSet>,
    last_heartbeat: AtomicI64,
    /// 0 until the first heartbeat.
    instance_count: AtomicU32,
    silent_count: AtomicU32,
    rank: AtomicU32,
}

/// The instances that share a store, as of one instance's last heartbeat. See the getters of [`Health`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Membership {
    pub instance_count: u32,
    pub silent_count: u32,
    pub rank: u32,
}

impl Health {
    /// Returns true while any slot is unavailable.
    pub fn is_degraded(&self) -> bool {
        self.is_degraded.load(Ordering::Acquire)
    }

    /// Returns true if keys, bans, usage and jobs are available.
    pub fn is_up(&self) -> bool {
        !self.is_degraded() || !self.unavailable_slots.read().contains_records()
    }

    /// Returns true if the counters of `subject` are available.
    pub fn is_up_for(&self, subject: SubjectId) -> bool {
        !self.is_degraded() || !self.unavailable_slots.read().contains_subject(subject)
    }

    pub fn get_unavailable_slots(&self) -> SlotSet {
        self.unavailable_slots.read().clone()
    }

    /// Marks the whole store unavailable.
    pub fn fail(&self, error: &StoreError) {
        self.fail_slots(&SlotSet::all(), error);
    }

    /// Marks `slots` unavailable. Only the first failure of an outage is logged and emitted as an event.
    pub fn fail_slots(&self, slots: &SlotSet, error: &StoreError) {
        let mut unavailable_slots = self.unavailable_slots.write();
        unavailable_slots.extend(slots);
        if !self.is_degraded.swap(true, Ordering::AcqRel) {
            metrics::STORE_UP.set(0);
            tracing::error!(%error, "the store is down");
            events::emit(Event::new(Topic::Store, "down", format!("The store is down: {error}")));
        }
    }

    /// Marks every slot available except `unreachable_slots`.
    pub fn recover(&self, unreachable_slots: &SlotSet) {
        let mut unavailable_slots = self.unavailable_slots.write();
        unavailable_slots.clone_from(unreachable_slots);
        if self.is_degraded.swap(!unreachable_slots.is_empty(), Ordering::AcqRel) && unreachable_slots.is_empty() {
            metrics::STORE_UP.set(1);
            tracing::info!("the store is back");
        }
    }

    /// Returns the number of instances at the last heartbeat, including this one and the silent ones.
    pub fn get_instance_count(&self) -> u32 {
        self.instance_count.load(Ordering::Relaxed).max(1)
    }

    /// Returns the number of instances whose heartbeats stopped recently. They may be limiting in fallback mode.
    pub fn get_silent_count(&self) -> u32 {
        self.silent_count.load(Ordering::Relaxed)
    }

    /// Returns this instance's zero-based index among all instances, in an order that is the same on each of them.
    pub fn get_rank(&self) -> u32 {
        self.rank.load(Ordering::Relaxed)
    }

    /// Returns `None` if this instance has never joined the others, which therefore reserve no share for it.
    pub fn get_membership(&self) -> Option<Membership> {
        let instance_count = self.instance_count.load(Ordering::Relaxed);
        (instance_count > 0).then(|| Membership {
            instance_count,
            silent_count: self.get_silent_count(),
            rank: self.get_rank(),
        })
    }

    /// Returns when this instance last reported to the others that it can reach every slot.
    pub fn get_last_heartbeat(&self) -> UnixMicros {
        UnixMicros::from_micros(self.last_heartbeat.load(Ordering::Relaxed))
    }

    pub fn set_last_heartbeat(&self, timestamp: UnixMicros) {
        self.last_heartbeat.store(timestamp.as_micros(), Ordering::Relaxed);
    }

    pub fn set_membership(&self, Membership { instance_count, silent_count, rank }: Membership) {
        self.rank.store(rank, Ordering::Relaxed);
        self.instance_count.store(instance_count, Ordering::Relaxed);
        self.silent_count.store(silent_count, Ordering::Relaxed);
        metrics::INSTANCES.set((instance_count - silent_count).into());
    }
}
