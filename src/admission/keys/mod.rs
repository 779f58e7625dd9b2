//! All API keys, indexed in memory by ID and by secret digest, so that an invalid secret causes no store call.

use std::collections::btree_map::{BTreeMap, Entry};
use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use ahash::{AHashMap, AHashSet};
use parking_lot::RwLock;

use crate::config::{Digest, KeyRecord};
use crate::store::{self, Document, Key, Replica};

const SHARD_COUNT: usize = 64;

pub struct KeyIndex {
    by_digest: [RwLock<AHashMap<Digest, Arc<Key>>>; SHARD_COUNT],
    by_id: RwLock<BTreeMap<Arc<str>, Arc<Key>>>,
    /// False while the records may be incomplete or outdated. No secret is accepted then.
    is_usable: AtomicBool,
    /// True once every record has been read from the store, so that an unknown secret is known to be invalid.
    is_loaded: AtomicBool,
    version: AtomicU64,
}

impl Default for KeyIndex {
    fn default() -> Self {
        Self {
            by_digest: std::array::from_fn(|_| RwLock::default()),
            by_id: RwLock::default(),
            is_usable: false.into(),
            is_loaded: false.into(),
            version: 0.into(),
        }
    }
}

impl KeyIndex {
    pub fn set_loaded(&self) {
        self.set_usable();
        self.is_loaded.store(true, Ordering::Release);
    }

    /// Accepts the secrets of the present records, which come from the local snapshot.
    pub fn set_usable(&self) {
        self.is_usable.store(true, Ordering::Release);
    }

    pub fn is_usable(&self) -> bool {
        self.is_usable.load(Ordering::Acquire)
    }

    /// Adds `key`, or replaces the key with the same ID unless that one is newer.
    fn insert(&self, key: Key) {
        let (key, mut by_id) = (Arc::new(key), self.by_id.write());
        let previous_key = match by_id.entry(key.record.id.clone()) {
            Entry::Occupied(entry) if entry.get().record.updated > key.record.updated => return,
            Entry::Occupied(mut entry) => Some(entry.insert(key.clone())),
            Entry::Vacant(entry) => {
                entry.insert(key.clone());
                None
            }
        };
        // New digests are inserted before old ones are removed, so that an update never rejects a valid secret.
        for digest in key.record.list_digests() {
            self.get_shard(&digest).write().insert(digest, key.clone());
        }
        for digest in previous_key.iter().flat_map(|previous| previous.record.list_digests()) {
            if key.record.list_digests().all(|current| current != digest) {
                self.get_shard(&digest).write().remove(&digest);
            }
        }
    }

    fn find(&self, digest: &Digest) -> Option<Arc<Key>> {
        self.get_shard(digest).read().get(digest).cloned()
    }

    fn get_shard(&self, digest: &Digest) -> &RwLock<AHashMap<Digest, Arc<Key>>> {
        &self.by_digest[usize::from(digest.0[31]) % SHARD_COUNT]
    }
}

impl Replica for KeyIndex {
    type Record = KeyRecord;

    fn merge_records(&self, records: Vec<KeyRecord>) {
        let mut plan: Option<Arc<str>> = None;
        for mut record in records {
            // Consecutive records usually have the same plan, and then share one allocation for its name.
            record.plan = plan.filter(|plan| *plan == record.plan).unwrap_or(record.plan);
            plan = Some(record.plan.clone());
            self.insert(Key::new(record, false));
            self.version.fetch_add(1, Ordering::Release);
        }
    }

    fn get_version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    fn list_records(&self) -> Vec<KeyRecord> {
        self.by_id.read().values().map(|key| key.record.clone()).collect()
    }
}

impl store::Record for KeyRecord {
    const COLLECTION: store::Collection = store::Collection::Keys;

    fn get_id(&self) -> String {
        self.id.to_string()
    }

    fn get_updated_at(&self) -> jiff::Timestamp {
        self.updated
    }

    fn to_document(&self) -> Document {
        Document::from_record(self, None)
    }
}

/// The keys of one config and the stored keys. If both have the same ID, the config's key takes precedence.
pub struct KeyRegistry {
    config_keys: KeyIndex,
    /// The IDs in `config_keys`. Every request with a stored key reads them, so they have no lock.
    config_key_ids: AHashSet<Arc<str>>,
    stored: Arc<KeyIndex>,
}

impl KeyRegistry {
    pub fn new(records: Vec<KeyRecord>, stored: Arc<KeyIndex>) -> Self {
        let (index, config_key_ids) = (KeyIndex::default(), records.iter().map(|record| record.id.clone()).collect());
        records.into_iter().for_each(|record| index.insert(Key::new(record, true)));
        Self { config_keys: index, config_key_ids, stored }
    }

    pub fn get_stored_index(&self) -> &Arc<KeyIndex> {
        &self.stored
    }

    pub fn is_loaded(&self) -> bool {
        self.stored.is_loaded.load(Ordering::Acquire)
    }

    /// Returns the key that has a secret with this `digest`, even if it is expired or revoked.
    pub fn find(&self, digest: &Digest) -> Option<Arc<Key>> {
        self.config_keys
            .find(digest)
            .or_else(|| self.stored.find(digest).filter(|key| self.stored.is_usable() && !self.is_hidden(key)))
    }

    /// No command can show or revoke a stored key whose ID is also in the config, so its secret must not be accepted.
    fn is_hidden(&self, key: &Key) -> bool {
        !key.is_from_config && self.config_key_ids.contains(&key.record.id)
    }

    pub fn get_config_key(&self, id: &str) -> Option<Arc<Key>> {
        self.config_keys.by_id.read().get(id).cloned()
    }

    pub fn get(&self, id: &str) -> Option<Arc<Key>> {
        self.get_config_key(id).or_else(|| self.stored.by_id.read().get(id).cloned())
    }

    pub fn count_keys(&self) -> usize {
        self.config_keys.by_id.read().len() + self.stored.by_id.read().len()
    }

    /// Returns the first `limit` keys that match `predicate` and have an ID greater than `after`, in order of ID.
    pub fn list(&self, after: Option<&str>, limit: usize, predicate: impl Fn(&Key) -> bool) -> Vec<Arc<Key>> {
        let range = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        let mut keys = Vec::new();
        for index in [&self.config_keys, &self.stored] {
            keys.extend(
                index
                    .by_id
                    .read()
                    .range::<str, _>(range)
                    .map(|(_, key)| key)
                    .filter(|key| !self.is_hidden(key) && predicate(key))
                    .take(limit)
                    .cloned(),
            );
        }
        keys.sort_by(|a, b| a.record.id.cmp(&b.record.id));
        keys.truncate(limit);
        keys
    }
}
