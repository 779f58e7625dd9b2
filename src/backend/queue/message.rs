//! Converts stored jobs to an upstream request, and an upstream response to its stored form.

use std::sync::Arc;

use http::{HeaderValue, Method};
use serde_json::Value;

use super::airtable_batch;
use crate::config::Upstream;
use crate::http::{is_one_of, starts_with_ignore_case};
use crate::store::{Job, JobResponse};
use crate::upstream::{BufferedBody, Response, UpstreamRequest};

/// A longer response body is truncated before it is stored.
const MAX_RESPONSE_BYTES: usize = 1 << 20;
/// `serde_json` parses at most 128 levels, and the stored record adds levels around the response body.
const MAX_NESTING_DEPTH: usize = 100;

/// Returns `None` if, after a reload, `jobs` can no longer be merged into one request.
pub(super) fn build_request(jobs: &[Job], upstream: &Arc<Upstream>) -> Option<(UpstreamRequest, BufferedBody)> {
    let job_request = &jobs[0].request;
    let (target, body) = match jobs {
        [job] => (job_request.target.clone(), job.body.clone()),
        _ => airtable_batch::merge_jobs(jobs, &upstream.prefix)?,
    };
    let mut request = UpstreamRequest::new(
        upstream,
        job_request.method.parse().unwrap_or(Method::POST),
        target,
        job_request.headers.clone(),
    );
    // The upstream's settings may have changed since the job was stored.
    let host = request.headers.get("host").filter(|_| upstream.preserve_host);
    request.host = host.and_then(|host| HeaderValue::from_bytes(host).ok());
    let describes_client = |name: &[u8]| {
        starts_with_ignore_case(name, "x-tollgate-")
            || starts_with_ignore_case(name, "x-forwarded-")
            || is_one_of(name, &["x-request-id"])
    };
    request.headers.retain(|name| {
        !(is_one_of(name, &["host"])
            || upstream.sets_header(name)
            || (upstream.is_third_party && describes_client(name)))
    });
    Some((request, BufferedBody::new(body)))
}

/// Buffers the body of `response`, and converts it to the form that is stored with a job.
pub(super) async fn read_response(response: &mut Response) -> JobResponse {
    let _ = response.buffer_decoded_body(MAX_RESPONSE_BYTES, &mut BufferedBody::default()).await;
    let body = &response.body.get_buffered()[..response.body.get_buffered().len().min(MAX_RESPONSE_BYTES)];
    let json = serde_json::from_slice(body).ok().filter(|json| get_nesting_depth(json) <= MAX_NESTING_DEPTH);
    JobResponse { status: response.status.as_u16(), body: json.unwrap_or_else(|| String::from_utf8_lossy(body).into()) }
}

fn get_nesting_depth(json: &Value) -> usize {
    match json {
        Value::Array(items) => 1 + items.iter().map(get_nesting_depth).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(get_nesting_depth).max().unwrap_or(0),
        _ => 0,
    }
}
