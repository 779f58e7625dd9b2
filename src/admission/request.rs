//! The input of admission, which is the same for every protocol.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use http::header::HOST;
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, Method};

use super::snapshot::ConfigSnapshot;
use crate::config::Route;
use crate::error::ProxyError;

/// A borrowed view of a request's method, target, headers and client.
#[derive(Clone, Copy, Debug)]
pub struct RequestInfo<'a> {
    pub method: &'a Method,
    /// The authority of an absolute-form or HTTP/2 target. See [`Self::get_host`].
    pub authority: Option<&'a Authority>,
    /// Not percent-decoded.
    pub path: &'a str,
    /// Not percent-decoded, and without the `?`.
    pub query: Option<&'a str>,
    pub headers: &'a HeaderMap,
    /// The peer's address, or the address that a trusted proxy reports.
    pub client_ip: IpAddr,
    /// False if `headers` is known to contain no method override, which saves a pass over them.
    pub may_have_override_header: bool,
}

impl<'a> RequestInfo<'a> {
    /// Describes a request that has no host and no client address. `target` is the path and query.
    pub fn new(method: &'a Method, target: &'a str, headers: &'a HeaderMap) -> Self {
        let (path, query) = target.split_once('?').map_or((target, None), |(path, query)| (path, Some(query)));
        let client_ip = Ipv4Addr::UNSPECIFIED.into();
        Self { method, authority: None, path, query, headers, client_ip, may_have_override_header: true }
    }

    /// Returns the `Host` header, or else the authority of the target.
    pub fn get_host(&self) -> Option<&'a [u8]> {
        self.headers.get(HOST).map(HeaderValue::as_bytes).or_else(|| Some(self.authority?.as_str().as_bytes()))
    }
}

/// Selects the checks that a request must pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestKind {
    /// A request for a configured route.
    Routed,
    /// A CORS preflight request. tollgate responds itself if it allows the origin, and otherwise may forward it.
    Preflight { is_origin_allowed: bool },
    /// `GET /_tollgate/usage`.
    Usage,
    /// `GET /_tollgate/jobs/ID`.
    Job,
}

/// A request that is being admitted. The provided methods suit a request without a body or a connection.
///
/// A frontend's [`RequestInfo`] borrows the session that it must also poll for a disconnect, so admission borrows the
/// info for one step at a time.
pub trait PendingRequest: Send {
    fn get_info(&self) -> RequestInfo<'_>;

    /// Applies the route's `max_body`. Fails if the body is already known to exceed `max_size` bytes.
    fn set_max_body_size(&mut self, _max_size: u64) -> Result<(), ProxyError> {
        Ok(())
    }

    /// Runs the checks that are specific to the backend of `route`, after authentication and before any charge.
    fn validate_for_backend(&mut self, _snapshot: &Arc<ConfigSnapshot>, _route: &Arc<Route>) -> Result<(), ProxyError> {
        Ok(())
    }

    /// Resolves when a wait for a limit must end, for example because the client has disconnected.
    fn wait_for_abort(&mut self) -> impl Future<Output = ProxyError> + Send {
        std::future::pending()
    }
}

impl PendingRequest for RequestInfo<'_> {
    fn get_info(&self) -> RequestInfo<'_> {
        *self
    }
}
