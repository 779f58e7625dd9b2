//! Documents, usage and breaches in SQLite.

use std::ops::Range;

use async_trait::async_trait;
use rusqlite::types::Value;
use rusqlite::{Connection, OptionalExtension, Row, params};

use super::SqliteStore;
use crate::config::Retention;
use crate::ratelimit::{Micros, UnixMicros};
use crate::store::record_store::{MAX_BREACHES, get_first_retained_hour};
use crate::store::{
    AlertDedupResult, Breach, Collection, Counts, Document, Expect, Granularity, Heartbeat, RecordStore, Result,
    UsageBatch, UsageQuery, UsageRow, VersionedDocument,
};

impl SqliteStore {
    /// Skips each id that is already stored, or with `Expect::Absent` inserts nothing and returns that id.
    async fn insert_keys(
        &self,
        documents: Vec<Document>,
        expect: Expect,
        on_progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Option<String>> {
        let (progress_sender, mut progress_receiver) = tokio::sync::mpsc::unbounded_channel();
        let transaction = self.database.write(move |connection| {
            if matches!(expect, Expect::Absent) {
                let mut select = connection.prepare("SELECT 1 FROM documents WHERE shelf = 'keys' AND id = ?")?;
                for document in &documents {
                    if select.exists([&document.id])? {
                        return Ok(Some(document.id.clone()));
                    }
                }
            }
            let mut revisions = reserve_revisions(connection, documents.len() as i64)?..;
            let mut insert = connection.prepare("INSERT OR IGNORE INTO documents VALUES (?, 'keys', ?, ?, NULL)")?;
            for chunk in documents.chunks(1000) {
                for (document, revision) in chunk.iter().zip(&mut revisions) {
                    insert.execute(params![revision, document.id, document.body])?;
                }
                let _ = progress_sender.send(chunk.len() as u64);
            }
            Ok(None)
        });
        let report_progress = async {
            while let Some(count) = progress_receiver.recv().await {
                on_progress(count);
            }
        };
        tokio::join!(transaction, report_progress).0
    }
}

#[async_trait]
impl RecordStore for SqliteStore {
    async fn send_heartbeat(&self, instance: &str, now: UnixMicros) -> Result<Heartbeat> {
        let read = |connection: &Connection| {
            Ok(connection.prepare_cached("SELECT value FROM revision")?.query_one([], |row| row.get(0))?)
        };
        Ok(Heartbeat {
            epoch: String::new(),
            revision: self.database.read(read).await?,
            instances: vec![(instance.into(), now)],
        })
    }

    async fn get(&self, collection: Collection, id: &str) -> Result<Option<VersionedDocument>> {
        let id = id.to_owned();
        self.database.read(move |connection| read_document(connection, collection, &id)).await
    }

    async fn put(&self, collection: Collection, document: Document, expect: Expect) -> Result<bool> {
        let put = self.database.write(move |connection| {
            let is_precondition_met = match (expect, read_document(connection, collection, &document.id)?) {
                (Expect::Anything, _) | (Expect::Absent, None) => true,
                (Expect::Revision(revision), Some(stored)) => stored.revision == revision,
                _ => false,
            };
            if is_precondition_met {
                let revision = reserve_revisions(connection, 1)?;
                let mut replace =
                    connection.prepare_cached("INSERT OR REPLACE INTO documents VALUES (?, ?, ?, ?, ?)")?;
                replace.execute(params![
                    revision,
                    collection.as_str(),
                    document.id,
                    document.body,
                    document.expires.map(UnixMicros::as_micros)
                ])?;
            }
            Ok(is_precondition_met)
        });
        put.await
    }

    async fn add_keys(&self, documents: Vec<Document>, on_progress: &(dyn Fn(u64) + Sync)) -> Result<()> {
        self.insert_keys(documents, Expect::Anything, on_progress).await.map(drop)
    }

