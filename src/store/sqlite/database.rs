//! Runs SQLite outside the async threads: one writer thread with group commit, and concurrent readers.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode, TransactionBehavior};
use tokio::sync::{Semaphore, oneshot};

use super::disk_reserve::DiskReserve;
use crate::store::{FORMAT, Result, StoreError};
use crate::telemetry::log::Throttle;

const MAX_GROUP_SIZE: usize = 512;
/// The maximum time that a group commit waits for more writes.
const MAX_LINGER: Duration = Duration::from_millis(5);
const CHECKPOINT_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_READER_COUNT: usize = 2;
/// How long to wait for the write lock, which a CLI command holds for the whole of an import.
const BUSY_TIMEOUT: Duration = Duration::from_secs(60);

/// Runs one write in the group's transaction, or fails it if there is no open transaction (`None`). Returns the
/// callback that receives the result of the group's commit.
type PendingWrite = Box<dyn FnOnce(Option<&mut rusqlite::Transaction<'_>>) -> CommitCallback + Send>;
type CommitCallback = Box<dyn FnOnce(&Result<()>)>;

pub(super) struct Database {
    pub disk_reserve: Arc<DiskReserve>,
    path: PathBuf,
    write_sender: mpsc::Sender<PendingWrite>,
    idle_readers: Arc<Mutex<Vec<Connection>>>,
    reader_permits: Semaphore,
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        Self::Unavailable(format!("SQLite: {error}"))
    }
}

impl Database {
    /// Opens or creates the database. `initialize` runs on the calling thread, before the writer thread starts.
    pub fn open(path: &Path, initialize: impl FnOnce(&Connection) -> Result<()>) -> Result<Self> {
        // Mode 0600 protects job bodies even in a world-readable directory. An error is ignored here, since SQLite
        // reports any that prevents opening the file.
        let _ = File::options().write(true).create_new(true).mode(0o600).open(path);
        let mut connection = open_connection(path)?;
        create_schema(&mut connection)?;
        initialize(&connection)?;
        let (write_sender, write_receiver) = mpsc::channel();
        std::thread::Builder::new()
            .name("sqlite".into())
            .spawn(move || run_group_commit_loop(connection, &write_receiver))
            .map_err(|error| StoreError::Unavailable(error.to_string()))?;
        Ok(Self {
            disk_reserve: Arc::new(DiskReserve::new(path)),
            path: path.to_owned(),
            write_sender,
            idle_readers: Arc::default(),
            reader_permits: Semaphore::new(MAX_READER_COUNT),
        })
    }

    /// Runs `operation` atomically, in a savepoint of a group commit. Its changes are on disk when this returns `Ok`.
    pub async fn write<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (result_sender, result_receiver) = oneshot::channel();
        let _ = self.write_sender.send(Box::new(move |group| {
            let result = group.ok_or_else(build_interrupted_error).and_then(|group| {
                let savepoint = group.savepoint()?;
                let value = operation(&savepoint)?;
                savepoint.commit()?;
                Ok(value)
            });
            Box::new(move |commit_result| drop(result_sender.send(commit_result.clone().and(result))))
        }));
        let result = result_receiver.await.map_err(|_| build_interrupted_error())?;
        result.inspect_err(|error| {
            static LOG_THROTTLE: Throttle = Throttle::new();
            if LOG_THROTTLE.try_acquire() {
                tracing::error!(%error, "a write to the embedded store failed");
            }
            self.disk_reserve.release_if_full();
        })
    }

    /// Moves the write-ahead log into the database file, so that the file alone is a complete copy.
    pub async fn checkpoint(&self) -> Result<()> {
        self.read(|connection| {
            connection.busy_timeout(CHECKPOINT_TIMEOUT)?;
            let is_blocked = connection.query_one("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))?;
            connection.busy_timeout(BUSY_TIMEOUT)?;
            if is_blocked {
                Err(StoreError::Unavailable("another process is using the database".into()))
            } else {
                Ok(())
            }
        })
        .await
    }

    pub async fn read<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _permit = self.reader_permits.acquire().await;
        let (idle_readers, path) = (self.idle_readers.clone(), self.path.clone());
        let read = tokio::task::spawn_blocking(move || {
            let idle_connection = idle_readers.lock().pop();
            let connection = idle_connection.map_or_else(|| open_connection(&path), Ok)?;
            let value = operation(&connection);
            idle_readers.lock().push(connection);
            value
        });
        read.await.map_err(|_| build_interrupted_error())?
    }
}

