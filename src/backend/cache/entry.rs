//! Decides which responses may be cached, and builds responses from a cache entry.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use bytes::Bytes;
use http::{Method, StatusCode};

use super::invalidation::Generation;
use super::read::Read;
use crate::config::{CachePolicy, Digest};
use crate::error::ProxyError;
use crate::http::{HeaderBlock, is_one_of, is_rate_limit_header};
use crate::ratelimit::{Clock, Micros, SECOND, UnixMicros};
use crate::telemetry::requests::CacheResult;
use crate::upstream::profile::get_profile;
use crate::upstream::{Body, BodySource, Response, UpstreamRequest};

/// Removed from the request that fills the cache, which needs a complete response.
pub(super) const CONDITIONAL_HEADERS: [&str; 2] = ["if-none-match", "if-modified-since"];

/// Response headers that apply to one request only.
const PER_REQUEST_HEADERS: [&str; 4] = ["set-cookie", "set-cookie2", "age", "x-request-id"];

pub(super) struct Entry {
    status: StatusCode,
    headers: HeaderBlock,
    body: Bytes,
    pub vary_headers: Arc<[String]>,
    pub generation: Generation,
    pub stored_at: UnixMicros,
    /// If false, the entry is served only to the reads that were coalesced with its fetch.
    pub is_storable: bool,
    /// When a value in the body expires, such as a signed URL. It overrides the route's `ttl` and `stale`.
    hard_expiry: UnixMicros,
    next_refresh_at: AtomicI64,
}

impl Entry {
    /// Buffers the body of `response`, which stays complete for its client, and returns an entry if it is shareable.
    pub async fn from_response(
        request: &UpstreamRequest,
        response: &mut Response,
        generation: Generation,
        (requested_at, clock): (UnixMicros, &Clock),
        max_body_size: usize,
        source: &mut impl BodySource,
    ) -> Result<Option<Arc<Self>>, ProxyError> {
        let profile = get_profile(&request.upstream);
        if !is_shareable(request, response) || response.length.is_some_and(|length| length > max_body_size as u64) {
            return Ok(None);
        }
        let is_buffered = if profile.is_some() {
            response.buffer_decoded_body(max_body_size, source).await?
        } else {
            response.body.buffer(max_body_size, source).await?
        };
        if !is_buffered {
            return Ok(None);
        }
        let body = Bytes::copy_from_slice(response.body.get_buffered());
        let policy = profile.map(|profile| profile.get_cache_policy(&body)).unwrap_or_default();
        let is_storable = is_cacheable_status(response.status) && !policy.no_store;
        if is_storable && response.headers.get("etag").is_none() {
            response.headers.add("ETag", format!("W/\"{}\"", hex::encode(&Digest::compute(&body).0[..12])));
        }
        let mut vary_headers: Vec<_> =
            response.headers.list_items("vary").map(|name| String::from_utf8_lossy(name).to_lowercase()).collect();
        vary_headers.retain(|name| name != "accept-encoding");
        // An encoded body varies by `Accept-Encoding`, regardless of `Vary`. An unencoded body is valid for every client.
        vary_headers.extend(response.headers.get("content-encoding").map(|_| "accept-encoding".to_owned()));
        let mut headers = response.headers.clone();
        headers.retain(|name| !is_one_of(name, &PER_REQUEST_HEADERS) && !is_rate_limit_header(name));
        if is_storable {
            headers.remove(&["retry-after"]);
        }
        Ok(Some(Arc::new(Self {
            status: response.status,
            headers,
            vary_headers: vary_headers.into(),
            generation,
            stored_at: clock.now(),
            is_storable,
            hard_expiry: policy.max_age.map_or(UnixMicros::NEVER, |max_age| requested_at + max_age),
            next_refresh_at: 0.into(),
            body,
        })))
    }

    pub fn get_size(&self) -> usize {
        self.headers.as_bytes().len() + self.body.len()
    }

    pub fn is_usable(&self, policy: CachePolicy, now: UnixMicros) -> bool {
        now < self.hard_expiry.min(self.stored_at + policy.ttl + policy.stale)
    }

    /// Returns true at most once per second, so that a failing upstream does not get one request per read.
    pub fn try_start_refresh(&self, now: UnixMicros) -> bool {
        self.next_refresh_at
            .try_update(Ordering::Relaxed, Ordering::Relaxed, |next| {
                (next <= now.as_micros()).then_some((now + SECOND).as_micros())
            })
            .is_ok()
    }

