//! Writes HTTP/1.1 messages. Header fields are already serialized, so no header map is built.

use bytes::Bytes;

use super::BufferedConnection;
use crate::http::HeaderBlock;

/// How a message's body is delimited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// No body and no framing header.
    Empty,
    /// The number of bytes that remain.
    Length(u64),
    Chunked,
    UntilClose,
}

/// A body's length differs from its `Content-Length`, so the connection must not be reused.
#[derive(Debug)]
pub struct LengthMismatch;

impl BufferedConnection {
    /// Queues the start line and header fields in `slices`, then the header for `framing` and the blank line.
    pub fn queue_head(&self, slices: &[&[u8]], framing: Framing) {
        let write_buffer = &mut self.lock().write_buffer;
        write_buffer.copy_slices(slices);
        match framing {
            Framing::Length(length) => write_buffer.copy_slices(&[
                b"Content-Length: ",
                itoa::Buffer::new().format(length).as_bytes(),
                b"\r\n\r\n",
            ]),
            Framing::Chunked => write_buffer.copy_slices(&[b"Transfer-Encoding: chunked\r\n\r\n"]),
            Framing::Empty | Framing::UntilClose => write_buffer.copy_slices(&[b"\r\n"]),
        }
    }

    /// Queues `chunk`, and subtracts its length from a `Framing::Length`.
    pub fn queue_body(&self, framing: &mut Framing, chunk: Bytes) -> Result<(), LengthMismatch> {
        let write_buffer = &mut self.lock().write_buffer;
        match framing {
            // An empty chunk would end the body.
            _ if chunk.is_empty() => {}
            Framing::Empty => return Err(LengthMismatch),
            Framing::Length(remaining) => {
                *remaining = remaining.checked_sub(chunk.len() as u64).ok_or(LengthMismatch)?;
                write_buffer.push_chunk(chunk);
            }
            Framing::Chunked => {
                write_buffer.copy_slices(&[format!("{:X}\r\n", chunk.len()).as_bytes()]);
                write_buffer.push_chunk(chunk);
                write_buffer.copy_slices(&[b"\r\n"]);
            }
            Framing::UntilClose => write_buffer.push_chunk(chunk),
        }
        Ok(())
    }

    /// Marks the body as complete, so it must not be called after a failure. Only chunked framing sends `trailers`.
    pub fn end_body(&self, framing: Framing, trailers: Option<&HeaderBlock>) -> Result<(), LengthMismatch> {
        match framing {
            Framing::Length(1..) => return Err(LengthMismatch),
            Framing::Chunked => {
                let trailers = trailers.map(HeaderBlock::as_bytes).unwrap_or_default();
                self.lock().write_buffer.copy_slices(&[b"0\r\n", trailers, b"\r\n"]);
            }
            _ => {}
        }
        Ok(())
    }
}
