//! The error type of every store operation.

/// The version of the stored format in both backends. Opening a store with a higher version is an error.
pub const FORMAT: i64 = 1;

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{0}")]
    Unavailable(String),
    #[error("the store has format {0}, and this tollgate reads up to {FORMAT}; upgrade it")]
    NewerFormat(i64),
    #[error("the command was not sent, since Redis is unavailable")]
    NotSent,
    #[error("Redis is sharded, and the keys of the command are in different slots")]
    CrossSlot,
    #[error("a Redis Cluster slot is being migrated; try again when the migration has ended")]
    SlotMigrating,
    /// The store works, but its settings can lose the data that was to be written.
    #[error("{0}")]
    NotDurable(&'static str),
}

pub type Result<T> = std::result::Result<T, StoreError>;

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> Self {
        Self::Unavailable(format!("a stored record is corrupt: {error}"))
    }
}
