//! Parses and formats rates, durations and numbers.

use std::fmt;
use std::str::FromStr;

use super::parse_error::MAX_RATE_COUNT;
use super::{DAY, HOUR, MILLISECOND, MINUTE, Micros, ParseError, SECOND};

const MAX_DURATION: Micros = Micros::from_days(3660);

struct Unit {
    duration: Micros,
    symbol: &'static str,
    name: &'static str,
    aliases: &'static [&'static str],
}

/// In descending order of duration.
const UNITS: [Unit; 6] = [
    Unit { duration: Micros::from_days(7), symbol: "w", name: "week", aliases: &["wk"] },
    Unit { duration: DAY, symbol: "d", name: "day", aliases: &[] },
    Unit { duration: HOUR, symbol: "h", name: "hour", aliases: &["hr"] },
    Unit { duration: MINUTE, symbol: "m", name: "minute", aliases: &["min"] },
    Unit { duration: SECOND, symbol: "s", name: "second", aliases: &["sec"] },
    Unit { duration: MILLISECOND, symbol: "ms", name: "millisecond", aliases: &["msec", "milli"] },
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub count: u64,
    pub window: Window,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Window {
    Duration(Micros),
    Month,
}

impl FromStr for Rate {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase();
        let (count, window) = text
            .split_once('/')
            .or_else(|| text.split_once(" per "))
            .ok_or_else(|| ParseError::InvalidRate(text.clone()))?;
        let count = count.trim().trim_end_matches("requests").trim_end_matches("request");
        let count = parse_number(count)?;
        if !(1..=MAX_RATE_COUNT).contains(&count) {
            return Err(ParseError::CountOutOfRange(count));
        }
        let window = window.trim();
        let window = match window.trim_start_matches('1').trim_start() {
            "month" | "months" | "mo" if !window.starts_with("11") => Window::Month,
            _ if window.starts_with(char::is_alphabetic) => Window::Duration(parse_duration(&format!("1{window}"))?),
            _ => Window::Duration(parse_duration(window)?),
        };
        if window == Window::Duration(Micros::ZERO) {
            return Err(ParseError::ZeroWindow(text));
        }
        Ok(Self { count, window })
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.count, self.window)
    }
}

/// Formats the canonical form, which is also a limit's default name.
impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Month => f.write_str("month"),
            Self::Duration(duration) => match UNITS.iter().find(|unit| unit.duration == duration) {
                Some(unit) => f.write_str(unit.name),
                None => f.write_str(&format_duration(duration)),
            },
        }
    }
}

/// Formats `duration` in the largest unit, up to days, that divides it: `90s`, `15m`.
pub fn format_duration(duration: Micros) -> String {
    let unit = UNITS[1..].iter().find(|unit| duration % unit.duration == Micros::ZERO).unwrap_or(&UNITS[5]);
    format!("{}{}", duration / unit.duration, unit.symbol)
}

/// Parses an unsigned integer with optional thousands separators: `1,000`, `1_000`, `1 000`.
pub fn parse_number(text: &str) -> Result<u64, ParseError> {
    let text = text.trim();
    let groups: Vec<_> = text.split([',', '_', ' ']).collect();
    let digits = groups.concat();
    let has_valid_groups = groups[1..].iter().all(|group| group.len() == 3) && !groups[0].is_empty();
    if !has_valid_groups || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(ParseError::InvalidNumber(text.into()));
    }
    digits.parse().map_err(|_| ParseError::NumberTooLarge(text.into()))
}

/// Parses a duration such as `250ms`, `1.5s`, `2 Minutes`, `1h30m` or `0`.
pub fn parse_duration(text: &str) -> Result<Micros, ParseError> {
    let text = text.trim().to_lowercase();
    if text == "0" {
        return Ok(Micros::ZERO);
    }
    let (mut unparsed, mut total) = (text.as_str(), 0.0);
    loop {
        let (number, remainder) = split_while(unparsed, |character| character.is_ascii_digit() || character == '.');
        let (unit, remainder) = split_while(remainder, char::is_alphabetic);
        let number: f64 = number.parse().map_err(|_| ParseError::InvalidDuration(text.clone()))?;
        total += number * parse_unit(unit, &text)?.as_micros() as f64;
        unparsed = remainder;
        if unparsed.is_empty() {
            break;
        }
    }
    let total = Micros::from_micros(total.round() as i64);
    if total > MAX_DURATION {
        return Err(ParseError::DurationTooLong(text));
    }
    if total % MILLISECOND != Micros::ZERO {
        return Err(ParseError::FractionalMilliseconds(text));
    }
    Ok(total)
}

