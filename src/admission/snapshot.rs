//! One version of the config, with the data that is derived from it.

use std::sync::Arc;

use super::keys::{KeyIndex, KeyRegistry};
use crate::config::Config;
use crate::telemetry::requests::RequestMetrics;

/// Immutable. A reload replaces the whole snapshot, so a request never sees parts of two configs.
pub struct ConfigSnapshot {
    pub config: Config,
    pub keys: KeyRegistry,
    pub metrics: RequestMetrics,
}

impl ConfigSnapshot {
    /// Moves `config.keys` into the registry, which leaves `config.keys` empty.
    pub fn new(mut config: Config, stored_keys: Arc<KeyIndex>) -> Self {
        let keys = KeyRegistry::new(std::mem::take(&mut config.keys), stored_keys);
        Self { metrics: RequestMetrics::new(&config), keys, config }
    }
}
