//! Breaches, in one list of bounded length.

use super::script::{CHUNK_SIZE, SCRIPT};
use crate::store::record_store::MAX_BREACHES;
use crate::store::redis::store::{COMMAND_TIMEOUT, RedisStore};
use crate::store::{Breach, Result};

pub(super) async fn add_breaches(store: &RedisStore, breaches: &[Breach]) -> Result<()> {
    for chunk in breaches.chunks(CHUNK_SIZE) {
        let bodies = chunk.iter().map(serde_json::to_string).collect::<serde_json::Result<Vec<_>>>()?;
        store
            .client
            .eval::<()>(
                &SCRIPT,
                &[store.build_key("breaches")],
                ("add_breaches", MAX_BREACHES, bodies),
                COMMAND_TIMEOUT,
            )
            .await?;
    }
    Ok(())
}

pub(super) async fn list_breaches(store: &RedisStore) -> Result<Vec<Breach>> {
    let list_key = store.build_key("breaches");
    let bodies: Vec<String> =
        store.client.call(redis::cmd("LRANGE").arg(&list_key).arg(0).arg(-1), &list_key, COMMAND_TIMEOUT).await?;
    bodies.iter().map(|body| Ok(serde_json::from_str(body)?)).collect()
}