/// Returns the longest prefix whose characters match `predicate`, and the remainder without leading whitespace.
fn split_while(text: &str, predicate: impl Fn(char) -> bool) -> (&str, &str) {
    let (prefix, remainder) = text.split_at(text.find(|character| !predicate(character)).unwrap_or(text.len()));
    (prefix, remainder.trim_start())
}

/// Returns the duration of the unit `word`. `duration_text` is the text that contains it, for the error.
fn parse_unit(word: &str, duration_text: &str) -> Result<Micros, ParseError> {
    let singular = word.strip_suffix('s').unwrap_or(word);
    let is_match = |unit: &&Unit| word == unit.symbol || singular == unit.name || unit.aliases.contains(&singular);
    if let Some(unit) = UNITS.iter().find(is_match) {
        return Ok(unit.duration);
    }
    if word.is_empty() {
        return Err(ParseError::MissingUnit(duration_text.into()));
    }
    let names = UNITS.iter().map(|unit| unit.name).chain(["month"]);
    Err(match names.min_by_key(|name| strsim::damerau_levenshtein(name, singular)) {
        Some("month") if singular == "month" => ParseError::MonthUnit(duration_text.into()),
        Some(suggestion) if strsim::damerau_levenshtein(suggestion, singular) <= 2 => {
            ParseError::MisspelledUnit { unit: word.into(), suggestion }
        }
        _ => ParseError::UnknownUnit(word.into()),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::build_proptest_config;

    #[test]
    fn rates_parse_from_common_spellings() {
        for (text, expected) in [
            ("10/minute", "10/minute"),
            (" 10 / min ", "10/minute"),
            ("10 per Minute", "10/minute"),
            ("10\u{a0}per\u{a0}minute", "10/minute"),
            ("10 requests per 60 seconds", "10/minute"),
            ("1,000/hour", "1000/hour"),
            ("100/100s", "100/100s"),
            ("1/200ms", "1/200ms"),
            ("5/1.5s", "5/1500ms"),
            ("5/1h30m", "5/90m"),
            ("7/24h", "7/day"),
            ("1_000_000/1 Month", "1000000/month"),
        ] {
            assert_eq!(text.parse::<Rate>().unwrap().to_string(), expected);
        }
    }

    #[test]
    fn invalid_rates_report_the_reason() {
        for (text, expected_message) in [
            ("10", "`10` is not a rate; expected a number and a window"),
            ("10/0.5ms", "`0.5ms` must be a whole number of milliseconds"),
            ("0/minute", "from 1"),
            ("1.000/hour", "whole number"),
            ("1,5/hour", "whole number"),
            ("-1/hour", "whole number"),
            ("10/minuet", "did you mean `minute`"),
            ("10/60", "needs a unit"),
            ("10/0s", "longer than zero"),
            ("10/2months", "months differ"),
            ("10/11months", "months differ"),
            ("10/99999d", "ten years"),
        ] {
            let error = text.parse::<Rate>().unwrap_err().to_string();
            assert!(error.contains(expected_message), "{text}: {error}");
        }
    }

    proptest! {
        #![proptest_config(build_proptest_config(512))]

        #[test]
        fn rate_round_trips_through_its_canonical_form(
            count in 1..=MAX_RATE_COUNT,
            unit_count in 1..500_i64,
            unit_index in 0..UNITS.len(),
        ) {
            let rate = Rate { count, window: Window::Duration(unit_count * UNITS[unit_index].duration) };
            prop_assert_eq!(rate.to_string().parse(), Ok(rate));
        }

        #[test]
        fn parsed_rate_has_nonzero_count_and_window(
            text in "[0-9,. ]{0,8}(/| per |)[0-9. ]{0,5}(ms|s|min|month|\\PC{0,4})",
        ) {
            if let Ok(rate) = text.parse::<Rate>() {
                prop_assert!(rate.count > 0 && rate.window != Window::Duration(Micros::ZERO));
            }
        }
    }
}
