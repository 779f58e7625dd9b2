//! Retry delays: exponential backoff and `Retry-After`. No I/O.

use std::time::UNIX_EPOCH;

use crate::config::Retry;
use crate::http::HeaderBlock;
use crate::ratelimit::{HOUR, MILLISECOND, Micros, SECOND, UnixMicros};

/// Keeps one invalid `Retry-After` from pausing an upstream for days.
const MAX_RETRY_AFTER: Micros = HOUR;

/// Returns the delay after an attempt: `retry.delay`, or else 200 ms doubling up to 30 s, plus up to 25% of jitter.
pub fn compute_backoff(retry: Retry, attempt_number: u32) -> Micros {
    retry.delay.unwrap_or_else(|| {
        let delay = (200 * MILLISECOND * (1 << attempt_number.clamp(1, 9).saturating_sub(1))).min(30 * SECOND);
        delay + Micros::from_micros(rand::random_range(0..=delay.as_micros() / 4))
    })
}

/// Parses `Retry-After`, in seconds or as an HTTP date, into a delay of at most `MAX_RETRY_AFTER`.
pub fn parse_retry_after(headers: &HeaderBlock, now: UnixMicros) -> Option<Micros> {
    let text = str::from_utf8(headers.get("retry-after")?).ok()?.trim();
    let delay = if text.starts_with(|character: char| character.is_ascii_digit()) {
        Micros::from_secs_f64(text.parse::<f64>().ok()?)
    } else {
        UnixMicros::from_micros(
            httpdate::parse_http_date(text).ok()?.duration_since(UNIX_EPOCH).ok()?.as_micros() as i64
        ) - now
    };
    Some(delay.clamp(Micros::ZERO, MAX_RETRY_AFTER))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;
    use crate::build_proptest_config;

    const NOW: UnixMicros = UnixMicros::from_micros(1_798_910_848_000_000);

    fn parse_header(text: &str) -> Option<Micros> {
        parse_retry_after(&HeaderBlock::default().with("Retry-After", text), NOW)
    }

    proptest! {
        #![proptest_config(build_proptest_config(512))]

        #[test]
        fn seconds_and_dates_agree(seconds in 0..100_000_u64) {
            let date = httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_micros(NOW.as_micros() as u64) + Duration::from_secs(seconds));
            prop_assert_eq!(parse_header(&seconds.to_string()), Some((seconds as i64 * SECOND).min(HOUR)));
            prop_assert_eq!(parse_header(&date), parse_header(&seconds.to_string()));
        }

        #[test]
        fn any_value_is_ignored_or_at_most_one_hour(text in "[0-9.e+-]{0,25}|[ -~]{0,30}") {
            prop_assert!(parse_header(&text).is_none_or(|delay| (Micros::ZERO..=HOUR).contains(&delay)));
        }
    }
}
