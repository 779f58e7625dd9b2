//! [`Store`], which opens the configured backend and dispatches to it.

use std::sync::Arc;

use super::durability::DurabilityCache;
use super::redis::RedisStore;
use super::sqlite::{self, SqliteStore};
use super::{
    Batcher, Durability, DurableData, Health, JobStore, MemoryCounterStore, Probe, RecordStore, Result, Role, SlotSet,
    StoreError,
};
use crate::config::{self, Config, StoreConfig};
use crate::ratelimit::{Clock, CounterSetKey};

pub struct Store {
    pub clock: Arc<Clock>,
    pub health: Arc<Health>,
    pub records: Arc<dyn RecordStore>,
    pub jobs: Arc<dyn JobStore>,
    pub(super) backend: Backend,
    durability_cache: DurabilityCache,
}

pub(super) enum Backend {
    Embedded(Arc<SqliteStore>),
    Redis(Arc<RedisStore>),
}

/// One thread's handle to the counters.
pub enum CounterStore {
    Embedded(Arc<MemoryCounterStore>),
    Redis(Batcher),
}

impl Store {
    /// Opens no network connection, so it succeeds while Redis is unavailable.
    pub fn open(config: &Config, role: Role) -> Result<Self> {
        let (clock, health) = (Arc::new(Clock::default()), Arc::new(Health::default()));
        let (records, jobs, backend): (Arc<dyn RecordStore>, Arc<dyn JobStore>, _) = match &config.store {
            StoreConfig::Embedded => {
                let store =
                    Arc::new(SqliteStore::open(&config.data_directory, role, clock.clone(), config.caps.addresses)?);
                (store.clone(), store.clone(), Backend::Embedded(store))
            }
            StoreConfig::Redis(settings) => {
                let store = Arc::new(RedisStore::new(settings, clock.clone())?);
                (store.clone(), store.clone(), Backend::Redis(store))
            }
        };
        Ok(Self { clock, health, records, jobs, backend, durability_cache: Default::default() })
    }

    /// Discovers the Redis topology, checks the stored format version and synchronizes the clock.
    pub async fn initialize_connection(&self) -> Result<()> {
        match &self.backend {
            Backend::Embedded(_) => Ok(()),
            Backend::Redis(store) => store.initialize_connection().await,
        }
    }

    /// Must be called on the runtime that will use the returned handle.
    pub fn create_counter_store(&self) -> CounterStore {
        match &self.backend {
            Backend::Embedded(store) => CounterStore::Embedded(store.counters.clone()),
            Backend::Redis(store) => CounterStore::Redis(Batcher::start(store.clone(), self.health.clone())),
        }
    }

    /// Loads the embedded counter sets with `keys` into memory, for a command. A server loads all of them at startup.
    pub async fn load_counters(&self, keys: &[CounterSetKey]) -> Result<()> {
        match &self.backend {
            Backend::Embedded(store) => store.load_counters(keys.to_vec()).await,
            Backend::Redis(_) => Ok(()),
        }
    }

    pub async fn clear_counters(&self, keys: &[CounterSetKey]) -> Result<()> {
        match &self.backend {
            Backend::Embedded(store) => store.clear_counters(keys.to_vec()).await,
            Backend::Redis(store) => store.clear_counters(keys).await,
        }
    }

    /// Saves the embedded counters that have changed.
    pub async fn save_counters(&self) -> Result<()> {
        match &self.backend {
            Backend::Embedded(store) => store.save_counters().await,
            Backend::Redis(_) => Ok(()),
        }
    }

    /// Makes the embedded store's database file complete without its write-ahead log.
    pub async fn checkpoint(&self) -> Result<()> {
        match &self.backend {
            Backend::Embedded(store) => store.checkpoint().await,
            Backend::Redis(_) => Ok(()),
        }
    }

    /// Returns the store's location without credentials. Equal descriptions mean the same store.
    pub fn describe(&self) -> String {
        match &self.backend {
            Backend::Embedded(store) => sqlite::describe(&store.directory),
            Backend::Redis(store) => store.describe(),
        }
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.backend, Backend::Redis(_))
    }

    /// Returns the slots whose master does not accept writes, and marks them unavailable.
    pub async fn probe(&self, probe: &mut Probe, instance: &str) -> SlotSet {
        match &self.backend {
            Backend::Embedded(_) => SlotSet::default(),
            Backend::Redis(redis) => redis.probe(probe, instance, &self.health).await,
        }
    }

    /// Returns the slots that are unavailable whenever the records are.
    pub fn get_record_slots(&self) -> SlotSet {
        match &self.backend {
            Backend::Embedded(_) => SlotSet::all(),
            Backend::Redis(redis) => redis.get_record_slots(),
        }
    }

    /// Uses the passwords and CA certificates in `settings` for new connections. Returns false, and changes nothing, if
    /// `settings` refers to a different store.
    pub fn update_credentials(&self, settings: &config::Redis) -> bool {
        matches!(&self.backend, Backend::Redis(redis) if redis.update_credentials(settings))
    }

    pub async fn read_durability(&self) -> Result<Durability> {
        match &self.backend {
            Backend::Embedded(_) => Ok(Durability::Embedded),
            Backend::Redis(store) => self.durability_cache.get_or_read(&self.clock, || store.read_durability()).await,
        }
    }

    /// Returns [`StoreError::NotDurable`] if the store's settings can lose `data`.
    pub async fn ensure_durable(&self, data: DurableData) -> Result<()> {
        if data == DurableData::Jobs && matches!(&self.backend, Backend::Redis(store) if store.allows_volatile_jobs) {
            return Ok(());
        }
        self.read_durability()
            .await?
            .find_unsafe_setting(data)
            .map_or(Ok(()), |advice| Err(StoreError::NotDurable(advice)))
    }
}
