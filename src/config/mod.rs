//! `proxy.toml`, parsed once into types that cannot hold an invalid value.

mod diagnostic;
mod error;
mod expand;
mod key_path;
mod key_record;
mod loader;
mod options;
pub mod presets;
mod raw;
mod redact;
mod secret;
mod select;
mod serde_helpers;
#[cfg(test)]
mod tests;
mod text_file;
mod toml_error;
mod types;
mod validate;

pub use self::error::{ConfigError, InvalidValue};
pub use self::key_record::{KeyRecord, MAX_KEY_LIMITS, PreviousSecret, validate_name};
pub use self::loader::Loader;
pub use self::options::{LoadMode, Overrides};
pub use self::raw::build_schema;
pub use self::secret::{Digest, Secret};
pub use self::text_file::{ReadError, read_text};
pub use self::types::{
    Admin, Alert, Auth, AuthMode, BanPolicy, CachePolicy, Caps, Config, Cors, Endpoint, Log, OnFailure, Origin, Plan,
    Preset, QueuePolicy, Receiver, Redis, Retention, Retry, Route, Server, StoreConfig, TableSource, Topic, Topology,
    Upstream,
};
pub use self::validate::resolve_name;
