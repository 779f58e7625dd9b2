//! Parses timestamps from the config, the CLI and imported files.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use super::{ParseError, UnixMicros, parse_duration};

/// The date formats that spreadsheets and Airtable export.
const DATE_FORMATS: [&str; 10] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%m/%d/%Y",
    "%d/%m/%Y",
    "%d.%m.%Y",
    "%B %d, %Y",
    "%d %B %Y",
    "%b %d, %Y",
    "%d %b %Y",
    "%d-%b-%Y",
];
const TIME_FORMATS: [&str; 7] = ["", " %H:%M", " %H:%M:%S", "T%H:%M", "T%H:%M:%S", " %I:%M%p", " %I:%M %p"];

/// Parses an RFC 3339 timestamp, a UTC date with an optional time, or, if `now` is given, a duration after `now`.
///
/// A date such as `1/2/2030`, which is valid with either the day or the month first, is an error.
pub fn parse_timestamp(text: &str, now: Option<UnixMicros>) -> Result<Timestamp, ParseError> {
    let text = text.trim();
    let parse_relative = || Some((now? + parse_duration(text).ok()?).to_timestamp());
    if let Some(timestamp) = text.parse().ok().or_else(parse_relative) {
        return Ok(timestamp);
    }
    let parse_format = |format: String| DateTime::strptime(format, text).ok().filter(|parsed| parsed.year() >= 1970);
    let mut candidates = DATE_FORMATS
        .iter()
        .filter_map(|date| TIME_FORMATS.iter().find_map(|time| parse_format(format!("{date}{time}"))));
    let date_time = candidates.next().ok_or_else(|| ParseError::InvalidDate(text.into()))?;
    if text.contains('/') && candidates.any(|candidate| candidate != date_time) {
        return Err(ParseError::AmbiguousDate(text.into()));
    }
    TimeZone::UTC.to_timestamp(date_time).map_err(|_| ParseError::DateOutOfRange(text.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spreadsheet_dates_parse_unless_ambiguous() {
        for text in [
            "2030-01-31",
            "2030-01-31T01:00:00+01:00",
            "1/31/2030",
            "31/1/2030 0:00",
            "31.01.2030",
            "31-Jan-2030",
            "31 Jan 2030",
            "Jan 31, 2030",
            "January 31, 2030 12:00am",
        ] {
            assert_eq!(parse_timestamp(text, None).unwrap().to_string(), "2030-01-31T00:00:00Z", "{text}");
        }
        let error = parse_timestamp("1/2/2030", None).unwrap_err();
        assert_eq!(error, ParseError::AmbiguousDate("1/2/2030".into()));
        assert!(error.to_string().contains("order of day and month"));
        assert!(parse_timestamp("1/31/30", None).is_err() && parse_timestamp("47514", None).is_err());
    }
}
