//! Each instance's heartbeat and traffic report.

use std::sync::atomic::Ordering;

use super::script::{EXTRA_KEY_INDEX, SCRIPT, build_collection_keys};
use crate::ratelimit::{MINUTE, SECOND, UnixMicros};
use crate::store::redis::store::{COMMAND_TIMEOUT, RedisStore};
use crate::store::{Collection, FORMAT, Heartbeat, Result};

pub(super) async fn send_heartbeat(store: &RedisStore, instance: &str, now: UnixMicros) -> Result<Heartbeat> {
    let is_initialization_due =
        (store.clock.now() - UnixMicros::from_micros(store.initialized_at.load(Ordering::Relaxed))).abs() >= SECOND;
    let is_shutting_down = now == UnixMicros::EPOCH;
    if is_initialization_due && !is_shutting_down {
        store.initialize_connection().await?;
    }
    // The clock is read again, since the initialization may have corrected it. An instance that shuts down stores a
    // negated timestamp, so that the others can distinguish it from one that has become unreachable.
    let signed_timestamp =
        if is_shutting_down { -store.clock.now().as_micros() } else { store.clock.now().as_micros() };
    let arguments = ("send_heartbeat", instance, signed_timestamp, format!("{:016x}", rand::random::<u64>()), FORMAT);
    let keys = build_collection_keys(store, Collection::Keys, "instances");
    let (epoch, revision, instances): (_, _, Vec<(String, i64)>) =
        store.client.eval(&SCRIPT, &keys, arguments, store.get_probe_timeout()).await?;
    let (instances, expired_instances): (Vec<_>, Vec<_>) =
        instances.into_iter().partition(|(_, timestamp)| signed_timestamp.abs() - timestamp.abs() < MINUTE.as_micros());
    if !expired_instances.is_empty() {
        let names: Vec<_> = expired_instances.into_iter().map(|(name, _)| name).collect();
        store
            .client
            .call::<()>(
                redis::cmd("HDEL").arg(&keys[EXTRA_KEY_INDEX]).arg(names),
                &keys[EXTRA_KEY_INDEX],
                COMMAND_TIMEOUT,
            )
            .await?;
    }
    Ok(Heartbeat {
        epoch,
        revision,
        instances: instances
            .into_iter()
            .map(|(name, timestamp)| (name, UnixMicros::from_micros(timestamp.max(0))))
            .collect(),
    })
}

pub(super) async fn post_report(store: &RedisStore, instance: &str, report: String) -> Result<()> {
    let (keys, now) = ([store.build_key("reports"), store.build_key("reports:posted")], store.clock.now());
    store
        .client
        .eval(
            &SCRIPT,
            &keys,
            ("post_report", instance, report, now.as_micros(), (now - 15 * MINUTE).as_micros()),
            COMMAND_TIMEOUT,
        )
        .await
}

pub(super) async fn list_reports(store: &RedisStore) -> Result<Vec<String>> {
    let reports_key = store.build_key("reports");
    store.client.call(redis::cmd("HVALS").arg(&reports_key), &reports_key, COMMAND_TIMEOUT).await
}
