//! The durability policy: what a store can lose, and which writes are therefore rejected.

use super::Result;
use crate::ratelimit::{Clock, Micros, SECOND, UnixMicros};

/// How long the result of `INFO` is reused.
const CACHE_TTL: Micros = SECOND;

/// The persistence and eviction settings that a store reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    Embedded,
    Redis { has_append_only_file: bool, eviction: Eviction },
}

/// Which keys Redis deletes when it reaches `maxmemory`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Eviction {
    Disabled,
    /// A `volatile-*` policy, which deletes only keys that have a TTL.
    Volatile,
    /// An `allkeys-*` policy.
    AllKeys,
}

/// Data that must not be lost once its write has been acknowledged to the user.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DurableData {
    Keys,
    Jobs,
}

/// The most recently read [`Durability`] and the time of the read.
#[derive(Default)]
pub(super) struct DurabilityCache(tokio::sync::Mutex<Option<(UnixMicros, Result<Durability>)>>);

impl Durability {
    /// Returns the Redis setting that can lose `data`, and how to correct it.
    ///
    /// A replica does not count as persistence: a master that restarts empty before a failover empties its replicas.
    pub(super) fn find_unsafe_setting(self, data: DurableData) -> Option<&'static str> {
        match (self, data) {
            (Self::Redis { eviction: Eviction::AllKeys, .. }, DurableData::Keys) => Some(
                "Redis may evict stored keys, since it has a memory limit and an allkeys maxmemory-policy; \
                 set the policy to noeviction",
            ),
            (Self::Redis { eviction: Eviction::AllKeys, .. }, DurableData::Jobs) => Some(
                "Redis may evict jobs: set its maxmemory-policy to noeviction, \
                 or set allow_volatile_jobs = true under [redis] to accept the risk",
            ),
            (Self::Redis { has_append_only_file: false, .. }, DurableData::Jobs) => Some(
                "Redis has no append-only file: set appendonly yes in its config, \
                 or set allow_volatile_jobs = true under [redis] to accept the risk",
            ),
            _ => None,
        }
    }

    /// Returns one sentence for each way in which the store can lose data.
    pub fn list_possible_losses(self) -> Vec<&'static str> {
        let Self::Redis { has_append_only_file, eviction } = self else {
            return vec![
                "A crash loses about the last second of counters and usage. Keys, bans and jobs are synced to disk.",
                "Losing data_dir loses everything.",
            ];
        };
        let restart_loss = if has_append_only_file {
            "A power failure of Redis's host loses up to 2 s of jobs and usage, unless appendfsync is always."
        } else {
            "A restart of Redis loses the jobs and usage since its last RDB snapshot. Set appendonly yes."
        };
        let eviction_loss = match eviction {
            Eviction::Disabled => None,
            Eviction::Volatile => Some(
                "At its memory limit Redis evicts counters, which resets their limits. Set maxmemory-policy noeviction.",
            ),
            Eviction::AllKeys => Some(
                "At its memory limit Redis evicts any data: counters, keys, bans, usage and jobs. \
                 Set maxmemory-policy noeviction.",
            ),
        };
        let failover_loss = "A failover loses the jobs and usage that the replica had not received.";
        let record_loss = "Keys, bans and counters that Redis loses are restored by each instance that holds them, in memory or in data_dir.";
        [Some(restart_loss), eviction_loss, Some(failover_loss), Some(record_loss)].into_iter().flatten().collect()
    }
}

impl DurabilityCache {
    /// Returns the cached result if it is newer than `CACHE_TTL`, and otherwise calls `read`.
    pub async fn get_or_read<F: Future<Output = Result<Durability>>>(
        &self,
        clock: &Clock,
        read: impl FnOnce() -> F,
    ) -> Result<Durability> {
        let mut cached = self.0.lock().await;
        // An error is cached too. Otherwise each request behind the lock would wait for its own timeout.
        match cached.as_ref().filter(|(read_at, _)| (clock.now() - *read_at).abs() < CACHE_TTL) {
            Some((_, durability)) => durability.clone(),
            None => {
                let durability = read().await;
                cached.insert((clock.now(), durability)).1.clone()
            }
        }
    }
}
