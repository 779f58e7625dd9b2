//! The backends that respond in place of an upstream: the cache, the write queue and Airtable table snapshots.

pub mod airtable;
pub mod cache;
pub mod queue;
