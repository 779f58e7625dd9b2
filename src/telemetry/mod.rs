//! Metrics, logs and events.

mod event;
pub mod events;
pub mod log;
pub mod metrics;
mod outcome;
pub mod requests;
mod sink;

pub use self::event::Event;
pub use self::outcome::Outcome;
