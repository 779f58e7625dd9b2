//! The validated config. No other module validates it again.

mod alert;
mod plan;
mod root;
mod route;
mod upstream;

pub use self::alert::{Alert, Endpoint, Receiver, Topic};
pub use self::plan::Plan;
pub(super) use self::plan::get_default_kind;
pub use self::root::{
    Admin, Auth, BanPolicy, Caps, Config, Cors, Log, OnFailure, Redis, Retention, Server, StoreConfig, Topology,
};
pub use self::route::{AuthMode, CachePolicy, QueuePolicy, Route, TableSource};
pub use self::upstream::{Origin, Preset, Retry, Upstream};
