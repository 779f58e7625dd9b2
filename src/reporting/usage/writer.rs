//! Writes usage to the store exactly once, across store outages and restarts.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use ahash::AHashMap;
use serde::{Deserialize, Serialize};

use super::{ThreadUsageBuffer, TrafficAggregator};
use crate::ratelimit::{HOUR, Micros, SECOND, UnixMicros};
use crate::store::{self, Counts, RecordStore, StateDirectory, UsageBatch, UsageRow};

/// Keeps the usage script short, so that it does not delay counter updates.
const ROWS_PER_BATCH: usize = 250;
const SPOOL_FILE_NAME: &str = "usage.json";

/// A key id and its account.
type RowKey = (Arc<str>, Arc<str>);

pub struct UsageWriter {
    writer: String,
    last_batch_number: i64,
    /// Counts by hour that are in no batch yet.
    pending_counts: BTreeMap<i64, AHashMap<RowKey, Counts>>,
    /// The store may already have these, so they are sent unchanged and in order. It ignores a repeated number.
    sealed_batches: VecDeque<UsageBatch>,
    stored_batch_count: u64,
    spool_directory: Option<Arc<StateDirectory>>,
    spool_state: SpoolState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SpoolState {
    Absent,
    /// The file holds sealed batches, and `pending_counts` under the batch numbers that come next.
    Written,
    /// Those batch numbers now have other rows, so the file must be replaced before they are sent.
    Conflicting,
}

#[derive(Serialize, Deserialize)]
struct SpooledBatch {
    writer: String,
    number: i64,
    hour: i64,
    rows: Vec<(RowKey, Counts)>,
}

impl UsageWriter {
    /// Takes over the batches that a previous process left in `spool_directory`.
    pub fn new(writer: &str, spool_directory: Option<Arc<StateDirectory>>) -> Self {
        let sealed_batches = spool_directory.as_deref().map(read_spool).unwrap_or_default();
        Self {
            writer: writer.to_owned(),
            last_batch_number: 0,
            pending_counts: BTreeMap::new(),
            spool_state: if sealed_batches.is_empty() { SpoolState::Absent } else { SpoolState::Written },
            sealed_batches,
            stored_batch_count: 0,
            spool_directory,
        }
    }

    /// Takes the threads' counts, and returns the interval until the next call.
    /// The interval grows with the number of keys, so that each row covers more requests.
    pub fn collect(
        &mut self,
        buffers: &[Arc<ThreadUsageBuffer>],
        traffic: &mut TrafficAggregator,
        now: UnixMicros,
    ) -> Micros {
        let mut row_count = 0;
        for (hour, key, counts) in buffers.iter().flat_map(|buffer| buffer.take_usage()) {
            traffic.add_key(&key.record.id, counts, now);
            let row_key = (key.record.id.clone(), key.record.account.clone());
            *self.pending_counts.entry(hour).or_default().entry(row_key).or_default() += counts;
            row_count += 1;
        }
        (row_count * SECOND / 2000).clamp(SECOND, 10 * SECOND)
    }

    /// Dropping the future loses nothing.
    pub async fn flush(&mut self, store: &dyn RecordStore) -> store::Result<()> {
        while !self.is_empty() {
            if self.sealed_batches.is_empty() {
                self.sealed_batches = self.build_pending_batches().into();
                self.last_batch_number += self.sealed_batches.len() as i64;
                self.pending_counts.clear();
                if self.spool_state == SpoolState::Written {
                    self.spool_state = SpoolState::Conflicting;
                }
            }
            if self.spool_state == SpoolState::Conflicting && !self.write_spool().await {
                self.remove_spool().await;
            }
            store.add_usage(&self.sealed_batches[0]).await?;
            self.sealed_batches.pop_front();
            self.stored_batch_count += 1;
        }
        self.remove_spool().await;
        Ok(())
    }

