//! A rate-limiting reverse proxy sidecar: API keys, exact limits, and an upstream kept within its own.
//!
//! The crate is a program, and exports only [`main`]. `docs/architecture.md` describes the modules and their layers.

#![forbid(unsafe_code)]

mod admission;
mod backend;
mod cli;
mod config;
mod error;
mod frontend;
mod http;
mod limiter;
mod management;
mod ratelimit;
mod reporting;
mod server;
mod store;
mod telemetry;
mod upstream;

pub use cli::main;

/// Returns a property test config that generates the same cases on every run.
#[cfg(test)]
fn build_proptest_config(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(0x7011_6a7e),
        failure_persistence: None,
        ..Default::default()
    }
}
