//! The proxy port: client connections, the request pipeline in `handler`, and HTTP responses.

mod admitted_request;
mod body_source;
mod builtin_endpoints;
mod connection;
mod context;
mod cors;
mod dispatch;
mod error_response;
mod form_scanner;
mod handler;
mod pending_request;
mod request_body;
mod request_record;
mod response_writer;
mod revocation;
mod session;
mod shared_state;
mod upstream_request;
mod validation;
mod worker;

pub use self::builtin_endpoints::strip_prefix as strip_builtin_prefix;
pub use self::error_response::describe_rejection;
pub use self::pending_request::resolve_request;
pub use self::shared_state::SharedState;
pub use self::upstream_request::build_upstream_target;
pub use self::worker::Worker;
