//! Groups events into alerts, and delivers them to Slack, webhooks and email.

mod aggregator;
mod email;
mod error;
mod send;
mod transport;
mod webhook;

pub use self::aggregator::Alerts;
pub use self::transport::{AlertTransport, NoResponse, ReceiverResponse};
