//! Finds the setting at a span of the file, so that an error can name it.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

pub(super) struct Setting<'a, 'i> {
    /// For example `routes[0].queue.batch`.
    pub key_path: String,
    pub value: &'a DeValue<'i>,
}

/// Returns the innermost setting whose value has exactly `span`.
pub(super) fn find_setting<'a, 'i>(table: &'a DeTable<'i>, span: &Range<usize>) -> Option<Setting<'a, 'i>> {
    table.iter().find_map(|(key, value)| {
        let setting = find_in_value(value, span)?;
        Some(Setting { key_path: format!("{}{}", key.get_ref().escape_debug(), setting.key_path), ..setting })
    })
}

/// The result's `key_path` is relative to `value`.
fn find_in_value<'a, 'i>(value: &'a Spanned<DeValue<'i>>, span: &Range<usize>) -> Option<Setting<'a, 'i>> {
    let descendant = match value.get_ref() {
        DeValue::Table(table) => {
            find_setting(table, span).map(|setting| Setting { key_path: format!(".{}", setting.key_path), ..setting })
        }
        DeValue::Array(items) => items.iter().enumerate().find_map(|(index, item)| {
            let setting = find_in_value(item, span)?;
            Some(Setting { key_path: format!("[{index}]{}", setting.key_path), ..setting })
        }),
        _ => None,
    };
    descendant.or_else(|| (value.span() == *span).then(|| Setting { key_path: String::new(), value: value.get_ref() }))
}
