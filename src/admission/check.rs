//! The sequence of checks for each kind of request.

use std::sync::{Arc, LazyLock};

use arc_swap::ArcSwap;
use http::Method;
use http::header::ACCESS_CONTROL_REQUEST_METHOD;
use jiff::Timestamp;

use super::authentication::{CredentialStatus, authenticate_request};
use super::authorization::{ORIGIN_NOT_ALLOWED, authorize_principal, authorize_route, check_bans};
use super::credentials::list_parameter_values;
use super::limit_check::{LimitChecker, WaitState};
use super::limit_requests::build_limit_rejection;
use super::method_override;
use super::permit::{Destination, Permit};
use super::request::{PendingRequest, RequestInfo, RequestKind};
use super::revocation::AccessChecker;
use super::route_policy::validate_method;
use super::routing::{select_route, validate_trace};
use super::shadow_mode::{apply_shadow_mode, is_enforcing};
use super::snapshot::ConfigSnapshot;
use super::verdict::{AdmissionReport, Denial, Verdict};
use crate::config::{AuthMode, Route};
use crate::error::{ProxyError, Rejection};
use crate::limiter::{LimitRequest, Limiter};
use crate::ratelimit::{CounterSetKey, Limit, MINUTE, hash64};
use crate::reporting::usage::ThreadUsageBuffer;

const CORS_NOT_CONFIGURED: Rejection =
    Rejection::Forbidden("Cross-origin requests are not permitted. The operator can permit them under [cors].");

/// The limit per client address on forwarded preflight requests, which need no key.
static PREFLIGHT_LIMIT: LazyLock<Limit> = LazyLock::new(|| Limit::rolling("preflight", 600, MINUTE));

/// One worker's admission service.
pub struct Admission {
    access: Arc<AccessChecker>,
    limits: LimitChecker,
}

impl Admission {
    /// `active_snapshot` holds the snapshot that new requests are checked against.
    pub fn new(
        active_snapshot: Arc<ArcSwap<ConfigSnapshot>>,
        access: Arc<AccessChecker>,
        limiter: Arc<Limiter>,
        usage_buffer: Arc<ThreadUsageBuffer>,
    ) -> Self {
        Self { limits: LimitChecker { active_snapshot, access: access.clone(), limiter, usage_buffer }, access }
    }

