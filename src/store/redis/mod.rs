//! The Redis store, which any number of instances share. It uses only features that every hosted Redis offers: plain
//! commands, and scripts whose declared keys are in one hash slot.
//!
//! | Key | Content |
//! |---|---|
//! | `PREFIX:count:{SUBJECT}:SCOPE` | One counter set, in the format of `CounterSet::encode` |
//! | `PREFIX:{records}:NAME` | Documents, usage, jobs and instances; see `records/procedures.lua` and `jobs.lua` |
//! | `PREFIX:mark:{TAG}:INSTANCE` | An instance's health mark on one master; see `probe.rs` |

mod batcher;
mod client;
mod clock_sync;
mod cluster;
mod counters;
mod jobs;
mod pool;
mod probe;
mod records;
mod sentinel;
mod slot_map;
mod store;
mod topology;

pub use self::batcher::Batcher;
pub use self::probe::{MARK_TTL, Marks, Probe};
pub(super) use self::store::RedisStore;
