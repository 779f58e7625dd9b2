//! Selects a route by method and path. No I/O.

mod normalize;
mod pattern;
mod table;

pub use self::pattern::{Pattern, Template};
pub use self::table::{Methods, RouteMatch, Router};
