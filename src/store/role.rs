//! The kind of process that opens a store.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Owns the embedded counters, so only one server can use a `data_dir` at a time.
    Server,
    /// A CLI command, which may run while a server does.
    Command,
}
