//! The profile of Airtable's Web API: its budget scopes, paths, error bodies and expiring values.

use std::borrow::Cow;
use std::sync::LazyLock;

use http::{Method, StatusCode};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::vendor::{CachePolicy, UpstreamProfile};
use crate::config::presets::build_user_limit;
use crate::ratelimit::{CounterId, Limit, Micros};

/// How long a base rejects every request after a 429.
pub const LOCKOUT_DURATION: Micros = Micros::from_secs(30);

/// How long no request is sent after a workspace has exhausted its monthly quota.
const MONTHLY_QUOTA_PAUSE: Micros = Micros::from_mins(10);

/// Attachment URLs are valid for two hours. The remaining 20 minutes are for the client to use them.
pub const ATTACHMENT_TTL: Micros = Micros::from_mins(100);

pub const MONTHLY_QUOTA_EXCEEDED: &str = "PUBLIC_API_BILLING_LIMIT_EXCEEDED";
pub const OFFSET_EXPIRED: &str = "LIST_RECORDS_ITERATOR_NOT_AVAILABLE";
/// The error type of a request that Airtable did not apply.
const RETRIABLE_ERROR: &str = "RETRIABLE_ERROR";

pub(super) struct AirtableProfile;

impl UpstreamProfile for AirtableProfile {
    fn get_vendor_name(&self) -> &'static str {
        "Airtable"
    }

    fn get_scope_term(&self) -> &'static str {
        "base"
    }

    fn find_budget_scope(&self, target: &str) -> Option<String> {
        find_base_id(target)
    }

    /// A token does not identify its user, so all tokens share the per-user limit.
    fn is_shared_by_origin(&self, limit: &Limit) -> bool {
        static USER_COUNTER: LazyLock<CounterId> = LazyLock::new(|| build_user_limit().counter);
        limit.counter == *USER_COUNTER
    }

    fn is_read(&self, method: &Method, target: &str) -> bool {
        is_list_post(method, target)
    }

    fn get_default_pause(&self) -> Micros {
        LOCKOUT_DURATION
    }

    fn is_monthly_quota_exhausted(&self, body: &[u8]) -> bool {
        parse_error(body).0 == MONTHLY_QUOTA_EXCEEDED
    }

    fn get_monthly_quota_pause(&self) -> Micros {
        MONTHLY_QUOTA_PAUSE
    }

    fn is_unapplied_error(&self, body: &[u8]) -> bool {
        parse_error(body).0 == RETRIABLE_ERROR
    }

    fn get_cache_policy(&self, body: &[u8]) -> CachePolicy {
        CachePolicy { no_store: has_offset(body), max_age: has_attachment(body).then_some(ATTACHMENT_TTL) }
    }

    fn get_error_type(&self, status: StatusCode) -> &'static str {
        match status.as_u16() {
            401 => "AUTHENTICATION_REQUIRED",
            403 => "INVALID_PERMISSIONS",
            404 => "NOT_FOUND",
            413 => "REQUEST_TOO_LARGE",
            429 => "RATE_LIMIT_REACHED",
            500.. => "SERVICE_UNAVAILABLE",
            _ => "INVALID_REQUEST_UNKNOWN",
        }
    }
}

fn split_path(target: &str) -> impl Iterator<Item = Cow<'_, str>> {
    let path = target.split('?').next().unwrap_or_default();
    let segments = path.split('/').filter(|segment| !segment.is_empty());
    segments.map(|segment| percent_decode_str(segment).decode_utf8_lossy())
}

/// Returns the base ID in `target`, in lower case so that another spelling of it does not get a separate budget.
pub fn find_base_id(target: &str) -> Option<String> {
    let is_prefix = |segment: &str| ["v0", "meta", "bases"].iter().any(|word| segment.eq_ignore_ascii_case(word));
    let first = split_path(target).find(|segment| !is_prefix(segment))?;
    let id = first.split(|character: char| !character.is_ascii_alphanumeric()).next()?.to_ascii_lowercase();
    id.starts_with("app").then_some(id)
}

/// Whether this is the POST that lists records, which is a read.
fn is_list_post(method: &Method, target: &str) -> bool {
    let segments: Vec<_> = split_path(target).collect();
    method == Method::POST && matches!(&segments[..], [_, _, _, last] if last == "listRecords")
}

/// Returns the table's path and the record ID, if `target` has one. Returns `None` for other paths or with a query.
pub fn parse_record_path(target: &str) -> Option<(String, Option<&str>)> {
    let path = target.strip_suffix('?').unwrap_or(target);
    if path.contains('?') {
        return None;
    }
    let build_path = |base: &str, table: &str| base.starts_with("app").then(|| format!("/v0/{base}/{table}"));
    match path.split_terminator('/').collect::<Vec<_>>()[..] {
        ["", "v0", base, name] => Some((build_path(base, name)?, None)),
        ["", "v0", base, name, record] if record.starts_with("rec") => Some((build_path(base, name)?, Some(record))),
        _ => None,
    }
}

/// Returns the error type and message of `body`, in any of Airtable's three error formats.
pub fn parse_error(body: &[u8]) -> (String, String) {
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    let find_text = |pointers: &[&str]| {
        let found = pointers.iter().find_map(|pointer| body.pointer(pointer)?.as_str());
        found.unwrap_or_default().to_owned()
    };
    (find_text(&["/error/type", "/error", "/errors/0/error"]), find_text(&["/error/message", "/errors/0/message"]))
}

/// Whether `body` has a pagination `offset`, which expires after an undocumented time.
fn has_offset(body: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Page {
        offset: Option<IgnoredAny>,
    }
    serde_json::from_slice::<Page>(body).is_ok_and(|page| page.offset.is_some())
}

/// Whether this JSON may contain an attachment. Every attachment has a `filename`.
pub fn has_attachment(json: &[u8]) -> bool {
    memchr::memmem::find(json, b"\"filename\"").is_some()
}

/// Sets `url` to null and removes `thumbnails` in every attachment in `cell`.
pub fn expire_attachments(cell: &mut Value) {
    match cell {
        Value::Array(items) => items.iter_mut().for_each(expire_attachments),
        Value::Object(object) if object.contains_key("filename") => {
            object.insert("url".into(), Value::Null);
            object.shift_remove("thumbnails");
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_base_shares_one_budget() {
        for target in ["/v0/appA1/T?x=1", "/v0/bases/appA1/webhooks", "/v0/meta/bases/appA1/tables", "//v0/%61ppA1;x/T"]
        {
            assert_eq!(find_base_id(target).as_deref(), Some("appa1"), "{target}");
        }
        assert_eq!(find_base_id("/v0/meta/whoami"), None);
    }

    #[test]
    fn a_table_named_list_records_is_still_written_to() {
        assert!(is_list_post(&Method::POST, "/v0/appA/T/listRecords?"));
        assert!(!is_list_post(&Method::POST, "/v0/appA/listRecords"));
    }
}
