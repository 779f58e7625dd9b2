//! What happened to a request, as the usage counters, the metrics and the access log see it.

use http::StatusCode;
use pingora_http::RequestHeader;

use super::context::RequestContext;
use super::error_response::{get_rejection_status, get_status};
use super::validation::Target;
use crate::admission::{self, AdmissionReport, Destination};
use crate::error::{ProxyError, Rejection};
use crate::ratelimit::Micros;
use crate::store::Counts;
use crate::telemetry::log::Access;
use crate::telemetry::{Outcome, metrics};

/// Built once, when the response's status is known.
pub(super) struct RequestRecord<'a> {
    context: &'a RequestContext<'a>,
    report: &'a AdmissionReport<'a>,
    /// The error that the response reports.
    error: Option<&'a ProxyError>,
    status: StatusCode,
    outcome: Outcome,
    /// What the request adds to its key's usage.
    usage: Counts,
}

impl<'a> RequestRecord<'a> {
    /// `destination` is `None` if the request was not admitted, and `billed_cost` if no route served it.
    pub fn new(
        context: &'a RequestContext<'a>,
        report: &'a AdmissionReport<'a>,
        destination: Option<Destination<'_>>,
        error: Option<&'a ProxyError>,
        status: StatusCode,
        billed_cost: Option<u64>,
    ) -> Self {
        // Shadow mode reports what would have happened: the first rejection is the outcome, and nothing is billed.
        let outcome = match (report.shadow_rejections.first(), error, destination) {
            (Some(rejection), ..) => rejection.into(),
            (_, Some(error), _) => error.into(),
            (.., Some(Destination::UpstreamPreflight(_) | Destination::LocalPreflight)) => Outcome::Preflight,
            (.., Some(Destination::Usage | Destination::Job)) => Outcome::Status,
            (.., Some(Destination::Route(_)) | None) => Outcome::Allowed,
        };
        let billed_cost = billed_cost.filter(|_| report.shadow_rejections.is_empty());
        let mut error_statuses = report.shadow_rejections.iter().map(get_rejection_status).chain(error.map(get_status));
        let usage = Counts {
            allowed: billed_cost.is_some().into(),
            limited: error_statuses.any(|status| status == StatusCode::TOO_MANY_REQUESTS).into(),
            cost: billed_cost.unwrap_or(0),
        };
        Self { context, report, error, status, outcome, usage }
    }

    /// Updates the key's usage, the violation count and the resource-limit metric. Call this before the response is
    /// written, so that no client is served without being billed, however long the body takes.
    pub fn record_usage(&self) {
        let (principal, usage_buffer) = (&self.report.principal, &self.context.worker.usage_buffer);
        let key_usage = principal.key.as_ref().filter(|_| self.usage != Counts::default()).map(|key| (key, self.usage));
        usage_buffer.record_request(self.outcome, key_usage, self.context.arrived_at);
        // A key that became invalid while its request was in flight is not a failed authentication attempt.
        if matches!(self.get_rejection(), Some(Rejection::MissingKey | Rejection::InvalidKey))
            && principal.key.is_none()
        {
            admission::record_violation(&self.context.snapshot.config, usage_buffer, principal);
        }
        for rejection in self.report.shadow_rejections.iter().chain(self.get_rejection()) {
            if let Rejection::CapacityExceeded(resource) = rejection {
                metrics::record_cap_hit(resource.as_str());
            }
        }
    }

    /// Updates the metrics and writes the access log. `abort_error` is the error that cut the response short, if any.
    pub fn finish(&self, head: &RequestHeader, abort_error: Option<&ProxyError>) {
        let outcome = abort_error.map_or(self.outcome, Outcome::from);
        let duration = (self.context.worker.clock.now() - self.context.arrived_at).max(Micros::ZERO);
        self.record_metrics(outcome, duration);
        if self.context.snapshot.config.log.access {
            self.write_access_log(head, outcome, duration);
        }
    }

    fn record_metrics(&self, outcome: Outcome, duration: Micros) {
        let (route, plan) = (self.report.route.map(|route| &**route), self.report.principal.plan);
        self.context.snapshot.metrics.record(route, plan, outcome, duration.as_secs_f64());
    }

    fn write_access_log(&self, head: &RequestHeader, outcome: Outcome, duration: Micros) {
        let exceeded_limits = self.report.exceeded_limits.join(",");
        let entry = Access {
            request_id: str::from_utf8(&self.context.request_id).unwrap_or_default(),
            client: self.context.client_ip,
            method: head.method.as_str(),
            path: Target::from_head(head).path,
            status: self.status.as_u16(),
            outcome: outcome.as_str(),
            duration_ms: duration.as_micros() as f64 / 1000.0,
            route: self.report.route.map(|route| &*route.name),
            key: self.report.principal.get_key_id().map(|id| &**id),
            limits: Some(exceeded_limits.as_str()).filter(|names| !names.is_empty()),
        };
        entry.log();
    }

    fn get_rejection(&self) -> Option<&Rejection> {
        if let Some(ProxyError::Rejected(rejection)) = self.error { Some(rejection) } else { None }
    }
}
