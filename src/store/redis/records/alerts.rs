//! Deduplicates alerts across instances.

use super::script::SCRIPT;
use crate::ratelimit::{Micros, UnixMicros};
use crate::store::redis::store::RedisStore;
use crate::store::{AlertDedupResult, Result};

pub(super) async fn deduplicate_alert(
    store: &RedisStore,
    group_id: u64,
    count: u64,
    interval: Micros,
    now: UnixMicros,
) -> Result<AlertDedupResult> {
    let keys = [store.build_key(&format!("alert:{group_id:016x}"))];
    let (count, next) = store
        .client
        .eval(
            &SCRIPT,
            &keys,
            ("deduplicate_alert", count, interval.as_micros(), now.as_micros()),
            store.get_probe_timeout(),
        )
        .await?;
    Ok(AlertDedupResult { count, next: UnixMicros::from_micros(next) })
}