fn build_interrupted_error() -> StoreError {
    StoreError::Unavailable("the SQLite operation was interrupted before it completed".into())
}

fn open_connection(path: &Path) -> Result<Connection> {
    let connection = Connection::open(path)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.set_prepared_statement_cache_capacity(64);
    // Without `fullfsync`, macOS leaves a commit in the drive's cache.
    connection
        .execute_batch("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA journal_size_limit = 16777216;")?;
    Ok(connection)
}

fn create_schema(connection: &mut Connection) -> Result<()> {
    let read_format =
        |connection: &Connection| connection.pragma_query_value(None, "user_version", |row| row.get::<_, i64>(0));
    match read_format(connection)? {
        0 => {}
        FORMAT => return Ok(()),
        newer_format => return Err(StoreError::NewerFormat(newer_format)),
    }
    // If two processes switch to WAL concurrently, one gets `SQLITE_BUSY` without waiting for the busy timeout.
    let started_at = Instant::now();
    while let Err(error) = connection.pragma_update(None, "journal_mode", "WAL") {
        if error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) || started_at.elapsed() > BUSY_TIMEOUT {
            return Err(error.into());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    if read_format(&transaction)? == 0 {
        transaction.execute_batch(include_str!("schema.sql"))?;
        transaction.pragma_update(None, "user_version", FORMAT)?;
    }
    Ok(transaction.commit()?)
}

/// Commits writes in groups: those that arrive during one commit share the next transaction and its fsync.
///
/// Callers often write again as soon as their write completes. The next group therefore waits for as many writes as the
/// previous group had, for up to half of the previous commit's duration. Otherwise the callers would split into two
/// halves that commit alternately.
fn run_group_commit_loop(mut connection: Connection, write_receiver: &mpsc::Receiver<PendingWrite>) {
    let (mut queued_writes, mut expected_write_count, mut linger_until) = (Vec::new(), 0_usize, Instant::now());
    loop {
        if queued_writes.is_empty() {
            let Ok(first_write) = write_receiver.recv() else { return };
            queued_writes.push(first_write);
            expected_write_count = expected_write_count.saturating_sub(1);
        }
        let mut group = connection.transaction_with_behavior(TransactionBehavior::Immediate);
        let expected_writes = (0..expected_write_count)
            .map_while(|_| write_receiver.recv_timeout(linger_until.saturating_duration_since(Instant::now())).ok());
        let remaining_capacity = MAX_GROUP_SIZE - queued_writes.len();
        let writes =
            queued_writes.drain(..).chain(expected_writes.chain(write_receiver.try_iter()).take(remaining_capacity));
        // A full disk can roll back the whole transaction, after which a savepoint would commit independently.
        let callbacks: Vec<_> =
            writes.map(|write| write(group.as_mut().ok().filter(|group| !group.is_autocommit()))).collect();
        let started_at = Instant::now();
        let commit_result = group.and_then(rusqlite::Transaction::commit).map_err(StoreError::from);
        queued_writes.extend(write_receiver.try_iter().take(MAX_GROUP_SIZE));
        (expected_write_count, linger_until) =
            (callbacks.len(), Instant::now() + (started_at.elapsed() / 2).min(MAX_LINGER));
        callbacks.into_iter().for_each(|callback| callback(&commit_result));
    }
}
