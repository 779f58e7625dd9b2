//! The embedded store, for a single instance. Counters are in memory and are saved to SQLite periodically. All other
//! data is read from and written to SQLite directly.

mod database;
mod disk_reserve;
mod jobs;
mod records;
mod store;

pub(super) use self::store::{DATABASE_FILE_NAME, SqliteStore, describe};
