//! The in-memory cache of upstream responses, with request coalescing and invalidation on writes.

mod entry;
mod invalidation;
mod key;
mod read;
mod read_through;
mod single_flight;
mod storage;

pub use self::entry::add_hit_headers;
pub use self::invalidation::Generation;
pub use self::key::hash_user_identity;
pub use self::read::Read;
pub use self::read_through::Cache;
