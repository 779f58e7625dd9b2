//! A limit's policy: which counter algorithm it uses, when an amount expires, and how to interpret a counter's state.

use std::fmt;
use std::sync::Arc;

use super::{
    Algorithm, CounterId, CounterSetKey, CounterState, CounterUpdate, DAY, MILLISECOND, Micros, Period, Rate, SECOND,
    UnixMicros, UpdateMode, Window,
};

/// How long a concurrency permit remains counted after its holder last renewed it.
pub const LEASE_DURATION: Micros = Micros::from_secs(10);

/// A rolling limit with at most this count stores the exact expiry of each request. A larger one rounds expiries up.
const MAX_EXACT_COUNT: u64 = 100;

#[derive(Clone, Debug)]
pub struct Limit {
    /// The name in response headers: `minute`, or `search.minute` for a route's limit.
    pub name: Arc<str>,
    pub counter: CounterId,
    pub rate: Rate,
    pub kind: LimitKind,
    pub is_shadow: bool,
    pub scope: LimitScope,
}

#[derive(Clone, Debug)]
pub enum LimitKind {
    /// A sliding window. `margin` lengthens the window, to absorb latency jitter between tollgate and an upstream.
    Rolling {
        margin: Micros,
    },
    /// A fixed window that is aligned to the clock or calendar.
    Fixed(Arc<Period>),
    /// A leaky bucket that holds `burst` tokens. `margin` is the latency jitter to absorb, by a lower capacity and, if
    /// that is not enough, by a lower rate.
    Bucket {
        burst: u64,
        margin: Micros,
    },
    Concurrency,
}

/// The subject by which a route's limit counts requests: the `by` setting.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum LimitScope {
    #[default]
    Account,
    Key,
    Address,
    /// The header's name in lower case.
    Header(Box<str>),
    All,
}

impl Limit {
    pub fn new(name: &str, rate: Rate, kind: LimitKind) -> Self {
        let kind_name = match kind {
            LimitKind::Rolling { .. } => "rolling",
            LimitKind::Fixed(_) => "fixed",
            LimitKind::Bucket { .. } => "bucket",
            LimitKind::Concurrency => "concurrency",
        };
        let counter = CounterId::new(kind_name, name);
        Self { name: name.into(), counter, rate, kind, is_shadow: false, scope: LimitScope::Account }
    }

    pub fn rolling(name: &str, count: u64, window: Micros) -> Self {
        Self::new(name, Rate { count, window: Window::Duration(window) }, LimitKind::Rolling { margin: Micros::ZERO })
    }

    pub fn concurrency(count: u64) -> Self {
        Self::new("concurrency", Rate { count, window: Window::Duration(LEASE_DURATION) }, LimitKind::Concurrency)
    }

    /// Adds a margin for latency jitter. An upstream's limit needs one, because the upstream counts a request when it
    /// arrives and not when it is sent.
    pub fn with_latency_margin(mut self) -> Self {
        let (window, refill_duration) = (self.get_window(), self.get_refill_duration(UnixMicros::EPOCH));
        match &mut self.kind {
            LimitKind::Rolling { margin } => *margin = compute_margin(window),
            LimitKind::Fixed(period) => *period = Arc::new(period.copy_with_margin(compute_margin(window))),
            LimitKind::Bucket { burst, margin } => {
                // A bucket that refills quickly gets the margin of a 1 s window, if that takes under half of `burst`.
                let half_burst_duration = (refill_duration - refill_duration / *burst as i64) / 2;
                *margin = compute_margin(refill_duration).max(compute_margin(SECOND).min(half_burst_duration));
            }
            LimitKind::Concurrency => {}
        }
        self
    }

    /// Returns the latency that a paced limit tolerates between a request's scheduled time and its arrival. It is zero
    /// for other limits.
    pub fn get_margin(&self) -> Micros {
        match &self.kind {
            LimitKind::Rolling { margin } | LimitKind::Bucket { margin, .. } => *margin,
            LimitKind::Fixed(period) => period.get_margin(),
            LimitKind::Concurrency => Micros::ZERO,
        }
    }

