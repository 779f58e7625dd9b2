//! The command-line interface.

mod args;
mod bans;
mod check;
mod context;
mod dispatch;
mod explain;
mod init;
mod jobs;
mod keys;
mod output;
mod usage;

pub use self::dispatch::main;
