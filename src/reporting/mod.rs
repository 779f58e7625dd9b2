//! Usage, breaches and alerts, which are recorded off the request path.

pub mod alerts;
pub mod usage;
