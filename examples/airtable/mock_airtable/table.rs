//! A table and its records, and how they look as JSON.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};

use jiff::{SignedDuration, Timestamp};
use serde_json::{Map, Value, json};

use super::error::Error;

const ATTACHMENT_LIFETIME: SignedDuration = SignedDuration::from_hours(2);

pub type Cells = Map<String, Value>;

pub struct Table {
    pub id: String,
    pub name: String,
    pub fields: Vec<String>,
    /// The formula of each view; an empty one matches every record.
    pub views: HashMap<String, String>,
    /// Ids only grow, so this is in order of creation.
    records: BTreeMap<String, Record>,
}

pub struct Record {
    pub id: String,
    created: Timestamp,
    cells: Cells,
}

impl Table {
    pub fn new(name: &str, fields: &[&str]) -> Self {
        Self {
            id: generate_id("tbl"),
            name: name.to_owned(),
            fields: fields.iter().map(|&field| field.to_owned()).collect(),
            views: HashMap::from([("Grid view".to_owned(), String::new())]),
            records: BTreeMap::new(),
        }
    }

    pub fn schema(&self) -> Value {
        let fields: Vec<_> = (self.fields.iter()).map(|name| json!({ "name": name })).collect();
        json!({ "id": self.id, "name": self.name, "fields": fields })
    }

    pub fn check_field(&self, name: &str) -> Result<(), Error> {
        if self.fields.iter().any(|field| field == name) {
            return Ok(());
        }
        let message = format!("Unknown field name: \"{name}\"");
        Err(Error::invalid("UNKNOWN_FIELD_NAME", &message))
    }

    /// Accepts an object that names only this table's fields.
    pub fn check_cells(&self, cells: &Value) -> Result<Cells, Error> {
        let cells = cells.as_object().ok_or_else(|| {
            Error::invalid("INVALID_REQUEST_MISSING_FIELDS", "Could not find field \"fields\" in the request body")
        })?;
        cells.keys().try_for_each(|name| self.check_field(name))?;
        Ok(cells.clone())
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.values()
    }

    pub fn record(&self, id: &str) -> Option<&Record> {
        self.records.get(id)
    }

    pub fn record_mut(&mut self, id: &str) -> Option<&mut Record> {
        self.records.get_mut(id)
    }

    pub fn insert(&mut self, cells: Cells) -> &Record {
        let mut record = Record { id: generate_id("rec"), created: Timestamp::now(), cells: Cells::new() };
        record.set(cells);
        self.records.entry(record.id.clone()).or_insert(record)
    }

    pub fn remove(&mut self, id: &str) -> Option<Record> {
        self.records.remove(id)
    }
}

impl Record {
    /// An empty cell reads as `null`.
    pub fn cell(&self, field: &str) -> &Value {
        self.cells.get(field).unwrap_or(&Value::Null)
    }

    pub fn set(&mut self, cells: Cells) {
        for (field, mut value) in cells {
            for attachment in attachments(&mut value) {
                attachment.entry("id").or_insert_with(|| generate_id("att").into());
                attachment.entry("filename").or_insert("attachment".into());
            }
            self.cells.insert(field, value);
        }
        self.cells.retain(|_, value| !is_empty(value));
    }

    pub fn clear(&mut self) {
        self.cells.clear();
    }

    /// Serializes the cells of `fields`, or all cells if `fields` is empty.
    pub fn to_json(&self, fields: &[String]) -> Value {
        let mut cells = self.cells.clone();
        cells.retain(|field, _| fields.is_empty() || fields.contains(field));
        for attachment in cells.values_mut().flat_map(attachments) {
            // Each read gets a new URL that says when it expires, on a host that cannot exist.
            let expires = (Timestamp::now() + ATTACHMENT_LIFETIME).as_millisecond();
            let id = attachment["id"].as_str().unwrap_or_default();
            attachment["url"] = format!("https://attachments.invalid/{expires}/{id}").into();
        }
        json!({ "id": self.id, "createdTime": format!("{:.3}", self.created), "fields": cells })
    }
}

/// An unticked checkbox counts as empty too.
fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        _ => false,
    }
}

fn attachments(cell: &mut Value) -> impl Iterator<Item = &mut Map<String, Value>> {
    (cell.as_array_mut().into_iter().flatten()).filter_map(Value::as_object_mut).filter(|item| item.contains_key("url"))
}

fn generate_id(prefix: &str) -> String {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    format!("{prefix}{:014}", NEXT.fetch_add(1, Ordering::Relaxed))
}
