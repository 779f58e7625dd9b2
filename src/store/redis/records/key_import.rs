//! Adds any number of API keys atomically: they are staged in a list, committed by a rename, and then drained.

use ahash::AHashSet;

use super::script::{CHUNK_SIZE, EXTRA_KEY_INDEX, SCRIPT, build_collection_keys, run_collection_procedure};
use crate::store::redis::store::{COMMAND_TIMEOUT, RedisStore};
use crate::store::{Collection, Document, Result};

pub(super) async fn add_keys(
    store: &RedisStore,
    documents: Vec<Document>,
    on_progress: &(dyn Fn(u64) + Sync),
) -> Result<()> {
    if documents.is_empty() {
        return Ok(());
    }
    let keys = build_staging_keys(store);
    for chunk in documents.chunks(CHUNK_SIZE) {
        let items: Vec<_> = chunk.iter().map(|document| (&document.id, &document.body)).collect();
        store.client.eval::<()>(&SCRIPT, &keys, ("stage", items), COMMAND_TIMEOUT).await?;
    }
    while !store.client.eval::<bool>(&SCRIPT, &keys, ("commit", 2 * documents.len()), COMMAND_TIMEOUT).await? {
        drain_inbox(store, &|_| ()).await?;
    }
    drain_inbox(store, on_progress).await
}

pub(super) async fn create_keys(
    store: &RedisStore,
    documents: Vec<Document>,
    on_progress: &(dyn Fn(u64) + Sync),
) -> Result<Option<String>> {
    if documents.is_empty() {
        return Ok(None);
    }
    let keys = build_staging_keys(store);
    let existing_id = commit_new_keys(store, &keys, &documents).await?;
    match existing_id {
        Some(_) => {
            store
                .client
                .call(redis::cmd("UNLINK").arg(&keys[EXTRA_KEY_INDEX]), &keys[EXTRA_KEY_INDEX], COMMAND_TIMEOUT)
                .await?
        }
        None => drain_inbox(store, on_progress).await?,
    }
    Ok(existing_id)
}

/// Moves the keys of a committed import, if there is one, from the inbox into the collection.
pub(super) async fn drain_inbox(store: &RedisStore, on_progress: &(dyn Fn(u64) + Sync)) -> Result<()> {
    loop {
        match run_collection_procedure(store, Collection::Keys, "drain_inbox").await? {
            0 => return Ok(()),
            count => on_progress(count),
        }
    }
}

/// Returns the keys of the import procedures, of which the last is a new staging list.
fn build_staging_keys(store: &RedisStore) -> Vec<String> {
    build_collection_keys(store, Collection::Keys, &format!("keys:staged:{:016x}", rand::random::<u64>()))
}

/// Stages and commits `documents`, unless one of their ids is stored before the commit. Returns that id.
///
/// Staging checks the ids that exist at that time, and the commit checks those written since staging began.
async fn commit_new_keys(store: &RedisStore, keys: &[String], documents: &[Document]) -> Result<Option<String>> {
    let revision: Option<i64> =
        store.client.call(redis::cmd("HGET").arg(&keys[0]).arg("revision"), &keys[0], COMMAND_TIMEOUT).await?;
    let mut checked_revision = revision.unwrap_or(0);
    for chunk in documents.chunks(CHUNK_SIZE) {
        let items: Vec<_> = chunk.iter().map(|document| (&document.id, &document.body)).collect();
        if let existing_id @ Some(_) = store.client.eval(&SCRIPT, keys, ("stage_new", items), COMMAND_TIMEOUT).await? {
            return Ok(existing_id);
        }
    }
    let ids: AHashSet<_> = documents.iter().map(|document| &document.id).collect();
    loop {
        let arguments = ("commit_if_unchanged", 2 * documents.len(), checked_revision);
        let (is_committed, changes): (bool, Vec<(String, i64)>) =
            store.client.eval(&SCRIPT, keys, arguments, COMMAND_TIMEOUT).await?;
        if is_committed {
            return Ok(None);
        }
        if let Some((existing_id, _)) = changes.iter().find(|(id, _)| ids.contains(id)) {
            return Ok(Some(existing_id.clone()));
        }
        match changes.last() {
            Some(&(_, revision)) => checked_revision = revision,
            // Another import occupies the inbox.
            None => drain_inbox(store, &|_| ()).await?,
        }
    }
}
