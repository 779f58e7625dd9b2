//! The upload half of an exchange: writes a request to an upstream connection.

use bytes::Bytes;
use futures_util::FutureExt;
use http::HeaderValue;

use super::{BodyLength, BodySource, UpstreamRequest};
use crate::error::{ProxyError, Rejection};
use crate::http::h1::{BufferedConnection, Framing};

pub(super) struct Upload {
    state: UploadState,
    framing: Framing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum UploadState {
    /// The body source has not ended.
    Open,
    /// The whole request was sent or is in the write buffer.
    Ended,
    /// A write failed. The upstream may still send a response.
    Failed,
}

impl Upload {
    /// Queues the request head, and the first chunk of `source` if it is available without waiting.
    pub fn start(
        connection: &BufferedConnection,
        request: &UpstreamRequest,
        source: &mut impl BodySource,
    ) -> Result<Self, ProxyError> {
        let framing = match source.get_length() {
            BodyLength::Absent => Framing::Empty,
            BodyLength::Known(length) => Framing::Length(length),
            BodyLength::Unknown => Framing::Chunked,
        };
        queue_request_head(connection, request, framing)?;
        if matches!(framing, Framing::Empty | Framing::Length(0)) {
            return Ok(Self { state: UploadState::Ended, framing });
        }
        let mut upload = Self { state: UploadState::Open, framing };
        if let Some(chunk) = source.next_chunk().now_or_never() {
            upload.queue_chunk(connection, chunk?, source)?;
        }
        Ok(upload)
    }

    /// Queues the result of `source.next_chunk()`. `None` ends the body, with the trailers of `source`.
    pub fn queue_chunk(
        &mut self,
        connection: &BufferedConnection,
        chunk: Option<Bytes>,
        source: &impl BodySource,
    ) -> Result<(), ProxyError> {
        let result = match chunk {
            Some(chunk) => connection.queue_body(&mut self.framing, chunk),
            None => {
                self.state = UploadState::Ended;
                connection.end_body(self.framing, source.get_trailers())
            }
        };
        result.map_err(|_| Rejection::bad_request("The request body's length differs from its Content-Length.").into())
    }

    /// Writes what the socket accepts without blocking. Returns true if a flush is still required.
    pub fn try_flush(&mut self, connection: &BufferedConnection) -> bool {
        if self.state != UploadState::Failed && connection.try_flush().is_err() {
            self.mark_failed();
        }
        self.state != UploadState::Failed && connection.has_pending_writes()
    }

    pub fn mark_failed(&mut self) {
        self.state = UploadState::Failed;
    }

    pub fn is_open(&self) -> bool {
        self.state == UploadState::Open
    }

    /// Returns true if the whole request was written to the socket.
    pub fn is_complete(&self, connection: &BufferedConnection) -> bool {
        self.state == UploadState::Ended && !connection.has_pending_writes()
    }
}

fn queue_request_head(
    connection: &BufferedConnection,
    request: &UpstreamRequest,
    framing: Framing,
) -> Result<(), Rejection> {
    let upstream = &request.upstream;
    let (method, prefix, target) =
        (request.method.as_str().as_bytes(), upstream.prefix.as_bytes(), request.target.as_bytes());
    if target.iter().any(|byte| *byte <= b' ') {
        return Err(Rejection::bad_request("The request target contains a space or a control character."));
    }
    let host = request.host.as_ref().map_or(upstream.authority.as_bytes(), HeaderValue::as_bytes);
    let upgrade: &[u8] =
        if request.is_websocket { b"\r\nConnection: upgrade\r\nUpgrade: websocket\r\n" } else { b"\r\n" };
    let (headers, configured_headers) = (request.headers.as_bytes(), upstream.headers.as_bytes());
    connection.queue_head(
        &[method, b" ", prefix, target, b" HTTP/1.1\r\nHost: ", host, upgrade, headers, configured_headers],
        framing,
    );
    Ok(())
}
