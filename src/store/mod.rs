//! Storage for counters, records and jobs, with two backends: the embedded store (`sqlite`) and Redis.

mod durability;
mod error;
mod handle;
mod health;
mod job_store;
mod memory_counters;
mod record_store;
mod records;
mod redis;
mod replica;
mod role;
mod server_marker;
mod shards;
mod signal;
mod slots;
mod sqlite;
mod state_directory;
#[cfg(test)]
mod tests;

pub use self::durability::{Durability, DurableData, Eviction};
pub use self::error::{FORMAT, Result, StoreError};
use self::handle::Backend;
pub use self::handle::{CounterStore, Store};
pub use self::health::{Health, Membership};
pub use self::job_store::{AddResult, JobChange, JobStore, LeaseResult, QueueDepth};
pub use self::memory_counters::{CapacityExceeded, MemoryCounterStore};
pub use self::record_store::{
    AlertDedupResult, AlertDeduplicator, Collection, Document, Expect, Heartbeat, RecordStore, UsageBatch, UsageQuery,
    VersionedDocument,
};
pub use self::records::{
    Ban, BanTarget, Breach, Counts, Granularity, Job, JobProgress, JobRequest, JobResponse, JobState, Key, UsageRow,
};
pub use self::redis::{Batcher, MARK_TTL, Marks, Probe};
pub use self::replica::{Record, Replica, catch_up, read_changes, reconcile};
pub use self::role::Role;
pub use self::server_marker::ServerMarker;
pub use self::shards::Shards;
pub use self::signal::{Notice, Signal};
pub use self::slots::SlotSet;
pub use self::state_directory::StateDirectory;
