//! Reads a client's request body from its session, and validates the body's size, method overrides and trailers.

use std::io::ErrorKind;
use std::sync::Arc;

use bytes::Bytes;
use http::header::CONNECTION;
use http::{Method, Version};

use super::form_scanner::FormScanner;

use super::request_body::MAX_DISCARD_LENGTH;

use super::session::{DownstreamSession, Session};
use super::validation::{Target, list_header_items};
use crate::admission::{ConfigSnapshot, is_enforcing, is_wrap_route, method_override};
use crate::config::Route;
use crate::error::{DownstreamError, ProxyError, Rejection, Resource};
use crate::http::{Frame, HeaderBlock, is_same_cgi_name};
use crate::telemetry::metrics;
use crate::upstream::{BodyLength, BodySource};

const DISCONNECTED: ProxyError = ProxyError::Downstream(DownstreamError::Disconnected);

impl DownstreamSession<'_> {
    /// Applies `route`'s rules to the body: it fails at a method override that `route` does not accept, before the
    /// upstream has the whole body, and its trailers are filtered. Without this call, trailers are dropped.
    ///
    /// Call it before the body is consumed. A repeated call, after a config reload, rescans the buffered chunks.
    pub fn apply_route_to_body(
        &mut self,
        snapshot: &Arc<ConfigSnapshot>,
        route: &Arc<Route>,
    ) -> Result<(), ProxyError> {
        if self.body.is_empty() {
            return Ok(());
        }
        let head = self.get_head();
        // `wrap` turns a body into the fields of a record, where `_method` has no effect.
        let mut scanner = if head.method == Method::POST && !is_wrap_route(route) {
            let is_enforcing = is_enforcing(&snapshot.config);
            // Shadow mode forwards what the full scan could reject, unless the upstream's credentials are at stake.
            let is_method_dependent = (is_enforcing || route.upstream.has_credentials())
                && snapshot.config.route_table.is_method_dependent(Target::from_head(head).path);
            FormScanner::for_request(head, is_method_dependent, if is_enforcing { route.max_body } else { u64::MAX })?
        } else {
            None
        };
        if let Some(scanner) = &mut scanner {
            for chunk in self.body.get_buffered_chunks() {
                scanner.scan_chunk(chunk, false)?;
            }
            scanner.scan_chunk(b"", self.has_received_all_data())?;
        }
        let is_chunked = self.body.length == BodyLength::Unknown && head.version == Version::HTTP_11;
        self.body.route = (scanner.is_some() || is_chunked).then(|| (snapshot.clone(), route.clone()));
        self.body.form_scanner = scanner;
        self.filter_trailers();
        self.validate_form_overrides()
    }

    /// Returns the whole body without its trailers. It counts against `caps.held_bodies` until the request ends.
    pub async fn buffer_body(&mut self) -> Result<Bytes, ProxyError> {
        self.body.apply_buffer_limit(self.caps)?;
        let mut data = self.body.take_buffered_data();
        while let Some(chunk) = self.receive_chunk().await? {
            if !self.body.has_total_capacity(self.caps) {
                return Err(Rejection::CapacityExceeded(Resource::HeldBodies).into());
            }
            self.body.add_buffered_size(chunk.len());
            data.extend_from_slice(&chunk);
        }
        self.body.validate_size(self.body.received_length)?;
        Ok(data.into_boxed_slice().into())
    }

    /// Discards the unread part of the body. Returns false on an error, or if that exceeds `MAX_DISCARD_LENGTH` or
    /// `caps.header_time`.
    pub async fn discard_body(&mut self) -> bool {
        let (max_length, timeout) = (self.body.received_length + MAX_DISCARD_LENGTH, self.caps.header_time.to_std());
        self.body.disable_validation();
        let discard = async {
            while self.body.received_length <= max_length && matches!(self.receive_chunk().await, Ok(Some(_))) {}
        };
        let _ = tokio::time::timeout(timeout, discard).await;
        self.body.has_ended
    }

    /// Returns the next validated chunk from the connection, and stores any trailers. Cancel-safe.
    async fn receive_chunk(&mut self) -> Result<Option<Bytes>, ProxyError> {
        if let Some(rejection) = &self.body.form_rejection {
            return Err(ProxyError::clone(rejection));
        }
        while !self.body.has_ended {
            let frame = self.read_frame().await.inspect_err(|_| self.body.has_failed = true)?;
            let is_last = frame.is_none() || (self.get_connection().is_some() && self.body.http1_reader.has_ended());
            let chunk = match frame {
                Some(Frame::Data(chunk)) => chunk,
                Some(Frame::Trailers(trailers)) => {
                    self.body.trailers = Some(Box::new(trailers));
                    self.filter_trailers();
                    Bytes::new()
                }
                None => Bytes::new(),
            };
            self.body.received_length += chunk.len() as u64;
            self.body.validate_size(self.body.received_length).inspect_err(|_| self.body.has_failed = true)?;
            self.body.has_ended = is_last;
            self.scan_form(&chunk).inspect_err(|error| self.body.form_rejection = Some(Box::new(error.clone())))?;
            if !chunk.is_empty() {
                return Ok(Some(chunk));
            }
        }
        Ok(None)
    }

    /// Reads one frame within `caps.stall_time`, unless the client's access is revoked. An HTTP/2 frame can be empty.
    async fn read_frame(&mut self) -> Result<Option<Frame>, ProxyError> {
        let read = async {
            match &mut self.session {
                Session::Http1(_, connection) => {
                    if std::mem::take(&mut self.body.awaits_continue) {
                        connection.queue(b"HTTP/1.1 100 Continue\r\n\r\n");
                    }
                    if self.body.received_length == 0 {
                        connection.flush().await.map_err(|_| DISCONNECTED)?;
                    }
                    let is_chunked = self.body.length == BodyLength::Unknown;
                    self.body.http1_reader.next_frame(connection).await.map_err(|error| match error.kind() {
                        ErrorKind::InvalidData if is_chunked => {
                            Rejection::bad_request(format!("The chunked request body is malformed: {error}.")).into()
                        }
                        _ => DISCONNECTED,
                    })
                }
                // pingora's HTTP/2 session does not expose request trailers.
                Session::Http2(session) => {
                    Ok(session.read_body_bytes().await.map_err(|_| DISCONNECTED)?.map(Frame::Data))
                }
            }
        };
        let read = async {
            tokio::select! {
                biased;
                rejection = self.revocation.wait_for_rejection() => Err(rejection.into()),
                result = read => result,
            }
        };
        self.timer.run_with_timeout(self.caps.stall_time, read).await.unwrap_or_else(|| {
            metrics::record_cap_hit("stall_time");
            Err(ProxyError::Downstream(DownstreamError::Timeout))
        })
    }

    /// HTTP/2 sets `has_ended` only after the last chunk, so the declared length is checked too.
    fn has_received_all_data(&self) -> bool {
        self.body.has_ended || self.body.length == BodyLength::Known(self.body.received_length)
    }

    fn scan_form(&mut self, chunk: &[u8]) -> Result<(), ProxyError> {
        let is_last = self.has_received_all_data();
        let Some(scanner) = &mut self.body.form_scanner else { return Ok(()) };
        if scanner.scan_chunk(chunk, is_last)? { self.validate_form_overrides() } else { Ok(()) }
    }

    fn validate_form_overrides(&self) -> Result<(), ProxyError> {
        let (Some(scanner), Some((snapshot, route))) = (&self.body.form_scanner, &self.body.route) else {
            return Ok(());
        };
        let (head, values) = (self.get_head(), scanner.get_values().iter());
        method_override::validate_values(&snapshot.config, route, &head.method, Target::from_head(head).path, values)?;
        Ok(())
    }

    /// Removes the trailers that could replace a header: the API key header, the upstream's configured `headers`, and
    /// the request's headers and `Connection` options. Without a route, it removes all trailers.
    fn filter_trailers(&mut self) {
        let (Some(mut trailers), Some((snapshot, route))) = (self.body.trailers.take(), &self.body.route) else {
            return;
        };
        let head = self.get_head();
        let reserved_names: Vec<&[u8]> = (head.headers.keys().chain([&snapshot.config.auth.header]))
            .map(|name| name.as_str().as_bytes())
            .chain(route.upstream.headers.iter().map(|(name, _)| name))
            .chain(list_header_items(head, CONNECTION))
            .collect();
        trailers.retain(|name| !reserved_names.iter().any(|reserved| is_same_cgi_name(name, reserved)));
        self.body.trailers = Some(trailers);
    }
}

