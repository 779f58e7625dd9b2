//! Sums rejections by `BreachKey` and clock minute, so that one client cannot displace other clients' records.

use std::sync::Arc;

use ahash::AHashMap;

use super::buffer::BreachKey;
use super::{ClientIdentity, ThreadUsageBuffer};
use crate::config::Topic;
use crate::ratelimit::{MINUTE, UnixMicros};
use crate::store::{Breach, RecordStore};
use crate::telemetry::{Event, events};

/// Bounds `pending`, which then drops new addresses, and `unsent`, which grows while the store is unavailable.
const MAX_ENTRY_COUNT: usize = 10_000;

#[derive(Default)]
pub struct BreachLog {
    pending: AHashMap<BreachKey, PendingCount>,
    unsent: Vec<Breach>,
}

/// The rejections with one `BreachKey` that are in no record yet.
struct PendingCount {
    /// The clock minute that all of them belong to, counted from the epoch.
    minute: i64,
    count: u64,
    first_rejected_at: UnixMicros,
}

impl BreachLog {
    /// Creates a record for a new `BreachKey` immediately, and for its later rejections at the end of each minute.
    /// With `is_final`, also creates the records of the current minute.
    pub fn collect(&mut self, buffers: &[Arc<ThreadUsageBuffer>], now: UnixMicros, is_final: bool) {
        let minute = now.since_epoch().div_euclid(MINUTE);
        self.pending.retain(|breach_key, pending| {
            std::mem::replace(&mut pending.minute, minute) == minute
                || pending.move_to_record(breach_key, &mut self.unsent)
        });
        for (breach_key, count) in buffers.iter().flat_map(|buffer| buffer.take_breaches()) {
            events::emit(Event { count, ..build_event(&breach_key) });
            if let Some(pending) = self.pending.get_mut(&breach_key) {
                if pending.count == 0 {
                    pending.first_rejected_at = now;
                }
                pending.count += count;
            } else if matches!(breach_key.0, ClientIdentity::Key(_)) || self.pending.len() < MAX_ENTRY_COUNT {
                let mut pending = PendingCount { minute, count, first_rejected_at: now };
                pending.move_to_record(&breach_key, &mut self.unsent);
                self.pending.insert(breach_key, pending);
            }
        }
        if is_final {
            for (breach_key, mut pending) in self.pending.drain() {
                pending.move_to_record(&breach_key, &mut self.unsent);
            }
        }
    }

    pub async fn flush(&mut self, store: &dyn RecordStore) {
        if !self.unsent.is_empty() && store.add_breaches(&self.unsent).await.is_ok() {
            self.unsent.clear();
        }
    }
}

impl PendingCount {
    /// Appends the count to `records` and resets it. Returns whether it was above zero.
    fn move_to_record(&mut self, (client, route, limit): &BreachKey, records: &mut Vec<Breach>) -> bool {
        let count = std::mem::take(&mut self.count);
        if count > 0 && records.len() < MAX_ENTRY_COUNT {
            let (key, address) = match client {
                ClientIdentity::Key(id) => (Some(id.to_string()), None),
                ClientIdentity::Address(address) => (None, Some(address.to_string())),
            };
            let (time, route, limit) = (self.first_rejected_at.to_timestamp(), route.to_string(), limit.to_string());
            records.push(Breach { time, key, address, route, limit, count });
        }
        count > 0
    }
}

/// All addresses that exceed one limit form one alert group, so that each does not trigger a separate alert.
fn build_event((client, route, limit): &BreachKey) -> Event {
    match client {
        ClientIdentity::Key(id) => Event::new(
            Topic::Breach,
            format!("key {id}"),
            format!("The key {id} exceeded the limit {limit} on {route}."),
        )
        .with_key(Some(id)),
        ClientIdentity::Address(address) => Event::new(
            Topic::Breach,
            format!("addresses {limit}"),
            format!("The address {address} exceeded the limit {limit} on {route}."),
        ),
    }
}
