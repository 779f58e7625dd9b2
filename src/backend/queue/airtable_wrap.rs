//! Implements the `wrap` setting: converts a request body to Airtable's `{"fields": …}` format. Pure.

use std::collections::HashMap;

use bytes::Bytes;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::error::Rejection;
use crate::http::{HeaderBlock, starts_with_ignore_case};

/// Converts a JSON object or a form to the fields of one record. A body that has only `fields` is returned unchanged.
///
/// Every other body is wrapped, so that a client cannot set options such as `performUpsert` with the operator's token.
pub(super) fn wrap_body(body: &Bytes, headers: &mut HeaderBlock) -> Result<Bytes, Rejection> {
    let is_form = headers
        .get("content-type")
        .is_some_and(|content_type| starts_with_ignore_case(content_type, "application/x-www-form-urlencoded"));
    headers.remove(&["content-type"]);
    headers.add("Content-Type", "application/json");
    // JSON is tried first, since curl's default `Content-Type` is a form.
    match serde_json::from_slice::<HashMap<String, &RawValue>>(body) {
        Ok(object) if object.len() == 1 && object.get("fields").is_some_and(|fields| fields.get().starts_with('{')) => {
            Ok(body.clone())
        }
        Ok(_) => Ok([&b"{\"fields\":"[..], body.trim_ascii(), b"}"].concat().into()),
        Err(_) if is_form && body.contains(&b'=') && !body.trim_ascii().starts_with(b"{") => {
            Ok(json!({ "fields": parse_form(body) }).to_string().into())
        }
        Err(error) => Err(Rejection::bad_request(format!("The body must be a JSON object or a form: {error}."))),
    }
}

/// Converts the values of a repeated name to an array.
fn parse_form(body: &[u8]) -> Map<String, Value> {
    let mut object = Map::new();
    for (name, value) in url::form_urlencoded::parse(body) {
        match object.entry(name).or_insert(Value::Null) {
            entry @ Value::Null => *entry = value.into(),
            Value::Array(items) => items.push(value.into()),
            entry => *entry = vec![entry.take(), value.into()].into(),
        }
    }
    object
}