    pub fn build_hit_response(&self, read: &Read, now: UnixMicros) -> (Response, CacheResult) {
        let mut headers = self.clone_headers();
        let result = add_hit_headers(&mut headers, now - self.stored_at, self.stored_at + read.policy.ttl - now);
        (self.build_response(&read.request, headers), result)
    }

    /// Builds the response to a read that was coalesced with another read's fetch.
    pub fn build_collapsed_response(&self, request: &UpstreamRequest) -> Response {
        self.build_response(request, self.clone_headers().with("Cache-Status", "tollgate; fwd=miss; collapsed"))
    }

    fn clone_headers(&self) -> HeaderBlock {
        let mut headers = HeaderBlock::with_capacity(self.headers.as_bytes().len() + 384);
        headers.extend(&self.headers);
        headers
    }

    fn build_response(&self, request: &UpstreamRequest, headers: HeaderBlock) -> Response {
        if self.is_not_modified(request) {
            build_not_modified_response(headers)
        } else {
            Response::from_bytes(self.status, headers, self.body.clone())
        }
    }

    /// Returns true if the conditional headers of `request` match this entry, so that the response is 304.
    pub fn is_not_modified(&self, request: &UpstreamRequest) -> bool {
        if self.status != StatusCode::OK
            || request.method == Method::POST
            || !request.headers.has_name_starting_with(b"i")
        {
            return false;
        }
        let strip_weak_prefix = |tag: &'_ [u8]| tag.strip_prefix(b"W/").unwrap_or(tag).to_vec();
        if request.headers.get("if-none-match").is_some() {
            let entry_tag = self.headers.get("etag").map(strip_weak_prefix);
            return request
                .headers
                .list_items("if-none-match")
                .any(|tag| tag == b"*" || Some(strip_weak_prefix(tag)) == entry_tag);
        }
        let parse_date = |value: Option<&[u8]>| httpdate::parse_http_date(str::from_utf8(value?).ok()?).ok();
        parse_date(request.headers.get("if-modified-since")).is_some_and(|since| {
            parse_date(self.headers.get("last-modified")).is_some_and(|modified_at| modified_at <= since)
        })
    }
}

fn is_cacheable_status(status: StatusCode) -> bool {
    matches!(status.as_u16(), 200 | 203 | 204 | 301 | 308)
}

/// Includes errors that do not depend on the client, so that a failing upstream does not get one request per read.
fn is_shareable(request: &UpstreamRequest, response: &Response) -> bool {
    let has_directive = |headers: &HeaderBlock, directives: &[&str]| {
        headers
            .list_items("cache-control")
            .any(|item| is_one_of(item.split(|&byte| byte == b'=').next().unwrap_or(item), directives))
    };
    let is_paused = response.status == StatusCode::TOO_MANY_REQUESTS && request.upstream.is_managed;
    (is_cacheable_status(response.status) || response.status.is_server_error() || is_paused)
        && !has_directive(&response.headers, &["no-store", "no-cache", "private"])
        && !has_directive(&request.headers, &["no-store"])
        && response.headers.list_items("vary").all(|name| name != b"*")
        && !response
            .headers
            .get("content-type")
            .is_some_and(|content_type| content_type.starts_with(b"text/event-stream"))
}

pub(super) fn build_not_modified_response(mut headers: HeaderBlock) -> Response {
    headers.remove(&["content-type", "content-encoding", "content-language"]);
    Response { status: StatusCode::NOT_MODIFIED, headers, length: None, body: Body::default() }
}

/// Adds `Age` and `Cache-Status`. `fresh_for` is the remaining freshness lifetime, and is negative for a stale entry.
pub fn add_hit_headers(headers: &mut HeaderBlock, age: Micros, fresh_for: Micros) -> CacheResult {
    headers.add_number("Age", (age.max(Micros::ZERO) / SECOND) as u64);
    headers.add_with("Cache-Status", |line| {
        line.extend_from_slice(b"tollgate; hit; ttl=");
        let seconds = if fresh_for > Micros::ZERO { fresh_for / SECOND } else { fresh_for / SECOND - 1 };
        line.extend_from_slice(itoa::Buffer::new().format(seconds).as_bytes());
        line.extend_from_slice(if fresh_for > Micros::ZERO { b"" } else { b"; detail=stale" });
    });
    if fresh_for > Micros::ZERO { CacheResult::Hit } else { CacheResult::Stale }
}
