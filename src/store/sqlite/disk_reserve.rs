//! Keeps enough disk space free for a queue to drain, since SQLite needs space even to delete a row.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use rusqlite::Connection;
use rustix::fs::{FallocateFlags, fallocate, statvfs};

use crate::store::Result;

/// Covers one checkpoint of the write-ahead log, and the state changes of the jobs that are delivered meanwhile.
const RESERVE_BYTES: u64 = 6 << 20;
/// Above this much free space no transaction can fill the disk, so the database is not measured.
const AMPLE_BYTES: u64 = 4 << 30;

/// New jobs are rejected before they fill the disk. A preallocated file covers a disk that another program fills.
pub(super) struct DiskReserve {
    database_path: PathBuf,
    reserve_path: PathBuf,
}

impl DiskReserve {
    pub fn new(database_path: &Path) -> Self {
        Self { database_path: database_path.to_owned(), reserve_path: database_path.with_added_extension("reserve") }
    }

    /// Returns true if the open transaction can store `byte_count` more bytes and leave the reserve free.
    pub fn has_capacity(&self, connection: &Connection, byte_count: usize) -> Result<bool> {
        let (free_bytes, byte_count) = (self.get_free_bytes(), byte_count as u64);
        if free_bytes > AMPLE_BYTES {
            return Ok(true);
        }
        let read_pragma = |name| connection.pragma_query_value(None, name, |row| row.get(0)).map(i64::cast_unsigned);
        let (page_size, file_bytes) =
            (read_pragma("page_size")?, self.database_path.metadata().map_or(0, |file| file.len()));
        let pending_growth = (read_pragma("page_count")? * page_size).saturating_sub(file_bytes);
        let new_growth = byte_count.saturating_sub(read_pragma("freelist_count")? * page_size);
        // New pages are written twice: to the write-ahead log, and by a checkpoint to the database file.
        let required_bytes = 2 * pending_growth + new_growth + byte_count;
        // Reusing free pages needs only a part of the reserve, so a drained queue accepts jobs again.
        Ok(free_bytes >= required_bytes + if new_growth > 0 { RESERVE_BYTES } else { RESERVE_BYTES / 4 })
    }

    /// Creates the reserve file if it is missing and there is space for it. Only a store that holds jobs needs one.
    pub fn allocate(&self) {
        if !self.reserve_path.exists() && self.get_free_bytes() > 3 * RESERVE_BYTES {
            let _ =
                File::create(&self.reserve_path).map(|file| fallocate(file, FallocateFlags::empty(), 0, RESERVE_BYTES));
        }
    }

    pub fn release_if_full(&self) {
        if self.get_free_bytes() < RESERVE_BYTES {
            let _ = fs::remove_file(&self.reserve_path);
        }
    }

    /// A filesystem that does not report its size counts as unlimited.
    fn get_free_bytes(&self) -> u64 {
        let statistics = statvfs(&self.database_path).ok().filter(|statistics| statistics.f_blocks > 0);
        statistics.map_or(u64::MAX, |statistics| statistics.f_bavail.saturating_mul(statistics.f_frsize))
    }
}
