//! Rate limiting algorithms and time types. Nothing here does I/O, and the algorithms take the time as a parameter.
//!
//! A [`Limit`] is the policy. It converts a request into a [`CounterUpdate`] for one of two counter algorithms, an
//! expiry log or a leaky bucket. [`apply_transaction`] applies updates to [`CounterSet`]s atomically, with no knowledge
//! of the policy.

mod clock;
mod counter;
mod counter_set;
mod limit;
#[cfg(test)]
mod pacing_properties;
mod parse_error;
mod period;
#[cfg(test)]
mod properties;
mod rate;
mod split;
mod time;
mod timestamp;
mod transaction;

pub use self::clock::Clock;
pub use self::counter_set::{CounterSet, CounterSetSource, apply_transaction};
pub use self::limit::{LEASE_DURATION, Limit, LimitKind, LimitScope};
pub use self::parse_error::ParseError;
pub use self::period::Period;
pub use self::rate::{Rate, Window, format_duration, parse_duration, parse_number};
pub use self::split::apply_in_parts;
pub use self::time::{DAY, HOUR, MILLISECOND, MINUTE, Micros, SECOND, UnixMicros};
pub use self::timestamp::parse_timestamp;
pub use self::transaction::{
    Algorithm, CounterId, CounterSetKey, CounterState, CounterUpdate, SubjectId, Transaction, TransactionResult,
    UpdateMode, hash64,
};
