//! Reads one key by its id, from the store rather than from a replica that may be outdated.

use std::sync::Arc;

use crate::admission::keys::KeyRegistry;
use crate::config::KeyRecord;
use crate::management::error::{ManagementError, Result};
use crate::store::{Collection, Key, Store, StoreError};

/// Returns the config file's key with this `id`, or otherwise the stored one.
pub async fn read_key(store: &Store, keys: &KeyRegistry, id: &str) -> Result<Arc<Key>> {
    if let Some(key) = keys.get_config_key(id) {
        return Ok(key);
    }
    let (_, record) = read_stored_key(store, id).await?;
    Ok(Arc::new(Key::new(record, false)))
}

/// Returns the revision and the record of the stored key `id`.
pub(super) async fn read_stored_key(store: &Store, id: &str) -> Result<(i64, KeyRecord)> {
    let document = store.records.get(Collection::Keys, id).await?;
    let document = document.ok_or_else(|| ManagementError::KeyNotFound(id.to_owned()))?;
    Ok((document.revision, serde_json::from_str(&document.body).map_err(StoreError::from)?))
}
