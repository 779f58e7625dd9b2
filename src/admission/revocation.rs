//! Checks admitted requests again, so that a revoked key, a ban or a reload applies to requests in flight.
//!
//! Each worker has one timer, which wakes its blocked requests. A request has no timer and allocates nothing.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use jiff::Timestamp;
use tokio::sync::Notify;

use super::authentication::{Credential, Principal, authenticate_request};
use super::authorization::{authorize_route, check_bans};
use super::bans::Bans;
use super::request::RequestInfo;
use super::routing::select_route;
use super::shadow_mode::{apply_shadow_mode, is_enforcing};
use super::snapshot::ConfigSnapshot;
use crate::config::Route;
use crate::error::Rejection;
use crate::ratelimit::{Clock, Micros, SECOND, UnixMicros};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A younger request may finish, so that a client learns the result of a short write.
const MIN_REQUEST_AGE: Micros = Micros::from_millis(500);

/// One worker's view of the newest keys and bans.
pub struct AccessChecker {
    latest_snapshot: Arc<ArcSwap<ConfigSnapshot>>,
    pub(super) bans: Arc<Bans>,
    pub(super) clock: Arc<Clock>,
    /// Notified every `CHECK_INTERVAL`.
    check_notifier: Notify,
}

/// Watches the access of one admitted request.
#[derive(Clone, Copy)]
pub struct AccessMonitor<'a> {
    checker: &'a AccessChecker,
    credential: Option<Credential>,
    client_ip: IpAddr,
    arrived_at: UnixMicros,
}

impl AccessChecker {
    /// Starts the timer on the current runtime. It stops when the checker is dropped.
    pub fn start(latest_snapshot: Arc<ArcSwap<ConfigSnapshot>>, bans: Arc<Bans>, clock: Arc<Clock>) -> Arc<Self> {
        let checker = Arc::new(Self { latest_snapshot, bans, clock, check_notifier: Notify::new() });
        tokio::spawn(run_notification_loop(Arc::downgrade(&checker)));
        checker
    }

    pub fn create_monitor(&self, principal: &Principal<'_>, arrived_at: UnixMicros) -> AccessMonitor<'_> {
        AccessMonitor { checker: self, credential: principal.credential, client_ip: principal.client_ip, arrived_at }
    }
}

impl AccessMonitor<'_> {
    /// Fails if the request's key is no longer valid, or if its key or address is banned. Never fails in shadow mode.
    pub(super) fn check_access(&self) -> Result<(), Rejection> {
        let (snapshot, now) = (self.checker.latest_snapshot.load(), self.checker.clock.now().to_timestamp());
        if !is_enforcing(&snapshot.config) {
            return Ok(());
        }
        let valid_key = self.credential.and_then(|Credential { digest, .. }| {
            snapshot.keys.find(&digest).filter(|key| key.record.accepts(&digest, now))
        });
        let key_id = match (self.credential.and_then(|credential| credential.subject), &valid_key) {
            (None, _) => None,
            (Some(subject), Some(key)) if key.key_id == subject => Some(&key.record.id),
            (Some(_), _) => return Err(Rejection::InvalidKey),
        };
        check_bans(&self.checker.bans, key_id, valid_key.is_some(), self.client_ip, now)
    }

    /// Fails if a reload has replaced `snapshot`, and the new config would not admit `request` to `route`.
    ///
    /// The rejection has a `Retry-After`, so call this only while the request is safe to repeat.
    pub fn check_route_access(
        &self,
        snapshot: &Arc<ConfigSnapshot>,
        request: &RequestInfo<'_>,
        route: &Route,
    ) -> Result<(), Rejection> {
        let latest_snapshot = self.checker.latest_snapshot.load();
        if Arc::ptr_eq(&latest_snapshot, snapshot) {
            return Ok(());
        }
        self.check_access()?;
        if self.is_route_allowed(&latest_snapshot, request, route, self.checker.clock.now().to_timestamp()) {
            return Ok(());
        }
        let has_key = self.credential.is_some_and(|credential| credential.subject.is_some());
        let exposes_credentials = !has_key && route.upstream.has_credentials();
        let rejection = Rejection::BudgetExhausted { wait: SECOND };
        apply_shadow_mode(&latest_snapshot.config, rejection, exposes_credentials).map(drop)
    }

    fn is_route_allowed(
        &self,
        snapshot: &ConfigSnapshot,
        request: &RequestInfo<'_>,
        previous_route: &Route,
        now: Timestamp,
    ) -> bool {
        let Ok((route, _)) = select_route(&snapshot.config, request.method, request.path) else { return false };
        route.id == previous_route.id
            && authenticate_request(snapshot, request, route.auth, route.key_query.as_deref(), now)
                .and_then(|mut principal| authorize_route(snapshot, &self.checker.bans, &mut principal, route, now))
                .is_ok()
    }

    /// Returns the output of `future`, or the rejection if access ends first.
    pub async fn run_until_revoked<F: Future>(&self, future: Pin<&mut F>) -> Result<F::Output, Rejection> {
        tokio::select! {
            biased;
            output = future => Ok(output),
            rejection = self.wait_for_revocation() => Err(rejection),
        }
    }

    async fn wait_for_revocation(&self) -> Rejection {
        loop {
            self.checker.check_notifier.notified().await;
            if self.checker.clock.now() - self.arrived_at >= MIN_REQUEST_AGE
                && let Err(rejection) = self.check_access()
            {
                return rejection;
            }
        }
    }
}

async fn run_notification_loop(checker: Weak<AccessChecker>) {
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let Some(checker) = checker.upgrade() else { return };
        checker.check_notifier.notify_waiters();
    }
}
