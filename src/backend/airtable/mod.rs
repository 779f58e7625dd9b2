//! Serves Airtable tables from complete in-memory snapshots.

mod pagination;
mod query;
mod reader;
mod render;
mod schedule;
mod snapshot;
mod state;
mod tables;
#[cfg(test)]
mod tests;

pub use self::query::Query;
pub use self::reader::Read;
pub use self::render::Presentation;
pub use self::schedule::describe_max_requests;
pub use self::tables::Tables;
