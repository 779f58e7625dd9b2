//! Reads the columns that mark an imported key as revoked or expired.

use jiff::Timestamp;
use jiff::civil::DateTime;

use super::columns::{REVOKED_WORDS, StatusField, get_column_label};
use super::error::RowError;
use super::spreadsheet::{Row, Spreadsheet, normalize_date};
use crate::management::parameter_error::ParameterError;
use crate::ratelimit::parse_timestamp;

const ACTIVE_WORDS: [&str; 6] = ["active", "enabled", "valid", "live", "trial", "trialing"];
/// Includes Airtable's `checked`, and Excel's booleans in German, French, Spanish and Dutch.
const TRUE_WORDS: [&str; 20] = [
    "true",
    "t",
    "yes",
    "y",
    "1",
    "1.0",
    "on",
    "checked",
    "✓",
    "✔",
    "✅",
    "☑",
    "wahr",
    "vrai",
    "verdadero",
    "waar",
    "ja",
    "oui",
    "sí",
    "si",
];
const FALSE_WORDS: [&str; 17] = [
    "false",
    "f",
    "no",
    "n",
    "0",
    "0.0",
    "off",
    "unchecked",
    "✗",
    "❌",
    "☐",
    "falsch",
    "faux",
    "falso",
    "onwaar",
    "nein",
    "non",
];
const NULL_WORDS: [&str; 6] = ["null", "\\n", "none", "nil", "n/a", "-"];
/// How MySQL and Go write a timestamp that is not set.
const ZERO_DATES: [&str; 2] = ["0000-00-00", "0001-01-01"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RowStatus {
    Active,
    Revoked,
    Expired,
    ExpiresAt(Timestamp),
}

pub(super) struct StatusColumn {
    index: usize,
    label: String,
    field: StatusField,
    /// Whether any cell explicitly marks a key as active, and as not active. An empty cell or an `x` means the
    /// opposite of the explicit values, so it is ambiguous in a column that spells out its usual meaning.
    has_active_value: bool,
    has_inactive_value: bool,
    is_day_first: Option<bool>,
}

impl StatusColumn {
    pub fn new(spreadsheet: &Spreadsheet<'_>, index: usize, field: StatusField) -> Self {
        let (mut has_active_value, mut has_inactive_value) = (false, false);
        for status in
            spreadsheet.iter_rows().filter_map(|row| parse_word(field, &normalize_value(row.get_cell(index)?)))
        {
            has_active_value |= status == RowStatus::Active;
            has_inactive_value |= status != RowStatus::Active;
        }
        let is_day_first = if field == StatusField::Expired { spreadsheet.detect_day_first(index) } else { None };
        let label = get_column_label(spreadsheet.get_header(), index);
        Self { index, label, field, has_active_value, has_inactive_value, is_day_first }
    }

    pub fn read_status(&self, row: &Row<'_>) -> Result<RowStatus, RowError> {
        let cell = row.get_cell(self.index).unwrap_or_default();
        let value = normalize_value(cell);
        let status = match self.field {
            StatusField::Status if is_null(&value) => (!self.has_active_value).then_some(RowStatus::Active),
            // Airtable exports an unchecked checkbox as an empty cell.
            StatusField::Active if is_null(&value) => (!self.has_inactive_value).then_some(RowStatus::Revoked),
            _ if is_null(&value) => Some(RowStatus::Active),
            _ if value == "x" && !self.has_active_value && !self.has_inactive_value => parse_word(self.field, "true"),
            StatusField::Revoked if is_date(cell) => Some(RowStatus::Revoked),
            StatusField::Expired if is_date(cell) => {
                let timestamp = parse_timestamp(&normalize_date(cell, || self.is_day_first), None);
                Some(RowStatus::ExpiresAt(timestamp.map_err(|error| ParameterError::from_timestamp("expired", error))?))
            }
            _ => parse_word(self.field, &value),
        };
        status.ok_or_else(|| self.build_value_error(cell))
    }

    fn build_value_error(&self, cell: &str) -> RowError {
        let expected = match self.field {
            StatusField::Status => "active, revoked or expired",
            StatusField::Active => "true or false",
            StatusField::Revoked | StatusField::Expired => "true, false or a date",
        };
        let label = self.label.clone();
        match cell {
            "" => RowError::EmptyStatus { label, expected },
            _ => RowError::UnknownStatus { label, value: cell.to_owned(), expected },
        }
    }
}

/// Returns whether `cell` is a database's notation for a missing value.
pub(super) fn is_null(cell: &str) -> bool {
    cell.is_empty()
        || NULL_WORDS.iter().any(|word| word.eq_ignore_ascii_case(cell))
        || ZERO_DATES.iter().any(|date| cell.starts_with(date))
}

/// Converts to lowercase, and removes the emoji variation selector.
fn normalize_value(cell: &str) -> String {
    cell.replace('\u{fe0f}', "").to_lowercase()
}

fn parse_word(field: StatusField, value: &str) -> Option<RowStatus> {
    // Single-select options often have an emoji before or after the word.
    let word = value.trim_matches(|character: char| {
        character.is_whitespace() || (!character.is_ascii() && !character.is_alphanumeric())
    });
    let boolean = TRUE_WORDS.contains(&value).then_some(true).or(FALSE_WORDS.contains(&value).then_some(false));
    match (field, boolean) {
        _ if ACTIVE_WORDS.contains(&word) => Some(RowStatus::Active),
        _ if REVOKED_WORDS.contains(&word) => Some(RowStatus::Revoked),
        _ if word == "expired" => Some(RowStatus::Expired),
        // A status of 0 or 1 can be an enum's value as well as a boolean.
        (StatusField::Status, _) | (_, None) => None,
        (StatusField::Active, Some(false)) | (StatusField::Revoked, Some(true)) => Some(RowStatus::Revoked),
        (StatusField::Expired, Some(true)) => Some(RowStatus::Expired),
        _ => Some(RowStatus::Active),
    }
}

/// Accepts a Unix timestamp, and either order of day and month.
fn is_date(cell: &str) -> bool {
    cell.parse::<u64>().is_ok_and(|seconds| seconds >= 1_000_000_000)
        || cell.parse::<DateTime>().is_ok()
        || parse_timestamp(&normalize_date(cell.trim_end_matches(" UTC"), || Some(true)), None).is_ok()
}