    /// Returns the latest send time that leaves half of the margin for the network, for a request scheduled at
    /// `scheduled_at`.
    pub fn get_send_deadline(&self, scheduled_at: UnixMicros) -> UnixMicros {
        match (&self.kind, self.get_margin()) {
            (_, Micros::ZERO) => UnixMicros::NEVER,
            (LimitKind::Fixed(period), margin) => period.get_end(scheduled_at + margin) - margin / 2,
            (_, margin) => scheduled_at + margin / 2,
        }
    }

    pub fn is_concurrency(&self) -> bool {
        matches!(self.kind, LimitKind::Concurrency)
    }

    /// Returns the maximum amount that can be in use: `burst` for a bucket, otherwise the rate's count.
    pub fn get_quota(&self) -> u64 {
        match self.kind {
            LimitKind::Bucket { burst, .. } => burst,
            _ => self.rate.count,
        }
    }

    /// Returns the nominal duration of the window. A month counts as 30 days.
    pub fn get_window(&self) -> Micros {
        match self.rate.window {
            Window::Duration(duration) => duration,
            Window::Month => 30 * DAY,
        }
    }

    /// Returns how long an exhausted quota takes to become fully available.
    pub fn get_refill_duration(&self, now: UnixMicros) -> Micros {
        match &self.kind {
            LimitKind::Rolling { margin } => self.get_window() + *margin,
            LimitKind::Fixed(period) if self.rate.window == Window::Month => {
                let (start, end) = period.get_bounds(now);
                end - start
            }
            LimitKind::Bucket { burst, margin } => {
                let refill_duration =
                    (*burst as u128 * self.get_window().as_micros() as u128).div_ceil(self.rate.count.into());
                Micros::from_micros(refill_duration.min(UnixMicros::NEVER.as_micros() as u128) as i64)
                    .max(self.get_window() / self.rate.count as i64 + *margin)
            }
            LimitKind::Fixed(_) | LimitKind::Concurrency => self.get_window(),
        }
    }

    /// Returns the window that the `RateLimit-Policy` header advertises with [`Self::get_quota`].
    pub fn get_advertised_window(&self, now: UnixMicros) -> Micros {
        if matches!(self.kind, LimitKind::Rolling { .. }) { self.get_window() } else { self.get_refill_duration(now) }
    }

    /// Returns the update that acquires `amount` for a request that is sent at `scheduled_at`.
    pub fn build_update(&self, key: CounterSetKey, amount: u64, scheduled_at: UnixMicros) -> CounterUpdate {
        let algorithm = match &self.kind {
            LimitKind::Rolling { margin } => {
                // Rounding to 1% of the window merges entries, which bounds the expiry log at about 100 of them.
                let step =
                    if self.rate.count > MAX_EXACT_COUNT { self.get_window() / 100 } else { Micros::from_micros(1) };
                Algorithm::ExpiryLog { expires: (scheduled_at + self.get_window() + *margin).round_up(step) }
            }
            LimitKind::Fixed(period) => Algorithm::ExpiryLog { expires: period.get_expiry(scheduled_at) },
            LimitKind::Bucket { .. } => Algorithm::LeakyBucket { rate: self.get_drain_rate() },
            LimitKind::Concurrency => {
                Algorithm::ExpiryLog { expires: (scheduled_at + LEASE_DURATION).round_up(SECOND / 2) }
            }
        };
        CounterUpdate {
            key,
            counter: self.counter,
            mode: if self.is_shadow { UpdateMode::AcquireIfAvailable } else { UpdateMode::Acquire },
            amount: amount as f64,
            capacity: self.get_capacity(),
            algorithm,
        }
    }

    /// Returns how long quota that is prefetched at `now` may be used, or `None` if this limit allows no prefetch.
    pub fn get_prefetch_ttl(&self, now: UnixMicros) -> Option<Micros> {
        let ttl = SECOND.min(self.get_window() / 100);
        match &self.kind {
            _ if self.is_shadow || self.rate.count <= MAX_EXACT_COUNT => None,
            LimitKind::Rolling { margin: Micros::ZERO } => Some(ttl),
            LimitKind::Fixed(period) => Some(ttl.min(period.get_end(now) - now - Micros::from_micros(1))),
            _ => None,
        }
    }

    pub fn get_remaining(&self, state: &CounterState) -> u64 {
        // The 1e-9 compensates for the floating-point residue that a release can leave in a leaky bucket.
        (self.get_quota() as f64 - state.used + 1e-9).max(0.0) as u64
    }

