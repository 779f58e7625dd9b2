//! Probes the store, sends this instance's heartbeat, and ends an outage when the store is reachable again.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::peers::{DEGRADED_SUFFIX, Peers};
use super::replication::SyncState;
use crate::backend::cache::Cache;
use crate::limiter::Limiter;
use crate::ratelimit::UnixMicros;
use crate::server::local_snapshot::StorePosition;
use crate::store::{self, Collection, Expect, Notice, Probe, Record, Signal, SlotSet, Store, StoreError};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(200);
// Each heartbeat also polls for changed keys and bans, which are documented to apply within one second.
const _: () = assert!(HEARTBEAT_INTERVAL.as_millis() <= 250);
const DEREGISTER_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Heartbeat {
    pub store: Arc<Store>,
    pub limiter: Arc<Limiter>,
    pub cache: Arc<Cache>,
    pub instance: Arc<str>,
    pub store_position: Arc<Mutex<StorePosition>>,
    pub sender: watch::Sender<Option<SyncState>>,
    /// Cancelled when the store is found to be unavailable, so that startup does not wait for the stored keys.
    pub initialized: CancellationToken,
}

/// The state of the heartbeat loop between iterations.
struct HeartbeatState {
    sync_state: SyncState,
    peers: Peers,
    epoch: Option<String>,
    /// True if the store may have lost records since the last heartbeat.
    needs_resync: bool,
    /// True if the counters must be restored, because the store has lost writes.
    needs_restore: bool,
    has_missed_heartbeat: bool,
}

impl Heartbeat {
    /// Sends heartbeats until `cancel` is cancelled, then deregisters this instance.
    pub async fn run(self, cancel: CancellationToken) {
        cancel.run_until_cancelled(self.run_heartbeat_loop()).await;
        if self.store.is_shared() && self.store.health.is_up() {
            let _ = tokio::time::timeout(DEREGISTER_TIMEOUT, self.deregister()).await;
        }
    }

    /// Publishes the last cache invalidations, and tells the other instances to stop reserving a share for this one.
    async fn deregister(&self) {
        self.publish_invalidations().await;
        let _ = self.store.records.send_heartbeat(&self.instance, UnixMicros::EPOCH).await;
    }

    async fn run_heartbeat_loop(&self) {
        let (store, mut probe) = (&*self.store, Probe::default());
        let StorePosition { epoch, marks } = self.store_position.lock().clone();
        probe.inherited_marks = marks;
        let mut state = HeartbeatState {
            sync_state: SyncState::default(),
            peers: Peers::default(),
            epoch,
            needs_resync: false,
            needs_restore: false,
            has_missed_heartbeat: false,
        };
        loop {
            let was_degraded = store.is_shared() && store.health.is_degraded();
            state.needs_resync |= store.is_shared() && !store.health.is_up();
            let unreachable_slots = self.probe_store(&mut probe, &mut state).await;
            let has_lost_writes = std::mem::take(&mut probe.has_lost_writes);
            (state.needs_resync, state.needs_restore) =
                (state.needs_resync || has_lost_writes, state.needs_restore || has_lost_writes);

            let is_synchronized = self.synchronize(&mut state, unreachable_slots, was_degraded).await.is_ok();
            if is_synchronized && !state.has_missed_heartbeat {
                let marks = probe.marks.iter().chain(&probe.inherited_marks).map(|(key, value)| (key.clone(), *value));
                *self.store_position.lock() = StorePosition { epoch: state.epoch.clone(), marks: marks.collect() };
                self.publish_invalidations().await;
            } else {
                // A Redis that is full or read-only can still provide its keys.
                let sync_state = state.sync_state;
                self.sender.send_if_modified(|current| {
                    store.is_shared() && current.is_none() && current.replace(sync_state).is_none()
                });
                self.initialized.cancel();
            }
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
        }
    }

