//! The docs, the examples, and monitoring with a real Prometheus.

mod config_loading;
mod configs;
mod deployment;
mod files;
mod getting_started;
mod links;
mod monitoring;
