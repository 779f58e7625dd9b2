//! The inputs of a config load other than the file.

use std::path::PathBuf;

/// The default `server.data_dir`, relative to the config file.
pub(super) const DEFAULT_DATA_DIRECTORY: &str = "tollgate-data";

/// Settings from flags and `TOLLGATE_*` variables, which override the file.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Overrides {
    /// The directory of the embedded store; overrides server.data_dir
    #[arg(long, env = "TOLLGATE_DATA_DIR", value_name = "DIR", global = true)]
    pub data_dir: Option<PathBuf>,
    /// The URL of the Redis store; overrides redis.url
    #[arg(long, env = "TOLLGATE_REDIS_URL", value_name = "URL", hide_env_values = true, global = true)]
    pub redis_url: Option<String>,
    #[arg(skip)]
    pub listen: Option<String>,
    #[arg(skip)]
    pub metrics_listen: Option<String>,
}

/// Selects the settings to load. The others are neither expanded nor validated, and have their defaults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoadMode {
    /// Every setting.
    Server,
    /// For commands that evaluate routes without serving them, such as `explain`: no listener, alert or upstream
    /// credential.
    Command,
    /// For `keys`, `usage`, `breaches`, `bans` and `jobs`: only the store, usage retention, plan limits, keys, and
    /// the routes that have a queue.
    DataCommand,
}
