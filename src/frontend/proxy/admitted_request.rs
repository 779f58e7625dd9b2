//! Lets the upstream client check, before it sends a request, that a reload has not withdrawn the request's route.

use bytes::Bytes;

use super::context::RequestContext;
use super::session::DownstreamSession;
use crate::admission::AccessMonitor;
use crate::config::Route;
use crate::error::ProxyError;
use crate::http::HeaderBlock;
use crate::upstream::{BodyLength, BodySource};

/// A session whose request was admitted to `route`. Everything except `check_admission` delegates to the session.
pub(super) struct AdmittedRequest<'s, 'a> {
    pub session: &'s mut DownstreamSession<'a>,
    pub context: &'s RequestContext<'s>,
    pub monitor: &'s AccessMonitor<'s>,
    pub route: &'s Route,
}

impl BodySource for AdmittedRequest<'_, '_> {
    fn check_admission(&self) -> Result<(), ProxyError> {
        let request = self.session.get_request_info(self.context.client_ip);
        Ok(self.monitor.check_route_access(self.context.snapshot, &request, self.route)?)
    }

    fn get_length(&self) -> BodyLength {
        self.session.get_length()
    }

    fn next_chunk(&mut self) -> impl Future<Output = Result<Option<Bytes>, ProxyError>> + Send {
        self.session.next_chunk()
    }

    fn get_trailers(&self) -> Option<&HeaderBlock> {
        self.session.get_trailers()
    }

    fn wait_for_abort(&mut self) -> impl Future<Output = ProxyError> + Send {
        self.session.wait_for_abort()
    }

    fn rewind(&mut self) -> bool {
        self.session.rewind()
    }
}
