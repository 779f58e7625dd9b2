//! A validated `[plans.NAME]` table.

use std::borrow::Cow;
use std::ops::RangeInclusive;
use std::sync::Arc;

use jiff::tz::TimeZone;

use crate::ratelimit::{Limit, LimitKind, Micros, Period, Rate, Window};

#[derive(Debug)]
pub struct Plan {
    pub name: Arc<str>,
    /// The zero-based index among the plans, sorted by name.
    pub index: usize,
    /// Includes any concurrency limit.
    pub limits: Vec<Limit>,
    pub max_wait: Micros,
    pub refund: Vec<RangeInclusive<u16>>,
    pub message: Arc<str>,
}

impl Plan {
    pub const DEFAULT_MESSAGE: &str = "You exceeded your limit";

    /// Returns the limits of a key. Each of its `rates` replaces the limit with the same window, or is added.
    pub fn merge_key_limits(&self, rates: &[Rate]) -> Cow<'_, [Limit]> {
        let mut limits = Cow::Borrowed(&self.limits[..]);
        for &rate in rates {
            let has_same_window =
                |limit: &&mut Limit| limit.rate.window == rate.window && !limit.is_shadow && !limit.is_concurrency();
            if let Some(limit) = limits.to_mut().iter_mut().find(has_same_window) {
                limit.rate = rate;
                continue;
            }
            // Two limits with the same name would share a counter, and each request would be counted twice.
            let mut name = rate.window.to_string();
            while limits.iter().any(|limit| *limit.name == name) {
                name.insert_str(0, "key.");
            }
            limits.to_mut().push(Limit::new(&name, rate, get_default_kind(rate)));
        }
        limits
    }
}

/// Returns a rolling (sliding) window, except for a month, which is always a fixed window.
pub(in crate::config) fn get_default_kind(rate: Rate) -> LimitKind {
    match rate.window {
        Window::Month => LimitKind::Fixed(Arc::new(Period::new(Window::Month, TimeZone::UTC))),
        Window::Duration(_) => LimitKind::Rolling { margin: Micros::ZERO },
    }
}
