//! The last step of admission: charges a request's limits, waits for them, and reports those that it exceeds.

use std::pin::pin;
use std::sync::Arc;

use arc_swap::ArcSwap;

use super::authentication::Principal;
use super::limit_requests::{add_route_requests, build_limit_rejection, build_plan_requests};
use super::permit::{Destination, Permit, Reservation};
use super::rate_limit_headers::build_headers;
use super::request::PendingRequest;
use super::revocation::AccessChecker;
use super::shadow_mode::is_enforcing;
use super::snapshot::ConfigSnapshot;
use super::verdict::{AdmissionReport, Denial, Verdict};
use crate::config::{Config, Route, Topic};
use crate::error::ProxyError;
use crate::limiter::{Decision, LimitRequest, Limiter, WaiterPermit};
use crate::ratelimit::{DAY, LimitScope, Micros, UnixMicros};
use crate::reporting::usage::ThreadUsageBuffer;
use crate::store::Key;
use crate::telemetry::log::Throttle;
use crate::telemetry::{Event, events, metrics};

/// The state that a request retains when it is checked again after a reload.
pub struct WaitState<'w> {
    /// `max_wait` is measured from this time.
    pub arrived_at: UnixMicros,
    /// When the current check began. Keys and bans are evaluated at this time.
    pub(super) checked_at: UnixMicros,
    /// Holds the request's position in its wait queue. `None` until the request has waited.
    pub(super) waiter_permit: Option<WaiterPermit<'w>>,
}

impl WaitState<'_> {
    pub fn new(arrived_at: UnixMicros) -> Self {
        Self { arrived_at, checked_at: arrived_at, waiter_permit: None }
    }
}

pub(super) struct LimitChecker {
    pub active_snapshot: Arc<ArcSwap<ConfigSnapshot>>,
    pub access: Arc<AccessChecker>,
    pub limiter: Arc<Limiter>,
    pub usage_buffer: Arc<ThreadUsageBuffer>,
}

