//! What an admitted request holds until its response is complete.

use std::borrow::Cow;
use std::sync::Arc;

use http::StatusCode;
use smallvec::SmallVec;

use super::limit_requests::LimitRequests;
use super::rate_limit_headers;
use crate::config::{Config, Plan, Route};
use crate::http::HeaderBlock;
use crate::limiter::{Decision, Lease, LimitRequest, Limiter};
use crate::ratelimit::{CounterSetKey, HOUR, Limit};

/// What produces the response to an admitted request.
#[derive(Clone, Copy)]
pub enum Destination<'a> {
    /// The route's upstream, cache, queue or table.
    Route(&'a Arc<Route>),
    /// The route's upstream, for a CORS preflight request.
    UpstreamPreflight(&'a Route),
    LocalPreflight,
    Usage,
    Job,
}

/// Proof of admission. Owns the request's reservation and concurrency lease.
///
/// Dropping a permit is safe: the charge remains, and a background task releases the lease.
pub struct Permit<'a> {
    pub destination: Destination<'a>,
    pub(super) plan: Option<&'a Plan>,
    /// `None` if no limit was charged.
    pub(super) reservation: Option<Reservation<'a>>,
}

/// The quota and the concurrency slot that the limiter granted to a request.
pub(super) struct Reservation<'a> {
    pub limiter: &'a Limiter,
    pub config: &'a Config,
    pub plan_limits: Cow<'a, [Limit]>,
    pub route_limits: &'a [Limit],
    /// The key and the amount of each `LimitRequest`, which cannot be stored because it borrows `plan_limits`.
    pub charges: SmallVec<(CounterSetKey, u64), 4>,
    pub decision: Decision,
    pub lease: Option<Lease>,
    pub rate_limit_headers: Option<HeaderBlock>,
}

/// The result of a backend call, as far as it affects the charge.
#[derive(Clone, Copy, Debug)]
pub struct BackendOutcome {
    pub status: StatusCode,
    /// Whether the request was served, or may have reached the upstream.
    pub is_served: bool,
    /// Whether `status` reports an error that the client caused.
    pub is_caused_by_client: bool,
    /// Whether the request stays charged even if it was not served. Its body was rejected during decompression, whose
    /// CPU time the rate limits must bound.
    pub keeps_charge: bool,
}

impl<'a> Permit<'a> {
    /// Returns a permit that has charged nothing.
    pub(super) fn new(destination: Destination<'a>) -> Self {
        Self { destination, plan: None, reservation: None }
    }

    /// Returns the headers for the response, which reflect any refund.
    pub fn get_rate_limit_headers(&self) -> Option<&HeaderBlock> {
        self.reservation.as_ref()?.rate_limit_headers.as_ref()
    }

    /// Returns the used quota of the plan's hourly limit, or else of its limit with the longest window.
    pub fn get_consumed_quota(&self) -> u64 {
        let Some(Reservation { plan_limits, route_limits, charges, decision, .. }) = &self.reservation else {
            return 0;
        };
        let requests = rebuild_requests(plan_limits, route_limits, charges);
        let plan_statuses = decision.list_statuses(&requests).zip(&requests).filter(|(_, request)| {
            request.key.is_plan_scope() && !request.limit.is_shadow && !request.limit.is_concurrency()
        });
        plan_statuses
            .map(|(status, _)| status)
            .max_by_key(|status| (status.limit.get_window() == HOUR, status.limit.get_window()))
            .map_or(0, |status| status.limit.get_quota() - status.remaining)
    }

    /// Refunds a request that was not served, or whose status is in its plan's `refund`. Returns the cost to bill, or
    /// `None` if no route served the request.
    ///
    /// Call this before the response headers are written, so that they and the client's next request see the refund.
    pub async fn apply_refund(&mut self, outcome: BackendOutcome) -> Option<u64> {
        let Destination::Route(route) = self.destination else { return None };
        let status = outcome.status.as_u16();
        // Otherwise a client could get a request to the upstream and then choose a refunded status, such as 499.
        let is_status_refunded = !outcome.is_caused_by_client
            && self.plan.is_some_and(|plan| plan.refund.iter().any(|statuses| statuses.contains(&status)));
        let is_refunded = !outcome.keeps_charge && (!outcome.is_served || is_status_refunded);
        if let Some(reservation) = self.reservation.as_mut().filter(|_| is_refunded) {
            // A plan's `refund` covers only the plan's limits. A route's limit, such as one on logins, counts every
            // served request.
            Box::pin(reservation.refund(|request| !outcome.is_served || request.key.is_plan_scope())).await;
        }
        outcome.is_served.then_some(if is_status_refunded { 0 } else { route.cost })
    }

    /// Releases the concurrency lease.
    ///
    /// Call this after the last byte of the body is queued and before it is flushed, so that the client's next request
    /// finds the slot free.
    pub fn settle(self) -> impl Future<Output = ()> + use<> {
        // Not an `async fn`, whose future would contain the whole permit.
        let lease = self.reservation.and_then(|reservation| reservation.lease);
        async move {
            if let Some(lease) = lease {
                Box::pin(lease.release()).await;
            }
        }
    }
}

impl Reservation<'_> {
    async fn refund(&mut self, predicate: impl Fn(&LimitRequest<'_>) -> bool) {
        let requests = rebuild_requests(&self.plan_limits, self.route_limits, &self.charges);
        self.limiter.refund(&requests, &mut self.decision, predicate).await;
        self.rate_limit_headers = rate_limit_headers::build_headers(self.config, &requests, &self.decision);
    }
}

fn rebuild_requests<'a>(
    plan_limits: &'a [Limit],
    route_limits: &'a [Limit],
    charges: &[(CounterSetKey, u64)],
) -> LimitRequests<'a> {
    // The plan's charges come first. There are none on a route with `cost = 0`.
    let plan_charge_count = charges.partition_point(|(key, _)| key.is_plan_scope());
    let limits = plan_limits[..plan_charge_count].iter().chain(route_limits);
    limits.zip(charges).map(|(limit, &(key, amount))| LimitRequest { key, limit, amount }).collect()
}