    /// Decides whether `request` is served, and charges its limits. Waits for them if `max_wait` allows.
    ///
    /// Run the future to completion: if it is dropped, the request can be charged without getting a permit.
    pub async fn check<'a, 'w: 'a>(
        &'w self,
        snapshot: &'a Arc<ConfigSnapshot>,
        kind: RequestKind,
        request: &mut impl PendingRequest,
        wait_state: &mut WaitState<'w>,
    ) -> (AdmissionReport<'a>, Verdict<'a>) {
        let mut report = AdmissionReport::new(request.get_info().client_ip);
        let now = wait_state.checked_at.to_timestamp();
        let admit = |destination| Verdict::Admitted(Permit::new(destination));
        let result = match kind {
            RequestKind::Routed => match self.check_route(snapshot, request, &mut report, now) {
                Ok((route, true)) => self.limits.check(snapshot, route, request, &mut report, wait_state).await,
                Ok((route, false)) => Ok(admit(Destination::Route(route))),
                Err(error) => Err(error.into()),
            },
            RequestKind::Preflight { is_origin_allowed: true } => Ok(admit(Destination::LocalPreflight)),
            RequestKind::Preflight { is_origin_allowed: false } => {
                let info = request.get_info();
                let result = Box::pin(self.check_upstream_preflight(snapshot, &info, &mut report, now)).await;
                result.map(admit).map_err(Denial::from)
            }
            RequestKind::Usage | RequestKind::Job => {
                let result = self.check_builtin_endpoint(snapshot, kind, &request.get_info(), &mut report, now);
                result.map(admit).map_err(Denial::from)
            }
        };
        let verdict = result.unwrap_or_else(Verdict::Denied);
        match verdict {
            Verdict::Reloaded => wait_state.checked_at = self.access.clock.now(),
            Verdict::Admitted(_) | Verdict::Denied(_) => wait_state.waiter_permit = None,
        }
        (report, verdict)
    }

    /// Runs every check on a routed request except its limits. Returns the route and whether the principal is
    /// authorized. Shadow mode forwards an unauthorized request without a charge.
    fn check_route<'a>(
        &self,
        snapshot: &'a Arc<ConfigSnapshot>,
        request: &mut impl PendingRequest,
        report: &mut AdmissionReport<'a>,
        now: Timestamp,
    ) -> Result<(&'a Arc<Route>, bool), ProxyError> {
        let (config, info) = (&snapshot.config, request.get_info());
        let (route, shadow_rejection) = select_route(config, info.method, info.path)?;
        match shadow_rejection {
            Some(rejection) => report.shadow_rejections.push(rejection),
            None => report.route = Some(route),
        }
        validate_trace(route, info.method)?;

        let authorization = authenticate_request(snapshot, &info, route.auth, route.key_query.as_deref(), now)
            .and_then(|principal| {
                report.principal = principal;
                authorize_route(snapshot, &self.access.bans, &mut report.principal, route, now)
            });
        let is_authorized = authorization.is_ok();
        authorization.or_else(|rejection| report.reject(config, route, rejection))?;

        let method_validation = validate_method(route, info.method);
        let override_validation = method_override::validate_request(config, route, &info);
        // Both results are computed while `info` is borrowed, and reported in the order of precedence.
        if is_enforcing(config) {
            request.set_max_body_size(route.max_body)?;
        }
        method_validation?;
        request.validate_for_backend(snapshot, route)?;
        report.shadow_rejections.extend(override_validation?);
        Ok((route, is_authorized))
    }

    /// Checks a preflight request whose origin tollgate does not allow itself.
    async fn check_upstream_preflight<'a>(
        &self,
        snapshot: &'a ConfigSnapshot,
        request: &RequestInfo<'_>,
        report: &mut AdmissionReport<'a>,
        now: Timestamp,
    ) -> Result<Destination<'a>, Rejection> {
        let config = &snapshot.config;
        if config.cors.is_some() {
            report.shadow_rejections.push(apply_shadow_mode(config, ORIGIN_NOT_ALLOWED, false)?);
        }
        let method_header = request.headers.get(ACCESS_CONTROL_REQUEST_METHOD);
        let method = method_header.and_then(|value| Method::from_bytes(value.as_bytes()).ok());
        let (route, _) = select_route(config, &method.unwrap_or(Method::OPTIONS), request.path)?;
        report.route = Some(route);
        // A request without a key must use neither the upstream's credentials nor its budget.
        if route.upstream.has_credentials() || route.upstream.is_managed {
            report.reject(config, route, CORS_NOT_CONFIGURED)?;
        }
        report.principal = authenticate_request(snapshot, request, AuthMode::None, route.key_query.as_deref(), now)?;
        if is_enforcing(config) {
            // A preflight request cannot carry the valid key that exempts a client from an automatic address ban.
            check_bans(&self.access.bans, None, true, request.client_ip, now)?;
            let subject = report.principal.get_subject().get_address_id();
            let key = CounterSetKey { subject, scope: hash64(&[b"preflight"]) };
            let requests = [LimitRequest { key, limit: &PREFLIGHT_LIMIT, amount: 1 }];
            let decision = self.limits.limiter.try_acquire(&requests).await?;
            if !decision.is_allowed {
                return Err(build_limit_rejection(&requests, &decision, None));
            }
        }
        Ok(Destination::UpstreamPreflight(route))
    }

    /// Checks a request below `/_tollgate`, which is never charged. Shadow mode does not apply.
    fn check_builtin_endpoint<'a>(
        &self,
        snapshot: &'a ConfigSnapshot,
        kind: RequestKind,
        request: &RequestInfo<'_>,
        report: &mut AdmissionReport<'a>,
        now: Timestamp,
    ) -> Result<Destination<'a>, Rejection> {
        let routes = &snapshot.config.routes;
        let (destination, allows_anonymous) = match kind {
            RequestKind::Job => {
                (Destination::Job, routes.iter().any(|route| route.queue.is_some() && route.auth != AuthMode::Required))
            }
            _ => (Destination::Usage, snapshot.config.plans.contains_key("anonymous")),
        };
        // A client that can send its key only in the query may use the `key_query` of any route.
        let mut key_parameters = routes.iter().filter_map(|route| route.key_query.as_deref());
        let key_parameter = key_parameters.find(|name| list_parameter_values(request.query, Some(name)).count() > 0);
        report.principal = authenticate_request(snapshot, request, AuthMode::Optional, key_parameter, now)?;
        // An invalid key is rejected, so that its client does not mistake the anonymous plan's usage for its own.
        let is_anonymous = allows_anonymous && report.principal.credential_status == CredentialStatus::Absent;
        let mode = if is_anonymous { AuthMode::Optional } else { AuthMode::Required };
        authorize_principal(snapshot, &self.access.bans, &mut report.principal, mode, now)?;
        Ok(destination)
    }
}
