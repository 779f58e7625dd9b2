//! Errors from parsing rates, durations, numbers and timestamps.

/// The largest number that the `RateLimit` header can carry. Sums of such counts are still exact in an `f64`.
pub(super) const MAX_RATE_COUNT: u64 = 999_999_999_999_999;

/// Each variant holds the invalid text, and its message states what is allowed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("`{}` is not a rate; expected a number and a window, such as \"10/minute\"", .0.escape_debug())]
    InvalidRate(String),
    #[error("the count of a rate must be from 1 to {MAX_RATE_COUNT}, but is {0}")]
    CountOutOfRange(u64),
    #[error("the window of the rate `{}` must be longer than zero", .0.escape_debug())]
    ZeroWindow(String),
    #[error("`{}` is not a whole number such as 10 or 1,000", .0.escape_debug())]
    InvalidNumber(String),
    #[error("`{0}` is too large; the maximum is {max}", max = u64::MAX)]
    NumberTooLarge(String),
    #[error("`{}` is not a duration; expected a number and a unit, such as \"30s\" or \"5m\"", .0.escape_debug())]
    InvalidDuration(String),
    #[error("the duration `{}` exceeds the maximum of ten years (3660d)", .0.escape_debug())]
    DurationTooLong(String),
    #[error("the duration `{}` must be a whole number of milliseconds", .0.escape_debug())]
    FractionalMilliseconds(String),
    #[error("the number in `{}` needs a unit: ms, s, m, h, d or w", .0.escape_debug())]
    MissingUnit(String),
    #[error("`{}` has no fixed duration, since months differ in length; use \"N/month\" in a rate, and days elsewhere", .0.escape_debug())]
    MonthUnit(String),
    #[error("unknown unit `{unit}`; did you mean `{suggestion}`?")]
    MisspelledUnit { unit: String, suggestion: &'static str },
    #[error("unknown unit `{0}`; use second, minute, hour, day, week or month")]
    UnknownUnit(String),
    #[error("`{}` is not a date such as 2030-01-31 or 2030-01-31T12:00:00Z", .0.escape_debug())]
    InvalidDate(String),
    #[error("`{}` is ambiguous, since the order of day and month is unknown; use the format 2030-01-31", .0.escape_debug())]
    AmbiguousDate(String),
    #[error("`{}` is out of range; the latest date is 9999-12-30", .0.escape_debug())]
    DateOutOfRange(String),
}
