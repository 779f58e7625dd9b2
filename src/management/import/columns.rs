//! Assigns each column of an import to a field, by its name or by `--map` and `--ignore`.

use serde::Deserialize;
use utoipa::IntoParams;

use super::error::ImportError;
use super::spreadsheet::Spreadsheet;

#[derive(Debug, Default, Deserialize, IntoParams, clap::Args)]
#[into_params(parameter_in = Query)]
pub struct ImportOptions {
    /// Read a column, given by name or number, as one of the fields id, secret, sha256, plan, account, expires, note,
    /// status, active, revoked and expired, as in "API key=secret". Repeatable
    #[arg(long, value_name = "COLUMN=FIELD")]
    #[serde(default)]
    pub map: Vec<String>,
    /// Do not read this column, given by name or number. Repeatable
    #[arg(long, value_name = "COLUMN")]
    #[serde(default)]
    pub ignore: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Field {
    Id,
    Secret,
    Sha256,
    Plan,
    Account,
    Expires,
    Note,
    Status(StatusField),
}

/// The fields that decide whether a key is active. Several columns can have the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StatusField {
    /// A word such as `active` or `revoked`.
    Status,
    /// A boolean that is true for an active key.
    Active,
    /// A boolean or a date that is set for a revoked key.
    Revoked,
    /// A boolean that is true for an expired key, or the expiry date.
    Expired,
}

const FIELDS: [(&str, Field); 11] = [
    ("id", Field::Id),
    ("secret", Field::Secret),
    ("sha256", Field::Sha256),
    ("plan", Field::Plan),
    ("account", Field::Account),
    ("expires", Field::Expires),
    ("note", Field::Note),
    ("status", Field::Status(StatusField::Status)),
    ("active", Field::Status(StatusField::Active)),
    ("revoked", Field::Status(StatusField::Revoked)),
    ("expired", Field::Status(StatusField::Expired)),
];

/// Words that mark a key as revoked, both as a column name and as a value.
pub(super) const REVOKED_WORDS: [&str; 11] = [
    "revoked",
    "disabled",
    "inactive",
    "deactivated",
    "deleted",
    "archived",
    "suspended",
    "blocked",
    "banned",
    "canceled",
    "cancelled",
];

/// The parsed options: each `COLUMN` with its field, or with `None` if it is ignored.
pub(super) struct ColumnRules<'a>(Vec<(&'a str, Option<Field>)>);

pub(super) struct ColumnMapping {
    /// The field of each column, by index.
    fields: Vec<Option<Field>>,
    pub ignored_columns: Vec<String>,
}

impl<'a> ColumnRules<'a> {
    pub fn parse(options: &'a ImportOptions) -> Result<Self, ImportError> {
        let mappings = options.map.iter().map(|mapping| {
            let parsed = mapping.rsplit_once('=').and_then(|(column, field)| Some((column, recognize_field(field)?)));
            let (column, field) = parsed.ok_or_else(|| ImportError::InvalidMapping {
                mapping: mapping.clone(),
                field_names: format_field_names(),
            })?;
            Ok((column, Some(field)))
        });
        let ignored = options.ignore.iter().map(|column| Ok((column.as_str(), None)));
        mappings.chain(ignored).collect::<Result<_, _>>().map(Self)
    }

    /// Returns whether `names` has the required columns. A mapping by number matches any row, so at least one
    /// column must also be identified by name, or the first data row of a file without a header would match.
    pub fn is_header(&self, names: &[String]) -> bool {
        let get_field = |index: usize| match self.find_rules(names, index).next() {
            Some(field) => field,
            None => recognize_field(&names[index]),
        };
        let fields: Vec<_> = (0..names.len()).filter_map(get_field).collect();
        let is_known_name = |name: &String| {
            recognize_field(name).is_some() || self.0.iter().any(|(column, _)| is_same_name(column, name))
        };
        fields.contains(&Field::Id)
            && (fields.contains(&Field::Secret) || fields.contains(&Field::Sha256))
            && names.iter().any(is_known_name)
    }

