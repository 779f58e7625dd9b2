//! Detects changes to the settings that a reload cannot apply.

use crate::config::{Config, StoreConfig, Topology};
use crate::store::Store;

/// The settings that are read only at startup.
pub(super) struct StartupSettings {
    values: [(&'static str, String); 8],
    pub store: StoreConfig,
}

impl StartupSettings {
    pub fn from_config(config: &Config) -> Self {
        let values = [
            ("server.listen", config.server.listen.to_string()),
            ("server.threads", config.server.threads.to_string()),
            ("server.data_dir", config.data_directory.display().to_string()),
            ("metrics.listen", config.metrics_listen.to_string()),
            ("admin.listen", format!("{:?}", config.admin.as_ref().map(|admin| admin.listen))),
            ("log.format", format!("{:?}", config.log.json)),
            ("caps.addresses", config.caps.addresses.to_string()),
            ("caps.cache_size", config.caps.cache_size.to_string()),
        ];
        Self { values, store: config.store.clone() }
    }

    /// Passes the new credentials to `store`, and returns the names of the changed settings that need a restart.
    pub fn apply(&self, config: &Config, store: &Store) -> Vec<&'static str> {
        let new = Self::from_config(config);
        let mut changes: Vec<_> = self.values.iter().zip(&new.values).map(|(old, new)| (old.0, old != new)).collect();
        match (&self.store, &new.store) {
            (StoreConfig::Embedded, StoreConfig::Embedded) => {}
            (StoreConfig::Redis(old), StoreConfig::Redis(new)) => {
                let address_setting = match new.topology {
                    Topology::Single(_) => "redis.url",
                    Topology::Cluster(_) => "redis.cluster",
                    Topology::Sentinel { .. } => "redis.sentinel",
                };
                changes.extend([
                    (address_setting, !store.update_credentials(new)),
                    ("redis.prefix", old.prefix != new.prefix),
                    ("redis.timeout", old.timeout != new.timeout),
                    ("redis.on_failure", old.on_failure != new.on_failure),
                    ("redis.allow_volatile_jobs", old.allow_volatile_jobs != new.allow_volatile_jobs),
                ]);
            }
            _ => changes.push(("[redis]", true)),
        }
        changes.into_iter().filter_map(|(name, is_changed)| is_changed.then_some(name)).collect()
    }
}