    /// Returns the unreachable slots. Heartbeats continue while the probe waits for a Cluster master that does not reply.
    async fn probe_store(&self, probe: &mut Probe, state: &mut HeartbeatState) -> SlotSet {
        let store = &*self.store;
        let mut probe_future = pin!(store.probe(probe, &self.instance));
        loop {
            match tokio::time::timeout(HEARTBEAT_INTERVAL, &mut probe_future).await {
                Ok(unreachable_slots) => return unreachable_slots,
                Err(_) if store.health.is_degraded() && store.health.is_up() => {
                    drop(self.send_heartbeat(state, true).await)
                }
                Err(_) => {}
            }
        }
    }

    /// Writes this instance's counters and heartbeat, and ends the outage of the slots that are reachable again.
    async fn synchronize(
        &self,
        state: &mut HeartbeatState,
        mut unreachable_slots: SlotSet,
        was_degraded: bool,
    ) -> store::Result<()> {
        let store = &*self.store;
        if unreachable_slots == SlotSet::all() {
            state.has_missed_heartbeat = true;
            return Ok(());
        }
        self.restore_if_needed(state, &unreachable_slots).await?;
        // Before the heartbeat, which tells the other instances that they may use this instance's share again.
        self.limiter.sync_to_store(&unreachable_slots).await?;
        if unreachable_slots.contains_records() {
            state.has_missed_heartbeat = true;
        } else if let Err(error) = self.send_heartbeat(state, !unreachable_slots.is_empty()).await
            && !matches!(error, StoreError::SlotMigrating)
        {
            unreachable_slots.extend(&store.get_record_slots());
            store.health.fail_slots(&unreachable_slots, &error);
        }
        self.restore_if_needed(state, &unreachable_slots).await?;
        if was_degraded && unreachable_slots != store.health.get_unavailable_slots() {
            self.limiter.end_outage(&unreachable_slots).await?;
        }
        Ok(())
    }

    async fn restore_if_needed(&self, state: &mut HeartbeatState, unreachable_slots: &SlotSet) -> store::Result<()> {
        if state.needs_restore {
            self.limiter.restore_counters(unreachable_slots).await?;
            // The store's new epoch needs no second restore.
            (state.needs_restore, state.epoch) = (false, None);
        }
        Ok(())
    }

    async fn send_heartbeat(&self, state: &mut HeartbeatState, is_degraded: bool) -> store::Result<()> {
        let (store, name) = (&*self.store, [&*self.instance, if is_degraded { DEGRADED_SUFFIX } else { "" }].concat());
        let has_missed_heartbeat = std::mem::replace(&mut state.has_missed_heartbeat, true);
        let heartbeat = store.records.send_heartbeat(&name, store.clock.now()).await?;
        let now = store.clock.now();
        if has_missed_heartbeat {
            state.peers.extend_expiries();
        }
        store.health.set_membership(state.peers.update(&self.instance, heartbeat.instances, now, is_degraded));
        if !is_degraded {
            store.health.set_last_heartbeat(now);
        }
        let is_new_epoch = state.epoch.replace(heartbeat.epoch.clone()).is_some_and(|epoch| epoch != heartbeat.epoch);
        let needs_resync =
            std::mem::take(&mut state.needs_resync) || is_new_epoch || heartbeat.revision < state.sync_state.revision;
        let sync_state = SyncState {
            revision: heartbeat.revision,
            resync_count: state.sync_state.resync_count + u64::from(needs_resync),
        };
        (state.sync_state, state.has_missed_heartbeat) = (sync_state, false);
        state.needs_restore |= is_new_epoch;
        self.sender.send_if_modified(|current| current.replace(sync_state) != Some(sync_state));
        Ok(())
    }

    async fn publish_invalidations(&self) {
        let (store, invalidation_index) = (&*self.store, &self.cache.invalidation_index);
        let publish = async |scope| {
            let signal = Signal {
                sender: self.instance.to_string(),
                sent: store.clock.get_timestamp(),
                notice: Notice::Wrote(scope),
            };
            if store.records.put(Collection::Signals, signal.to_document(), Expect::Anything).await.is_err() {
                invalidation_index.defer_publication(scope);
            }
        };
        if store.is_shared() {
            futures_util::future::join_all(invalidation_index.take_unpublished().into_iter().map(&publish)).await;
        }
    }
}
