//! Reads and writes the documents of a collection.

use super::key_import::drain_inbox;
use super::script::run_collection_procedure;
use crate::ratelimit::UnixMicros;
use crate::store::redis::store::{COMMAND_TIMEOUT, RedisStore};
use crate::store::{Collection, Document, Expect, Result, StoreError, VersionedDocument};

/// A page is read again if one of its documents expires between the two commands.
const MAX_READ_ATTEMPTS: usize = 5;

pub(super) async fn get_document(
    store: &RedisStore,
    collection: Collection,
    id: &str,
) -> Result<Option<VersionedDocument>> {
    let document: Option<(i64, String)> = run_collection_procedure(store, collection, ("get", id)).await?;
    Ok(document.map(|(revision, body)| VersionedDocument { revision, body }))
}

pub(super) async fn put_document(
    store: &RedisStore,
    collection: Collection,
    document: Document,
    expect: Expect,
) -> Result<bool> {
    let expected = match expect {
        Expect::Anything => "any".to_owned(),
        Expect::Absent => "absent".to_owned(),
        Expect::Revision(revision) => revision.to_string(),
    };
    let expires = document.expires.map(|timestamp| timestamp.as_micros().to_string()).unwrap_or_default();
    loop {
        match run_collection_procedure(store, collection, ("put", &document.id, &document.body, &expires, &expected))
            .await?
        {
            Some(is_stored) => return Ok(is_stored),
            None => drain_inbox(store, &|_| ()).await?,
        }
    }
}

pub(super) async fn list_changes(
    store: &RedisStore,
    collection: Collection,
    after_revision: i64,
    limit: usize,
) -> Result<Vec<VersionedDocument>> {
    if collection == Collection::Keys && after_revision == 0 {
        drain_inbox(store, &|_| ()).await?;
    }
    // Uses two plain commands, since Redis takes three times as long to return a page from a script. A document
    // that is written between them is returned early, and again under its new revision.
    let (documents_key, revisions_key) =
        (store.build_key(collection.as_str()), store.build_key(&format!("{}:revisions", collection.as_str())));
    let mut range = redis::cmd("ZRANGEBYSCORE");
    range
        .arg(&revisions_key)
        .arg(format!("({after_revision}"))
        .arg("+inf")
        .arg("WITHSCORES")
        .arg("LIMIT")
        .arg(0)
        .arg(limit);
    for _ in 0..MAX_READ_ATTEMPTS {
        let index_entries: Vec<(String, i64)> = store.client.call(&range, &revisions_key, COMMAND_TIMEOUT).await?;
        if index_entries.is_empty() {
            return Ok(Vec::new());
        }
        let ids: Vec<_> = index_entries.iter().map(|(id, _)| id).collect();
        let bodies: Vec<Option<String>> = store
            .client
            .call(redis::cmd("HMGET").arg(&documents_key).arg(ids), &documents_key, COMMAND_TIMEOUT)
            .await?;
        let page = index_entries
            .iter()
            .zip(bodies)
            .map(|(&(_, revision), body)| Some(VersionedDocument { revision, body: body? }));
        if let Some(page) = page.collect() {
            return Ok(page);
        }
    }
    Err(StoreError::Unavailable(format!(
        "the revision index of {} in Redis lists documents that do not exist",
        collection.as_str()
    )))
}

pub(super) async fn remove_expired_documents(store: &RedisStore, now: UnixMicros) -> Result<()> {
    for collection in Collection::ALL {
        while run_collection_procedure::<usize>(store, collection, ("remove_expired", now.as_micros())).await? > 0 {}
    }
    Ok(())
}
