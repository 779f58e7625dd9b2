//! Tests that drive the real binary, one file per feature. They share a binary since linking is slow.

mod support;

mod admin;
mod alerts;
mod bans;
mod caching;
mod docs_and_examples;
mod fault_tolerance;
mod http;
mod keys;
mod mock_airtable;
mod pacing;
mod queue;
mod rate_limiting;
mod storage_compatibility;
mod usage;