    async fn create_keys(
        &self,
        documents: Vec<Document>,
        on_progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Option<String>> {
        self.insert_keys(documents, Expect::Absent, on_progress).await
    }

    async fn list_changes(
        &self,
        collection: Collection,
        after_revision: i64,
        limit: usize,
    ) -> Result<Vec<VersionedDocument>> {
        let read = self.database.read(move |connection| {
            let mut select = connection.prepare_cached(
                "SELECT revision, body FROM documents WHERE shelf = ? AND revision > ? ORDER BY revision LIMIT ?",
            )?;
            let rows =
                select.query_map(params![collection.as_str(), after_revision, limit as i64], parse_document_row)?;
            Ok(rows.collect::<rusqlite::Result<_>>()?)
        });
        read.await
    }

    async fn add_usage(&self, batch: &UsageBatch) -> Result<()> {
        let batch = batch.clone();
        let add = self.database.write(move |connection| {
            let mut upsert_writer = connection.prepare_cached(
                "INSERT INTO usage_writers VALUES (?1, ?2, ?3)
                 ON CONFLICT DO UPDATE SET number = ?2, hour = max(hour, ?3) WHERE number < ?2",
            )?;
            if upsert_writer.execute(params![batch.writer, batch.number, batch.hour])? == 0 {
                return Ok(());
            }
            let mut upsert_usage = connection.prepare_cached(
                "INSERT INTO usage VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)
                 ON CONFLICT DO UPDATE SET allowed = allowed + ?5, limited = limited + ?6, cost = cost + ?7",
            )?;
            let hour_start = UnixMicros::EPOCH + batch.hour * Granularity::Hour.get_duration();
            for granularity in Granularity::BOTH {
                let period = granularity.get_period_index(hour_start);
                for UsageRow { key, account, counts } in &batch.rows {
                    let [allowed, limited, cost] = [counts.allowed, counts.limited, counts.cost].map(u64::cast_signed);
                    upsert_usage.execute(params![
                        granularity.as_str(),
                        period,
                        &**key,
                        &**account,
                        allowed,
                        limited,
                        cost
                    ])?;
                }
            }
            Ok(())
        });
        add.await
    }

    async fn list_usage_periods(&self, granularity: Granularity, periods: Range<i64>) -> Result<Vec<i64>> {
        let read = self.database.read(move |connection| {
            let mut select =
                connection.prepare_cached("SELECT min(period) FROM usage WHERE grain = ? AND period >= ?")?;
            let (mut used_periods, mut next_period) = (Vec::new(), periods.start);
            while let Some(period) =
                select.query_one(params![granularity.as_str(), next_period], |row| row.get::<_, Option<i64>>(0))?
                && period < periods.end
            {
                used_periods.push(period);
                next_period = period + 1;
            }
            Ok(used_periods)
        });
        read.await
    }

    async fn list_usage_rows(&self, query: UsageQuery<'_>) -> Result<Vec<UsageRow>> {
        let UsageQuery { granularity, period, key, account, after, limit } = query;
        let after = after.max((key.unwrap_or_default(), ""));
        let (after, account) = ((after.0.to_owned(), after.1.to_owned()), account.map(str::to_owned));
        // SQLite sorts every text value before a blob, so an empty blob as the upper bound selects all keys.
        let last_key = key.map_or(Value::Blob(Vec::new()), |key| Value::Text(key.to_owned()));
        let limit = i64::try_from(limit).unwrap_or(i64::MAX);
        let read = self.database.read(move |connection| {
            // Separate statements, so that the one with an account can use the index `usage_by_account`.
            let account_condition = if account.is_some() { "account = ?6" } else { "?6 IS NULL" };
            let mut select = connection.prepare_cached(&format!(
                "SELECT key, account, allowed, limited, cost FROM usage
                 WHERE grain = ?1 AND period = ?2 AND key BETWEEN ?3 AND ?5 AND (key > ?3 OR account > ?4)
                   AND {account_condition}
                 ORDER BY key, account LIMIT ?7"
            ))?;
            let rows = select.query_map(
                params![granularity.as_str(), period, after.0, after.1, last_key, account, limit],
                parse_usage_row,
            )?;
            Ok(rows.collect::<rusqlite::Result<_>>()?)
        });
        read.await
    }

    async fn add_breaches(&self, breaches: &[Breach]) -> Result<()> {
        let bodies = breaches.iter().map(serde_json::to_string).collect::<serde_json::Result<Vec<_>>>()?;
        let add = self.database.write(move |connection| {
            let mut insert = connection.prepare_cached("INSERT INTO breaches (body) VALUES (?)")?;
            for body in bodies {
                insert.execute([body])?;
            }
            connection.execute(
                "DELETE FROM breaches WHERE number <= (SELECT max(number) FROM breaches) - ?",
                [MAX_BREACHES as i64],
            )?;
            Ok(())
        });
        add.await
    }

    async fn list_breaches(&self) -> Result<Vec<Breach>> {
        let read = self.database.read(|connection| {
            let mut select = connection.prepare_cached("SELECT body FROM breaches ORDER BY number DESC")?;
            let bodies = select.query_map([], |row| row.get::<_, String>(0))?;
            bodies.map(|body| Ok(serde_json::from_str(&body?)?)).collect()
        });
        read.await
    }

    async fn deduplicate_alert(
        &self,
        group_id: u64,
        count: u64,
        interval: Micros,
        now: UnixMicros,
    ) -> Result<AlertDedupResult> {
        Ok(self.alert_deduplicator.lock().deduplicate(group_id, count, interval, now))
    }

    async fn post_report(&self, _: &str, report: String) -> Result<()> {
        *self.report.lock() = Some(report);
        Ok(())
    }

    async fn list_reports(&self) -> Result<Vec<String>> {
        Ok(self.report.lock().iter().cloned().collect())
    }

    async fn remove_expired(&self, now: UnixMicros, retention: Retention) -> Result<()> {
        self.alert_deduplicator.lock().remove_expired(now);
        let sweep = self.database.write(move |connection| {
            connection.execute("DELETE FROM documents WHERE expires <= ?", [now.as_micros()])?;
            connection.execute("DELETE FROM sheets WHERE ends <= ?", [now.as_micros()])?;
            connection
                .execute("DELETE FROM usage_writers WHERE hour < ?", [get_first_retained_hour(now, retention)])?;
            for granularity in Granularity::BOTH {
                let first_retained = granularity.get_first_retained_period(now, granularity.get_retention(retention));
                connection.execute(
                    "DELETE FROM usage WHERE grain = ? AND period < ?",
                    params![granularity.as_str(), first_retained],
                )?;
            }
            Ok(())
        });
        sweep.await
    }
}

fn parse_document_row(row: &Row<'_>) -> rusqlite::Result<VersionedDocument> {
    Ok(VersionedDocument { revision: row.get(0)?, body: row.get(1)? })
}

fn parse_usage_row(row: &Row<'_>) -> rusqlite::Result<UsageRow> {
    let get_count = |column| row.get::<_, i64>(column).map(i64::cast_unsigned);
    let counts = Counts { allowed: get_count(2)?, limited: get_count(3)?, cost: get_count(4)? };
    Ok(UsageRow { key: row.get(0)?, account: row.get(1)?, counts })
}

fn read_document(connection: &Connection, collection: Collection, id: &str) -> Result<Option<VersionedDocument>> {
    let mut select = connection.prepare_cached("SELECT revision, body FROM documents WHERE shelf = ? AND id = ?")?;
    Ok(select.query_row([collection.as_str(), id], parse_document_row).optional()?)
}

/// Reserves `count` consecutive revisions and returns the first.
fn reserve_revisions(connection: &Connection, count: i64) -> Result<i64> {
    let mut update = connection.prepare_cached("UPDATE revision SET value = value + ?1 RETURNING value - ?1 + 1")?;
    Ok(update.query_one([count], |row| row.get(0))?)
}
