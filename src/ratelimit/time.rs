//! Durations and instants with microsecond resolution.

use std::fmt;
use std::ops::{Add, AddAssign, Div, Mul, Neg, Rem, Sub, SubAssign};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub const MILLISECOND: Micros = Micros::from_millis(1);
pub const SECOND: Micros = Micros::from_secs(1);
pub const MINUTE: Micros = Micros::from_mins(1);
pub const HOUR: Micros = Micros::from_hours(1);
pub const DAY: Micros = Micros::from_days(1);

/// A signed duration in microseconds.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Micros(i64);

/// An instant in microseconds since the Unix epoch. The default is [`Self::EPOCH`].
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct UnixMicros(i64);

impl Micros {
    pub const ZERO: Self = Self(0);
    pub const MAX: Self = Self(i64::MAX);

    #[inline]
    pub const fn from_micros(microseconds: i64) -> Self {
        Self(microseconds)
    }

    #[inline]
    pub const fn from_millis(milliseconds: i64) -> Self {
        Self(milliseconds * 1_000)
    }

    #[inline]
    pub const fn from_secs(seconds: i64) -> Self {
        Self::from_millis(seconds * 1_000)
    }

    #[inline]
    pub const fn from_mins(minutes: i64) -> Self {
        Self::from_secs(minutes * 60)
    }

    #[inline]
    pub const fn from_hours(hours: i64) -> Self {
        Self::from_mins(hours * 60)
    }

    #[inline]
    pub const fn from_days(days: i64) -> Self {
        Self::from_hours(days * 24)
    }

    /// Truncates `seconds` to whole microseconds, saturating on overflow.
    #[inline]
    pub const fn from_secs_f64(seconds: f64) -> Self {
        Self((seconds * SECOND.0 as f64) as i64)
    }

    #[inline]
    pub const fn as_micros(self) -> i64 {
        self.0
    }

    #[inline]
    pub const fn as_secs_f64(self) -> f64 {
        self.0 as f64 / SECOND.0 as f64
    }

    /// Returns whole seconds, rounded up, or 0 if `self` is negative.
    #[inline]
    pub fn ceil_seconds(self) -> u64 {
        (self.0.max(0) as u64).div_ceil(SECOND.0 as u64)
    }

    /// Returns `Duration::ZERO` if `self` is negative.
    #[inline]
    pub fn to_std(self) -> Duration {
        Duration::from_micros(self.0.max(0) as u64)
    }

    #[inline]
    pub const fn abs(self) -> Self {
        Self(self.0.abs())
    }

    #[inline]
    pub const fn rem_euclid(self, divisor: Self) -> Self {
        Self(self.0.rem_euclid(divisor.0))
    }

    #[inline]
    pub const fn div_euclid(self, divisor: Self) -> i64 {
        self.0.div_euclid(divisor.0)
    }

    #[inline]
    pub const fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }

    #[inline]
    pub const fn saturating_mul(self, factor: i64) -> Self {
        Self(self.0.saturating_mul(factor))
    }
}

impl UnixMicros {
    pub const EPOCH: Self = Self(0);
    /// The availability time of an amount that exceeds the capacity. A Lua number represents this value exactly.
    pub const NEVER: Self = Self(1 << 53);
    pub const MAX: Self = Self(i64::MAX);

    #[inline]
    pub const fn from_micros(microseconds: i64) -> Self {
        Self(microseconds)
    }

    #[inline]
    pub const fn as_micros(self) -> i64 {
        self.0
    }

    /// Returns the duration from [`Self::EPOCH`] to `self`.
    #[inline]
    pub const fn since_epoch(self) -> Micros {
        Micros(self.0)
    }

    /// Returns `Timestamp::MAX` if `self` is outside the range of `Timestamp`.
    #[inline]
    pub fn to_timestamp(self) -> Timestamp {
        Timestamp::from_microsecond(self.0).unwrap_or(Timestamp::MAX)
    }

    /// Rounds down to a multiple of `step` since the epoch. `step` must be positive.
    #[inline]
    pub const fn round_down(self, step: Micros) -> Self {
        Self(self.0 - self.0.rem_euclid(step.0))
    }

    /// Rounds up to a multiple of `step` since the epoch. Returns `self` if `step` is at most 1 microsecond.
    #[inline]
    pub const fn round_up(self, step: Micros) -> Self {
        if step.0 > 1 { Self(self.0 + (-self.0).rem_euclid(step.0)) } else { self }
    }

    #[inline]
    pub const fn saturating_add(self, duration: Micros) -> Self {
        Self(self.0.saturating_add(duration.0))
    }
}

impl From<Timestamp> for UnixMicros {
    #[inline]
    fn from(timestamp: Timestamp) -> Self {
        Self(timestamp.as_microsecond())
    }
}

impl fmt::Debug for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for UnixMicros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Implements one binary operator for each `Trait::method(left: Type, right: Type) -> Output { body }`.
macro_rules! impl_operators {
    ($($trait:ident::$method:ident($left:ident: $Left:ty, $right:ident: $Right:ty) -> $Output:ty $body:block)*) => {$(
        impl $trait<$Right> for $Left {
            type Output = $Output;

            #[inline]
            fn $method(self, $right: $Right) -> $Output {
                let $left = self;
                $body
            }
        }
    )*};
}

impl_operators! {
    Add::add(left: Micros, right: Micros) -> Micros { Micros(left.0 + right.0) }
    Sub::sub(left: Micros, right: Micros) -> Micros { Micros(left.0 - right.0) }
    Mul::mul(duration: Micros, factor: i64) -> Micros { Micros(duration.0 * factor) }
    Mul::mul(factor: i64, duration: Micros) -> Micros { Micros(factor * duration.0) }
    Div::div(duration: Micros, divisor: i64) -> Micros { Micros(duration.0 / divisor) }
    Div::div(duration: Micros, divisor: Micros) -> i64 { duration.0 / divisor.0 }
    Rem::rem(duration: Micros, divisor: Micros) -> Micros { Micros(duration.0 % divisor.0) }
    Add::add(instant: UnixMicros, duration: Micros) -> UnixMicros { UnixMicros(instant.0 + duration.0) }
    Sub::sub(instant: UnixMicros, duration: Micros) -> UnixMicros { UnixMicros(instant.0 - duration.0) }
    Sub::sub(end: UnixMicros, start: UnixMicros) -> Micros { Micros(end.0 - start.0) }
}

impl Neg for Micros {
    type Output = Self;

    #[inline]
    fn neg(self) -> Self {
        Self(-self.0)
    }
}

impl AddAssign for Micros {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.0 += other.0;
    }
}

impl SubAssign for Micros {
    #[inline]
    fn sub_assign(&mut self, other: Self) {
        self.0 -= other.0;
    }
}

impl AddAssign<Micros> for UnixMicros {
    #[inline]
    fn add_assign(&mut self, duration: Micros) {
        self.0 += duration.0;
    }
}
