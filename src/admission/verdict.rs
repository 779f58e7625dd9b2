//! The output of admission.

use std::net::IpAddr;
use std::sync::Arc;

use super::authentication::Principal;
use super::permit::Permit;
use super::shadow_mode::apply_shadow_mode;
use crate::config::{Config, Route};
use crate::error::{ProxyError, Rejection};
use crate::http::HeaderBlock;

#[expect(clippy::large_enum_variant, reason = "a box would cost every request an allocation")]
pub enum Verdict<'a> {
    Admitted(Permit<'a>),
    Denied(Denial),
    /// The config was reloaded while the request waited for a limit. Check the request again with the new snapshot and
    /// the same `WaitState`.
    Reloaded,
}

/// Why a request was not admitted.
pub struct Denial {
    /// A rejection, or a failure of the client while the request waited.
    pub error: ProxyError,
    /// Present if a limit rejected the request.
    pub rate_limit_headers: Option<HeaderBlock>,
}

impl From<ProxyError> for Denial {
    fn from(error: ProxyError) -> Self {
        Self { error, rate_limit_headers: None }
    }
}

impl From<Rejection> for Denial {
    fn from(rejection: Rejection) -> Self {
        ProxyError::from(rejection).into()
    }
}

/// What admission had determined about a request when it reached its verdict.
pub struct AdmissionReport<'a> {
    /// The route that metrics and the access log attribute the request to.
    pub route: Option<&'a Arc<Route>>,
    pub principal: Principal<'a>,
    /// The rejections that shadow mode did not enforce, in the order of the checks.
    pub shadow_rejections: Vec<Rejection>,
    /// The names of the exceeded limits, including shadow limits. Collected only for the access log.
    pub exceeded_limits: Vec<Arc<str>>,
}

impl AdmissionReport<'_> {
    /// Returns the report of a request that has not been checked.
    pub fn new(client_ip: IpAddr) -> Self {
        let principal = Principal::from_address(client_ip);
        Self { route: None, principal, shadow_rejections: Vec::new(), exceeded_limits: Vec::new() }
    }

    /// Whether only shadow mode admitted the request, and for a reason other than an exceeded limit.
    pub fn is_unverified(&self) -> bool {
        self.shadow_rejections.first().is_some_and(|rejection| !matches!(rejection, Rejection::Limited { .. }))
    }

    /// Records `rejection` if shadow mode lets the request continue to `route`, and otherwise returns it.
    pub(super) fn reject(&mut self, config: &Config, route: &Route, rejection: Rejection) -> Result<(), Rejection> {
        // These two rejections are reached only by requests that the route accepts, with or without a key.
        let is_authorized = matches!(rejection, Rejection::Limited { .. } | Rejection::StoreUnavailable);
        let exposes_credentials = self.principal.key.is_none() && !is_authorized && route.upstream.has_credentials();
        self.shadow_rejections.push(apply_shadow_mode(config, rejection, exposes_credentials)?);
        Ok(())
    }
}
