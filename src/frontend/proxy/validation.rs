//! The checks on a request's head that pingora's parser leaves to a proxy.

use http::header::{CONNECTION, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderName, Method, Version};
use pingora_http::RequestHeader;

use crate::admission::UNSUPPORTED_METHOD;

use crate::config::Caps;
use crate::error::Rejection;
use crate::http::{is_override_header, split_list, starts_with_ignore_case};
use crate::telemetry::metrics;

/// The maximum number of headers that pingora's parser accepts.
pub(super) const MAX_HEADERS: usize = 256;

/// Which of the headers that the pipeline always checks are present. One pass is cheaper than a lookup for each.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct HeaderPresence {
    pub connection: bool,
    pub content_length: bool,
    pub forwarded_for: bool,
    pub host: bool,
    pub method_override: bool,
    pub origin: bool,
    pub range: bool,
    pub transfer_encoding: bool,
}

impl HeaderPresence {
    pub fn from_head(head: &RequestHeader) -> Self {
        let mut presence = Self::default();
        for name in head.headers.keys() {
            match name.as_str() {
                "connection" => presence.connection = true,
                "content-length" => presence.content_length = true,
                "x-forwarded-for" => presence.forwarded_for = true,
                "host" => presence.host = true,
                "origin" => presence.origin = true,
                "range" => presence.range = true,
                "transfer-encoding" => presence.transfer_encoding = true,
                name => presence.method_override |= is_override_header(name.as_bytes()),
            }
        }
        presence
    }
}

/// The path and query of a request, without decoding or normalization.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    pub path: &'a str,
    pub query: Option<&'a str>,
}

impl<'a> Target<'a> {
    pub fn new(text: &'a str) -> Self {
        text.split_once('?').map_or(Self { path: text, query: None }, |(path, query)| Self { path, query: Some(query) })
    }

    /// The path is empty if the target is not UTF-8.
    pub fn from_head(head: &'a RequestHeader) -> Self {
        // pingora stores an origin-form target in `uri`, which has already located the query.
        if let Some(parsed) =
            head.uri.path_and_query().filter(|parsed| std::ptr::eq(parsed.as_str().as_bytes(), head.raw_path()))
            && head.raw_path().starts_with(b"/")
        {
            return Self { path: parsed.path(), query: parsed.query() };
        }
        Self::from_raw_target(head.raw_path())
    }

    #[cold]
    fn from_raw_target(raw: &'a [u8]) -> Self {
        let raw = str::from_utf8(raw).unwrap_or_default();
        let is_absolute =
            starts_with_ignore_case(raw.as_bytes(), "http://") || starts_with_ignore_case(raw.as_bytes(), "https://");
        let Some((_, rest)) = is_absolute.then(|| raw.split_once("://")).flatten() else { return Self::new(raw) };
        let target = Self::new(&rest[rest.find(['/', '?']).unwrap_or(rest.len())..]);
        Self { path: if target.path.is_empty() { "/" } else { target.path }, ..target }
    }
}

/// After any of these rejections the connection must be closed, since the start of its next request is uncertain.
///
/// `had_content_length` inspects the raw head, and is called only if the request has a `Transfer-Encoding`.
pub(super) fn validate_request_head(
    head: &RequestHeader,
    presence: HeaderPresence,
    caps: &Caps,
    had_content_length: impl FnOnce() -> bool,
) -> Result<(), Rejection> {
    if head.version == Version::HTTP_2
        && (estimate_head_size(head) > caps.header_size || head.headers.len() > MAX_HEADERS)
    {
        metrics::record_cap_hit("header_size");
        return Err(Rejection::HeadersTooLarge);
    }
    validate_request_line(&head.method, Target::from_head(head), head.raw_path())?;
    if head.version == Version::HTTP_11 && !presence.host {
        return Err(Rejection::bad_request("The request has no Host header."));
    }
    if presence.transfer_encoding {
        if had_content_length() {
            return Err(Rejection::bad_request("The request has both Content-Length and Transfer-Encoding."));
        }
        if list_header_items(head, TRANSFER_ENCODING).count() != 1 {
            return Err(Rejection::bad_request("The only transfer coding supported is chunked."));
        }
    }
    let is_protected =
        |name: &[u8]| name.eq_ignore_ascii_case(b"host") || starts_with_ignore_case(name, "x-forwarded-");
    let is_valid_option = |name: &[u8]| {
        name.eq_ignore_ascii_case(b"keep-alive") || (HeaderName::from_bytes(name).is_ok() && !is_protected(name))
    };
    if presence.connection && !list_header_items(head, CONNECTION).all(is_valid_option) {
        return Err(Rejection::bad_request(
            "The Connection header is malformed, or names a header that must reach the upstream.",
        ));
    }
    Ok(())
}

pub(super) fn validate_request_line(method: &Method, target: Target<'_>, raw_target: &[u8]) -> Result<(), Rejection> {
    if method == Method::CONNECT {
        return Err(UNSUPPORTED_METHOD);
    }
    if !target.path.starts_with('/') || raw_target.contains(&b'#') {
        return Err(Rejection::bad_request("The request's target is not a path."));
    }
    Ok(())
}

/// Returns the approximate size of `head` in HTTP/1.1, in bytes.
fn estimate_head_size(head: &RequestHeader) -> usize {
    let lines = head.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + ": \r\n".len());
    head.raw_path().len() + lines.sum::<usize>()
}

pub(super) fn list_header_items(head: &RequestHeader, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    head.headers.get_all(name).into_iter().flat_map(|value| split_list(value.as_bytes()))
}

/// WebSocket is the only upgrade that is forwarded. Any other protocol could tunnel requests past the limits.
pub(super) fn is_websocket_upgrade(head: &RequestHeader) -> bool {
    head.version == Version::HTTP_11
        && head.method == Method::GET
        && list_header_items(head, UPGRADE).any(|protocol| protocol.eq_ignore_ascii_case(b"websocket"))
        && list_header_items(head, CONNECTION).any(|name| name.eq_ignore_ascii_case(b"upgrade"))
}
