//! The state of a client's request body: its size limit, and the chunks that are buffered for a wait or a retry.
//!
//! `body_source` reads the body from the connection.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use http::Version;
use http::header::{CONTENT_LENGTH, EXPECT};
use pingora_http::RequestHeader;

use super::form_scanner::FormScanner;
use crate::admission::ConfigSnapshot;
use crate::config::{Caps, Route};
use crate::error::{ProxyError, Rejection, Resource};
use crate::http::h1::{BodyReader, Framing};
use crate::http::{HeaderBlock, split_list};
use crate::telemetry::metrics;
use crate::upstream::BodyLength;

/// The bytes counted for each buffered chunk in addition to its data, which bounds the memory of many tiny chunks.
const CHUNK_OVERHEAD: usize = 64;
/// The maximum number of bytes of an unused body that are read to keep its connection open.
pub(super) const MAX_DISCARD_LENGTH: u64 = 4 << 20;

/// The total size of all buffered request bodies, which `caps.held_bodies` limits.
#[derive(Default)]
pub struct HeldBodies(AtomicUsize);

pub(super) struct RequestBody<'a> {
    pub length: BodyLength,
    pub received_length: u64,
    max_size: u64,
    /// The name of the setting that `max_size` comes from.
    max_size_setting: &'static str,
    pub has_ended: bool,
    /// Whether a read failed, timed out or exceeded `max_size`, so that the connection cannot be reused.
    pub has_failed: bool,
    /// Whether the client waits for a 100 response before it sends the body.
    pub awaits_continue: bool,
    /// Unused for HTTP/2.
    pub http1_reader: BodyReader,
    pub trailers: Option<Box<HeaderBlock>>,

    chunks: VecDeque<Bytes>,
    /// The number of `chunks` that the current attempt has read.
    consumed_count: usize,
    /// A body of up to this many bytes stays buffered, so that it can be resent.
    replay_limit: u64,
    /// False once a chunk was consumed and is no longer buffered.
    is_replayable: bool,
    /// This body's share of `total_size`.
    buffered_size: usize,
    total_size: &'a HeldBodies,

    /// What method overrides and trailers are validated against. `None` if the body can have neither.
    pub route: Option<(Arc<ConfigSnapshot>, Arc<Route>)>,
    pub form_scanner: Option<Box<FormScanner>>,
    /// Once a chunk is rejected, every later read fails, so that the body cannot end without that chunk.
    pub form_rejection: Option<Box<ProxyError>>,
}