impl LimitChecker {
    /// Charges the limits of the principal's plan and of `route`, either all or none.
    pub async fn check<'a, 'w: 'a>(
        &'w self,
        snapshot: &'a Arc<ConfigSnapshot>,
        route: &'a Arc<Route>,
        request: &mut impl PendingRequest,
        report: &mut AdmissionReport<'a>,
        wait_state: &mut WaitState<'w>,
    ) -> Result<Verdict<'a>, Denial> {
        let (config, plan) = (&snapshot.config, report.principal.plan);
        let admit =
            |reservation| Ok(Verdict::Admitted(Permit { destination: Destination::Route(route), plan, reservation }));
        let plan_limits = report.principal.get_plan_limits();
        let mut requests = build_plan_requests(&plan_limits, report.principal.get_subject(), route.cost);
        if !route.limits.is_empty() {
            add_route_requests(&mut requests, route, report.principal.get_subject(), request.get_info().headers)
                .or_else(|rejection| report.reject(config, route, rejection))?;
        }
        if requests.is_empty() {
            return admit(None);
        }

        let max_wait = route.max_wait.or(plan.map(|plan| plan.max_wait));
        let decision = match max_wait.filter(|max_wait| *max_wait > Micros::ZERO && is_enforcing(config)) {
            Some(max_wait) => {
                let wait = self.wait_for_limits(snapshot, &requests, max_wait, request, &report.principal, wait_state);
                let Some(decision) = Box::pin(wait).await? else { return Ok(Verdict::Reloaded) };
                decision
            }
            None => match self.limiter.try_acquire(&requests).await {
                Ok(decision) => decision,
                Err(rejection) => {
                    report.reject(config, route, rejection)?;
                    return admit(None);
                }
            },
        };
        self.record_exceeded_limits(config, route, &requests, &decision, report);
        if let Some(key) = &report.principal.key {
            emit_quota_events(key, &requests, &decision);
        }

        let rate_limit_headers = build_headers(config, &requests, &decision);
        if !decision.is_allowed {
            return match report.reject(config, route, build_limit_rejection(&requests, &decision, plan)) {
                Ok(()) => admit(None),
                Err(rejection) => Err(Denial { error: rejection.into(), rate_limit_headers }),
            };
        }
        let lease = self.limiter.start_lease(&requests, &decision);
        let charges = requests.iter().map(|request| (request.key, request.amount)).collect();
        drop(requests);
        let (limiter, route_limits) = (&*self.limiter, &route.limits[..]);
        admit(Some(Reservation {
            limiter,
            config,
            plan_limits,
            route_limits,
            charges,
            decision,
            lease,
            rate_limit_headers,
        }))
    }

    /// Waits up to `max_wait` from the request's arrival. Returns `None` if the config was reloaded.
    async fn wait_for_limits<'w>(
        &'w self,
        snapshot: &Arc<ConfigSnapshot>,
        requests: &[LimitRequest<'_>],
        max_wait: Micros,
        request: &mut impl PendingRequest,
        principal: &Principal<'_>,
        WaitState { arrived_at, waiter_permit, .. }: &mut WaitState<'w>,
    ) -> Result<Option<Decision>, ProxyError> {
        let monitor = self.access.create_monitor(principal, *arrived_at);
        let is_config_current = || Arc::ptr_eq(&self.active_snapshot.load(), snapshot);
        let abort =
            async { monitor.run_until_revoked(pin!(request.wait_for_abort())).await.unwrap_or_else(ProxyError::from) };
        let (period, waiter_limits) =
            (*arrived_at..*arrived_at + max_wait, principal.get_waiter_limits(&snapshot.config.caps));
        let decision = self
            .limiter
            .acquire_with_timeout(requests, period, waiter_limits, waiter_permit, is_config_current, abort)
            .await?;
        // If the request has waited, its access may have ended since the last periodic check.
        let Some(rejection) = waiter_permit.as_ref().and_then(|_| monitor.check_access().err()) else {
            return Ok(decision);
        };
        if let Some(mut decision) = decision {
            drop(self.limiter.start_lease(requests, &decision));
            self.limiter.refund(requests, &mut decision, |_| true).await;
        }
        Err(rejection.into())
    }

    /// Adds the exceeded limits to `report` and to the breach log, and counts a violation toward an automatic ban.
    fn record_exceeded_limits(
        &self,
        config: &Config,
        route: &Route,
        requests: &[LimitRequest<'_>],
        decision: &Decision,
        report: &mut AdmissionReport<'_>,
    ) {
        let (principal, mut is_violation) = (&report.principal, false);
        for (LimitRequest { limit, .. }, _) in decision.list_exceeded(requests) {
            if config.log.access {
                report.exceeded_limits.push(limit.name.clone());
            }
            if limit.is_shadow {
                log_shadow_limit(&limit.name, principal);
            } else {
                self.usage_buffer.record_breach(principal.get_client_identity(), &route.name, &limit.name);
                // Other clients can exhaust a limit of any other scope.
                is_violation |= matches!(limit.scope, LimitScope::Account | LimitScope::Key);
            }
        }
        if is_violation && principal.key.is_some() {
            record_violation(config, &self.usage_buffer, principal);
        }
    }
}

/// Counts a violation toward an automatic ban of `principal`. Shadow mode counts none, since a ban would outlast it.
pub fn record_violation(config: &Config, usage_buffer: &ThreadUsageBuffer, principal: &Principal<'_>) {
    if config.bans.is_some() && is_enforcing(config) {
        usage_buffer.record_violation(principal.get_client_identity());
    }
}

/// Emits an event for each enforced limit with a window of at least one day that `decision` took past 80%.
fn emit_quota_events(key: &Key, requests: &[LimitRequest<'_>], decision: &Decision) {
    let is_reported = |request: &&LimitRequest<'_>| request.limit.get_window() >= DAY && !request.limit.is_shadow;
    for LimitRequest { limit, .. } in decision.list_nearly_exhausted(requests).filter(is_reported) {
        let (id, account) = (&key.record.id, &key.record.account);
        let message =
            format!("The key {id} of the account {account} has used 80% of its limit {} ({limit}).", limit.name);
        events::emit(Event::new(Topic::Quota, format!("{account} {}", limit.name), message).with_key(Some(id)));
    }
}

fn log_shadow_limit(limit_name: &str, principal: &Principal<'_>) {
    static LOG_THROTTLE: Throttle = Throttle::new();
    metrics::SHADOW_REJECTIONS.with_label_values(&[limit_name]).inc();
    if LOG_THROTTLE.try_acquire() {
        let key = principal.get_key_id().map(|id| &**id);
        tracing::info!(limit = limit_name, key, "a shadow limit would have rejected a request");
    }
}
