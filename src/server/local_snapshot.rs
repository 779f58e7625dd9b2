//! The snapshot of keys, bans and counters that an instance on Redis stores in `data_dir`.
//!
//! It lets the instance keep enforcing them after a restart during an outage, and restore what Redis has lost.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ahash::AHashMap;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::admission::bans::ENDED_BAN_RETENTION;
use crate::admission::keys::KeyIndex;
use crate::config::KeyRecord;
use crate::frontend::proxy::SharedState;
use crate::limiter::CounterSnapshot;
use crate::ratelimit::{Micros, UnixMicros};
use crate::store::{MARK_TTL, Marks, Membership, Replica, StateDirectory, Store};

const KEYS_FILE_NAME: &str = "keys.json";
const BANS_FILE_NAME: &str = "bans.json";
const STATE_FILE_NAME: &str = "state.json";
const MIN_SAVE_INTERVAL: Duration = Duration::from_millis(200);
/// After a save, the next one waits this many times as long, which bounds the CPU share of a large snapshot.
const IDLE_TO_BUSY_RATIO: u32 = 10;
const OUTAGE_STATE_INTERVAL: Duration = Duration::from_millis(700);
/// The interval between saves of the state while Redis is available. The maximum applies if nothing has changed.
const HEALTHY_STATE_INTERVAL: RangeInclusive<Duration> = Duration::from_secs(3)..=Duration::from_mins(1);
/// Scales that interval with the size of the cache, which bounds the average CPU time and disk writes of the saves.
const INTERVAL_PER_CACHE_ENTRY: Duration = Duration::from_micros(200);
/// How often `data_dir` is searched for the unsynced counters of stopped instances.
const ADOPTION_INTERVAL: Duration = Duration::from_secs(1);
/// After a longer downtime, Redis may have been available in between, so the keys and the membership may be outdated.
const MAX_RESTART_DOWNTIME: Micros = Micros::from_mins(10);

pub(super) struct LocalSnapshot {
    shared: Arc<SharedState>,
    store: Arc<Store>,
    /// `None` with the embedded store, or if `data_dir` is not writable.
    pub directory: Option<Arc<StateDirectory>>,
    /// Updated after each heartbeat.
    pub store_position: Arc<Mutex<StorePosition>>,
    progress: SaveProgress,
    /// By directory, the modification time of the last state file that was searched for unsynced counters.
    inspected_states: AHashMap<PathBuf, SystemTime>,
}

/// The values by which an instance detects that Redis has lost writes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StorePosition {
    pub epoch: Option<String>,
    pub marks: Marks,
}

#[derive(Serialize, Deserialize)]
struct InstanceState {
    /// On the system clock.
    saved_at: UnixMicros,
    /// Redis's clock minus the system clock.
    clock_offset: Micros,
    /// True if the instance had every key and could not reach the records, so that it has missed no revocation.
    is_in_outage: bool,
    membership: Option<Membership>,
    position: StorePosition,
    counters: CounterSnapshot,
}

/// What the last successful saves contained.
#[derive(Default)]
struct SaveProgress {
    keys_version: Option<u64>,
    bans_version: Option<u64>,
    state: Option<(Instant, StateVersion)>,
}

/// The values whose change causes a save of the state.
#[derive(Clone, Copy, PartialEq)]
struct StateVersion {
    is_degraded: bool,
    cache_version: u64,
    /// A save after a peer has stopped makes this directory the newest, so that a restart selects it.
    instance_count: u32,
}

