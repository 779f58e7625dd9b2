//! One request and its response on one upstream connection. `join_halves` runs the upload and the download concurrently.

use std::convert::Infallible;
use std::future::{Pending, poll_fn};
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode};

use super::connection_auth::decide_reuse;
use super::download::Download;
use super::head::{INVALID_RESPONSE, ResponseHead};
use super::pool::Connection;
use super::upload::Upload;
use super::{AttemptError, BodySource, ConcurrencyPermit, SendPermit, UpstreamRequest};
use crate::error::{DownstreamError, ProxyError, UpstreamError};
use crate::http::Frame;
use crate::http::h1::{BufferedConnection, Timer};
use crate::ratelimit::{DAY, Micros};

const HALF_CLOSE_GRACE_PERIOD: Duration = Duration::from_millis(100);
const UNREQUESTED_UPGRADE: ProxyError = ProxyError::Upstream(UpstreamError::InvalidResponse(
    "The upstream responded with 101, but not to complete a WebSocket handshake.",
));

pub(super) struct Exchange {
    connection: Connection,
    upload: Upload,
    download: Download,
    /// The upstream's `timeout`: the maximum wait for one read or flush.
    timeout: Micros,
    _concurrency_permit: Option<ConcurrencyPermit>,
}

/// What ended one wait in `join_halves`.
enum Event<T> {
    Flushed(std::io::Result<()>),
    Downloaded(Result<T, ProxyError>),
    SourceRead(Result<Option<Bytes>, ProxyError>),
}

impl Exchange {
    /// Queues the start of `request` on the connection of `permit`.
    pub fn start(
        permit: SendPermit,
        request: &UpstreamRequest,
        source: &mut impl BodySource,
    ) -> Result<Box<Self>, ProxyError> {
        Ok(Box::new(Self {
            upload: Upload::start(&permit.connection.stream, request, source)?,
            download: Download::new(),
            connection: permit.connection,
            timeout: request.upstream.timeout,
            _concurrency_permit: permit.slot,
        }))
    }

    /// Sends the request until the final response head is received. Informational responses are discarded.
    pub async fn read_final_head(
        &mut self,
        request: &UpstreamRequest,
        source: &mut impl BodySource,
    ) -> Result<ResponseHead, AttemptError> {
        let Self { connection: Connection { stream, timer, is_reused, reuse, .. }, upload, download, timeout, .. } =
            self;
        let head = loop {
            let result = {
                let read = pin!(download.read_head(stream));
                join_halves(stream, timer, *timeout, upload, source, Some(read)).await
            };
            let bytes = result.map_err(|error| AttemptError {
                stale_connection: *is_reused && !download.has_started() && error == INVALID_RESPONSE,
                ..AttemptError::after_sending(error)
            })?;
            let head =
                ResponseHead::parse(&bytes, request.method == Method::HEAD).map_err(AttemptError::after_sending)?;
            if !head.status.is_informational() || head.status == StatusCode::SWITCHING_PROTOCOLS {
                break head;
            }
        };
        // The status alone is insufficient: an API that echoes a status would open a tunnel that bypasses every limit.
        if head.status == StatusCode::SWITCHING_PROTOCOLS && !(request.is_websocket && head.is_websocket) {
            return Err(AttemptError::after_sending(UNREQUESTED_UPGRADE));
        }
        download.start_body(request, &head);
        *reuse = decide_reuse(request, head.status, head.auth_signals);
        Ok(head)
    }

    /// Returns response data that was already received, such as a small body that arrived with its head.
    pub fn take_buffered_chunk(&mut self) -> Option<Bytes> {
        self.download.take_buffered_chunk(&self.connection.stream)
    }

    /// Returns the next frame of the response body, and continues the upload until then. Cancel-safe.
    pub async fn next_frame(&mut self, source: &mut impl BodySource) -> Result<Option<Frame>, ProxyError> {
        let Self { connection: Connection { stream, timer, .. }, upload, download, timeout, .. } = self;
        let read = pin!(download.next_frame(stream));
        join_halves(stream, timer, *timeout, upload, source, Some(read)).await
    }

    /// Continues the upload without reading the response. Resolves only on an error.
    pub async fn continue_upload(&mut self, source: &mut impl BodySource) -> ProxyError {
        let Self { connection: Connection { stream, timer, .. }, upload, timeout, .. } = self;
        let read: Option<Pin<&mut Pending<Result<Infallible, _>>>> = None;
        let Err(error) = join_halves(stream, timer, *timeout, upload, source, read).await;
        error
    }

    pub fn has_response_ended(&self) -> bool {
        self.download.has_ended()
    }

    /// Returns the connection to its pool if both halves are complete, and closes it otherwise.
    pub fn finish(self) {
        if self.upload.is_complete(&self.connection.stream) && self.download.allows_reuse() {
            self.connection.return_to_pool();
        }
    }

    pub fn get_connection(&self) -> &BufferedConnection {
        &self.connection.stream
    }
}

/// Sends `source` through `upload` until `download` resolves. Fails if `source` fails or aborts.
///
/// `timeout` applies only while the upstream is awaited, so a slow client does not cause an upstream timeout.
async fn join_halves<T>(
    connection: &BufferedConnection,
    timer: &mut Timer,
    timeout: Micros,
    upload: &mut Upload,
    source: &mut impl BodySource,
    mut download: Option<Pin<&mut impl Future<Output = Result<T, ProxyError>>>>,
) -> Result<T, ProxyError> {
    loop {
        let (is_flushing, is_uploading) = (upload.try_flush(connection), upload.is_open());
        let awaits_upstream = is_flushing || (!is_uploading && download.is_some());
        let read_response = poll_fn(|cx| download.as_mut().map_or(Poll::Pending, |read| read.as_mut().poll(cx)));
        let read_source =
            async { if is_uploading { source.next_chunk().await } else { Err(wait_for_abort(source).await) } };
        let event = async {
            tokio::select! {
                biased;
                result = connection.flush(), if is_flushing => Event::Flushed(result),
                result = read_response => Event::Downloaded(result),
                result = read_source, if !is_flushing => Event::SourceRead(result),
            }
        };
        let event = timer.run_with_timeout(if awaits_upstream { timeout } else { DAY }, event).await;
        match event.ok_or(ProxyError::Upstream(UpstreamError::Timeout))? {
            Event::Flushed(Ok(())) => {}
            Event::Flushed(Err(_)) => upload.mark_failed(),
            Event::Downloaded(result) => return result,
            Event::SourceRead(chunk) => upload.queue_chunk(connection, chunk?, source)?,
        }
    }
}

/// A half-close is indistinguishable from a disconnect, so the response gets `HALF_CLOSE_GRACE_PERIOD` to arrive.
async fn wait_for_abort(source: &mut impl BodySource) -> ProxyError {
    let error = source.wait_for_abort().await;
    if error == ProxyError::Downstream(DownstreamError::Disconnected) {
        Box::pin(tokio::time::sleep(HALF_CLOSE_GRACE_PERIOD)).await;
    }
    error
}
