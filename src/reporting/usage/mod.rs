//! Usage, breaches and traffic: summed in memory, and stored in batches off the request path.

mod breaches;
mod buffer;
mod sample;
mod traffic;
mod writer;

pub use self::breaches::BreachLog;
pub use self::buffer::{ClientIdentity, ThreadUsageBuffer};
pub use self::sample::TrafficSample;
pub use self::traffic::{TrafficAggregator, TrafficReport};
pub use self::writer::UsageWriter;
