//! The downstream side of one request, over HTTP/1 or HTTP/2: reads its head and writes its response.

use std::net::IpAddr;

use bytes::Bytes;

use http::header::{CONNECTION, CONTENT_LENGTH};
use http::{HeaderName, HeaderValue, Method, StatusCode, Version};
use pingora_core::protocols::http::date::get_cached_date;
use pingora_core::protocols::http::{v1, v2};
use pingora_http::{RequestHeader, ResponseHeader};

use super::request_body::{HeldBodies, RequestBody};
use super::revocation::RevocationSignal;
use super::validation::{HeaderPresence, Target, list_header_items, validate_request_head};
use crate::admission::RequestInfo;
use crate::config::Caps;
use crate::error::{DownstreamError, ProxyError, Rejection};
use crate::http::HeaderBlock;
use crate::http::h1::{BufferedConnection, Framing, Timer};
use crate::telemetry::metrics;

/// A shorter response chunk is copied before it is queued on an HTTP/2 stream.
const MAX_COPIED_CHUNK_SIZE: usize = 16 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Peer {
    pub ip: IpAddr,
    pub is_secure: bool,
    /// Unique within this process.
    pub connection_id: u64,
}

/// What to do with an HTTP/1 connection after a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectionAction {
    KeepOpen,
    Close,
    /// Close the write side, then discard what the client is still sending, so that no reset destroys the response.
    Linger,
    /// Reset the connection, so that the client cannot mistake an incomplete response for a complete one.
    Abort,
}

pub struct DownstreamSession<'a> {
    pub peer: Peer,
    pub(super) header_presence: HeaderPresence,
    pub(super) session: Session<'a>,
    pub(super) body: RequestBody<'a>,
    pub(super) timer: &'a mut Timer,
    pub(super) caps: &'a Caps,
    pub(super) revocation: &'a RevocationSignal,
    /// The framing of the HTTP/1 response body.
    framing: Framing,
}

/// pingora's sessions are large, and moving one several times costs more than an allocation.
pub(super) enum Session<'a> {
    Http1(Box<v1::server::HttpSession>, &'a BufferedConnection),
    Http2(Box<v2::server::HttpSession>),
}

impl<'a> DownstreamSession<'a> {
    pub(super) fn from_http1(
        mut session: Box<v1::server::HttpSession>,
        connection: &'a BufferedConnection,
        timer: &'a mut Timer,
        peer: Peer,
        caps: &'a Caps,
        held_bodies: &'a HeldBodies,
        revocation: &'a RevocationSignal,
    ) -> Self {
        let is_empty = session.is_body_done();
        let header_presence = HeaderPresence::from_head(session.req_header());
        let body = RequestBody::new(session.req_header(), header_presence.content_length, is_empty, held_bodies);
        Self {
            peer,
            header_presence,
            session: Session::Http1(session, connection),
            body,
            timer,
            caps,
            revocation,
            framing: Framing::Empty,
        }
    }

    pub(super) fn from_http2(
        session: v2::server::HttpSession,
        timer: &'a mut Timer,
        peer: Peer,
        caps: &'a Caps,
        held_bodies: &'a HeldBodies,
        revocation: &'a RevocationSignal,
    ) -> Self {
        let header_presence = HeaderPresence::from_head(session.req_header());
        let body = RequestBody::new(
            session.req_header(),
            header_presence.content_length,
            session.is_body_empty(),
            held_bodies,
        );
        Self {
            peer,
            header_presence,
            session: Session::Http2(Box::new(session)),
            body,
            timer,
            caps,
            revocation,
            framing: Framing::Empty,
        }
    }

    pub fn get_head(&self) -> &RequestHeader {
        match &self.session {
            Session::Http1(session, _) => session.req_header(),
            Session::Http2(session) => session.req_header(),
        }
    }

