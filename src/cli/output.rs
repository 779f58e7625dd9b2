//! Writes a command's output to stdout, as text tables or JSON.

use std::fmt::Display;
use std::io::{BufWriter, Stdout, Write, stdout};

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;
use tabwriter::TabWriter;

pub(super) struct Output {
    pub is_json: bool,
    writer: BufWriter<Stdout>,
    /// The number of elements that `print_json_items` has printed.
    json_item_count: usize,
}

impl Output {
    pub fn new(is_json: bool) -> Self {
        Self { is_json, writer: BufWriter::new(stdout()), json_item_count: 0 }
    }

    pub fn write_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.writer.write_all(bytes)?)
    }

    pub fn print_line(&mut self, text: impl Display) -> Result<()> {
        Ok(writeln!(self.writer, "{text}")?)
    }

    pub fn print_json(&mut self, value: &impl Serialize) -> Result<()> {
        self.print_line(serde_json::to_string_pretty(value)?)
    }

    /// Prints `value` with `--json`, and `text` default.
    pub fn print_json_or_text(&mut self, value: &impl Serialize, text: impl Display) -> Result<()> {
        if self.is_json { self.print_json(value) } else { self.print_line(text) }
    }

    /// Appends `items` to a streamed JSON array, which `print_list` closes.
    pub fn print_json_items(&mut self, items: &[impl Serialize]) -> Result<()> {
        for item in items {
            write!(
                self.writer,
                "{}\n  {}",
                if self.json_item_count == 0 { "[" } else { "," },
                serde_json::to_string(item)?
            )?;
            self.json_item_count += 1;
        }
        Ok(())
    }

    fn close_json_array(&mut self) -> Result<()> {
        self.print_line(if self.json_item_count == 0 { "[]" } else { "\n]" })
    }

    /// Prints `items` as a JSON array with `--json`. Otherwise prints a table, or `empty_message` if there are no items.
    pub fn print_list<T: Serialize, const N: usize>(
        &mut self,
        items: &[T],
        header: [&str; N],
        empty_message: &str,
        format_row: impl Fn(&T) -> [String; N],
    ) -> Result<()> {
        match items {
            _ if self.is_json => self.print_json_items(items).and_then(|()| self.close_json_array()),
            [] => self.print_line(empty_message),
            _ => self.print_table(std::iter::once(header.map(str::to_uppercase)).chain(items.iter().map(format_row))),
        }
    }

    /// Prints a table of names and values, omitting each property whose value is `None`.
    pub fn print_properties<'a>(
        &mut self,
        properties: impl IntoIterator<Item = (&'a str, Option<String>)>,
    ) -> Result<()> {
        self.print_table(properties.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value?])))
    }

    fn print_table<const N: usize>(&mut self, rows: impl Iterator<Item = [String; N]>) -> Result<()> {
        let mut table = TabWriter::new(Vec::new()).minwidth(0).padding(2);
        for row in rows {
            writeln!(table, "{}", row.map(escape_control_characters).join("\t"))?;
        }
        // A row whose last cell is empty ends with padding.
        String::from_utf8(table.into_inner()?)?.lines().try_for_each(|line| self.print_line(line.trim_end()))
    }

    pub fn flush(&mut self) -> Result<()> {
        Ok(self.writer.flush()?)
    }
}

/// Prevents user-supplied text from injecting terminal escape sequences, or tabs and newlines into a table.
fn escape_control_characters(text: String) -> String {
    if !text.contains(char::is_control) {
        return text;
    }
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

pub(super) fn format_timestamp(timestamp: Timestamp) -> String {
    timestamp.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
}

/// Returns `items` joined with commas, or `default` if there are none.
pub(super) fn join_or_default(items: &[String], default: &str) -> String {
    if items.is_empty() { default.to_owned() } else { items.join(", ") }
}
