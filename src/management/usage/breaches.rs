//! Merges stored breach records into one entry per minute for each client, route and limit.

use std::cmp::Reverse;

use crate::ratelimit::{MINUTE, UnixMicros};
use crate::store::Breach;

/// The minute, key id, address, route and limit. It identifies an entry, and does not change when its count does.
type SortKey = (Reverse<i64>, Option<String>, Option<String>, String, String);

/// Returns the entries, newest minute first.
pub(super) fn merge_records(mut records: Vec<Breach>) -> Vec<Breach> {
    records.sort_by_cached_key(|record| (get_sort_key(record), record.time));
    // A write that is retried after a timeout can store a record twice. Its time has microsecond precision.
    records.dedup();
    records
        .iter_mut()
        .for_each(|record| record.time = (UnixMicros::EPOCH + get_minute(record) * MINUTE).to_timestamp());
    records.dedup_by(|record, entry| {
        let is_same_entry = get_sort_key(record) == get_sort_key(entry);
        if is_same_entry {
            entry.count += record.count;
        }
        is_same_entry
    });
    records
}

fn get_minute(breach: &Breach) -> i64 {
    UnixMicros::from(breach.time).since_epoch().div_euclid(MINUTE)
}

pub(super) fn get_sort_key(breach: &Breach) -> SortKey {
    let Breach { key, address, route, limit, .. } = breach.clone();
    (Reverse(get_minute(breach)), key, address, route, limit)
}