    pub(super) fn get_connection(&self) -> Option<&'a BufferedConnection> {
        match self.session {
            Session::Http1(_, connection) => Some(connection),
            Session::Http2(_) => None,
        }
    }

    pub fn get_request_info(&self, client_ip: IpAddr) -> RequestInfo<'_> {
        let head = self.get_head();
        let Target { path, query } = Target::from_head(head);

        RequestInfo {
            method: &head.method,
            authority: head.uri.authority(),
            path,
            query,
            headers: &head.headers,
            client_ip,
            may_have_override_header: self.header_presence.method_override,
        }
    }

    pub fn validate_head(&self) -> Result<(), Rejection> {
        validate_request_head(self.get_head(), self.header_presence, self.caps, || self.had_content_length())
    }

    /// Whether the raw head had a `Content-Length`, which pingora removes if there is also a `Transfer-Encoding`.
    fn had_content_length(&self) -> bool {
        let Session::Http1(session, _) = &self.session else { return false };
        session
            .get_headers_raw_bytes()
            .split(|&byte| byte == b'\n')
            .any(|line| crate::http::starts_with_ignore_case(line, "content-length:"))
    }

    /// Queues the response head. Returns whether the HTTP/1 connection can serve another request afterwards.
    pub fn start_response(
        &mut self,
        status: StatusCode,
        headers: &HeaderBlock,
        length: Option<u64>,
        allows_keep_alive: bool,
    ) -> Result<bool, ProxyError> {
        let is_upgrade = status == StatusCode::SWITCHING_PROTOCOLS;
        let length = length.filter(|_| !is_upgrade && status != StatusCode::NO_CONTENT);
        let (session, connection) = match &mut self.session {
            Session::Http1(session, connection) => (session, connection),
            Session::Http2(session) => {
                let result = build_http2_head(status, headers, length)
                    .and_then(|head| session.write_response_header(head, false));
                return result.map(|()| false).map_err(|_| ProxyError::Downstream(DownstreamError::Disconnected));
            }
        };
        let request = session.req_header();
        let has_body = !matches!(status.as_u16(), 101 | 204 | 304) && request.method != Method::HEAD;
        let framing = match length {
            Some(length) => Framing::Length(length),
            None if !has_body => Framing::Empty,
            None if request.version == Version::HTTP_11 => Framing::Chunked,
            None => Framing::UntilClose,
        };
        // pingora ignores a `close` that is listed with `keep-alive`, or that is in a second `Connection` header.
        let is_keep_alive = allows_keep_alive
            && framing != Framing::UntilClose
            && session.will_keepalive()
            && !(self.header_presence.connection
                && list_header_items(request, CONNECTION).any(|option| option.eq_ignore_ascii_case(b"close")));
        let connection_header: &[u8] = match (is_upgrade, is_keep_alive, request.version) {
            (true, ..) => b"\r\nConnection: upgrade\r\nUpgrade: websocket\r\n",
            (_, false, _) => b"\r\nConnection: close\r\n",
            (_, true, Version::HTTP_10) => b"\r\nConnection: keep-alive\r\n",
            (_, true, _) => b"\r\n",
        };
        let (code, reason, date) =
            (status.as_str().as_bytes(), status.canonical_reason().unwrap_or_default().as_bytes(), get_cached_date());
        connection.queue_head(
            &[b"HTTP/1.1 ", code, b" ", reason, b"\r\nDate: ", date.as_bytes(), connection_header, headers.as_bytes()],
            framing,
        );
        self.framing = if has_body { framing } else { Framing::Empty };
        Ok(is_keep_alive)
    }

    /// Over HTTP/1, only queues `chunk` until [`Self::flush`].
    pub async fn write(&mut self, chunk: Bytes) -> Result<(), ProxyError> {
        match &mut self.session {
            Session::Http1(_, connection) => connection
                .queue_body(&mut self.framing, chunk)
                .map_err(|_| ProxyError::Downstream(DownstreamError::Disconnected)),
            Session::Http2(session) => {
                // A slice would keep the upstream's whole read buffer allocated, and flow control counts only its length.
                let chunk = if chunk.len() < MAX_COPIED_CHUNK_SIZE { Bytes::copy_from_slice(&chunk) } else { chunk };
                let write = Box::pin(session.write_body(chunk, false));
                map_write_timeout(self.timer.run_with_timeout(self.caps.stall_time, write).await)
            }
        }
    }

    pub async fn flush(&mut self) -> Result<(), ProxyError> {
        match self.get_connection() {
            Some(connection) => {
                map_write_timeout(self.timer.run_with_timeout(self.caps.stall_time, connection.flush()).await)
            }
            None => Ok(()),
        }
    }

    /// Ends and flushes the response. Must not be called after an error, since the response would appear complete.
    pub async fn finish(&mut self, trailers: Option<&HeaderBlock>) -> Result<(), ProxyError> {
        let is_written = match (&mut self.session, trailers) {
            (Session::Http1(_, connection), _) => connection.end_body(self.framing, trailers).is_ok(),
            (Session::Http2(session), Some(trailers)) => session.write_trailers(trailers.to_header_map()).is_ok(),
            (Session::Http2(session), None) => session.finish().is_ok(),
        };
        if !is_written {
            return Err(ProxyError::Downstream(DownstreamError::Disconnected));
        }
        self.flush().await
    }

    /// Returns true if the connection can be reused for another request.
    pub fn is_reusable(&self) -> bool {
        // pingora's `reuse` would try to drain the body, which its session never reads.
        matches!(&self.session, Session::Http1(session, _) if session.will_keepalive()) && self.body.has_ended()
    }
}

fn build_http2_head(
    status: StatusCode,
    headers: &HeaderBlock,
    length: Option<u64>,
) -> pingora_core::Result<Box<ResponseHeader>> {
    let mut head = Box::new(ResponseHeader::build_no_case(status, Some(16))?);
    if let Some(length) = length {
        head.insert_header(CONTENT_LENGTH, HeaderValue::from(length))?;
    }
    for (name, value) in headers.iter() {
        if let (Ok(name), Ok(value)) = (HeaderName::from_bytes(name), HeaderValue::from_bytes(value)) {
            head.append_header(name, value)?;
        }
    }
    Ok(head)
}

/// Converts the result of a write, which is `None` after `caps.stall_time`. Any failure counts as a disconnect.
pub(super) fn map_write_timeout<E>(result: Option<Result<(), E>>) -> Result<(), ProxyError> {
    if result.is_none() {
        metrics::record_cap_hit("stall_time");
    }
    result.and_then(Result::ok).ok_or(ProxyError::Downstream(DownstreamError::Disconnected))
}
