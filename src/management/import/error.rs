//! The validation errors of an import. No message quotes a secret.

use std::sync::Arc;

use crate::management::parameter_error::ParameterError;

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error("the file is empty")]
    EmptyFile,
    /// Does not quote the first row, which contains a secret if it is not a header row.
    #[error(
        "the first row must name the columns, among them `id`, and `secret` or `sha256`; map other names with \
         `--map COLUMN=id --map COLUMN=secret`, or the admin API's query parameter `map`"
    )]
    MissingHeader,
    #[error("invalid --map `{}`: expected COLUMN=FIELD, where FIELD is one of {field_names}", mapping.escape_debug())]
    InvalidMapping { mapping: String, field_names: String },
    #[error("--map or --ignore names the column `{}`, which is not in the file", .0.escape_debug())]
    ColumnNotFound(String),
    #[error("--map and --ignore have conflicting rules for the column `{}`", .0.escape_debug())]
    ConflictingRules(String),
    #[error(
        "columns {first_number} and {second_number} are both read as `{field_name}`; \
         add `--ignore {first_number}` or `--ignore {second_number}`"
    )]
    DuplicateField { field_name: String, first_number: usize, second_number: usize },
    #[error("{}", describe_unknown_columns(labels, field_names))]
    UnknownColumns { labels: Vec<String>, field_names: String },
    #[error("{}", describe_invalid_row(location, cause))]
    InvalidRow { location: String, cause: RowError },
}

#[derive(Debug, thiserror::Error)]
pub enum RowError {
    #[error("a quote is never closed, so the following rows are read as part of its cell")]
    UnclosedQuote,
    #[error("a space comes before a cell's opening quote, which makes the quotes part of the cell; remove the space")]
    SpaceBeforeQuote,
    #[error("it has more cells than the {0} of the header row; put quotes around a cell that contains the delimiter")]
    TooManyCells(usize),
    #[error("its {0} looks like a number that a spreadsheet has rounded; format the column as text")]
    RoundedNumber(&'static str),
    #[error("its {0} looks like a spreadsheet's formula or error value; format the column as text")]
    Formula(&'static str),
    /// The message of the parser for a `secret` or a `sha256`.
    #[error("{0}")]
    InvalidSecret(String),
    #[error("it has neither a secret nor a sha256")]
    MissingSecret,
    #[error("its sha256 is not the digest of its secret")]
    DigestMismatch,
    #[error("the id `{0}` is in an earlier row too")]
    DuplicateId(Arc<str>),
    #[error("a key with the id `{0}` exists already")]
    KeyExists(Arc<str>),
    #[error("`{id}` has the same secret as `{other_id}`")]
    DuplicateSecret { id: Arc<str>, other_id: Arc<str> },
    #[error(
        "the column `{}` is empty, which is ambiguous among its other values; write {expected}, or skip the column with `{}`",
        label.escape_debug(),
        format_flag("ignore", label)
    )]
    EmptyStatus { label: String, expected: &'static str },
    #[error(
        "the column `{}` has the unknown value `{}`; write {expected}, or skip the column with `{}`",
        label.escape_debug(),
        value.escape_debug(),
        format_flag("ignore", label)
    )]
    UnknownStatus { label: String, value: String, expected: &'static str },
    #[error(transparent)]
    Parameter(#[from] ParameterError),
}

fn describe_invalid_row(location: &str, cause: &RowError) -> String {
    let cause = cause.to_string();
    // A cause can end with a suggestion such as "did you mean `pro`?".
    let continuation = if cause.ends_with('?') { " Nothing" } else { "; nothing" };
    format!("{location}: {cause}{continuation} was imported")
}

fn describe_unknown_columns(labels: &[String], field_names: &str) -> String {
    let names: Vec<_> = labels.iter().map(|label| format!("`{}`", label.escape_debug())).collect();
    let ignore_flags: Vec<_> = labels.iter().map(|label| format_flag("ignore", label)).collect();
    format!(
        "unknown {} {}; nothing was imported. Read a column with `{}`, where FIELD is one of {field_names}, or skip it with `{}`. \
         The admin API takes the query parameters `map` and `ignore`",
        if labels.len() == 1 { "column" } else { "columns" },
        names.join(", "),
        format_flag("map", &format!("{}=FIELD", labels[0])),
        ignore_flags.join(" "),
    )
}

/// Formats a flag with its value quoted for a POSIX shell.
fn format_flag(name: &str, value: &str) -> String {
    let separator = if value.starts_with('-') { '=' } else { ' ' };
    if value.chars().all(|character| character.is_alphanumeric() || "_-=.".contains(character)) {
        return format!("--{name}{separator}{value}");
    }
    format!("--{name}{separator}'{}'", value.replace(char::is_control, " ").replace('\'', r"'\''"))
}
