//! The download half of an exchange: reads a response from an upstream connection.

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;

use super::UpstreamRequest;
use super::head::{INVALID_RESPONSE, ResponseHead};
use crate::error::ProxyError;
use crate::http::Frame;
use crate::http::h1::{BodyReader, BufferedConnection, Head};

const MAX_HEAD_LENGTH: usize = 1 << 20;

pub(super) struct Download {
    /// Whether any part of a response head was received, including an informational one.
    has_started: bool,
    body_reader: BodyReader,
    is_keep_alive: bool,
    forwards_trailers: bool,
}

impl Download {
    pub fn new() -> Self {
        Self { has_started: false, body_reader: BodyReader::Ended, is_keep_alive: false, forwards_trailers: false }
    }

    /// Reads one response head, which can be informational. Not cancel-safe.
    pub async fn read_head(&mut self, connection: &BufferedConnection) -> Result<BytesMut, ProxyError> {
        let mut scanned_length = 0;
        loop {
            let head = connection.read_head(MAX_HEAD_LENGTH, &mut scanned_length).await;
            self.has_started |= scanned_length > 0 || matches!(head, Head::Complete(_));
            match head {
                Head::Complete(bytes) => return Ok(bytes),
                Head::Partial => {}
                Head::TooLarge | Head::Closed => return Err(INVALID_RESPONSE),
            }
        }
    }

    /// Prepares to read the body that follows `head`, the final response to `request`.
    pub fn start_body(&mut self, request: &UpstreamRequest, head: &ResponseHead) {
        self.body_reader = BodyReader::new(head.framing);
        self.is_keep_alive = head.is_keep_alive;
        // A third party must not set fields for tollgate's origin, and a `Connection` option can name a trailer.
        let is_third_party = request.upstream.is_third_party || request.upstream.preset.is_some();
        self.forwards_trailers = !is_third_party && !head.has_hop_by_hop_options;
    }

    /// Returns the next frame of the body, or `None` at its end. Cancel-safe.
    pub fn next_frame(
        &mut self,
        connection: &BufferedConnection,
    ) -> impl Future<Output = Result<Option<Frame>, ProxyError>> {
        let forwards_trailers = self.forwards_trailers;
        self.body_reader.next_frame(connection).map(move |result| match result {
            Ok(Some(Frame::Trailers(_))) if !forwards_trailers => Ok(None),
            result => result.map_err(|_| INVALID_RESPONSE),
        })
    }

    pub fn take_buffered_chunk(&mut self, connection: &BufferedConnection) -> Option<Bytes> {
        self.body_reader.take_buffered_chunk(connection)
    }

    pub fn has_started(&self) -> bool {
        self.has_started
    }

    pub fn has_ended(&self) -> bool {
        self.body_reader.has_ended()
    }

    /// Returns true if the whole response was read and the upstream keeps the connection open.
    pub fn allows_reuse(&self) -> bool {
        self.is_keep_alive && self.has_ended()
    }
}