impl<'a> RequestBody<'a> {
    pub fn new(head: &RequestHeader, has_content_length: bool, is_empty: bool, total_size: &'a HeldBodies) -> Self {
        let content_length = has_content_length
            .then(|| head.headers.get(CONTENT_LENGTH))
            .flatten()
            .and_then(|value| str::from_utf8(split_list(value.as_bytes()).next()?).ok()?.parse().ok());
        let (length, framing) = match content_length {
            Some(length) => (BodyLength::Known(length), Framing::Length(length)),
            None if is_empty => (BodyLength::Absent, Framing::Empty),
            None => (BodyLength::Unknown, Framing::Chunked),
        };
        let expects_continue =
            || head.headers.get(EXPECT).is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"100-continue"));
        Self {
            length,
            received_length: 0,
            max_size: u64::MAX,
            max_size_setting: "max_body",
            has_ended: is_empty,
            has_failed: false,
            awaits_continue: !is_empty && head.version == Version::HTTP_11 && expects_continue(),
            http1_reader: BodyReader::new(framing),
            trailers: None,
            chunks: VecDeque::new(),
            consumed_count: 0,
            replay_limit: 0,
            is_replayable: true,
            buffered_size: 0,
            total_size,
            route: None,
            form_scanner: None,
            form_rejection: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        matches!(self.length, BodyLength::Absent | BodyLength::Known(0))
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Returns true if the unread part of the body can be discarded to keep the connection open.
    pub fn can_be_discarded(&self) -> bool {
        let is_too_long =
            matches!(self.length, BodyLength::Known(length) if length - self.received_length > MAX_DISCARD_LENGTH);
        self.has_ended || !(is_too_long || self.has_failed || self.awaits_continue)
    }

    /// Fails if the declared or the received length exceeds `max_size`. Later reads enforce it too.
    pub fn set_max_size(&mut self, max_size: u64) -> Result<(), ProxyError> {
        self.max_size = max_size;
        match self.length {
            BodyLength::Known(length) => self.validate_size(length),
            _ => self.validate_size(self.received_length),
        }
    }

    /// Lowers `max_size` to `caps.held_body`, for a body that must be buffered completely.
    pub fn apply_buffer_limit(&mut self, caps: &Caps) -> Result<(), ProxyError> {
        if (caps.held_body as u64) < self.max_size {
            self.max_size_setting = "held_body";
            self.set_max_size(caps.held_body as u64)?;
        }
        Ok(())
    }

    /// Disables `max_size` and the form scan, for a body that is not forwarded.
    pub fn disable_validation(&mut self) {
        (self.max_size, self.form_scanner, self.form_rejection) = (u64::MAX, None, None);
    }

    pub fn validate_size(&self, size: u64) -> Result<(), ProxyError> {
        if size <= self.max_size {
            return Ok(());
        }
        metrics::record_cap_hit(self.max_size_setting);
        Err(Rejection::BodyTooLarge { max: self.max_size }.into())
    }

    pub fn set_replay_limit(&mut self, byte_count: usize) {
        self.replay_limit = byte_count as u64;
    }

    /// Frees the consumed chunks. Call it once no retry can follow.
    pub fn disable_replay(&mut self) {
        self.replay_limit = 0;
        if self.consumed_count > 0 {
            self.is_replayable = false;
            let consumed = self.chunks.drain(..std::mem::take(&mut self.consumed_count));
            let freed_size = consumed.map(|chunk| chunk.len() + CHUNK_OVERHEAD).sum();
            self.buffered_size -= freed_size;
            self.total_size.0.fetch_sub(freed_size, Ordering::Relaxed);
        }
    }

    /// Restarts at the first chunk. Returns false if the body is not replayable.
    pub fn rewind(&mut self) -> bool {
        if self.is_replayable {
            self.consumed_count = 0;
        }
        self.is_replayable
    }

    /// Returns the next buffered chunk that the current attempt has not read.
    pub fn next_buffered_chunk(&mut self) -> Option<Bytes> {
        let chunk = self.chunks.get(self.consumed_count)?.clone();
        self.consumed_count += 1;
        Some(chunk)
    }

    /// Records that the current attempt reads the newly received `chunk`, and buffers it if the limits allow a replay.
    pub fn record_consumed_chunk(&mut self, chunk: &[u8], caps: &Caps) {
        if self.check_replay_limits(caps) {
            self.buffer_chunk(chunk);
            self.consumed_count += 1;
        } else {
            self.disable_replay();
            self.is_replayable = false;
        }
    }

    /// Copies `chunk`, because a slice would keep the connection's whole read buffer allocated.
    pub fn buffer_chunk(&mut self, chunk: &[u8]) {
        self.add_buffered_size(chunk.len() + CHUNK_OVERHEAD);
        self.chunks.push_back(Bytes::copy_from_slice(chunk));
    }

    pub fn get_buffered_chunks(&self) -> &VecDeque<Bytes> {
        &self.chunks
    }

    /// Removes and concatenates the buffered chunks. Their size stays counted until the request ends.
    pub fn take_buffered_data(&mut self) -> Vec<u8> {
        let mut data = Vec::new();
        self.chunks.drain(..).for_each(|chunk| data.extend_from_slice(&chunk));
        data
    }

    pub fn add_buffered_size(&mut self, byte_count: usize) {
        self.buffered_size += byte_count;
        self.total_size.0.fetch_add(byte_count, Ordering::Relaxed);
    }

    /// Returns true if all buffered bodies together are below `caps.held_bodies`.
    pub fn has_total_capacity(&self, caps: &Caps) -> bool {
        self.total_size.0.load(Ordering::Relaxed) < caps.held_bodies
    }

    /// Returns true if more of the body can be read and buffered before an attempt consumes it.
    pub fn can_read_ahead(&self, caps: &Caps) -> bool {
        !self.has_ended && !self.awaits_continue && self.buffered_size < caps.held_body && self.has_total_capacity(caps)
    }

    /// Returns true if the last received chunk can be buffered for a replay. Records a cap that prevents it.
    fn check_replay_limits(&self, caps: &Caps) -> bool {
        if !self.is_replayable || self.replay_limit == 0 {
            return false;
        }
        if self.received_length > self.replay_limit || self.buffered_size as u64 > 2 * self.replay_limit {
            if self.replay_limit == caps.held_body as u64 {
                metrics::record_cap_hit("held_body");
            }
            return false;
        }
        let has_capacity = self.has_total_capacity(caps);
        if !has_capacity {
            metrics::record_cap_hit(Resource::HeldBodies.as_str());
        }
        has_capacity
    }
}

impl Drop for RequestBody<'_> {
    fn drop(&mut self) {
        if self.buffered_size > 0 {
            self.total_size.0.fetch_sub(self.buffered_size, Ordering::Relaxed);
        }
    }
}
