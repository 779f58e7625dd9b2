//! Identifies the upstream resources that a job writes, so that two writes to one resource can be detected. Pure.

use percent_encoding::percent_decode_str;
use serde_json::Value;

use crate::config::Digest;
use crate::ratelimit::hash64;
use crate::store::Job;

const AIRTABLE_RECORD_ID_LENGTH: usize = 17;

/// Hashed resource names. A newer job conflicts with an older one if its `written` intersects the other's `protected`.
#[derive(Default)]
pub(super) struct Resources {
    pub written: Vec<u64>,
    /// For a POST, these match only an update of the same target, since two POST requests can both be creates.
    pub protected: Vec<u64>,
}

/// Returns true if `method` replaces, modifies or deletes an existing resource.
pub(super) fn is_update(method: &str) -> bool {
    matches!(method, "PUT" | "PATCH" | "DELETE")
}

/// Returns one key for each item of the body's `records`: its `id`, or a hash of its `fieldsToMergeOn` values.
pub(super) fn parse_record_keys(method: &str, body: &[u8]) -> Vec<String> {
    if !is_update(method) || memchr::memmem::find(body, b"\"records\"").is_none() {
        return Vec::new();
    }
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    let merge_fields = body["performUpsert"]["fieldsToMergeOn"].as_array().into_iter().flatten();
    let mut merge_fields: Vec<_> = merge_fields.filter_map(Value::as_str).collect();
    merge_fields.sort_unstable();
    let get_key = |record: &Value| {
        get_record_id(record).unwrap_or_else(|| {
            let values: Value = merge_fields.iter().map(|name| record["fields"][name].clone()).collect();
            hex::encode(&Digest::compute(values.to_string().as_bytes()).0[..8])
        })
    };
    body["records"].as_array().into_iter().flatten().map(get_key).collect()
}

fn get_record_id(record: &Value) -> Option<String> {
    match &record["id"] {
        Value::String(id) => Some(id.clone()),
        Value::Number(id) => Some(id.to_string()),
        _ => None,
    }
}

impl Resources {
    /// If `job.request.record_keys` is `None`, the keys are parsed from `job.body`.
    pub fn from_job(job: &Job) -> Self {
        let request = &job.request;
        let (path, query) = request.target.split_once('?').unwrap_or((&request.target, ""));
        let path = percent_decode_str(path.trim_end_matches('/')).decode_utf8_lossy();
        let mut parameters: Vec<_> = url::form_urlencoded::parse(query.as_bytes()).collect();
        parameters.sort_unstable();
        let mut record_keys =
            request.record_keys.clone().unwrap_or_else(|| parse_record_keys(&request.method, &job.body));
        let record_parameters = parameters.iter().filter(|(name, _)| name == "records[]" || name == "records");
        record_keys.extend(record_parameters.map(|(_, id)| id.to_string()));

        let (mut resources, is_update) = (Self::default(), is_update(&request.method));
        if record_keys.is_empty() {
            let query = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(&parameters).finish();
            resources.add_resource(&request.upstream, &path, &query, is_update);
        }
        if is_update {
            // Only the response names the records that an upsert matched.
            let response_records =
                job.progress.response.iter().filter_map(|response| response.body["records"].as_array());
            record_keys.extend(response_records.flatten().filter_map(get_record_id));
        }
        for key in record_keys {
            resources.add_resource(&request.upstream, &format!("{path}/{key}"), "", is_update);
        }
        resources
    }

    /// Two requests to one path conflict if their queries are equal or either has none.
    fn add_resource(&mut self, upstream: &str, path: &str, query: &str, is_update: bool) {
        let last_segment = path.rsplit('/').next().unwrap_or_default();
        let hash_query = |query: &str| hash64(&[upstream.as_bytes(), path.as_bytes(), query.as_bytes()]);
        // An Airtable record id is the same through every upstream, and whether the path has the table's name or id.
        let (target, written, protected) =
            if last_segment.len() == AIRTABLE_RECORD_ID_LENGTH && last_segment.starts_with("rec") {
                let record = hash64(&[last_segment.as_bytes()]);
                (record, vec![record], vec![record])
            } else {
                let (target, any_query) = (hash_query(query), hash_query("?"));
                let protected = if query.is_empty() { vec![any_query] } else { vec![target, hash_query("")] };
                (target, vec![target, any_query], protected)
            };
        let updated_target = hash64(&[b"update", &target.to_be_bytes()]);
        self.written.extend(written);
        if is_update {
            self.written.push(updated_target);
            self.protected.extend(protected);
        } else {
            self.protected.push(updated_target);
        }
    }
}
