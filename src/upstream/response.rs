//! A response for a client, with a body that is in memory or streamed from an upstream.

use std::future::{pending, poll_fn};
use std::io::Read;
use std::task::Poll;

use bytes::{Bytes, BytesMut};
use flate2::read::MultiGzDecoder;
use http::StatusCode;

use super::exchange::Exchange;
use super::{AttemptError, BodySource, SendPermit, UpstreamRequest};
use crate::error::{ProxyError, UpstreamError};
use crate::http::h1::BufferedConnection;
use crate::http::{Frame, HeaderBlock};

const INVALID_GZIP: ProxyError =
    ProxyError::Upstream(UpstreamError::InvalidResponse("The upstream's response body is not valid gzip."));

pub struct Response {
    pub status: StatusCode,
    /// Without framing headers and hop-by-hop headers.
    pub headers: HeaderBlock,
    /// The `Content-Length`, which can be set without a body, as in a response to HEAD.
    pub length: Option<u64>,
    pub body: Body,
}

/// A stream of frames. The fields are its sources, in the order in which they are read.
#[derive(Default)]
pub struct Body {
    buffered: Bytes,
    /// The remaining chunks of an in-memory body, in reverse order.
    chunks: Vec<Bytes>,
    /// Set until the upstream has sent the whole body.
    exchange: Option<Box<Exchange>>,
    /// The trailers that [`Self::buffer`] received.
    trailers: Option<Box<HeaderBlock>>,
}

impl Exchange {
    /// Sends `request` and reads the response head. The response's body continues the exchange.
    pub async fn run(
        permit: SendPermit,
        request: &UpstreamRequest,
        source: &mut impl BodySource,
    ) -> Result<Response, AttemptError> {
        let is_paced = permit.is_paced();
        let mut exchange = Self::start(permit, request, source)?;
        if !is_paced {
            yield_once().await;
        }
        let head = exchange.read_final_head(request, source).await?;
        let mut body = Body { exchange: Some(exchange), ..Body::default() };
        if head.status != StatusCode::SWITCHING_PROTOCOLS {
            body.finish_exchange_if(Exchange::has_response_ended);
        }
        Ok(Response { status: head.status, headers: head.headers, length: head.length, body })
    }
}

