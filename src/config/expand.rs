//! Replaces the references `${NAME}` and `${file:PATH}` in every string of the file.

use std::ops::Range;

use toml::de::{DeArray, DeTable, DeValue};

use super::diagnostic::Diagnostics;
use super::{LoadMode, ReadError, read_text};

/// If a command omits one of these fields, it omits the whole table, which would be invalid or mean something else.
const ESSENTIAL_FIELDS: [&str; 8] = ["after", "field", "fields", "id", "path", "plan", "rate", "upstream"];

#[derive(Debug, thiserror::Error)]
enum ExpansionError {
    #[error("`${{` has no closing `}}`; write `$${{` for a literal `${{`")]
    Unterminated,
    #[error("the variable {0} is not set")]
    UnsetVariable(String),
    #[error("${{{0}}} is empty")]
    EmptyValue(String),
    #[error(transparent)]
    UnreadableFile(#[from] ReadError),
}

/// An unresolved reference is an error for a server and in the store's settings. A command omits any other setting
/// that has one.
pub(super) fn expand_references(
    tree: &mut DeTable<'_>,
    mode: LoadMode,
    get_variable: &dyn Fn(&str) -> Option<String>,
    diagnostics: &mut Diagnostics<'_>,
) {
    Expander { mode, get_variable, diagnostics }.expand_table(None, tree);
}

struct Expander<'a, 'b> {
    mode: LoadMode,
    get_variable: &'a dyn Fn(&str) -> Option<String>,
    diagnostics: &'a mut Diagnostics<'b>,
}

impl Expander<'_, '_> {
    /// Returns false if `table` must be omitted. `section` is its top-level key, or `None` for the root.
    fn expand_table(&mut self, section: Option<&str>, table: &mut DeTable<'_>) -> bool {
        let mut omitted_fields = Vec::new();
        for (name, item) in table.iter_mut() {
            let (name, span) = (name.get_ref(), item.span());
            if !self.expand_value(section.unwrap_or(name), name, item.get_mut(), span) {
                omitted_fields.push(name.to_string());
            }
        }
        omitted_fields.iter().for_each(|name| drop(table.remove(name.as_str())));
        !omitted_fields.iter().any(|name| ESSENTIAL_FIELDS.contains(&name.as_str()))
    }

    /// Returns false if `value` must be omitted.
    fn expand_value(&mut self, section: &str, field: &str, value: &mut DeValue<'_>, span: Range<usize>) -> bool {
        match value {
            // A command reads only the names of an upstream's headers.
            // A table with `url` is an upstream named `headers`.
            DeValue::Table(headers)
                if self.mode == LoadMode::Command
                    && (section, field) == ("upstreams", "headers")
                    && !headers.contains_key("url") => {}
            DeValue::String(text) if text.contains("${") => match self.expand_text(text, &span) {
                Ok(expanded) => *text = expanded.into(),
                Err(error) => return self.handle_unresolved(section, field, span, &error),
            },
            // An unquoted TOML date is equivalent to a quoted one.
            DeValue::Datetime(datetime) => *value = DeValue::String(datetime.to_string().into()),
            DeValue::Array(items) => {
                let had_items = !items.is_empty();
                let retained_items = std::mem::replace(items, DeArray::new()).into_iter().filter_map(|mut item| {
                    let span = item.span();
                    self.expand_value(section, field, item.get_mut(), span).then_some(item)
                });
                *items = retained_items.collect();
                return !had_items || !items.is_empty();
            }
            DeValue::Table(table) => return self.expand_table(Some(section), table),
            _ => {}
        }
        true
    }

    /// Returns false if the value with the unresolved reference must be omitted.
    fn handle_unresolved(&mut self, section: &str, field: &str, span: Range<usize>, error: &ExpansionError) -> bool {
        if self.mode == LoadMode::Server || section == "redis" || field == "data_dir" {
            self.diagnostics.report(span, error);
            return true;
        }
        match (section, field) {
            // A command authenticates no request, so the key is complete without it.
            ("keys", "secret" | "sha256") => false,
            // A command only displays these, so the reference stays as written.
            ("routes", "base" | "table") => true,
            _ => {
                eprintln!("note: {error}, so `{field}` in `{section}` is ignored");
                false
            }
        }
    }

    fn expand_text(&mut self, text: &str, span: &Range<usize>) -> Result<String, ExpansionError> {
        let (mut expanded, mut rest) = (String::new(), text);
        while let Some((before, after)) = rest.split_once("${") {
            expanded.push_str(before);
            if before.ends_with('$') {
                expanded.push('{');
                rest = after;
                continue;
            }
            let (name, after) = after.split_once('}').ok_or(ExpansionError::Unterminated)?;
            let value = self.resolve_reference(name.trim())?;
            self.diagnostics.record_expansion(span.clone(), &format!("${{{name}}}"), &value);
            expanded.push_str(&value);
            rest = after;
        }
        Ok(expanded + rest)
    }

    fn resolve_reference(&mut self, name: &str) -> Result<String, ExpansionError> {
        let value = match name.strip_prefix("file:") {
            Some(path) => read_text(&self.diagnostics.watch_file(path))?,
            None => (self.get_variable)(name).ok_or_else(|| ExpansionError::UnsetVariable(name.into()))?,
        };
        match value.trim() {
            "" => Err(ExpansionError::EmptyValue(name.into())),
            value => Ok(value.to_owned()),
        }
    }
}
