//! The storage interface for everything except counters and jobs: documents, heartbeats, usage, breaches and alerts.

use std::ops::Range;

use ahash::AHashMap;
use async_trait::async_trait;

use super::{Breach, Granularity, Result, UsageRow};
use crate::config::Retention;
use crate::ratelimit::{Micros, UnixMicros};

/// The maximum number of stored breaches. The oldest are deleted first.
pub(super) const MAX_BREACHES: usize = 10_000;

/// A collection of JSON documents that every instance replicates in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collection {
    Keys,
    Bans,
    /// Short-lived notices between instances.
    Signals,
}

impl Collection {
    pub const ALL: [Self; 3] = [Self::Keys, Self::Bans, Self::Signals];

    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Keys => "keys",
            Self::Bans => "bans",
            Self::Signals => "signals",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Document {
    pub id: String,
    pub body: String,
    /// When the store may delete the document. Replicas are not notified of the deletion.
    pub expires: Option<UnixMicros>,
}

/// A document's body, and the store's revision when it was last written.
#[derive(Clone, Debug, PartialEq)]
pub struct VersionedDocument {
    pub revision: i64,
    pub body: String,
}

/// The precondition of [`RecordStore::put`] on the stored document with the same id.
#[derive(Clone, Copy, Debug)]
pub enum Expect {
    Anything,
    Absent,
    Revision(i64),
}

/// The store's response to a heartbeat.
#[derive(Debug, Default)]
pub struct Heartbeat {
    /// A random id of the store's contents. It changes when the store has lost all data.
    pub epoch: String,
    /// Increases with every document that is written.
    pub revision: i64,
    /// Each instance's id and the time of its last heartbeat, which is `UnixMicros::EPOCH` if it has shut down.
    pub instances: Vec<(String, UnixMicros)>,
}

/// Usage within one hour from one writer. Adding it is idempotent: a writer's batch numbers increase, and the store
/// ignores a batch whose `number` does not exceed the last one that it added.
#[derive(Clone, Debug)]
pub struct UsageBatch {
    pub writer: String,
    pub number: i64,
    pub hour: i64,
    /// Each pair of key and account appears at most once.
    pub rows: Vec<UsageRow>,
}

/// Selects one page of the usage rows of one period.
#[derive(Clone, Copy, Debug)]
pub struct UsageQuery<'a> {
    pub granularity: Granularity,
    /// The index of the period, from [`Granularity::get_period_index`].
    pub period: i64,
    /// Selects only the rows of this key id.
    pub key: Option<&'a str>,
    /// Selects only the rows of this account.
    pub account: Option<&'a str>,
    /// The key id and account of the last row of the previous page. Both are empty for the first page.
    pub after: (&'a str, &'a str),
    pub limit: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AlertDedupResult {
    /// The number of events that this instance must now report. If it is zero, no alert is sent.
    pub count: u64,
    /// The earliest time of the next alert of the same group.
    pub next: UnixMicros,
}

#[async_trait]
pub trait RecordStore: Send + Sync {
    /// Records that `instance` is running or, if `now` is `UnixMicros::EPOCH`, that it has shut down.
    async fn send_heartbeat(&self, instance: &str, now: UnixMicros) -> Result<Heartbeat>;

    async fn get(&self, collection: Collection, id: &str) -> Result<Option<VersionedDocument>>;
    /// Writes `document` with a new revision. Returns false, and writes nothing, if `expect` does not hold.
    async fn put(&self, collection: Collection, document: Document, expect: Expect) -> Result<bool>;
    /// Adds the API keys in `documents` atomically, skipping each id that is already stored. `on_progress` receives the
    /// number of keys written since its last call.
    async fn add_keys(&self, documents: Vec<Document>, on_progress: &(dyn Fn(u64) + Sync)) -> Result<()>;
    /// Adds all of these keys atomically. If one of the ids is already stored, adds none and returns that id.
    /// `on_progress` receives the number of keys written since its last call.
    async fn create_keys(&self, documents: Vec<Document>, on_progress: &(dyn Fn(u64) + Sync))
    -> Result<Option<String>>;
    /// Returns the first `limit` documents that were written after `after_revision`, in order of revision.
    async fn list_changes(
        &self,
        collection: Collection,
        after_revision: i64,
        limit: usize,
    ) -> Result<Vec<VersionedDocument>>;

    async fn add_usage(&self, batch: &UsageBatch) -> Result<()>;
    /// Returns the indexes in `periods` that have usage, in ascending order.
    async fn list_usage_periods(&self, granularity: Granularity, periods: Range<i64>) -> Result<Vec<i64>>;
    /// Returns the rows that match `query`, ordered by key and then by account.
    async fn list_usage_rows(&self, query: UsageQuery<'_>) -> Result<Vec<UsageRow>>;

    async fn add_breaches(&self, breaches: &[Breach]) -> Result<()>;
    /// Returns the stored breaches, newest first.
    async fn list_breaches(&self) -> Result<Vec<Breach>>;

    /// Adds `count` events to the alert group `group_id`. At most once per `interval`, one instance receives the
    /// accumulated count to report.
    async fn deduplicate_alert(
        &self,
        group_id: u64,
        count: u64,
        interval: Micros,
        now: UnixMicros,
    ) -> Result<AlertDedupResult>;

    /// Replaces the traffic report of `instance`, which the dashboard displays.
    async fn post_report(&self, instance: &str, report: String) -> Result<()>;
    async fn list_reports(&self) -> Result<Vec<String>>;

    /// Removes expired documents, and the usage periods and batch numbers that are older than `retention`.
    async fn remove_expired(&self, now: UnixMicros, retention: Retention) -> Result<()>;
}

/// Returns the first hour for which `retention` includes any usage.
///
/// A writer's batch number is stored until its latest hour is older than this, so that a batch which is
/// replayed after any delay is either recognized or outside every report.
pub(super) fn get_first_retained_hour(now: UnixMicros, retention: Retention) -> i64 {
    let [hourly_start, daily_start] = Granularity::BOTH.map(|granularity| {
        UnixMicros::EPOCH
            + granularity.get_first_retained_period(now, granularity.get_retention(retention))
                * granularity.get_duration()
    });
    Granularity::Hour.get_period_index(hourly_start.min(daily_start))
}

/// The in-memory implementation of [`RecordStore::deduplicate_alert`], for a single instance.
#[derive(Debug, Default)]
pub struct AlertDeduplicator(AHashMap<u64, AlertDedupResult>);

impl AlertDeduplicator {
    pub fn deduplicate(&mut self, group_id: u64, count: u64, interval: Micros, now: UnixMicros) -> AlertDedupResult {
        let pending = self.0.entry(group_id).or_insert(AlertDedupResult { count: 0, next: UnixMicros::EPOCH });
        pending.count += count;
        if now < pending.next || pending.count == 0 {
            return AlertDedupResult { count: 0, next: pending.next };
        }
        pending.next = now + interval;
        AlertDedupResult { count: std::mem::take(&mut pending.count), next: pending.next }
    }

    pub fn remove_expired(&mut self, now: UnixMicros) {
        self.0.retain(|_, pending| pending.count > 0 || pending.next > now);
    }
}
