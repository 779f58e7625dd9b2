//! The HTTP servers: the proxy port for clients, and the admin port for operators.

pub mod admin;
pub mod proxy;
