//! A socket with a read buffer and a write buffer.
//!
//! A write only appends to the write buffer. A head and its body therefore leave in one system call, and one task can
//! transfer data in both directions concurrently.

use std::future::poll_fn;
use std::io::Result;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use parking_lot::{Mutex, MutexGuard};
use pingora_core::protocols::Stream;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_util::either::Either;
use tokio_util::io::poll_read_buf;

use super::write_buffer::WriteBuffer;

const READ_SIZE: usize = 4096;
/// The maximum number of bytes that `wait_for_disconnect` buffers.
const MAX_READ_AHEAD: usize = 64 << 10;

/// A handle to one connection. Clones share it, and are used by one task.
#[derive(Clone)]
pub struct BufferedConnection(Arc<Mutex<Inner>>);

/// Plain TCP, or one of pingora's streams for TLS and Unix sockets.
pub type Transport = Either<TcpStream, Stream>;

pub(super) struct Inner {
    stream: Transport,
    pub read_buffer: BytesMut,
    /// Whether more than `READ_SIZE` bytes were reserved in `read_buffer`.
    has_grown: bool,
    pub write_buffer: WriteBuffer,
}

/// The result of [`BufferedConnection::read_head`].
#[derive(Debug)]
pub enum Head {
    Complete(BytesMut),
    /// More bytes were received, but not the blank line that ends the head.
    Partial,
    TooLarge,
    Closed,
}

impl BufferedConnection {
    pub fn new(stream: Transport) -> Self {
        Self(Arc::new(Mutex::new(Inner {
            stream,
            read_buffer: BytesMut::new(),
            has_grown: false,
            write_buffer: WriteBuffer::default(),
        })))
    }

