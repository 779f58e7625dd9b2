//! A table in memory: its JSON, serialized once, and the data that is derived from it on demand.

use std::io::Write;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use ahash::AHashMap;
use bytes::Bytes;
use flate2::write::DeflateEncoder;
use flate2::{Compression, Crc};
use serde_json::{Map, Value};

use crate::ratelimit::UnixMicros;
use crate::upstream::profile::airtable;

/// Maps each value of one field to the ascending indexes of the rows that contain it.
type FieldIndex = AHashMap<String, Vec<u32>>;

pub(super) struct TableSnapshot {
    /// `[{…},{…}]}`: the response body from its array of rows to its end.
    pub json: Bytes,
    rows: Vec<Range<usize>>,
    fields: Vec<String>,
    pub started_at: UnixMicros,
    /// The number of requests that a refresh takes without retries.
    pub request_count: u64,
    pub has_attachments: bool,
    indexes: OnceLock<Vec<FieldIndex>>,
    deflated: OnceLock<DeflatedBody>,
    url_free_snapshot: OnceLock<Arc<TableSnapshot>>,
}

/// The end of a response body as a raw deflate stream, with the checksum of the uncompressed bytes.
pub(super) struct DeflatedBody {
    pub bytes: Bytes,
    pub checksum: Crc,
}

/// Builds a [`TableSnapshot`] one row at a time.
pub(super) struct TableSnapshotBuilder {
    json: Vec<u8>,
    rows: Vec<Range<usize>>,
    /// Each field's name, plain and as JSON.
    fields: Vec<(String, String)>,
    started_at: UnixMicros,
}

impl TableSnapshotBuilder {
    pub fn new(fields: &[String], started_at: UnixMicros) -> Self {
        let fields = fields.iter().map(|field| (field.clone(), Value::from(field.as_str()).to_string())).collect();
        Self { json: b"[".to_vec(), rows: Vec::new(), fields, started_at }
    }

    pub fn get_size(&self) -> usize {
        self.json.len()
    }

    /// Adds a row. `get_cell` returns the JSON of a field's cell, or `None` if the cell is empty.
    pub fn add_row<T: AsRef<str>>(&mut self, get_cell: impl Fn(&str) -> Option<T>) {
        self.json.extend_from_slice(if self.rows.is_empty() { b"" } else { b"," });
        let start = self.json.len();
        for (field_index, (field, json_name)) in self.fields.iter().enumerate() {
            let cell = get_cell(field);
            for part in
                [if field_index == 0 { "{" } else { "," }, json_name, ":", cell.as_ref().map_or("null", T::as_ref)]
            {
                self.json.extend_from_slice(part.as_bytes());
            }
        }
        self.json.push(b'}');
        self.rows.push(start..self.json.len());
    }

    pub fn finish(mut self, request_count: u64) -> TableSnapshot {
        self.json.extend_from_slice(b"]}");
        self.json.shrink_to_fit();
        TableSnapshot {
            has_attachments: airtable::has_attachment(&self.json),
            json: self.json.into(),
            rows: self.rows,
            fields: self.fields.into_iter().map(|field| field.0).collect(),
            started_at: self.started_at,
            request_count,
            indexes: OnceLock::new(),
            deflated: OnceLock::new(),
            url_free_snapshot: OnceLock::new(),
        }
    }
}

impl TableSnapshot {
    pub fn get_row_count(&self) -> usize {
        self.rows.len()
    }

    pub fn get_row(&self, row_index: usize) -> &[u8] {
        &self.json[self.rows[row_index].clone()]
    }

    /// Returns consecutive rows and the commas between them, without copying.
    pub fn slice_rows(&self, row_indexes: Range<usize>) -> Bytes {
        match self.rows.get(row_indexes) {
            Some(rows @ [first, ..]) => self.json.slice(first.start..rows[rows.len() - 1].end),
            _ => Bytes::new(),
        }
    }

    pub fn is_indexed(&self) -> bool {
        self.indexes.get().is_some()
    }

    /// Returns the indexes of the rows whose cell at `field_index` equals `value` or is an array that contains it.
    pub fn find_rows(&self, field_index: usize, value: &str) -> &[u32] {
        self.indexes.get_or_init(|| self.build_indexes())[field_index].get(value).map_or(&[], Vec::as_slice)
    }

    pub fn is_deflated(&self) -> bool {
        self.deflated.get().is_some()
    }

    pub fn get_deflated_body(&self) -> &DeflatedBody {
        self.deflated.get_or_init(|| deflate_chunks(std::slice::from_ref(&self.json), Compression::default()))
    }

    pub fn has_url_free_snapshot(&self) -> bool {
        self.url_free_snapshot.get().is_some()
    }

    /// Returns the snapshot to serve after the attachment URLs have expired.
    pub fn get_url_free_snapshot(&self) -> Arc<Self> {
        let build = || {
            let mut builder = TableSnapshotBuilder::new(&self.fields, self.started_at);
            for mut row in self.parse_rows() {
                row.values_mut().for_each(airtable::expire_attachments);
                builder.add_row(|field| row.get(field).map(Value::to_string));
            }
            Arc::new(builder.finish(self.request_count))
        };
        self.url_free_snapshot.get_or_init(build).clone()
    }

    fn parse_rows(&self) -> impl Iterator<Item = Map<String, Value>> {
        (0..self.get_row_count()).map(|row_index| serde_json::from_slice(self.get_row(row_index)).unwrap_or_default())
    }

    fn build_indexes(&self) -> Vec<FieldIndex> {
        let mut indexes = vec![FieldIndex::new(); self.fields.len()];
        for (row_index, row) in (0..).zip(self.parse_rows()) {
            for (index, (_, cell)) in indexes.iter_mut().zip(row) {
                for item in if let Value::Array(items) = cell { items } else { vec![cell] } {
                    let rows = match item {
                        Value::String(text) => index.entry(text),
                        Value::Null => index.entry(String::new()),
                        Value::Bool(_) | Value::Number(_) => index.entry(item.to_string()),
                        Value::Array(_) | Value::Object(_) => continue,
                    };
                    let rows = rows.or_default();
                    rows.extend((rows.last() != Some(&row_index)).then_some(row_index));
                }
            }
        }
        indexes
    }
}

pub(super) fn deflate_chunks(parts: &[Bytes], level: Compression) -> DeflatedBody {
    let (mut encoder, mut checksum) = (DeflateEncoder::new(Vec::new(), level), Crc::new());
    parts.iter().for_each(|part| checksum.update(part));
    let bytes = parts
        .iter()
        .try_for_each(|part| encoder.write_all(part))
        .and_then(|()| encoder.finish())
        .expect("writing to memory succeeds");
    DeflatedBody { bytes: bytes.into(), checksum }
}
