//! Opens the embedded store, and loads and saves its in-memory counters.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use rusqlite::{OptionalExtension, params};

use super::database::Database;
use crate::ratelimit::{Clock, CounterSet, CounterSetKey, SECOND, SubjectId, UnixMicros};
use crate::store::{AlertDeduplicator, MemoryCounterStore, Result, Role, StoreError};
use crate::telemetry::metrics;

pub const DATABASE_FILE_NAME: &str = "tollgate.db";

pub struct SqliteStore {
    pub counters: Arc<MemoryCounterStore>,
    pub directory: PathBuf,
    pub(super) database: Database,
    clock: Arc<Clock>,
    /// The exclusive file lock on `directory`. `None` for [`Role::Command`].
    server_lock: Option<File>,
    pub(super) alert_deduplicator: Mutex<AlertDeduplicator>,
    pub(super) report: Mutex<Option<String>>,
}

impl SqliteStore {
    pub fn open(directory: &Path, role: Role, clock: Arc<Clock>, max_untrusted_count: usize) -> Result<Self> {
        let build_error = |cause: &dyn std::fmt::Display| {
            StoreError::Unavailable(format!("cannot use {}: {cause}", directory.display()))
        };
        DirBuilder::new().recursive(true).mode(0o700).create(directory).map_err(|error| build_error(&error))?;
        let server_lock = (role == Role::Server)
            .then(|| File::create(directory.join("lock")))
            .transpose()
            .map_err(|error| build_error(&error))?;
        match server_lock.as_ref().map_or(Ok(()), File::try_lock) {
            Ok(()) => {}
            Err(TryLockError::Error(error)) => return Err(build_error(&error)),
            Err(TryLockError::WouldBlock) => {
                return Err(build_error(
                    &"another tollgate is serving from this data_dir; instances share their counts through [redis]",
                ));
            }
        }
        let counters = Arc::new(MemoryCounterStore::new(max_untrusted_count));
        let database = Database::open(&directory.join(DATABASE_FILE_NAME), |connection| {
            if role == Role::Server {
                let mut select = connection.prepare("SELECT caller, scope, body FROM sheets WHERE ends > ?")?;
                let mut rows = select.query([clock.now().as_micros()])?;
                while let Some(row) = rows.next()? {
                    let key = CounterSetKey { subject: SubjectId(row.get(0)?), scope: row.get::<_, i64>(1)? as u64 };
                    counters.restore(key, decode_counter_set(&row.get::<_, Vec<u8>>(2)?)?);
                }
            }
            Ok(())
        });
        let database = database.map_err(|error| build_error(&error))?;
        Ok(Self {
            counters,
            directory: directory.to_owned(),
            database,
            clock,
            server_lock,
            alert_deduplicator: Mutex::default(),
            report: Mutex::default(),
        })
    }

    pub async fn load_counters(&self, keys: Vec<CounterSetKey>) -> Result<()> {
        if self.server_lock.is_some() {
            return Ok(());
        }
        let counters = self.counters.clone();
        let load = self.database.read(move |connection| {
            let mut select = connection.prepare("SELECT body FROM sheets WHERE caller = ? AND scope = ?")?;
            for key in keys {
                let body: Option<Vec<u8>> =
                    select.query_row(params![key.subject.0, key.scope as i64], |row| row.get(0)).optional()?;
                counters.restore(key, decode_counter_set(&body.unwrap_or_default())?);
            }
            Ok(())
        });
        load.await
    }

    pub async fn clear_counters(&self, keys: Vec<CounterSetKey>) -> Result<()> {
        keys.iter().for_each(|&key| self.counters.clear(key));
        let clear = self.database.write(move |connection| {
            let mut delete = connection.prepare_cached("DELETE FROM sheets WHERE caller = ? AND scope = ?")?;
            for key in keys {
                delete.execute(params![key.subject.0, key.scope as i64])?;
            }
            Ok(())
        });
        clear.await
    }

    /// Writes the changed counter sets to SQLite. If that fails, the next call writes them again.
    pub async fn save_counters(&self) -> Result<()> {
        self.advance_to_system_clock();
        let now = self.clock.now();
        self.counters.remove_expired(now);
        let changes =
            self.counters.take_changes(|key, counter_set| (key, counter_set.get_expiry(), counter_set.encode(now)));
        if changes.is_empty() {
            return Ok(());
        }
        let _timer = metrics::STORE_DURATION.start_timer();
        let changed_keys: Vec<_> = changes.iter().map(|change| change.0).collect();
        let save = self.database.write(move |connection| {
            let mut upsert = connection.prepare_cached(
                "INSERT INTO sheets VALUES (?, ?, ?, ?)
                 ON CONFLICT DO UPDATE SET ends = excluded.ends, body = excluded.body",
            )?;
            for (key, expiry, body) in changes {
                upsert.execute(params![key.subject.0, key.scope as i64, expiry.as_micros(), body])?;
            }
            Ok(())
        });
        save.await.inspect_err(|_| changed_keys.into_iter().for_each(|key| self.counters.mark_changed(key)))
    }

    pub async fn checkpoint(&self) -> Result<()> {
        self.database.checkpoint().await
    }

    /// Moves the clock forward if it lags the system clock, as it does after a suspend. It never moves backward, since
    /// that would repeat a window.
    fn advance_to_system_clock(&self) {
        let lag = UnixMicros::from(Timestamp::now()) - self.clock.now();
        if lag > SECOND {
            self.clock.shift(lag);
        }
    }
}

pub fn describe(directory: &Path) -> String {
    format!("the embedded store in {}", directory.canonicalize().as_deref().unwrap_or(directory).display())
}

fn decode_counter_set(body: &[u8]) -> Result<CounterSet> {
    CounterSet::decode(body).map_err(|error| StoreError::Unavailable(format!("a saved counter is corrupt: {error}")))
}