impl BodySource for DownstreamSession<'_> {
    fn get_length(&self) -> BodyLength {
        self.body.length
    }

    async fn next_chunk(&mut self) -> Result<Option<Bytes>, ProxyError> {
        self.revocation.check_access()?;
        if let Some(chunk) = self.body.next_buffered_chunk() {
            return Ok(Some(chunk));
        }
        Ok(self.receive_chunk().await?.inspect(|chunk| self.body.record_consumed_chunk(chunk, self.caps)))
    }

    fn get_trailers(&self) -> Option<&HeaderBlock> {
        self.body.trailers.as_deref()
    }

    /// A disconnect is detectable only after the data that precedes it, so the body is read as far as the caps allow.
    async fn wait_for_abort(&mut self) -> ProxyError {
        while self.body.can_read_ahead(self.caps) {
            match Box::pin(self.receive_chunk()).await {
                Ok(Some(chunk)) => self.body.buffer_chunk(&chunk),
                Ok(None) => {}
                Err(error) => return error,
            }
        }
        let disconnect = async {
            match &mut self.session {
                Session::Http1(_, connection) => connection.wait_for_disconnect().await,
                Session::Http2(session) => drop(session.idle().await),
            }
        };
        tokio::select! {
            biased;
            rejection = self.revocation.wait_for_rejection() => rejection.into(),
            () = disconnect => DISCONNECTED,
        }
    }

    fn rewind(&mut self) -> bool {
        self.body.rewind()
    }
}
