//! The client for all requests to upstreams, so that none bypasses a budget. It needs no downstream session.
//!
//! A request passes through these layers:
//!
//! 1. `client`: the public interface.
//! 2. `retry`: repeats an attempt where that is safe.
//! 3. `pacer`: sends each attempt with a `SendPermit`, which `budget_wait` acquires from the `budget`.
//! 4. `pool`: selects an address, and reuses or opens a connection.
//! 5. `exchange`: HTTP/1 on that connection.

mod attempt_error;
mod backoff;
mod budget;
mod budget_status;
mod budget_wait;
mod client;
mod connection_auth;
mod connector;
mod download;
mod exchange;
mod fair_queue;
mod head;
mod pacer;
mod permit;
mod pool;
pub mod profile;
mod reload;
mod request;
mod request_body;
mod response;
mod retry;
mod schedule;
mod upload;

pub use self::attempt_error::AttemptError;
pub use self::backoff::parse_retry_after;
pub use self::budget_status::{Budget, MonthlyBudgetStatus};
pub use self::client::UpstreamClient;
pub use self::fair_queue::FairQueues;
use self::permit::ConcurrencyPermit;
pub use self::permit::SendPermit;
pub use self::pool::probe_connection;
pub use self::request::UpstreamRequest;
pub use self::request_body::{BodyLength, BodySource, BufferedBody};
pub use self::response::{Body, Response};
