//! Formats usage as CSV.

use std::borrow::Cow;

use super::views::UsageLine;

pub const USAGE_CSV_HEADER: &[u8] = b"key,account,period,allowed,limited,cost\n";

/// Returns `lines` as CSV rows, without the header row.
pub fn format_usage_csv(lines: &[UsageLine]) -> Vec<u8> {
    let mut writer = csv::WriterBuilder::new().has_headers(false).from_writer(Vec::new());
    for UsageLine { key, account, period, counts } in lines {
        let row =
            (escape_csv_formula(key), escape_csv_formula(account), period, counts.allowed, counts.limited, counts.cost);
        writer.serialize(row).expect("writing to a Vec cannot fail");
    }
    writer.into_inner().expect("writing to a Vec cannot fail")
}

/// Prefixes `'` to text that a spreadsheet would evaluate as a formula. Each `;`-separated segment is escaped,
/// because some spreadsheets split rows at semicolons.
fn escape_csv_formula(text: &str) -> Cow<'_, str> {
    let is_formula = |segment: &str| {
        segment.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠'])
    };
    if !text.split(';').any(is_formula) {
        return text.into();
    }
    text.split(';')
        .map(|segment| format!("{}{segment}", if is_formula(segment) { "'" } else { "" }))
        .collect::<Vec<_>>()
        .join(";")
        .into()
}
