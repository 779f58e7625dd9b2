//! Wait queues: the generic [`WaitQueue`], and its use for requests that wait for a client's limit.

mod acquire;
mod counter_queues;
mod queue;

pub(super) use self::counter_queues::{WaitQueueEntry, WaitQueues};
pub use self::queue::{QueueOrder, WaitQueue, Waiter};
