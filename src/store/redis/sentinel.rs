//! Discovers the current master through Redis Sentinel.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};

use super::client::RedisClient;
use super::slot_map::{Node, SlotMap};
use crate::store::{Result, StoreError};

/// How long to wait for the remaining Sentinels once one has reported an epoch that is not outdated.
const SENTINEL_GRACE_PERIOD: Duration = Duration::from_millis(30);

/// Switches to the master that is reported with the highest configuration epoch, since a partitioned Sentinel still
/// reports the former master. Returns true if the master has changed.
pub(super) async fn refresh_master(
    client: &RedisClient,
    master_name: &str,
    current_epoch: &AtomicU64,
    timeout: Duration,
) -> Result<bool> {
    let mut queries: FuturesUnordered<_> =
        client.get_topology().list_seeds().map(|seed| query_sentinel(client, seed, master_name, timeout)).collect();
    let (mut newest_report, mut last_error) =
        (None::<(u64, Node)>, StoreError::Unavailable("the command timed out".into()));
    let mut deadline = Instant::now() + timeout;
    while let Ok(Some(result)) = timeout_at(deadline, queries.next()).await {
        match result {
            Ok((epoch, master)) => {
                if epoch >= current_epoch.load(Ordering::Relaxed) {
                    deadline = deadline.min(Instant::now() + SENTINEL_GRACE_PERIOD);
                }
                newest_report =
                    newest_report.filter(|newest_report| newest_report.0 >= epoch).or(Some((epoch, master)));
            }
            Err(error) => last_error = error,
        }
    }
    let current_map = client.get_topology().slot_map.load_full();
    let Some((epoch, master)) = newest_report else {
        let error = StoreError::Unavailable(format!("no Sentinel names a master called {master_name:?}: {last_error}"));
        // A known master remains usable while the Sentinels are unavailable.
        return if current_map.ranges.is_empty() { Err(error) } else { Ok(false) };
    };
    current_epoch.store(epoch, Ordering::Relaxed);
    let has_changed = current_map.get_master(0).is_some_and(|current_master| *current_master != master);
    client.get_topology().slot_map.store(Arc::new(SlotMap::from_single_master(master)));
    Ok(has_changed)
}

/// Returns the configuration epoch and the master that `sentinel` reports. The address is from
/// `GET-MASTER-ADDR-BY-NAME`, which reflects a promotion sooner than `SENTINEL MASTER` does.
async fn query_sentinel(
    client: &RedisClient,
    sentinel: Node,
    master_name: &str,
    timeout: Duration,
) -> Result<(u64, Node)> {
    let mut pipeline = redis::pipe();
    pipeline
        .cmd("SENTINEL")
        .arg("MASTER")
        .arg(master_name)
        .cmd("SENTINEL")
        .arg("GET-MASTER-ADDR-BY-NAME")
        .arg(master_name);
    let (state, (host, port)): (HashMap<String, String>, (String, u16)) =
        client.query_node(&sentinel, &pipeline, timeout).await?;
    let epoch = state.get("config-epoch").and_then(|epoch| epoch.parse().ok()).unwrap_or(0);
    Ok((epoch, client.get_topology().resolve_node(&sentinel, &host, port)))
}
