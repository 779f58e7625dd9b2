//! Imports an existing API's keys from a CSV file, atomically.

mod columns;
mod error;
mod importer;
mod spreadsheet;
mod status;

pub use self::columns::ImportOptions;
pub use self::error::ImportError;
pub use self::importer::{ImportSummary, KeyImporter};
