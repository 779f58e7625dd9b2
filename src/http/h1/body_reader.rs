//! Reads the body of a request or a response from a connection.

use std::future::poll_fn;
use std::io::{ErrorKind, Result};
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};

use super::chunked::ChunkedDecoder;
use super::{BufferedConnection, Framing};
use crate::http::Frame;

// The capacity that is reserved for one read, by framing.
const MAX_LENGTH_READ_SIZE: u64 = 128 << 10;
const CHUNKED_READ_SIZE: usize = 64 << 10;
const UNTIL_CLOSE_READ_SIZE: usize = 16 << 10;

/// Bytes after the end of the body stay in the connection's read buffer.
pub enum BodyReader {
    Ended,
    Length { remaining: u64 },
    Chunked(ChunkedDecoder),
    UntilClose,
}

impl BodyReader {
    pub fn new(framing: Framing) -> Self {
        match framing {
            Framing::Empty | Framing::Length(0) => Self::Ended,
            Framing::Length(remaining) => Self::Length { remaining },
            Framing::Chunked => Self::Chunked(ChunkedDecoder::default()),
            Framing::UntilClose => Self::UntilClose,
        }
    }

    /// Returns the next frame, or `None` at the end of the body. Cancel-safe.
    ///
    /// Malformed chunked framing is an `InvalidData` error. A data frame shares the read buffer's allocation.
    pub fn next_frame(&mut self, connection: &BufferedConnection) -> impl Future<Output = Result<Option<Frame>>> {
        poll_fn(move |cx| self.poll_frame(connection, cx))
    }

    /// Returns the body data in the read buffer, unless the body is chunked.
    pub fn take_buffered_chunk(&mut self, connection: &BufferedConnection) -> Option<Bytes> {
        self.split_unencoded_data(&mut connection.lock().read_buffer)
    }

    /// Returns true if the whole body was read. Always false for a close-delimited body.
    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Ended | Self::Chunked(ChunkedDecoder::Ended))
    }

    fn poll_frame(&mut self, connection: &BufferedConnection, cx: &mut Context<'_>) -> Poll<Result<Option<Frame>>> {
        let inner = &mut *connection.lock();
        loop {
            let frame = match self {
                Self::Chunked(decoder) => decoder.decode_frame(&mut inner.read_buffer)?,
                _ => self.split_unencoded_data(&mut inner.read_buffer).map(Frame::Data),
            };
            if frame.is_some() || self.has_ended() {
                return Poll::Ready(Ok(frame));
            }
            let read_size = match self {
                Self::Length { remaining } => MAX_LENGTH_READ_SIZE.min(*remaining) as usize,
                Self::Chunked(_) => CHUNKED_READ_SIZE,
                Self::Ended | Self::UntilClose => UNTIL_CLOSE_READ_SIZE,
            };
            if ready!(inner.poll_fill(cx, read_size))? == 0 {
                let is_complete = matches!(self, Self::UntilClose);
                return Poll::Ready(if is_complete { Ok(None) } else { Err(ErrorKind::UnexpectedEof.into()) });
            }
        }
    }

    fn split_unencoded_data(&mut self, buffer: &mut BytesMut) -> Option<Bytes> {
        let length = match *self {
            Self::Length { remaining } => {
                let length = (buffer.len() as u64).min(remaining);
                *self = Self::new(Framing::Length(remaining - length));
                length as usize
            }
            Self::UntilClose => buffer.len(),
            Self::Ended | Self::Chunked(_) => 0,
        };
        (length > 0).then(|| buffer.split_to(length).freeze())
    }
}
