//! Writes a response to the client, with backpressure on its body.

use bytes::BytesMut;
use futures_util::FutureExt;
use http::{Method, StatusCode, Version};
use tokio::io::AsyncReadExt;

use super::session::{ConnectionAction, DownstreamSession, map_write_timeout};
use crate::error::{DownstreamError, ProxyError};
use crate::http::h1::{BufferedConnection, Timer};
use crate::http::{Frame, HeaderBlock};
use crate::ratelimit::{Micros, SECOND};
use crate::upstream::{Body, Response};

/// The maximum number of bytes that are queued for a client between two flushes.
const MAX_CHUNK_SIZE: usize = 128 << 10;
/// Small, since a WebSocket holds two such buffers while it is idle.
const TUNNEL_BUFFER_SIZE: usize = 8 << 10;

/// The result of [`write_response`].
pub(super) enum WriteState {
    /// The whole body is queued, and its end is not flushed yet.
    Queued { is_keep_alive: bool, trailers: Option<HeaderBlock> },
    /// The body ended early. With `is_detectable`, the client can see that from the framing.
    Truncated { error: ProxyError, is_detectable: bool },
    /// Nothing remains to be written.
    Ended(ConnectionAction),
}

impl WriteState {
    /// Returns the error that truncated the body, if it is the upstream's.
    pub fn into_upstream_error(self) -> Option<ProxyError> {
        match self {
            Self::Truncated { error: error @ ProxyError::Upstream(_), .. } => Some(error),
            _ => None,
        }
    }
}

/// Writes the head and the body of `response`, except for the final flush, which [`finish_response`] does.
pub(super) async fn write_response(
    session: &mut DownstreamSession<'_>,
    response: &mut Response,
    allows_keep_alive: bool,
) -> WriteState {
    let (version, allows_keep_alive) =
        (session.get_head().version, allows_keep_alive && session.body.can_be_discarded());
    // HTTP/2 clients compare the `Content-Length` of a 304 with its empty body, and report an error.
    let length =
        response.length.filter(|_| !(version == Version::HTTP_2 && response.status == StatusCode::NOT_MODIFIED));
    let Ok(is_keep_alive) = session.start_response(response.status, &response.headers, length, allows_keep_alive)
    else {
        return WriteState::Ended(ConnectionAction::Abort);
    };
    if response.status == StatusCode::SWITCHING_PROTOCOLS {
        return WriteState::Ended(Box::pin(run_tunnel(session, &mut response.body)).await);
    }
    if session.get_head().method == Method::HEAD {
        return WriteState::Queued { is_keep_alive, trailers: None };
    }
    match copy_body(session, &mut response.body).await {
        Ok(trailers) => WriteState::Queued { is_keep_alive, trailers },
        // A `Content-Length` or a missing last chunk reveals the truncation. A body with neither needs a reset.
        Err(error) => {
            WriteState::Truncated { error, is_detectable: response.length.is_some() || version == Version::HTTP_11 }
        }
    }
}

/// Flushes the end of the response. `must_close` means that the request's head was invalid.
pub(super) async fn finish_response(
    session: &mut DownstreamSession<'_>,
    state: &WriteState,
    must_close: bool,
) -> ConnectionAction {
    let (is_keep_alive, trailers) = match state {
        WriteState::Queued { is_keep_alive, trailers } => (*is_keep_alive, trailers.as_ref()),
        WriteState::Truncated { error, is_detectable } => {
            let is_flushed =
                *error != ProxyError::Downstream(DownstreamError::Disconnected) && session.flush().await.is_ok();
            return if is_flushed && *is_detectable { ConnectionAction::Linger } else { ConnectionAction::Abort };
        }
        WriteState::Ended(action) => return *action,
    };
    // Leaving an HTTP/2 request body unread resets its stream, and some clients then discard the response.
    let must_read_body = is_keep_alive || session.get_head().version == Version::HTTP_2;
    match (session.finish(trailers).await, must_read_body, session.body.has_ended()) {
        (Err(_), ..) => ConnectionAction::Abort,
        (_, true, true) => ConnectionAction::KeepOpen,
        (_, true, false) if Box::pin(session.discard_body()).await => ConnectionAction::KeepOpen,
        (_, false, true) if !must_close => ConnectionAction::Close,
        _ => ConnectionAction::Linger,
    }
}

