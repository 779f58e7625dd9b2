//! Creates, updates and deletes. A whole batch is validated before any of it is applied.

use serde_json::{Value, json};

use super::error::Error;
use super::table::{Cells, Table};

const MAX_BATCH_SIZE: usize = 10;

/// Whether an update keeps or clears the cells that it does not name.
#[derive(Clone, Copy, PartialEq)]
pub enum Update {
    Merge,
    Replace,
}

pub fn create(table: &mut Table, body: &Value) -> Result<Value, Error> {
    if body.get("records").is_none() {
        check_keys(body, "fields")?;
        let cells = table.check_cells(&body["fields"])?;
        return Ok(table.insert(cells).to_json(&[]));
    }
    let rows = (parse_batch(body)?.iter())
        .map(|record| {
            check_record_keys(record, &["fields"])?;
            table.check_cells(&record["fields"])
        })
        .collect::<Result<Vec<_>, _>>()?;
    let created: Vec<_> = (rows.into_iter()).map(|cells| table.insert(cells).to_json(&[])).collect();
    Ok(json!({ "records": created }))
}

pub fn update(table: &mut Table, id: &str, body: &Value, mode: Update) -> Result<Value, Error> {
    check_keys(body, "fields")?;
    let cells = table.check_cells(&body["fields"])?;
    apply_update(table, id, cells, mode)
}

pub fn update_many(table: &mut Table, body: &Value, mode: Update) -> Result<Value, Error> {
    let mut changes: Vec<(&str, Cells)> = Vec::new();
    for record in parse_batch(body)? {
        check_record_keys(record, &["id", "fields"])?;
        let id = record["id"].as_str().ok_or_else(invalid_records)?;
        if changes.iter().any(|(earlier, _)| *earlier == id) {
            return Err(invalid_records());
        }
        table.record(id).ok_or_else(Error::missing)?;
        changes.push((id, table.check_cells(&record["fields"])?));
    }
    let updated =
        (changes.into_iter()).map(|(id, cells)| apply_update(table, id, cells, mode)).collect::<Result<Vec<_>, _>>()?;
    Ok(json!({ "records": updated }))
}

pub fn delete(table: &mut Table, id: &str) -> Result<Value, Error> {
    table.remove(id).ok_or_else(Error::missing)?;
    Ok(build_deleted_json(id))
}

pub fn delete_many(table: &mut Table, query: &[(String, String)]) -> Result<Value, Error> {
    let ids: Vec<&str> = (query.iter()).filter(|(name, _)| name == "records[]").map(|(_, id)| id.as_str()).collect();
    check_size(ids.len())?;
    if ids.iter().any(|id| table.record(id).is_none()) {
        return Err(Error::missing());
    }
    for id in &ids {
        table.remove(id);
    }
    Ok(json!({ "records": ids.into_iter().map(build_deleted_json).collect::<Vec<_>>() }))
}

fn apply_update(table: &mut Table, id: &str, cells: Cells, mode: Update) -> Result<Value, Error> {
    let record = table.record_mut(id).ok_or_else(Error::missing)?;
    if mode == Update::Replace {
        record.clear();
    }
    record.set(cells);
    Ok(record.to_json(&[]))
}

fn build_deleted_json(id: &str) -> Value {
    json!({ "id": id, "deleted": true })
}

fn parse_batch(body: &Value) -> Result<&[Value], Error> {
    check_keys(body, "records")?;
    let records = body["records"].as_array().ok_or_else(invalid_records)?;
    check_size(records.len())?;
    Ok(records)
}

fn check_size(records: usize) -> Result<(), Error> {
    match records {
        1..=MAX_BATCH_SIZE => Ok(()),
        _ => Err(invalid_records()),
    }
}

/// Checks that `body` has only the key `content` and the options that apply to the whole request.
fn check_keys(body: &Value, content: &str) -> Result<(), Error> {
    check_record_keys(body, &[content, "typecast", "returnFieldsByFieldId"])
}

fn check_record_keys(object: &Value, known: &[&str]) -> Result<(), Error> {
    let mut keys = object.as_object().into_iter().flat_map(Cells::keys);
    match keys.find(|key| !known.contains(&key.as_str())) {
        Some(key) => Err(Error::invalid_request(&format!("Unexpected \"{key}\""))),
        None => Ok(()),
    }
}

fn invalid_records() -> Error {
    Error::invalid("INVALID_RECORDS", "You must provide an array of 1 to 10 distinct records.")
}
