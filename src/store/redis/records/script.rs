//! Calls the procedures of `procedures.lua`.

use std::sync::LazyLock;

use redis::{FromRedisValue, ToRedisArgs};

use crate::store::redis::client::Script;
use crate::store::redis::store::{COMMAND_TIMEOUT, RedisStore};
use crate::store::{Collection, Result};

pub(super) static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("procedures.lua")));

/// The number of items in one command or script call. Redis runs one at a time, so a long call delays counter updates.
pub(super) const CHUNK_SIZE: usize = 1000;
/// The index of `extra_key_name` in the result of [`build_collection_keys`].
pub(super) const EXTRA_KEY_INDEX: usize = 5;

/// Returns the `KEYS` of the collection procedures, followed by `extra_key_name` unless that is empty.
pub(super) fn build_collection_keys(store: &RedisStore, collection: Collection, extra_key_name: &str) -> Vec<String> {
    let collection_names =
        ["", ":revisions", ":expiries", ":inbox"].map(|suffix| format!("{}{suffix}", collection.as_str()));
    let names = ["meta"].into_iter().chain(collection_names.iter().map(String::as_str)).chain([extra_key_name]);
    names.filter(|name| !name.is_empty()).map(|name| store.build_key(name)).collect()
}

pub(super) async fn run_collection_procedure<T: FromRedisValue>(
    store: &RedisStore,
    collection: Collection,
    arguments: impl ToRedisArgs + Sync,
) -> Result<T> {
    store.client.eval(&SCRIPT, &build_collection_keys(store, collection, ""), arguments, COMMAND_TIMEOUT).await
}
