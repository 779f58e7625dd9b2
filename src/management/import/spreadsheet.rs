//! Parses the CSV dialects that spreadsheets and Airtable export, and hand-written CSV.

use csv::{ReaderBuilder, StringRecord};

use super::error::RowError;

const DELIMITERS: [u8; 4] = *b",;\t|";
/// The number of rows that are searched for the header row, which may follow a title or Excel's `sep=` line.
const MAX_HEADER_SEARCH_ROWS: usize = 20;

pub(super) struct Spreadsheet<'a> {
    text: &'a str,
    delimiter: u8,
    header: Vec<String>,
    header_row_number: usize,
}

pub(super) struct Row<'a> {
    cells: StringRecord,
    /// The row's unparsed text.
    raw: &'a str,
    /// The 1-based row number, as a spreadsheet shows it.
    number: usize,
    /// The 1-based line number, which exceeds `number` after a multi-line cell.
    line: usize,
    end: usize,
    /// The number of cells in the header row.
    column_count: usize,
}

impl<'a> Spreadsheet<'a> {
    /// Uses the first delimiter with which one of the first rows satisfies `is_header`. Returns `None` if there is none.
    pub fn parse(text: &'a str, is_header: impl Fn(&[String]) -> bool) -> Option<Self> {
        DELIMITERS.into_iter().find_map(|delimiter| {
            parse_rows(text, delimiter, 0).take(MAX_HEADER_SEARCH_ROWS).find_map(|row| {
                let header: Vec<_> = row.cells.iter().map(|name| name.trim().trim_matches('"').to_owned()).collect();
                is_header(&header).then_some(Self { text, delimiter, header, header_row_number: row.number })
            })
        })
    }

    pub fn get_header(&self) -> &[String] {
        &self.header
    }

    /// Returns the rows after the header row, except empty rows and the repeated header rows of concatenated exports.
    pub fn iter_rows(&self) -> impl Iterator<Item = Row<'a>> {
        parse_rows(self.text, self.delimiter, self.header.len()).filter(|row| {
            let cells = || row.cells.iter().map(|cell| cell.trim_start_matches('\u{feff}').trim());
            row.number > self.header_row_number
                && !cells().all(str::is_empty)
                && !cells().zip(&self.header).all(|(cell, name)| cell.eq_ignore_ascii_case(name))
        })
    }

    /// Returns true if the dates in `column` are like 31/1/2030, and false if they are like 1/31/2030. Returns `None`
    /// if all are ambiguous or both orders occur.
    pub fn detect_day_first(&self, column: usize) -> Option<bool> {
        let mut orders = self.iter_rows().filter_map(|row| {
            let (first, second, _) = parse_slash_date(row.get_cell(column)?)?;
            ((first > 12) != (second > 12)).then_some(first > 12)
        });
        let order = orders.next()?;
        orders.all(|other| other == order).then_some(order)
    }
}

impl Row<'_> {
    /// Returns the trimmed cell, or `None` if it is empty or missing.
    pub fn get_cell(&self, column: usize) -> Option<&str> {
        self.cells.get(column).map(str::trim).filter(|cell| !cell.is_empty())
    }

    pub fn format_location(&self) -> String {
        let Self { number, line, .. } = self;
        if number == line { format!("row {number}") } else { format!("row {number} (line {line})") }
    }

    /// Returns the byte offset of the end of the row in the file.
    pub fn get_end_offset(&self) -> usize {
        self.end
    }

    /// Rejects malformed rows that the CSV reader accepts but would misread.
    pub fn validate_syntax(&self) -> Result<(), RowError> {
        let has_space_before_quote =
            |cell: &str| cell.starts_with(' ') && cell.trim_start().starts_with('"') && self.raw.contains(cell);
        if self.raw.contains(['\r', '\n']) && self.raw.matches('"').count() % 2 == 1 {
            Err(RowError::UnclosedQuote)
        } else if self.cells.iter().any(has_space_before_quote) {
            Err(RowError::SpaceBeforeQuote)
        } else if (self.column_count..self.cells.len()).any(|column| self.get_cell(column).is_some()) {
            Err(RowError::TooManyCells(self.column_count))
        } else {
            Ok(())
        }
    }
}

fn parse_rows(text: &str, delimiter: u8, column_count: usize) -> impl Iterator<Item = Row<'_>> {
    let mut reader =
        ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let (mut end, mut number, mut line) = (0, 1, 1);
    std::iter::from_fn(move || {
        let mut cells = StringRecord::new();
        // Reading cannot fail: the input is UTF-8 in memory, the delimiter is ASCII, and rows may differ in length.
        reader.read_record(&mut cells).ok().filter(|has_record| *has_record)?;
        let consumed = &text[end..reader.position().byte() as usize];
        let start = end + consumed.len() - consumed.trim_start_matches(['\r', '\n']).len();
        let (raw, blank_line_count) = (consumed.trim_matches(['\r', '\n']), count_line_breaks(&text[end..start]));
        (end, number, line) = (start + raw.len(), number + blank_line_count, line + blank_line_count);
        let row = Row { cells, raw, number, line, end, column_count };
        line += count_line_breaks(raw);
        Some(row)
    })
}

fn count_line_breaks(text: &str) -> usize {
    let bytes = text.as_bytes();
    memchr::memchr2_iter(b'\r', b'\n', bytes).filter(|&index| !bytes[index..].starts_with(b"\r\n")).count()
}

/// Returns the first two numbers of a date such as 1/31/2030, and the remaining text.
fn parse_slash_date(date: &str) -> Option<(u8, u8, &str)> {
    let mut parts = date.splitn(3, '/');
    Some((parts.next()?.parse().ok()?, parts.next()?.parse().ok()?, parts.next()?))
}

/// Rewrites an ambiguous date such as 1/2/2030 as year/month/day, if `is_day_first` returns the order.
pub(super) fn normalize_date(date: &str, is_day_first: impl Fn() -> Option<bool>) -> String {
    let reorder_date = || {
        let (first, second, rest) =
            parse_slash_date(date).filter(|(first, second, _)| *first <= 12 && *second <= 12)?;
        let (year, time) = rest.split_at_checked(4).filter(|(year, _)| year.parse::<u16>().is_ok())?;
        let (day, month) = if is_day_first()? { (first, second) } else { (second, first) };
        Some(format!("{year}/{month:02}/{day:02}{time}"))
    };
    reorder_date().unwrap_or_else(|| date.to_owned())
}

/// Rejects a cell that a spreadsheet has corrupted by converting it to a number or a formula.
pub(super) fn check_cell_not_corrupted(field_name: &'static str, cell: &str) -> Result<(), RowError> {
    let is_rounded = cell.contains("E+") && cell.replace(',', ".").parse::<f64>().is_ok();
    let is_error = ["#NAME?", "#VALUE!", "#REF!", "#N/A", "#ERROR!", "#DIV/0!", "#NUM!"].contains(&cell);
    match cell {
        _ if is_rounded => Err(RowError::RoundedNumber(field_name)),
        _ if is_error || (cell.starts_with("=\"") && cell.ends_with('"')) => Err(RowError::Formula(field_name)),
        _ => Ok(()),
    }
}
