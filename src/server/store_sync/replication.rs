//! Applies the changes in the store to this instance's keys, bans, response cache and cached counters.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::frontend::proxy::SharedState;
use crate::store::{self, Notice, Replica, Signal, Store};
use crate::telemetry::log::Throttle;

const RETRY_DELAY: Duration = Duration::from_millis(200);

pub struct Replication {
    pub shared: Arc<SharedState>,
    pub store: Arc<Store>,
    pub instance: Arc<str>,
    pub receiver: watch::Receiver<Option<SyncState>>,
    /// Cancelled after the first attempt to load the stored keys.
    pub initialized: CancellationToken,
}

/// The state of the store at the latest heartbeat.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct SyncState {
    pub revision: i64,
    /// Incremented whenever the store may have lost writes.
    pub resync_count: u64,
}

/// The revision up to which each collection has been read.
#[derive(Default)]
struct Cursors {
    keys: i64,
    bans: i64,
    signals: i64,
}

impl Replication {
    pub async fn run(self, cancel: CancellationToken) {
        cancel.run_until_cancelled(self.run_replication_loop()).await;
    }

    async fn run_replication_loop(mut self) {
        let (mut cursors, mut applied_state) = (Cursors::default(), None::<SyncState>);
        let has_snapshot_records =
            self.shared.snapshot.load().keys.get_stored_index().get_version() + self.shared.bans.get_version() > 0;
        loop {
            let Ok(Some(sync_state)) = self
                .receiver
                .wait_for(|sync_state| sync_state.is_some() && *sync_state != applied_state)
                .await
                .map(|sync_state| *sync_state)
            else {
                return;
            };
            if applied_state.is_none() {
                // Signals from before startup refer to nothing that this instance has cached.
                cursors.signals = sync_state.revision;
            }
            // The store may lack records that came from the local snapshot.
            let needs_resync =
                applied_state.map_or(has_snapshot_records, |applied| applied.resync_count != sync_state.resync_count);
            match self.apply_changes(&mut cursors, needs_resync).await {
                Ok(()) => {
                    applied_state = Some(sync_state);
                    self.shared.snapshot.load().keys.get_stored_index().set_loaded();
                }
                Err(error) => {
                    static LOG_THROTTLE: Throttle = Throttle::new();
                    if self.store.health.is_up() && LOG_THROTTLE.try_acquire() {
                        tracing::warn!(%error, "the stored keys and bans could not be read");
                    }
                    tokio::time::sleep(RETRY_DELAY).await;
                }
            }
            self.initialized.cancel();
        }
    }

    async fn apply_changes(&self, cursors: &mut Cursors, needs_resync: bool) -> store::Result<()> {
        let (records, keys, bans) =
            (&*self.store.records, self.shared.snapshot.load().keys.get_stored_index().clone(), &*self.shared.bans);
        if needs_resync {
            let (restored_keys, restored_bans);
            (cursors.bans, restored_bans) = store::reconcile(records, bans).await?;
            (cursors.keys, restored_keys) = store::reconcile(records, &*keys).await?;
            cursors.signals = 0;
            if restored_keys + restored_bans > 0 {
                tracing::warn!(
                    keys = restored_keys,
                    bans = restored_bans,
                    "records that were missing from the store are restored from this instance's replica"
                );
            }
        }
        // Bans are first, since they also apply to the keys in the config, which are valid from startup.
        store::catch_up(records, bans, &mut cursors.bans).await?;
        store::catch_up(records, &*keys, &mut cursors.keys).await?;
        let mut signals = Vec::new();
        store::read_changes::<Signal>(records, &mut cursors.signals, |page| signals.extend(page)).await?;
        for (_, signal) in signals.into_iter().filter(|(_, signal)| *signal.sender != *self.instance) {
            match signal.notice {
                Notice::Wrote(scope) => self.shared.cache.invalidation_index.invalidate(scope),
                Notice::Reset(counter_set_keys) => {
                    // A CLI command clears counters in Redis itself, but cannot access those in this process's memory.
                    if !self.store.is_shared() {
                        self.store.clear_counters(&counter_set_keys).await?;
                    }
                    self.shared.limiter_state.clear_cached_counters(&counter_set_keys);
                }
            }
        }
        Ok(())
    }
}
