//! Reports on usage and breaches.

mod breaches;
mod csv_export;
mod range;
mod service;
mod views;

pub use self::csv_export::{USAGE_CSV_HEADER, format_usage_csv};
pub use self::service::UsageService;
pub use self::views::{UsageFilter, UsageLine};
