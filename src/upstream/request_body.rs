//! The source of a request body for an upstream.

use bytes::Bytes;

use crate::error::ProxyError;
use crate::http::HeaderBlock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BodyLength {
    /// The request has no body and no framing header.
    Absent,
    Known(u64),
    Unknown,
}

/// A request body: data chunks, then optional trailers. Both futures are cancel-safe.
pub trait BodySource: Send {
    fn get_length(&self) -> BodyLength;

    /// Returns the next chunk, which is never empty, or `None` at the end of the data.
    fn next_chunk(&mut self) -> impl Future<Output = Result<Option<Bytes>, ProxyError>> + Send;

    /// Returns the trailers after [`Self::next_chunk`] has returned `None`.
    fn get_trailers(&self) -> Option<&HeaderBlock> {
        None
    }

    /// Resolves when the request must be cancelled, for example because its client disconnected.
    fn wait_for_abort(&mut self) -> impl Future<Output = ProxyError> + Send;

    /// Fails if a reload has withdrawn the request's admission. Called only while the request waits to be sent.
    fn check_admission(&self) -> Result<(), ProxyError> {
        Ok(())
    }

    /// Restarts the body for a retry. Returns false if a chunk that was read is no longer buffered.
    fn rewind(&mut self) -> bool;
}

/// An in-memory body without a client, so it never aborts.
#[derive(Clone, Debug, Default)]
pub struct BufferedBody {
    bytes: Option<Bytes>,
    is_consumed: bool,
}

impl BufferedBody {
    pub fn new(bytes: Bytes) -> Self {
        Self { bytes: Some(bytes), is_consumed: false }
    }
}

impl BodySource for BufferedBody {
    fn get_length(&self) -> BodyLength {
        self.bytes.as_ref().map_or(BodyLength::Absent, |bytes| BodyLength::Known(bytes.len() as u64))
    }

    async fn next_chunk(&mut self) -> Result<Option<Bytes>, ProxyError> {
        let is_first = !std::mem::replace(&mut self.is_consumed, true);
        Ok(self.bytes.clone().filter(|bytes| is_first && !bytes.is_empty()))
    }

    async fn wait_for_abort(&mut self) -> ProxyError {
        std::future::pending().await
    }

    fn rewind(&mut self) -> bool {
        self.is_consumed = false;
        true
    }
}
