//! Applies client limits and upstream budgets to the counter store: acquiring, refunding and waiting.

mod cache_entry;
mod decision;
mod handle;
mod lease;
mod lease_table;
mod local_cache;
mod outage;
mod outage_share;
mod prefetch;
mod recovery;
mod shared_state;
#[cfg(test)]
mod simulation;
mod wait_queue;
mod waiters;

pub use self::decision::{Decision, LimitRequest, LimitStatus};
pub use self::handle::Limiter;
pub use self::lease::Lease;
pub use self::outage_share::HEARTBEAT_TIMEOUT;
pub use self::shared_state::{CounterSnapshot, SharedLimiterState};
pub use self::wait_queue::{QueueOrder, WaitQueue, Waiter};
pub use self::waiters::{WaiterLimits, WaiterPermit};