impl LocalSnapshot {
    /// Locks a state directory and loads the snapshot. `store` must have been contacted, so that its health is known.
    pub async fn load(shared: Arc<SharedState>, store: Arc<Store>) -> Self {
        let data_directory = shared.snapshot.load().config.data_directory.clone();
        let mut snapshot = Self {
            shared,
            store: store.clone(),
            directory: None,
            store_position: Arc::default(),
            progress: SaveProgress::default(),
            inspected_states: AHashMap::new(),
        };
        if !store.is_shared() {
            return snapshot;
        }
        match StateDirectory::lock_newest_free(&data_directory, &store, STATE_FILE_NAME).await {
            Ok(directory) => snapshot.directory = Some(Arc::new(directory)),
            Err(error) => tracing::warn!(
                data_dir = %data_directory.display(),
                %error,
                "data_dir is not writable, so a restart during a Redis outage loses counters, bans and usage"
            ),
        }
        let own_directory = snapshot.directory.as_deref();
        let has_own_state = own_directory.is_some_and(|directory| snapshot.load_directory(directory, true, true));
        // An instance that shares `data_dir` may have newer records, or the only ones.
        let directories = StateDirectory::list_all(&data_directory, &store);
        let newest = directories.iter().max_by_key(|directory| directory.get_modification_time(STATE_FILE_NAME));
        if let Some(newest) = newest.filter(|newest| own_directory.is_none_or(|own| !own.is_same_as(newest))) {
            snapshot.load_directory(newest, false, !has_own_state);
        }
        snapshot.adopt_abandoned_counters().await;
        snapshot
    }

    /// Saves changes until `cancel` is cancelled, and once more after that.
    pub async fn run(mut self, cancel: CancellationToken) {
        if self.directory.is_none() {
            return;
        }
        let (mut interval, mut last_adoption_at) = (MIN_SAVE_INTERVAL, Instant::now());
        while cancel.run_until_cancelled(tokio::time::sleep(interval)).await.is_some() {
            let started_at = Instant::now();
            if started_at - last_adoption_at >= ADOPTION_INTERVAL {
                last_adoption_at = started_at;
                self.adopt_abandoned_counters().await;
            }
            self.save_changes().await;
            interval = MIN_SAVE_INTERVAL.max(started_at.elapsed() * IDLE_TO_BUSY_RATIO);
        }
        self.save_immediately().await;
    }

    /// Moves the unsynced counters of stopped instances that shared `data_dir` into this instance.
    ///
    /// They are saved here before they are cleared there. A crash in between counts them twice, which can only reject early.
    async fn adopt_abandoned_counters(&mut self) {
        let Some(directory) = self.directory.clone() else { return };
        let is_uninspected = |sibling: &StateDirectory| {
            sibling.get_modification_time(STATE_FILE_NAME) != self.inspected_states.get(sibling.get_path()).copied()
        };
        for sibling in directory.lock_abandoned_if(is_uninspected) {
            let Some(modified_at) = sibling.get_modification_time(STATE_FILE_NAME) else { continue };
            self.inspected_states.insert(sibling.get_path().to_owned(), modified_at);
            let limiter_state = self.shared.limiter_state.clone();
            let adoption = tokio::task::spawn_blocking(move || {
                let mut state = sibling
                    .read::<InstanceState>(STATE_FILE_NAME)
                    .filter(|state| state.counters.has_unsynced_counters())?;
                limiter_state.adopt_unsynced_counters(&mut state.counters);
                Some((sibling, state))
            });
            if let Ok(Some((sibling, state))) = adoption.await
                && self.save_immediately().await
            {
                // With a new modification time, the directory would be selected as the newest at the next start.
                let _ = sibling.write_with_modification_time(STATE_FILE_NAME, Some(modified_at), move || state).await;
            }
        }
    }