    /// Writes all usage that the store has not confirmed to the spool. Returns false if that is not possible.
    pub async fn write_spool(&mut self) -> bool {
        if self.is_empty() {
            return true;
        }
        let Some(directory) = &self.spool_directory else { return false };
        let batches = self.sealed_batches.iter().cloned().chain(self.build_pending_batches());
        let batches: Vec<_> = batches.map(SpooledBatch::from).collect();
        if self.spool_state == SpoolState::Absent {
            self.spool_state = SpoolState::Written;
        }
        let is_written = directory.write(SPOOL_FILE_NAME, || batches).await.is_ok();
        if is_written {
            self.spool_state = SpoolState::Written;
        }
        is_written
    }

    /// Takes over the spools of stopped instances that shared `data_dir`.
    pub async fn adopt_abandoned_spools(&mut self) {
        for directory in
            self.spool_directory.as_ref().map(|directory| directory.lock_abandoned(SPOOL_FILE_NAME)).unwrap_or_default()
        {
            self.sealed_batches.extend(read_spool(&directory));
            if self.write_spool().await {
                let _ = directory.remove(SPOOL_FILE_NAME).await;
            }
        }
    }

    pub fn get_stored_batch_count(&self) -> u64 {
        self.stored_batch_count
    }

    /// Logs each row that neither the store nor the spool holds, before the process exits.
    pub fn log_unsaved(&self) {
        for (index, batch) in self.sealed_batches.iter().chain(&self.build_pending_batches()).enumerate() {
            let (hour, maybe_stored) =
                ((UnixMicros::EPOCH + batch.hour * HOUR).to_timestamp(), index == 0 && !self.sealed_batches.is_empty());
            for UsageRow { key, account, counts: Counts { allowed, limited, cost } } in &batch.rows {
                let (key, account) = (&**key, &**account);
                tracing::error!(%hour, key, account, allowed, limited, cost, maybe_stored, "usage could not be stored");
            }
        }
    }

    fn is_empty(&self) -> bool {
        self.sealed_batches.is_empty() && self.pending_counts.is_empty()
    }

    /// Splits `pending_counts` into batches with the numbers that follow `last_batch_number`.
    fn build_pending_batches(&self) -> Vec<UsageBatch> {
        let mut batches = Vec::new();
        for (&hour, counts_by_key) in &self.pending_counts {
            let mut rows = counts_by_key.iter().map(|(row_key, counts)| build_row((row_key.clone(), *counts)));
            while rows.len() > 0 {
                let number = self.last_batch_number + batches.len() as i64 + 1;
                let rows = rows.by_ref().take(ROWS_PER_BATCH).collect();
                batches.push(UsageBatch { writer: self.writer.clone(), number, hour, rows });
            }
        }
        batches
    }

    async fn remove_spool(&mut self) {
        if let Some(directory) = self.spool_directory.as_ref().filter(|_| self.spool_state != SpoolState::Absent)
            && directory.remove(SPOOL_FILE_NAME).await.is_ok()
        {
            self.spool_state = SpoolState::Absent;
        }
    }
}

impl From<UsageBatch> for SpooledBatch {
    fn from(UsageBatch { writer, number, hour, rows }: UsageBatch) -> Self {
        Self { writer, number, hour, rows: rows.into_iter().map(|row| ((row.key, row.account), row.counts)).collect() }
    }
}

fn build_row(((key, account), counts): (RowKey, Counts)) -> UsageRow {
    UsageRow { key, account, counts }
}

fn read_spool(directory: &StateDirectory) -> VecDeque<UsageBatch> {
    let batches: Vec<SpooledBatch> = directory.read(SPOOL_FILE_NAME).unwrap_or_default();
    let to_batch = |SpooledBatch { writer, number, hour, rows }| UsageBatch {
        writer,
        number,
        hour,
        rows: rows.into_iter().map(build_row).collect(),
    };
    batches.into_iter().map(to_batch).collect()
}
