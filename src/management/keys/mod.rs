//! Creates, changes and lists API keys.

mod lookup;
mod service;
mod update;
mod views;

pub(super) use self::lookup::read_key;
pub use self::service::KeyService;
pub(super) use self::update::DEFAULT_PLAN;
pub use self::update::{KeyUpdate, NewKey};
pub use self::views::{IssuedKey, KeyDetail, KeyFilter, KeyStatus, KeyView};
