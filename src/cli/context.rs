//! Opens the store for a command, and builds the management services on it.

use std::sync::Arc;

use anyhow::Result;
use tokio_util::sync::CancellationToken;

use crate::admission::ConfigSnapshot;
use crate::config::{Config, Loader};
use crate::limiter::SharedLimiterState;
use crate::management::{BanService, JobService, KeyService, LoadedBans, UsageService};
use crate::store::Store;

/// A command accesses the store directly, so it works whether or not a server is running.
pub(super) struct CommandContext {
    pub store: Arc<Store>,
    pub snapshot: Arc<ConfigSnapshot>,
}

impl CommandContext {
    pub async fn open(loader: &Loader, config: Config) -> Result<Self> {
        let store = Arc::new(Store::open_for_command(loader, &config).await?);
        Ok(Self { store, snapshot: Arc::new(ConfigSnapshot::new(config, Arc::default())) })
    }

    pub async fn load_bans(&self) -> Result<LoadedBans> {
        Ok(LoadedBans::load(&self.store).await?)
    }

    pub fn create_key_service(&self, bans: LoadedBans) -> KeyService {
        let limiter = SharedLimiterState::new(self.store.clone(), &self.snapshot.config, CancellationToken::new())
            .create_limiter();
        let instance_id = format!("command-{:016x}", rand::random::<u64>()).into();
        KeyService::new(self.store.clone(), self.snapshot.clone(), bans, limiter, instance_id)
    }

    pub fn create_ban_service(&self, bans: LoadedBans) -> BanService {
        BanService::new(self.store.clone(), self.snapshot.clone(), bans)
    }

    pub fn create_job_service(&self) -> JobService {
        JobService::new(self.store.jobs.clone(), self.snapshot.clone())
    }

    pub fn create_usage_service(&self) -> UsageService {
        UsageService::new(self.store.records.clone(), self.store.clock.clone(), self.snapshot.config.retention)
    }
}
