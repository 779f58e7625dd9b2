//! Admission of a request: its token, the rate limits, the lockout and the monthly quota.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use super::error::Error;

const PER_BASE: usize = 5;
const PER_USER: usize = 50;

pub struct Limits {
    /// The user of each token.
    pub users: HashMap<String, String>,
    pub lockout: Duration,
    pub are_rate_limits_disabled: bool,
    pub monthly_quota_remaining: Option<u64>,
    pub is_unavailable: bool,
    by_base: HashMap<String, Window>,
    by_user: HashMap<String, Window>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            users: HashMap::new(),
            lockout: Duration::from_secs(30),
            are_rate_limits_disabled: false,
            monthly_quota_remaining: None,
            is_unavailable: false,
            by_base: HashMap::new(),
            by_user: HashMap::new(),
        }
    }
}

impl Limits {
    /// Counts a request and returns the user who made it.
    pub fn admit(&mut self, token: Option<&str>, base: Option<&str>, now: Instant) -> Result<String, Error> {
        if self.is_unavailable {
            return Err(Error::unavailable());
        }
        let user = token.and_then(|token| self.users.get(token)).ok_or_else(Error::unauthenticated)?;
        if self.monthly_quota_remaining == Some(0) {
            return Err(Error::billing_limit());
        }
        let allowed = |rate| if self.are_rate_limits_disabled { usize::MAX } else { rate };
        let window = self.by_user.entry(user.clone()).or_default();
        window.count(allowed(PER_USER), self.lockout, now)?;
        if let Some(base) = base {
            let window = self.by_base.entry(base.to_owned()).or_default();
            window.count(allowed(PER_BASE), self.lockout, now)?;
        }
        if let Some(remaining) = &mut self.monthly_quota_remaining {
            *remaining -= 1;
        }
        Ok(user.clone())
    }

    pub fn lock_out(&mut self, base: &str, now: Instant) {
        let window = self.by_base.entry(base.to_owned()).or_default();
        window.locked_until = Some(now + self.lockout);
    }
}

/// Airtable does not publish its algorithm, so the mock uses the strictest one: a sliding window of one second.
#[derive(Default)]
struct Window {
    arrivals: VecDeque<Instant>,
    locked_until: Option<Instant>,
}

impl Window {
    fn count(&mut self, allowed: usize, lockout: Duration, now: Instant) -> Result<(), Error> {
        if self.locked_until.is_some_and(|until| now < until) {
            return Err(Error::rate_limit());
        }
        self.arrivals.retain(|&arrival| now - arrival < Duration::from_secs(1));
        if self.arrivals.len() >= allowed {
            self.locked_until = Some(now + lockout);
            return Err(Error::rate_limit());
        }
        self.arrivals.push_back(now);
        Ok(())
    }
}
