//! Implements [`RecordStore`] for Redis, with one module for each kind of record. `procedures.lua` documents the keys.

mod alerts;
mod breaches;
mod documents;
mod instances;
mod key_import;
mod script;
mod usage;

use std::ops::Range;

use async_trait::async_trait;

use crate::config::Retention;
use crate::ratelimit::{Micros, UnixMicros};
use crate::store::redis::store::RedisStore;
use crate::store::{
    AlertDedupResult, Breach, Collection, Document, Expect, Granularity, Heartbeat, RecordStore, Result, UsageBatch,
    UsageQuery, UsageRow, VersionedDocument,
};

#[async_trait]
impl RecordStore for RedisStore {
    async fn send_heartbeat(&self, instance: &str, now: UnixMicros) -> Result<Heartbeat> {
        instances::send_heartbeat(self, instance, now).await
    }

    async fn get(&self, collection: Collection, id: &str) -> Result<Option<VersionedDocument>> {
        documents::get_document(self, collection, id).await
    }

    async fn put(&self, collection: Collection, document: Document, expect: Expect) -> Result<bool> {
        documents::put_document(self, collection, document, expect).await
    }

    async fn add_keys(&self, documents: Vec<Document>, on_progress: &(dyn Fn(u64) + Sync)) -> Result<()> {
        key_import::add_keys(self, documents, on_progress).await
    }

    async fn create_keys(
        &self,
        documents: Vec<Document>,
        on_progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Option<String>> {
        key_import::create_keys(self, documents, on_progress).await
    }

    async fn list_changes(
        &self,
        collection: Collection,
        after_revision: i64,
        limit: usize,
    ) -> Result<Vec<VersionedDocument>> {
        documents::list_changes(self, collection, after_revision, limit).await
    }

    async fn add_usage(&self, batch: &UsageBatch) -> Result<()> {
        usage::add_usage(self, batch).await
    }

    async fn list_usage_periods(&self, granularity: Granularity, periods: Range<i64>) -> Result<Vec<i64>> {
        usage::list_usage_periods(self, granularity, periods).await
    }

    async fn list_usage_rows(&self, query: UsageQuery<'_>) -> Result<Vec<UsageRow>> {
        usage::list_usage_rows(self, query).await
    }

    async fn add_breaches(&self, breaches: &[Breach]) -> Result<()> {
        breaches::add_breaches(self, breaches).await
    }

    async fn list_breaches(&self) -> Result<Vec<Breach>> {
        breaches::list_breaches(self).await
    }

    async fn deduplicate_alert(
        &self,
        group_id: u64,
        count: u64,
        interval: Micros,
        now: UnixMicros,
    ) -> Result<AlertDedupResult> {
        alerts::deduplicate_alert(self, group_id, count, interval, now).await
    }

    async fn post_report(&self, instance: &str, report: String) -> Result<()> {
        instances::post_report(self, instance, report).await
    }

    async fn list_reports(&self) -> Result<Vec<String>> {
        instances::list_reports(self).await
    }

    async fn remove_expired(&self, now: UnixMicros, retention: Retention) -> Result<()> {
        documents::remove_expired_documents(self, now).await?;
        usage::remove_expired_usage(self, now, retention).await
    }
}