    /// Returns false if `directory` has no snapshot.
    fn load_directory(&self, directory: &StateDirectory, is_own: bool, include_counters: bool) -> bool {
        let (store, keys) = (&self.store, self.get_stored_keys());
        let state: Option<InstanceState> = directory.read(STATE_FILE_NAME);
        let age = state.as_ref().map_or(Micros::MAX, |state| UnixMicros::from(Timestamp::now()) - state.saved_at);
        // An old snapshot could restore a ban that has since been lifted, or a key whose revocation Redis has lost.
        let is_recent = age < ENDED_BAN_RETENTION;
        let key_records: Option<Vec<KeyRecord>> = directory.read(KEYS_FILE_NAME);
        let ban_records = directory.read(BANS_FILE_NAME).filter(|_| is_recent);
        let has_all_records = key_records.is_some() && ban_records.is_some();
        keys.merge_records(key_records.into_iter().flatten().filter(|record| is_recent || record.revoked).collect());
        self.shared.bans.merge_records(ban_records.unwrap_or_default());

        let Some(mut state) = state else { return false };
        if !store.health.is_up() && include_counters {
            store.clock.shift(UnixMicros::from(Timestamp::now()) + state.clock_offset - store.clock.now());
        }
        if !store.health.is_up() && state.is_in_outage && age < MAX_RESTART_DOWNTIME {
            if has_all_records {
                keys.set_usable();
            }
            // The other instances still reserve a share for the previous process.
            if let Some(membership) = state.membership.filter(|_| is_own) {
                store.health.set_membership(membership);
                store.health.set_last_heartbeat(store.clock.now());
            }
        }
        if include_counters {
            self.shared.limiter_state.import_counters(state.counters, is_own);
            if age.to_std() > MARK_TTL / 2 {
                state.position.marks.clear();
            }
            *self.store_position.lock() = state.position;
        }
        true
    }

    /// Saves the state even if it is not due. Returns false if a write fails.
    async fn save_immediately(&mut self) -> bool {
        self.progress.state = None;
        self.save_changes().await;
        self.progress.state.is_some()
    }

    /// The state is saved only after the records, since its timestamp is taken as their age.
    async fn save_changes(&mut self) {
        let (Some(directory), keys) = (&self.directory, self.get_stored_keys()) else { return };
        let (store, progress) = (self.store.clone(), &mut self.progress);
        let is_in_outage = keys.is_usable() && !store.health.is_up();
        let are_bans_saved =
            save_replica(directory, BANS_FILE_NAME, self.shared.bans.clone(), &mut progress.bans_version).await;
        let are_keys_saved = save_replica(directory, KEYS_FILE_NAME, keys, &mut progress.keys_version).await;
        let cache = self.shared.limiter_state.get_cache_statistics();
        let version = StateVersion {
            is_degraded: store.health.is_degraded(),
            cache_version: cache.version,
            instance_count: store.health.get_instance_count(),
        };
        let is_due = progress.state.is_none_or(|(saved_at, saved_version)| {
            saved_at.elapsed() >= compute_state_interval(saved_version, version, cache.entry_count)
        });
        if !is_due || !are_bans_saved || !are_keys_saved {
            return;
        }
        let (limiter_state, position) = (self.shared.limiter_state.clone(), self.store_position.lock().clone());
        let build_state = move || {
            let saved_at = UnixMicros::from(Timestamp::now());
            InstanceState {
                saved_at,
                clock_offset: store.clock.now() - saved_at,
                is_in_outage,
                membership: store.health.get_membership(),
                position,
                counters: limiter_state.export_counters(),
            }
        };
        if directory.write(STATE_FILE_NAME, build_state).await.is_ok() {
            progress.state = Some((Instant::now(), version));
        }
    }

    fn get_stored_keys(&self) -> Arc<KeyIndex> {
        self.shared.snapshot.load().keys.get_stored_index().clone()
    }
}

/// Returns the time from the save of the state `saved` to the save of the state `current`.
fn compute_state_interval(saved: StateVersion, current: StateVersion, cache_entry_count: usize) -> Duration {
    let (min_interval, max_interval) = HEALTHY_STATE_INTERVAL.into_inner();
    if saved.is_degraded != current.is_degraded {
        Duration::ZERO
    } else if current.is_degraded {
        OUTAGE_STATE_INTERVAL
    } else if saved == current {
        max_interval
    } else {
        INTERVAL_PER_CACHE_ENTRY.mul_f64(cache_entry_count as f64).clamp(min_interval, max_interval)
    }
}

/// Writes `replica` unless its version is `saved_version`. Returns false if the write fails.
async fn save_replica(
    directory: &StateDirectory,
    file_name: &str,
    replica: Arc<impl Replica + 'static>,
    saved_version: &mut Option<u64>,
) -> bool {
    let version = Some(replica.get_version());
    if version != *saved_version && directory.write(file_name, move || replica.list_records()).await.is_ok() {
        *saved_version = version;
    }
    version == *saved_version
}