/// Lets the thread's other ready tasks queue their requests, so that all are sent together and wake the upstream once.
/// Unlike `yield_now`, it does not wait for the runtime's next I/O poll.
async fn yield_once() {
    let mut has_yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

impl Response {
    pub fn from_bytes(status: StatusCode, headers: HeaderBlock, bytes: Bytes) -> Self {
        Self { status, headers, length: Some(bytes.len() as u64), body: Body { buffered: bytes, ..Body::default() } }
    }

    /// Builds a response whose body is `chunks` in order, without concatenating them.
    pub fn from_parts(status: StatusCode, headers: HeaderBlock, mut chunks: Vec<Bytes>) -> Self {
        let length = chunks.iter().map(|chunk| chunk.len() as u64).sum();
        chunks.retain(|chunk| !chunk.is_empty());
        chunks.reverse();
        Self { status, headers, length: Some(length), body: Body { chunks, ..Body::default() } }
    }

    pub fn from_json(status: StatusCode, value: &impl serde::Serialize) -> Self {
        let headers = HeaderBlock::default().with("Content-Type", "application/json").with("Cache-Control", "no-store");
        Self::from_bytes(status, headers, serde_json::to_vec(value).unwrap_or_default().into())
    }

    /// Buffers the whole body and decompresses gzip.
    ///
    /// Returns false if the body exceeds `max_length` in either form. It can then still be streamed unchanged.
    pub async fn buffer_decoded_body(
        &mut self,
        max_length: usize,
        source: &mut impl BodySource,
    ) -> Result<bool, ProxyError> {
        if !self.body.buffer(max_length, source).await? {
            return Ok(false);
        }
        if self.headers.get("content-encoding").is_some_and(|coding| coding.eq_ignore_ascii_case(b"gzip"))
            && !self.body.buffered.is_empty()
        {
            let mut decoded = Vec::new();
            let result =
                MultiGzDecoder::new(&self.body.buffered[..]).take(max_length as u64 + 1).read_to_end(&mut decoded);
            if result.map_err(|_| INVALID_GZIP)? > max_length {
                return Ok(false);
            }
            self.headers.remove(&["content-encoding"]);
            self.length = Some(decoded.len() as u64);
            // The trailers are removed, because they can describe the compressed body.
            self.body = Body { buffered: decoded.into(), ..Body::default() };
        }
        Ok(true)
    }
}

impl Body {
    /// Returns true if the upstream has nothing more to send.
    pub fn is_complete(&self) -> bool {
        self.exchange.is_none()
    }

    /// Returns true if [`Self::next_frame`] has no more frames.
    pub fn is_exhausted(&self) -> bool {
        self.buffered.is_empty() && self.chunks.is_empty() && self.is_complete() && self.trailers.is_none()
    }

    pub fn get_buffered(&self) -> &Bytes {
        &self.buffered
    }

    /// Returns the next frame, or `None` at the end. An unfinished upload of `source` continues while it waits.
    pub async fn next_frame(&mut self, source: &mut impl BodySource) -> Result<Option<Frame>, ProxyError> {
        if let Some(chunk) = self.take_buffered_chunk() {
            return Ok(Some(Frame::Data(chunk)));
        }
        match self.trailers.take() {
            Some(trailers) => Ok(Some(Frame::Trailers(*trailers))),
            None => self.read_upstream_frame(source).await,
        }
    }

    /// Returns the next data frame if it is in memory.
    pub fn take_buffered_chunk(&mut self) -> Option<Bytes> {
        if !self.buffered.is_empty() {
            return Some(std::mem::take(&mut self.buffered));
        }
        let Some(exchange) = &mut self.exchange else { return self.chunks.pop() };
        let chunk = exchange.take_buffered_chunk()?;
        self.finish_exchange_if(Exchange::has_response_ended);
        Some(chunk)
    }

    /// Reads until the body ends or exceeds `max_length`. Returns true if the whole body is buffered within that limit.
    pub async fn buffer(&mut self, max_length: usize, source: &mut impl BodySource) -> Result<bool, ProxyError> {
        let mut buffer = BytesMut::from(std::mem::take(&mut self.buffered));
        while buffer.len() <= max_length
            && let Some(frame) = self.read_upstream_frame(source).await?
        {
            match frame {
                Frame::Data(chunk) => buffer.extend_from_slice(&chunk),
                Frame::Trailers(trailers) => self.trailers = Some(Box::new(trailers)),
            }
        }
        self.buffered = buffer.freeze();
        Ok(self.is_complete() && self.buffered.len() <= max_length)
    }

    /// Continues an unfinished upload of `source`. Resolves only on an error.
    pub async fn continue_upload(&mut self, source: &mut impl BodySource) -> ProxyError {
        match &mut self.exchange {
            Some(exchange) => exchange.continue_upload(source).await,
            None => pending().await,
        }
    }

    /// Returns the upstream connection after a 101 response. This body owns its concurrency permit.
    pub fn get_tunnel(&self) -> Option<BufferedConnection> {
        self.exchange.as_ref().map(|exchange| exchange.get_connection().clone())
    }

    async fn read_upstream_frame(&mut self, source: &mut impl BodySource) -> Result<Option<Frame>, ProxyError> {
        let Some(exchange) = &mut self.exchange else { return Ok(None) };
        let frame = exchange.next_frame(source).await?;
        self.finish_exchange_if(|exchange| frame.is_none() || exchange.has_response_ended());
        Ok(frame)
    }

    fn finish_exchange_if(&mut self, predicate: impl FnOnce(&Exchange) -> bool) {
        if let Some(exchange) = self.exchange.take_if(|exchange| predicate(exchange)) {
            exchange.finish();
        }
    }
}
