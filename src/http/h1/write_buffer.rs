//! A connection's unsent bytes. Small writes are coalesced, and large ones are queued without a copy.

use std::collections::VecDeque;
use std::io::{ErrorKind, IoSlice, Result};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::AsyncWrite;

/// From this length on, copying a chunk costs more than a separate slice in a vectored write.
const LARGE_CHUNK_LENGTH: usize = 8 << 10;
const MAX_SLICES: usize = 16;

#[derive(Default)]
pub(super) struct WriteBuffer {
    /// Sent before `coalesced`.
    chunks: VecDeque<Bytes>,
    coalesced: Vec<u8>,
    /// The number of bytes of `coalesced` that were written.
    sent_length: usize,
    /// Whether the stream was written to since its last flush. A TLS stream buffers internally.
    needs_flush: bool,
}

impl WriteBuffer {
    pub fn copy_slices(&mut self, parts: &[&[u8]]) {
        self.coalesced.reserve(parts.iter().map(|part| part.len()).sum());
        parts.iter().for_each(|part| self.coalesced.extend_from_slice(part));
    }

    pub fn push_chunk(&mut self, chunk: Bytes) {
        if chunk.len() < LARGE_CHUNK_LENGTH {
            return self.coalesced.extend_from_slice(&chunk);
        }
        if !self.coalesced.is_empty() {
            self.chunks.push_back(Bytes::copy_from_slice(&self.coalesced[std::mem::take(&mut self.sent_length)..]));
            self.coalesced.clear();
        }
        self.chunks.push_back(chunk);
    }

    pub fn is_empty(&self) -> bool {
        !self.needs_flush && self.coalesced.is_empty() && self.chunks.is_empty()
    }

    /// Frees `coalesced` if it is large and empty.
    pub fn shrink(&mut self) {
        if self.coalesced.is_empty() && self.coalesced.capacity() > LARGE_CHUNK_LENGTH {
            self.coalesced = Vec::new();
        }
    }

    pub fn poll_flush(&mut self, mut stream: Pin<&mut impl AsyncWrite>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        while !self.chunks.is_empty() || !self.coalesced.is_empty() {
            let unsent = &self.coalesced[self.sent_length..];
            let written = if self.chunks.is_empty() {
                stream.as_mut().poll_write(cx, unsent)
            } else {
                let mut slices = [IoSlice::new(&[]); MAX_SLICES];
                let pending = self.chunks.iter().map(|chunk| &chunk[..]).chain([unsent]);
                let count = slices.iter_mut().zip(pending).map(|(slice, bytes)| *slice = IoSlice::new(bytes)).count();
                stream.as_mut().poll_write_vectored(cx, &slices[..count])
            };
            match ready!(written)? {
                0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                written => self.advance(written),
            }
        }
        if self.needs_flush {
            ready!(stream.poll_flush(cx))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }

    fn advance(&mut self, mut written: usize) {
        self.needs_flush = true;
        while let Some(chunk) = self.chunks.pop_front_if(|chunk| chunk.len() <= written) {
            written -= chunk.len();
        }
        match self.chunks.front_mut() {
            Some(chunk) => chunk.advance(written),
            None => self.sent_length += written,
        }
        if self.sent_length == self.coalesced.len() {
            self.coalesced.clear();
            self.sent_length = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;
    use tokio::io::AsyncReadExt;

    use super::*;
    use crate::build_proptest_config;

    proptest! {
        #![proptest_config(build_proptest_config(128))]

        #[test]
        fn partial_writes_preserve_byte_order(sizes in prop::collection::vec(0..3 * LARGE_CHUNK_LENGTH, 1..12), capacity in 100..5 * LARGE_CHUNK_LENGTH) {
            let ((mut writer, mut reader), mut buffer) = (tokio::io::duplex(capacity), WriteBuffer::default());
            let (mut expected, mut received) = (Vec::new(), Vec::new());
            let mut transfer_once = |buffer: &mut WriteBuffer| {
                let _ = buffer.poll_flush(Pin::new(&mut writer), &mut Context::from_waker(std::task::Waker::noop()));
                let _ = reader.read_buf(&mut received).now_or_never();
            };
            for (index, size) in sizes.into_iter().enumerate() {
                let chunk: Vec<_> = (0..size).map(|offset| (offset * 7 + index) as u8).collect();
                expected.extend_from_slice(&chunk);
                buffer.push_chunk(chunk.into());
                transfer_once(&mut buffer);
            }
            while !buffer.is_empty() {
                transfer_once(&mut buffer);
            }
            drop(writer);
            reader.read_to_end(&mut received).now_or_never().unwrap().unwrap();
            prop_assert!(received == expected);
        }
    }
}