    pub fn map_columns(&self, spreadsheet: &Spreadsheet<'_>) -> Result<ColumnMapping, ImportError> {
        let names = spreadsheet.get_header();
        let is_missing = |column: &str| !(0..names.len()).any(|index| selects_column(column, names, index));
        if let Some((column, _)) = self.0.iter().find(|(column, _)| is_missing(column)) {
            return Err(ImportError::ColumnNotFound((*column).to_owned()));
        }
        let (mut mapping, mut unknown_labels) =
            (ColumnMapping { fields: Vec::new(), ignored_columns: Vec::new() }, Vec::new());
        for (index, name) in names.iter().enumerate() {
            let label = get_column_label(names, index);
            let field = match self.find_rules(names, index).collect::<Vec<_>>()[..] {
                [] => {
                    let field = recognize_field(name);
                    if field.is_none()
                        && (!name.is_empty() || spreadsheet.iter_rows().any(|row| row.get_cell(index).is_some()))
                    {
                        unknown_labels.push(label);
                    }
                    field
                }
                [field, ref others @ ..] if others.iter().all(|other| *other == field) => {
                    mapping.ignored_columns.extend(field.is_none().then_some(label));
                    field
                }
                _ => return Err(ImportError::ConflictingRules(label)),
            };
            if let Some(field) = field.filter(|field| !matches!(field, Field::Status(_)))
                && let Some(first_index) = mapping.find_column(field)
            {
                return Err(ImportError::DuplicateField {
                    field_name: format!("{field:?}").to_lowercase(),
                    first_number: first_index + 1,
                    second_number: index + 1,
                });
            }
            mapping.fields.push(field);
        }
        if unknown_labels.is_empty() {
            Ok(mapping)
        } else {
            Err(ImportError::UnknownColumns { labels: unknown_labels, field_names: format_field_names() })
        }
    }

    fn find_rules(&self, names: &[String], index: usize) -> impl Iterator<Item = Option<Field>> {
        self.0.iter().filter(move |(column, _)| selects_column(column, names, index)).map(|(_, field)| *field)
    }
}

impl ColumnMapping {
    pub fn find_column(&self, field: Field) -> Option<usize> {
        self.fields.iter().position(|other| *other == Some(field))
    }

    pub fn list_status_columns(&self) -> impl Iterator<Item = (usize, StatusField)> {
        self.fields.iter().enumerate().filter_map(|(index, field)| match field {
            Some(Field::Status(field)) => Some((index, *field)),
            _ => None,
        })
    }
}

/// Returns the column's name, or its 1-based number if it has none. Both are valid as `COLUMN`.
pub(super) fn get_column_label(names: &[String], index: usize) -> String {
    if names[index].is_empty() { (index + 1).to_string() } else { names[index].clone() }
}

/// `column` is a name, or a 1-based number if no column has that name.
fn selects_column(column: &str, names: &[String], index: usize) -> bool {
    is_same_name(column, &names[index])
        || (column.trim().parse() == Ok(index + 1) && !names.iter().any(|name| is_same_name(column, name)))
}

fn is_same_name(column: &str, name: &str) -> bool {
    !name.is_empty() && column.trim().to_lowercase() == name.to_lowercase()
}

fn recognize_field(name: &str) -> Option<Field> {
    let name = name.replace(['-', '_', ' ', '?'], "").to_lowercase();
    if let Some((_, field)) = FIELDS.iter().find(|(field_name, _)| *field_name == name) {
        return Some(*field);
    }
    let predicate = name.strip_prefix("is").unwrap_or(&name);
    let stem = ["at", "on", "date"].iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(predicate);
    match (predicate, stem) {
        ("state" | "keystatus", _) => Some(Field::Status(StatusField::Status)),
        ("active" | "enabled" | "valid", _) => Some(Field::Status(StatusField::Active)),
        (_, "expired") => Some(Field::Status(StatusField::Expired)),
        (_, "expires" | "expiry" | "expiration" | "validuntil") => Some(Field::Expires),
        ("notes", _) => Some(Field::Note),
        _ => REVOKED_WORDS.contains(&stem).then_some(Field::Status(StatusField::Revoked)),
    }
}

fn format_field_names() -> String {
    FIELDS.map(|(name, _)| name).join(", ")
}