/// Copies `body` to the client, and leaves the last chunk unflushed. Returns the trailers.
async fn copy_body(session: &mut DownstreamSession<'_>, body: &mut Body) -> Result<Option<HeaderBlock>, ProxyError> {
    let mut unflushed_size = 0;
    while !body.is_exhausted() {
        // Chunks that are already available are flushed together, and none is delayed by a read that would block.
        let next = match body
            .take_buffered_chunk()
            .map(|chunk| Ok(Some(Frame::Data(chunk))))
            .or_else(|| body.next_frame(session).now_or_never())
        {
            Some(next) => next,
            None => {
                unflushed_size = 0;
                flush_while_uploading(session, body).await?;
                body.next_frame(session).await
            }
        };
        let mut chunk = match next? {
            Some(Frame::Data(chunk)) => chunk,
            Some(Frame::Trailers(trailers)) => return Ok(Some(trailers)),
            None => break,
        };
        while !chunk.is_empty() {
            if unflushed_size >= MAX_CHUNK_SIZE {
                unflushed_size = 0;
                flush_while_uploading(session, body).await?;
            }
            let part =
                if chunk.len() > MAX_CHUNK_SIZE { chunk.split_to(MAX_CHUNK_SIZE) } else { std::mem::take(&mut chunk) };
            unflushed_size += part.len();
            session.write(part).await?;
        }
    }
    Ok(None)
}

/// A client may read nothing until it has sent its whole body, so the upload continues during the flush.
async fn flush_while_uploading(session: &mut DownstreamSession<'_>, body: &mut Body) -> Result<(), ProxyError> {
    let Some(connection) = session.get_connection().filter(|_| !session.body.is_empty() && !body.is_complete()) else {
        return session.flush().await;
    };
    let flush_and_upload = Box::pin(async {
        let (mut timer, write_timeout) = (Timer::default(), session.caps.stall_time);
        tokio::select! {
            biased;
            flushed = timer.run_with_timeout(write_timeout, connection.flush()) => map_write_timeout(flushed),
            error = body.continue_upload(session) => Err(error),
        }
    });
    flush_and_upload.await
}

/// Copies a WebSocket in both directions until both have ended. The request holds its permit until then.
async fn run_tunnel(session: &mut DownstreamSession<'_>, body: &mut Body) -> ConnectionAction {
    let (Some(downstream), Some(upstream), Ok(())) =
        (session.get_connection(), body.get_tunnel(), session.flush().await)
    else {
        return ConnectionAction::Abort;
    };
    let write_timeout = session.caps.stall_time;
    let (mut upload, mut download) = (
        Box::pin(copy_stream(downstream, &upstream, write_timeout)),
        Box::pin(copy_stream(&upstream, downstream, write_timeout)),
    );
    // After one direction has ended, the other has one second to deliver its close frame.
    let remaining_copy = tokio::select! {
        () = &mut upload => download,
        () = &mut download => upload,
    };
    session.timer.run_with_timeout(SECOND, remaining_copy).await;
    ConnectionAction::Close
}

/// Reads have no timeout, since a WebSocket may be idle. Writes have one, since a peer that stops reading would keep
/// the tunnel open after the other peer has disconnected.
async fn copy_stream(source: &BufferedConnection, destination: &BufferedConnection, write_timeout: Micros) {
    let (mut source, mut chunk, mut timer) =
        (source.clone(), BytesMut::with_capacity(TUNNEL_BUFFER_SIZE), Timer::default());
    while let Ok(1..) = source.read_buf(&mut chunk).await {
        destination.queue(&chunk);
        chunk.clear();
        if map_write_timeout(timer.run_with_timeout(write_timeout, destination.flush()).await).is_err() {
            return;
        }
    }
    timer.run_with_timeout(SECOND, destination.shut_down()).await;
}
