//! The services for keys, bans, jobs and usage, which the CLI and the admin API share.

mod bans;
mod config_views;
mod error;
mod import;
mod jobs;
mod keys;
mod loaded_bans;
mod pagination;
mod parameter_error;
mod usage;

pub use self::bans::{BanService, BanView, NewBan};
pub use self::config_views::{PlanView, RouteView, format_limits};
pub use self::error::{ErrorKind, ManagementError};
pub use self::import::{ImportOptions, ImportSummary};
pub use self::jobs::{JobDetail, JobFilter, JobService, JobView, QueueView};
pub use self::keys::{IssuedKey, KeyDetail, KeyFilter, KeyService, KeyStatus, KeyUpdate, KeyView, NewKey};
pub use self::loaded_bans::LoadedBans;
pub use self::pagination::Page;
pub use self::usage::{USAGE_CSV_HEADER, UsageFilter, UsageLine, UsageService, format_usage_csv};
