//! Parsers for the value types that several sections use.

use std::ops::RangeInclusive;

use bytesize::ParseOptions;
use http::HeaderName;

use crate::config::InvalidValue;
use crate::config::diagnostic::{Diagnostics, suggest_name};
use crate::config::error::invalid;
use crate::config::serde_helpers::Spanned;
use crate::ratelimit::{Micros, parse_duration, parse_number};

pub(super) const MAX_COUNT: u64 = 1_000_000_000_000;

/// Returns a parser that matches one of `choices`, ignoring case. Its error names `field`.
pub(super) fn parse_enum<T: Copy>(field: &str, choices: &[(&str, T)]) -> impl Fn(&str) -> Result<T, InvalidValue> {
    move |text| match choices.iter().find(|choice| choice.0.eq_ignore_ascii_case(text)) {
        Some(choice) => Ok(choice.1),
        None => {
            Err(invalid!("unknown {field} `{text}`; {}", suggest_name(text, choices.iter().map(|choice| choice.0))))
        }
    }
}

pub(super) fn parse_positive_duration(text: &str) -> Result<Micros, InvalidValue> {
    match parse_duration(text).map_err(InvalidValue::new)? {
        Micros::ZERO => Err(invalid!("invalid duration `{text}`: must be greater than 0")),
        duration => Ok(duration),
    }
}

/// Parses a byte count such as `512`, `100MiB`, `1.5 GB` or `1,024kB`.
pub(super) fn parse_size(text: &str) -> Result<u64, InvalidValue> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    // bytesize does not accept digit separators.
    let number = parse_number(number).map_or_else(|_| number.trim().to_owned(), |number| number.to_string());
    // `10M` could mean either MB or MiB.
    match ParseOptions::default().reject_short_units().parse(&format!("{number}{unit}")) {
        // bytesize saturates on overflow.
        Ok(size) if size.as_u64() == u64::MAX => Err(invalid!("the size `{text}` is too large: must be under 16EiB")),
        Ok(size) => Ok(size.as_u64()),
        Err(_) => {
            Err(invalid!("invalid size `{text}`: expected a number and a unit such as B, kB, MB, GB, KiB, MiB or GiB"))
        }
    }
}

pub(super) fn parse_header_name(text: &str) -> Result<HeaderName, InvalidValue> {
    text.trim().parse().map_err(|_| invalid!("`{}` is not a header name such as \"x-api-key\"", text.escape_debug()))
}

/// Returns `None` if the field is absent or, after reporting an error, outside `range`.
pub(super) fn validate_range(
    raw: &Option<Spanned<u64>>,
    range: RangeInclusive<u64>,
    diagnostics: &mut Diagnostics<'_>,
) -> Option<u64> {
    let raw = raw.as_ref()?;
    if !range.contains(raw) {
        diagnostics.report(
            raw.span(),
            format!("{} is out of range: must be from {} to {}", **raw, range.start(), range.end()),
        );
        return None;
    }
    Some(**raw)
}

/// Validates a name that is written to the `RateLimit` header without escaping.
pub(super) fn parse_label(text: &str) -> Result<String, InvalidValue> {
    let is_allowed = |c: char| (' '..='~').contains(&c) && c != '"' && c != '\\';
    if text.is_empty() {
        return Err(invalid!("the name is empty"));
    }
    if !text.chars().all(is_allowed) {
        return Err(invalid!(
            "invalid name `{text}`: must be printable ASCII without quotes or backslashes, \
             because it is sent in a header"
        ));
    }
    Ok(text.to_owned())
}

/// Returns the one of `names` that equals `text`, or else the only one that equals it ignoring case.
pub fn resolve_name<'a>(
    field: &str,
    text: &str,
    names: impl Iterator<Item = &'a str>,
) -> Result<&'a str, InvalidValue> {
    let mut names: Vec<_> = names.collect();
    names.sort_unstable();
    let case_insensitive_matches: Vec<_> = names.iter().filter(|name| name.eq_ignore_ascii_case(text)).collect();
    match (names.iter().find(|name| **name == text), &case_insensitive_matches[..]) {
        (Some(name), _) | (None, &[name]) => Ok(name),
        _ if names.is_empty() => Err(invalid!("no {field} is named `{text}`; add a [{field}s.{text}] table")),
        _ => Err(invalid!("no {field} is named `{text}`; {}", suggest_name(text, names.iter().copied()))),
    }
}
