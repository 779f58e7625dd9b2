//! Stores cache entries by key, within a size limit.

use std::sync::Arc;

use quick_cache::sync::DefaultLifecycle;
use quick_cache::{OptionsBuilder, Weighter};

use super::entry::Entry;
use super::read::Read;
use crate::config::Digest;
use crate::ratelimit::UnixMicros;

pub(super) struct EntryStorage {
    slots: quick_cache::sync::Cache<Digest, Slot, EntryWeigher>,
    /// The largest body that is certain to fit.
    pub max_body_size: usize,
}

#[derive(Clone)]
enum Slot {
    Response(Arc<Entry>),
    /// The response depends on these request headers, and is stored under a key that includes their values.
    Vary(Arc<[String]>),
}

#[derive(Clone)]
struct EntryWeigher;

impl Weighter<Digest, Slot> for EntryWeigher {
    fn weight(&self, _: &Digest, slot: &Slot) -> u64 {
        const OVERHEAD_BYTES: usize = 256;
        let content_size = match slot {
            Slot::Response(entry) => entry.get_size(),
            Slot::Vary(names) => names.iter().map(String::len).sum(),
        };
        (OVERHEAD_BYTES + content_size) as u64
    }
}

impl EntryStorage {
    pub fn new(capacity_bytes: u64) -> Self {
        // An entry must fit in one shard.
        let shard_count = if capacity_bytes >= 64 << 20 { 4 } else { 1 };
        let options = OptionsBuilder::new()
            .shards(shard_count)
            .weight_capacity(capacity_bytes)
            .estimated_items_capacity((capacity_bytes >> 12).max(64) as usize)
            .build()
            .expect("both capacities are set");
        let slots = quick_cache::sync::Cache::with_options(
            options,
            EntryWeigher,
            Default::default(),
            DefaultLifecycle::default(),
        );
        Self { slots, max_body_size: capacity_bytes as usize / shard_count / 2 }
    }

    pub fn get_size(&self) -> u64 {
        self.slots.weight()
    }

    /// Returns the key of the variant that `read` selects, and the entry under that key.
    pub fn find_entry(&self, primary_key: Digest, read: &Read) -> (Digest, Option<Arc<Entry>>) {
        let (key, slot) = match self.slots.get(&primary_key) {
            Some(Slot::Vary(names)) => {
                let key = read.compute_variant_key(primary_key, &names);
                (key, self.slots.get(&key))
            }
            slot => (primary_key, slot),
        };
        match slot {
            Some(Slot::Response(entry)) => (key, Some(entry)),
            _ => (key, None),
        }
    }

    pub fn insert_entry(&self, read: &Read, entry: Arc<Entry>) {
        let mut key = read.compute_key();
        if !entry.vary_headers.is_empty() {
            self.slots.insert(key, Slot::Vary(entry.vary_headers.clone()));
            key = read.compute_variant_key(key, &entry.vary_headers);
        }
        self.slots.insert(key, Slot::Response(entry));
    }

    pub fn remove_if_stored_before(&self, key: Digest, time: UnixMicros) {
        self.slots.remove_if(&key, |slot| matches!(slot, Slot::Response(entry) if entry.stored_at < time));
    }
}
