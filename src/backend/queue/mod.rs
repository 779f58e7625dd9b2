//! The durable write queue: stores each write as a job, responds with 202, and delivers the jobs in FIFO order within
//! the upstream's rate limits.

mod accept;
mod airtable_batch;
mod airtable_wrap;
mod breaker;
mod cancellation;
mod context;
mod delivery;
mod dispatcher;
mod message;
mod probe;
mod resource;
mod retry_policy;
mod selection;
mod supervisor;
mod transitions;
mod unconfirmed;
mod worker;
mod write_order;

pub use self::accept::{Queues, Submission, build_client_view};
pub use self::supervisor::QueueSupervisor;
pub use self::write_order::{JobScan, UpdateIndex, mark_jobs_superseded_by};
