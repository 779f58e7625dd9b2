//! The admin port: an HTTP API for the services in [`crate::management`], its OpenAPI document, and the dashboard.

mod assets;
mod audit_log;
mod bans;
mod jobs;
mod keys;
mod middleware;
mod pagination;
mod problem;
mod router;
mod state;
mod status;
mod usage;

pub use self::state::{Admin, ConfigReloader, ReloadError};
