//! A ban replica that is known to be complete.

use std::ops::Deref;
use std::sync::Arc;

use super::error::{ManagementError, Result};
use crate::admission::bans::Bans;
use crate::admission::keys::KeyRegistry;
use crate::store::{self, Store};

/// A ban replica that contains every stored ban. A service that reads bans requires one in its constructor.
#[derive(Clone)]
pub struct LoadedBans(Arc<Bans>);

impl LoadedBans {
    /// Reads every ban from `store` into a new replica.
    pub async fn load(store: &Store) -> Result<Self> {
        let bans = Bans::default();
        store::catch_up(&*store.records, &bans, &mut 0).await?;
        Ok(Self(Arc::new(bans)))
    }

    /// Wraps a server's replica. Fails until the server has loaded both keys and bans, which `keys` records.
    pub fn from_replica(bans: &Arc<Bans>, keys: &KeyRegistry) -> Result<Self> {
        if keys.is_loaded() { Ok(Self(bans.clone())) } else { Err(ManagementError::NotLoaded) }
    }
}

impl Deref for LoadedBans {
    type Target = Bans;

    fn deref(&self) -> &Bans {
        &self.0
    }
}
