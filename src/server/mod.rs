//! Wires the components together, runs them, and shuts them down in order.
//!
//! Each worker thread has its own runtime and serves whole connections, so no request moves between threads. The main
//! thread runs all background tasks.

mod alert_transport;
mod flush_tasks;
mod lifecycle;
mod listeners;
mod local_snapshot;
mod maintenance;
mod management_listener;
mod probes;
mod reload;
mod shutdown;
mod store_sync;
mod workers;

pub use self::lifecycle::run;
