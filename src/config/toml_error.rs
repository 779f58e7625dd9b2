//! Rewrites the errors of `toml` and serde in TOML's terms, with a hint and without the value, which may be a secret.

use std::ops::Range;

use toml::de::{DeTable, Error};

use super::diagnostic::suggest_name;
use super::key_path::find_setting;

/// Adds a hint if the line has a look-alike character, as text pasted from a word processor or web page may.
pub(super) fn describe_syntax_error(error: &Error, text: &str) -> String {
    let (before, after) = text.split_at(text.floor_char_boundary(error.span().map_or(0, |span| span.start)));
    let line = [before.rsplit('\n').next(), after.split('\n').next()].map(Option::unwrap_or_default).concat();
    let line = line.split('#').next().unwrap_or_default();
    let hint = if line.contains(['“', '”', '„', '‘', '’']) {
        "; this line has curly quotes, and TOML requires straight quotes"
    } else if line.contains(|c: char| (c.is_whitespace() && !c.is_ascii()) || c == '\u{200b}') {
        "; this line has a non-breaking or zero-width space"
    } else if line.starts_with("```") {
        "; remove the lines with ```"
    } else {
        ""
    };
    format!("{}{hint}", error.message())
}

/// Returns the span and message for an unknown, missing or mistyped field.
pub(super) fn describe_schema_error(error: &Error, text: &str) -> (Option<Range<usize>>, String) {
    // serde-untagged converts an error inside an `Either` table to text. That replaces its span with the table's, and
    // appends the line "in `FIELD`".
    let message = error.message().trim_end();
    let (message, mistyped_field) = match message.rsplit_once("\nin `") {
        Some((message, field)) => (message.trim_end(), field.strip_suffix('`')),
        None => (message, None),
    };
    let mut quoted_names = message.split('`').skip(1).step_by(2);
    let unknown_field = quoted_names.next().filter(|_| message.starts_with("unknown field"));
    let field_span = error.span().and_then(|table_span| {
        let tree = DeTable::parse(text).ok()?;
        let table = find_setting(tree.get_ref(), &table_span)?.value.as_table()?;
        let (key, value) = table.get_key_value(unknown_field.or(mistyped_field)?)?;
        Some(if unknown_field.is_some() { key.span() } else { value.span() })
    });
    let message = match unknown_field {
        Some(field) => format!("unknown field `{field}`; {}", suggest_name(field, quoted_names)),
        None => describe_type_error(message),
    };
    (field_span.or(error.span()), message)
}

fn describe_type_error(message: &str) -> String {
    match message.strip_prefix("invalid type: ").and_then(|rest| rest.rsplit_once(", expected ")) {
        Some((actual, expected)) => {
            // serde quotes the value after its type.
            let actual = to_toml_type_name(actual.split([' ', ':']).next().unwrap_or("value"));
            let hint = match (expected, actual) {
                ("u64" | "a boolean", "string") => "; remove the quotes",
                ("a string", "number") => "; put it in quotes, with its unit if it has one",
                ("a sequence", "table") => "; a repeatable table header has double brackets, as in [[routes]]",
                ("a sequence", _) => "; put it in [brackets]",
                _ => "",
            };
            format!("expected {}, not this {actual}{hint}", to_toml_type_name(expected))
        }
        None if message.ends_with("expected u64") => "expected a whole number, 0 or more".to_owned(),
        None => message.to_owned(),
    }
}

fn to_toml_type_name(serde_name: &str) -> &str {
    match serde_name {
        "u64" => "a whole number",
        "a boolean" => "true or false",
        "a sequence" => "a list",
        "a map" => "a table",
        "integer" | "floating" => "number",
        "sequence" => "list",
        "map" => "table",
        other => other,
    }
}