    /// Locks the socket and its buffers. The guard must not be held across an `await`.
    pub(super) fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock()
    }

    /// Reads at most once, and searches for the end of a message head of up to `max_length` bytes.
    ///
    /// `scanned_length` must be 0 for a new head, and stores the search position between calls.
    pub async fn read_head(&self, max_length: usize, scanned_length: &mut usize) -> Head {
        poll_fn(|cx| {
            let inner = &mut *self.0.lock();
            if inner.read_buffer.len() == *scanned_length && !matches!(ready!(inner.poll_fill(cx, READ_SIZE)), Ok(1..))
            {
                return Poll::Ready(Head::Closed);
            }
            // Some clients send an extra line break after a body.
            let line_break_length = inner.read_buffer.iter().take_while(|byte| b"\r\n".contains(byte)).count();
            inner.read_buffer.advance(line_break_length);
            Poll::Ready(match find_head_end(&inner.read_buffer, scanned_length.saturating_sub(2)) {
                Some(end) if end <= max_length => Head::Complete(inner.read_buffer.split_to(end)),
                None if inner.read_buffer.len() <= max_length => {
                    *scanned_length = inner.read_buffer.len();
                    Head::Partial
                }
                _ => Head::TooLarge,
            })
        })
        .await
    }

    /// Prepends `bytes` to the read buffer.
    pub fn unread(&self, mut bytes: BytesMut) {
        let read_buffer = &mut self.0.lock().read_buffer;
        bytes.extend_from_slice(read_buffer);
        *read_buffer = bytes;
    }

    /// Copies `bytes` to the write buffer.
    pub fn queue(&self, bytes: &[u8]) {
        self.0.lock().write_buffer.copy_slices(&[bytes]);
    }

    pub fn has_pending_writes(&self) -> bool {
        !self.0.lock().write_buffer.is_empty()
    }

    pub async fn flush(&self) -> Result<()> {
        poll_fn(|cx| self.0.lock().poll_flush(cx)).await
    }

    /// Writes as much as the socket accepts without blocking.
    pub fn try_flush(&self) -> Result<()> {
        match self.0.lock().poll_flush(&mut Context::from_waker(std::task::Waker::noop())) {
            Poll::Ready(result) => result,
            Poll::Pending => Ok(()),
        }
    }

    /// Frees buffers that are large and empty. Call it between messages.
    pub fn shrink_buffers(&self) {
        let inner = &mut *self.0.lock();
        inner.write_buffer.shrink();
        if inner.read_buffer.is_empty() && std::mem::take(&mut inner.has_grown) {
            inner.read_buffer = BytesMut::new();
        }
    }

    /// Resolves when the peer disconnects. Data received until then stays in the read buffer.
    pub async fn wait_for_disconnect(&self) {
        poll_fn(|cx| {
            let inner = &mut *self.0.lock();
            while inner.read_buffer.len() < MAX_READ_AHEAD {
                // Usually no data arrives, so the reserved capacity starts at one byte.
                if !matches!(ready!(inner.poll_fill(cx, 1 + inner.read_buffer.len())), Ok(1..)) {
                    return Poll::Ready(());
                }
            }
            Poll::Pending
        })
        .await
    }

    /// Returns true if `read_buffer` is empty and a non-blocking read finds neither data nor EOF.
    pub fn is_reusable(&self) -> bool {
        let inner = &mut *self.0.lock();
        let mut cx = Context::from_waker(std::task::Waker::noop());
        // Without `unconstrained`, every read is pending once the task has exhausted tokio's cooperative budget.
        let probe =
            tokio::task::unconstrained(poll_fn(|cx| poll_read_buf(Pin::new(&mut inner.stream), cx, &mut &mut [0][..])));
        std::pin::pin!(probe).poll(&mut cx).is_pending() && inner.read_buffer.is_empty()
    }

    /// Closes the write side. Over TLS it sends `close_notify`, which tells the peer that no data was truncated.
    pub async fn shut_down(&self) {
        let _ = poll_fn(|cx| Pin::new(&mut self.0.lock().stream).poll_shutdown(cx)).await;
    }

    /// Makes closing send a TCP reset, so that a truncated close-delimited body does not appear complete.
    pub fn set_reset_on_close(&self) {
        if let Either::Left(socket) = &self.0.lock().stream {
            let _ = socket2::SockRef::from(socket).set_linger(Some(std::time::Duration::ZERO));
        }
    }

    /// Discards input until EOF. Closing with unread input sends a TCP reset, which can make the peer lose the response.
    pub async fn discard(&self) {
        poll_fn(|cx| {
            let inner = &mut *self.0.lock();
            while matches!(ready!(inner.poll_fill(cx, MAX_READ_AHEAD)), Ok(1..)) {
                inner.read_buffer.clear();
            }
            Poll::Ready(())
        })
        .await
    }
}

impl AsyncRead for BufferedConnection {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<Result<()>> {
        let inner = &mut *self.0.lock();
        if inner.read_buffer.is_empty() {
            return Pin::new(&mut inner.stream).poll_read(cx, buffer);
        }
        let length = inner.read_buffer.len().min(buffer.remaining());
        buffer.put_slice(&inner.read_buffer[..length]);
        inner.read_buffer.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl Inner {
    /// Reserves `capacity` bytes and reads once into `read_buffer`. Returns the byte count, which is 0 at EOF.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>, capacity: usize) -> Poll<Result<usize>> {
        self.read_buffer.reserve(capacity);
        self.has_grown |= capacity > READ_SIZE;
        poll_read_buf(Pin::new(&mut self.stream), cx, &mut self.read_buffer)
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.write_buffer.poll_flush(Pin::new(&mut self.stream), cx)
    }
}

/// Returns the head's length if a blank line follows `start`. Like pingora's parser, it accepts a bare LF as a line end.
fn find_head_end(bytes: &[u8], start: usize) -> Option<usize> {
    memchr::memchr_iter(b'\n', &bytes[start..]).find_map(|offset| match bytes[start + offset + 1..] {
        [b'\n', ..] => Some(start + offset + 2),
        [b'\r', b'\n', ..] => Some(start + offset + 3),
        _ => None,
    })
}
