//! Synchronizes this instance with the store: its health, the other instances, keys, bans and signals.

mod heartbeat;
mod peers;
mod replication;

pub(super) use self::heartbeat::Heartbeat;
pub(super) use self::replication::Replication;