    /// Returns when the remaining quota next increases: the end of a fixed window, or else `now` if no quota is in use.
    pub fn get_reset_time(&self, state: &CounterState, now: UnixMicros) -> UnixMicros {
        match &self.kind {
            LimitKind::Fixed(period) => period.get_end(now),
            LimitKind::Bucket { .. } if state.used > 0.0 => {
                let next_level = (state.used.ceil() - 1.0).min(self.get_quota() as f64 - 1.0);
                now + Micros::from_micros(((state.used - next_level) / self.get_drain_rate()).ceil() as i64)
            }
            _ => state.next_expiry.max(now),
        }
    }

    /// Returns the amount to read from the counter for [`Self::estimate_last_served_at`].
    ///
    /// Waiting requests that need `total_amount` are served in rounds of one full quota. This is the amount in the last
    /// round.
    pub fn get_last_round_amount(&self, total_amount: u64) -> u64 {
        total_amount.saturating_sub(1) % self.get_quota() + 1
    }

    /// Estimates when the last of the waiting requests that need `total_amount` is served. `state` is the result of
    /// reading the counter with [`Self::get_last_round_amount`].
    pub fn estimate_last_served_at(&self, total_amount: u64, state: &CounterState, now: UnixMicros) -> UnixMicros {
        let round_count = (total_amount.saturating_sub(1) / self.get_quota()) as i64;
        let add_rounds = |from: UnixMicros, round_count: i64| {
            from.saturating_add(self.get_refill_duration(now).saturating_mul(round_count))
        };
        let served_at = match &self.kind {
            LimitKind::Concurrency => now,
            _ if round_count == 0 => state.available_at,
            LimitKind::Rolling { .. } => add_rounds(state.available_at, round_count),
            LimitKind::Fixed(period) => add_rounds(period.get_end(state.available_at), round_count - 1),
            LimitKind::Bucket { burst, .. } => {
                let excess = state.used + (total_amount - burst) as f64;
                now.saturating_add(Micros::from_micros((excess / self.get_drain_rate()).ceil() as i64))
            }
        };
        served_at.min(UnixMicros::NEVER)
    }

    /// Jitter can move the requests of one `margin` into a burst, so a bucket leaves that many tokens unused.
    fn get_capacity(&self) -> f64 {
        match self.kind {
            LimitKind::Bucket { burst, margin } if margin > Micros::ZERO => (burst as f64
                - margin.as_micros() as f64 * self.rate.count as f64 / self.get_window().as_micros() as f64)
                .max(1.0),
            _ => self.get_quota() as f64,
        }
    }

    /// Below the configured rate only if `burst` is too small for `get_capacity` to absorb the margin. Then
    /// `burst + 1` requests are spread over the margin plus one token's refill time.
    fn get_drain_rate(&self) -> f64 {
        let rate = self.rate.count as f64 / self.get_window().as_micros() as f64;
        match self.kind {
            LimitKind::Bucket { burst, margin } if margin > Micros::ZERO => {
                rate.min(burst as f64 / (margin.as_micros() as f64 + rate.recip()))
            }
            _ => rate,
        }
    }
}

/// Returns 8% of `window`, clamped to the range from 5 ms to 500 ms.
fn compute_margin(window: Micros) -> Micros {
    (window * 8 / 100).clamp(5 * MILLISECOND, 500 * MILLISECOND)
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            LimitKind::Rolling { .. } => write!(f, "{}", self.rate),
            LimitKind::Fixed(period) => write!(f, "{} fixed in {}", self.rate, period.get_zone_name()),
            LimitKind::Bucket { burst, .. } => write!(f, "{} with a burst of {burst}", self.rate),
            LimitKind::Concurrency => write!(f, "{} at once", self.rate.count),
        }?;
        match &self.scope {
            LimitScope::Account => Ok(()),
            LimitScope::Key => f.write_str(" by key"),
            LimitScope::Address => f.write_str(" by ip"),
            LimitScope::Header(name) => write!(f, " by header:{name}"),
            LimitScope::All => f.write_str(" by all"),
        }?;
        if self.is_shadow { f.write_str(" (shadow)") } else { Ok(()) }
    }
}
