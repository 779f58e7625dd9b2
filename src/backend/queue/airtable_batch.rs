//! Merges consecutive single-record Airtable writes into one request, and splits its response. Pure.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::store::Job;
use crate::upstream::profile::airtable;

/// Well below Airtable's maximum request size.
const MAX_MERGED_BYTES: usize = 4 << 20;
/// The members of a request body that apply to all of its records.
const BATCH_OPTIONS: [&str; 2] = ["typecast", "returnFieldsByFieldId"];

/// Values are not parsed, so that numbers keep their precision.
type RawObject<'a> = BTreeMap<String, &'a RawValue>;

/// A job that creates or updates exactly one record.
struct RecordWrite<'a> {
    batch_key: BatchKey<'a>,
    record_id: Option<String>,
    fields: &'a RawValue,
}

/// The properties that must be equal for two writes to share a request.
#[derive(PartialEq)]
struct BatchKey<'a> {
    upstream: &'a str,
    method: &'a str,
    /// The table's path, relative to the upstream's URL.
    table: String,
    options: Vec<(&'static str, &'a str)>,
    /// Prevents a job that joins later from sharing the last attempt of the other jobs.
    attempts: u32,
    /// A request carries one key's identity headers. `None` for a third-party upstream, which receives none.
    key: Option<&'a [u8]>,
}

impl<'a> RecordWrite<'a> {
    /// `prefix` is the path of the upstream's URL.
    fn from_job(job: &'a Job, prefix: &str) -> Option<Self> {
        let target = [prefix, &job.request.target].concat();
        let (table, path_record_id) = airtable::parse_record_path(&target)?;
        let mut body: RawObject<'a> = serde_json::from_slice(&job.body).ok()?;
        let options = BATCH_OPTIONS.into_iter().filter_map(|name| Some((name, body.remove(name)?.get()))).collect();
        let records = body
            .remove("records")
            .map(|list| serde_json::from_str::<[RawObject<'a>; 1]>(list.get()))
            .transpose()
            .ok()?;
        let has_records_array = records.is_some();
        let mut record = match records {
            Some([record]) if body.is_empty() && path_record_id.is_none() => record,
            Some(_) => return None,
            None => body,
        };
        let id = if has_records_array {
            record.remove("id").map(|id| serde_json::from_str(id.get())).transpose().ok()?
        } else {
            path_record_id.map(str::to_owned)
        };
        let fields = record.remove("fields").filter(|_| record.is_empty())?;
        let method = job.request.method.as_str();
        let is_method_valid = if id.is_some() { matches!(method, "PATCH" | "PUT") } else { method == "POST" };
        let batch_key = BatchKey {
            upstream: &job.request.upstream,
            method,
            table: table.strip_prefix(prefix)?.to_owned(),
            options,
            attempts: job.progress.attempts,
            key: job.request.headers.get("x-tollgate-key-id"),
        };
        is_method_valid.then_some(Self { batch_key, record_id: id, fields })
    }
}

/// Returns the number of leading `jobs` that can share one request: at least 1, unless `jobs` is empty.
pub(super) fn count_mergeable_jobs(jobs: &[Job], prefix: &str) -> usize {
    let (mut writes, mut byte_count) = (Vec::<RecordWrite<'_>>::new(), 0);
    for job in jobs {
        byte_count += job.body.len();
        // Airtable rejects a batch that contains one record twice.
        let can_join = |write: &RecordWrite<'_>| {
            writes.iter().all(|other| {
                other.batch_key == write.batch_key && (write.record_id.is_none() || other.record_id != write.record_id)
            })
        };
        match RecordWrite::from_job(job, prefix).filter(|write| byte_count <= MAX_MERGED_BYTES && can_join(write)) {
            Some(write) => writes.push(write),
            None => break,
        }
    }
    writes.len().max(jobs.len().min(1))
}

/// Returns the target and body of the request for `jobs`, which [`count_mergeable_jobs`] selected.
pub(super) fn merge_jobs(jobs: &[Job], prefix: &str) -> Option<(String, Bytes)> {
    let writes = jobs.iter().map(|job| RecordWrite::from_job(job, prefix)).collect::<Option<Vec<_>>>()?;
    let format_record = |write: &RecordWrite<'_>| match &write.record_id {
        Some(id) => format!(r#"{{"id":{},"fields":{}}}"#, Value::from(id.as_str()), write.fields),
        None => format!(r#"{{"fields":{}}}"#, write.fields),
    };
    let BatchKey { table, options, .. } = &writes.first()?.batch_key;
    let options: String = options.iter().map(|(name, value)| format!(r#","{name}":{value}"#)).collect();
    let records: Vec<_> = writes.iter().map(format_record).collect();
    Some((table.clone(), format!(r#"{{"records":[{}]{options}}}"#, records.join(",")).into()))
}

/// Returns each job's record in the format of an unbatched response. Airtable preserves the order of the records.
pub(super) fn split_response(jobs: &[Job], response_body: &Value) -> Vec<Value> {
    let records = response_body["records"].as_array().filter(|records| records.len() == jobs.len());
    let has_records_array =
        |job: &Job| serde_json::from_slice::<RawObject<'_>>(&job.body).is_ok_and(|body| body.contains_key("records"));
    let extract_record = |(index, job): (usize, &Job)| match records {
        Some(records) if has_records_array(job) => json!({ "records": [records[index]] }),
        Some(records) => records[index].clone(),
        // The complete body would expose one client's record to another.
        None => Value::Null,
    };
    let mut bodies: Vec<Value> = jobs.iter().enumerate().map(extract_record).collect();
    if let Some(details) = filter_details(&response_body["details"]) {
        for body in bodies.iter_mut().filter_map(Value::as_object_mut) {
            body.insert("details".into(), details.clone());
        }
    }
    bodies
}

/// Reduces the error body of a merged request to its type, since its message can quote any job's record.
pub(super) fn filter_error(body: &Value) -> Value {
    let error_type = [&body["error"]["type"], &body["error"]].into_iter().find(|value| is_code(value));
    error_type.map_or(Value::Null, |error_type| json!({ "error": { "type": error_type } }))
}

/// Keeps the codes in `message` and `reasons` of a partial success. Any other content can concern another job.
fn filter_details(details: &Value) -> Option<Value> {
    let message = details.as_object()?.get("message").filter(|message| is_code(message));
    let reasons: Vec<_> = details["reasons"].as_array().into_iter().flatten().filter(|code| is_code(code)).collect();
    Some(json!({ "message": message, "reasons": reasons }))
}

/// Returns true for an identifier such as `partialSuccess` or `SERVER_ERROR`.
fn is_code(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'_'))
}
