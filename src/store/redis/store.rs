//! [`RedisStore`], the state that all Redis operations share, and the initialization of its connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::try_join_all;

use super::client::RedisClient;
use super::clock_sync::ClockSynchronizer;
use super::pool::PoolRegistry;
use super::topology::{RedisTopology, TopologyKind};
use super::{cluster, counters, sentinel};
use crate::config;
use crate::ratelimit::{Clock, CounterSetKey};
use crate::store::slots::{RECORDS_TAG, compute_slot};
use crate::store::{Durability, Eviction, FORMAT, Result, SlotSet, StoreError};

/// The timeout of commands that are not on a request's admission path.
pub(super) const COMMAND_TIMEOUT: Duration = Duration::from_secs(5);

pub struct RedisStore {
    pub allows_volatile_jobs: bool,
    pub(super) topology: Arc<RedisTopology>,
    pub(super) pools: PoolRegistry,
    /// True for a Cluster, and for a single endpoint once it has replied `CROSSSLOT`.
    pub(super) is_sharded: AtomicBool,
    pub(super) client: RedisClient,
    /// Job bodies can be large, so they use a separate connection that cannot delay heartbeats.
    pub(super) job_client: RedisClient,
    pub(super) prefix: String,
    /// The `redis.timeout` setting, which applies to counter transactions.
    pub(super) timeout: Duration,
    pub(super) clock: Arc<Clock>,
    clock_synchronizer: ClockSynchronizer,
    /// When [`Self::initialize_connection`] last succeeded, in Unix microseconds.
    pub(super) initialized_at: AtomicI64,
    /// The Sentinel configuration epoch of the current master. It increases with each failover.
    pub(super) sentinel_epoch: AtomicU64,
}

impl RedisStore {
    pub fn new(settings: &config::Redis, clock: Arc<Clock>) -> Result<Self> {
        let topology = Arc::new(RedisTopology::new(settings)?);
        let pools = PoolRegistry::default();
        Ok(Self {
            allows_volatile_jobs: settings.allow_volatile_jobs,
            is_sharded: topology.is_cluster().into(),
            client: RedisClient::new(topology.clone(), &pools),
            job_client: RedisClient::new(topology.clone(), &pools),
            topology,
            pools,
            prefix: settings.prefix.clone(),
            timeout: settings.timeout.to_std(),
            clock,
            clock_synchronizer: ClockSynchronizer::default(),
            initialized_at: 0.into(),
            sentinel_epoch: 0.into(),
        })
    }

    /// Returns the Redis key of the record `name`. All such keys share a slot, so that one script can access several.
    pub(super) fn build_key(&self, name: &str) -> String {
        format!("{}:{{{RECORDS_TAG}}}:{name}", self.prefix)
    }

    /// Returns a timeout that is long enough to open a connection, and short enough to detect an unresponsive Redis.
    pub(super) fn get_probe_timeout(&self) -> Duration {
        self.timeout.max(Duration::from_secs(1))
    }

    /// Discovers the masters if none is known, checks the stored format version, and synchronizes the clock.
    pub async fn initialize_connection(&self) -> Result<()> {
        let timeout = self.get_probe_timeout();
        if self.topology.slot_map.load().ranges.is_empty() {
            match &self.topology.kind {
                TopologyKind::Sentinel(name) => {
                    sentinel::refresh_master(&self.client, name, &self.sentinel_epoch, timeout).await?;
                }
                TopologyKind::Cluster => cluster::refresh_slot_map(&self.client, false, timeout).await?,
                TopologyKind::Single => {}
            }
        }
        let meta_key = self.build_key("meta");
        let format: Option<i64> =
            self.client.call(redis::cmd("HGET").arg(&meta_key).arg("format"), &meta_key, timeout).await?;
        if let Some(newer_format) = format.filter(|format| *format > FORMAT) {
            return Err(StoreError::NewerFormat(newer_format));
        }
        self.clock_synchronizer.synchronize(&self.clock, &self.client, &self.build_key("clock"), timeout).await?;
        self.initialized_at.store(self.clock.now().as_micros(), Ordering::Relaxed);
        Ok(())
    }

    /// Reads `INFO` from the node that holds the records and the jobs.
    pub async fn read_durability(&self) -> Result<Durability> {
        let info: redis::InfoDict =
            self.client.call(&redis::cmd("INFO"), &self.build_key("meta"), COMMAND_TIMEOUT).await?;
        let policy: String = info.get("maxmemory_policy").unwrap_or_default();
        let eviction = match policy.split_once('-') {
            // A hosted Redis may omit `maxmemory`, so only an explicit 0 means no limit.
            _ if info.get::<u64>("maxmemory") == Some(0) => Eviction::Disabled,
            Some(("allkeys", _)) => Eviction::AllKeys,
            Some(("volatile", _)) => Eviction::Volatile,
            _ => Eviction::Disabled,
        };
        Ok(Durability::Redis { has_append_only_file: info.get::<u64>("aof_enabled") == Some(1), eviction })
    }

    pub fn describe(&self) -> String {
        format!("Redis at {}, prefix {}", self.topology.describe(), self.prefix)
    }

    /// Returns the slots of the master that holds the records.
    pub fn get_record_slots(&self) -> SlotSet {
        self.topology.get_master_slots(compute_slot(RECORDS_TAG))
    }

    /// Returns true if `instance` has sent a heartbeat to this Redis in about the last minute.
    pub async fn has_instance(&self, instance: &str) -> Result<bool> {
        let key = self.build_key("instances");
        self.client.call(redis::cmd("HEXISTS").arg(&key).arg(instance), &key, COMMAND_TIMEOUT).await
    }

    pub fn update_credentials(&self, settings: &config::Redis) -> bool {
        self.topology.update_credentials(settings)
    }

    pub async fn clear_counters(&self, keys: &[CounterSetKey]) -> Result<()> {
        let delete_counter_set = async |&counter_set_key: &CounterSetKey| {
            let key = counters::build_counter_key(&self.prefix, counter_set_key);
            self.client.call::<()>(redis::cmd("DEL").arg(&key), &key, COMMAND_TIMEOUT).await
        };
        try_join_all(keys.iter().map(&delete_counter_set)).await.map(drop)
    }
}
