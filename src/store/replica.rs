//! Replicates a collection in memory, and restores the records that the store has lost.

use ahash::AHashMap;
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Collection, Document, Expect, RecordStore, Result, VersionedDocument};
use crate::ratelimit::UnixMicros;

const PAGE_SIZE: usize = 2000;

/// A value that is stored as a document.
pub trait Record: Serialize + DeserializeOwned + Send + Sync {
    const COLLECTION: Collection;

    fn get_id(&self) -> String;
    /// Returns the time that resolves conflicts between versions of a record: the last write wins.
    fn get_updated_at(&self) -> Timestamp;
    fn to_document(&self) -> Document;
}

impl Document {
    pub fn from_record(record: &impl Record, expires: Option<UnixMicros>) -> Self {
        Self {
            id: record.get_id(),
            body: serde_json::to_string(record).expect("every map key in a record is a string"),
            expires,
        }
    }
}

/// The in-memory replica of a collection.
pub trait Replica: Send + Sync {
    type Record: Record;

    /// Stores each of `records` unless the replica has a newer version of it.
    fn merge_records(&self, records: Vec<Self::Record>);
    fn list_records(&self) -> Vec<Self::Record>;

    /// Returns a number that increases whenever [`Self::merge_records`] receives a record.
    fn get_version(&self) -> u64;
}

/// Passes the records written after `last_revision` to `on_page`, each with its revision, and advances `last_revision`.
pub async fn read_changes<R: Record>(
    store: &dyn RecordStore,
    last_revision: &mut i64,
    mut on_page: impl FnMut(Vec<(i64, R)>),
) -> Result<()> {
    loop {
        let page = store.list_changes(R::COLLECTION, *last_revision, PAGE_SIZE).await?;
        // One corrupt record must not block every later change, such as a revocation.
        let parse_document = |document: &VersionedDocument| match serde_json::from_str(&document.body) {
            Ok(record) => Some((document.revision, record)),
            Err(error) => {
                tracing::error!(shelf = R::COLLECTION.as_str(), %error, "a stored record is corrupt and was skipped");
                None
            }
        };
        on_page(page.iter().filter_map(parse_document).collect());
        *last_revision = page.last().map_or(*last_revision, |last| last.revision);
        if page.len() < PAGE_SIZE {
            return Ok(());
        }
    }
}

/// Merges the records written after `last_revision` into `replica`, and advances `last_revision`.
pub async fn catch_up<R: Replica>(store: &dyn RecordStore, replica: &R, last_revision: &mut i64) -> Result<()> {
    read_changes(store, last_revision, |page| {
        replica.merge_records(page.into_iter().map(|(_, record)| record).collect())
    })
    .await
}

/// Merges the whole collection into `replica`, and writes back each record that is missing or older in the store.
/// Returns the last revision read and the number of records written back.
pub async fn reconcile<R: Replica>(store: &dyn RecordStore, replica: &R) -> Result<(i64, usize)> {
    let (mut last_revision, mut stored_versions, mut restored_count) = (0, AHashMap::new(), 0);
    // Another instance may concurrently write back an older version, which the second iteration replaces.
    for _ in 0..2 {
        let read = read_changes::<R::Record>(store, &mut last_revision, |page| {
            stored_versions
                .extend(page.iter().map(|(revision, record)| (record.get_id(), (*revision, record.get_updated_at()))));
            replica.merge_records(page.into_iter().map(|(_, record)| record).collect());
        });
        read.await?;
        let (mut missing_keys, mut outdated_count) = (Vec::new(), 0);
        for record in replica.list_records() {
            let expect = match stored_versions.get(&record.get_id()) {
                Some(&(_, updated_at)) if updated_at >= record.get_updated_at() => continue,
                Some(&(revision, _)) => Expect::Revision(revision),
                None => Expect::Absent,
            };
            if matches!(expect, Expect::Absent) && R::Record::COLLECTION == Collection::Keys {
                missing_keys.push(record.to_document());
            } else {
                store.put(R::Record::COLLECTION, record.to_document(), expect).await?;
            }
            outdated_count += 1;
        }
        if outdated_count == 0 {
            break;
        }
        store.add_keys(missing_keys, &|_| ()).await?;
        restored_count = restored_count.max(outdated_count);
    }
    Ok((last_revision, restored_count))
}
