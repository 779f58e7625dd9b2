//! Decides whether an authenticated principal has access.

use std::net::IpAddr;
use std::sync::Arc;

use jiff::Timestamp;

use super::authentication::{CredentialStatus, Principal};
use super::bans::Bans;
use super::snapshot::ConfigSnapshot;
use crate::config::{AuthMode, Route};
use crate::error::Rejection;
use crate::ratelimit::UnixMicros;
use crate::telemetry::log::Throttle;

pub const ORIGIN_NOT_ALLOWED: Rejection =
    Rejection::Forbidden("Cross-origin requests from this origin are not permitted.");

/// Fails if `principal` is banned, lacks the key that `route.auth` requires, or has a plan that `route.plans` omits.
pub fn authorize_route(
    snapshot: &ConfigSnapshot,
    bans: &Bans,
    principal: &mut Principal<'_>,
    route: &Route,
    now: Timestamp,
) -> Result<(), Rejection> {
    authorize_principal(snapshot, bans, principal, route.auth, now)?;
    match (route.allows_plan(principal.plan.map(|plan| &*plan.name)), &principal.key) {
        (true, _) => Ok(()),
        (false, Some(_)) => Err(Rejection::Forbidden("Your plan does not include this route.")),
        (false, None) => Err(Rejection::MissingKey),
    }
}

/// Fails if `principal` is banned or lacks the key that `mode` requires, and then also clears its plan.
pub(super) fn authorize_principal(
    snapshot: &ConfigSnapshot,
    bans: &Bans,
    principal: &mut Principal<'_>,
    mode: AuthMode,
    now: Timestamp,
) -> Result<(), Rejection> {
    let has_valid_key = principal.credential_status == CredentialStatus::Valid;
    check_bans(bans, principal.get_key_id(), has_valid_key, principal.client_ip, now)
        .and_then(|()| check_key(snapshot, principal, mode))
        .inspect_err(|_| principal.plan = None)
}

fn check_key(snapshot: &ConfigSnapshot, principal: &Principal<'_>, mode: AuthMode) -> Result<(), Rejection> {
    let is_presented = principal.credential_status != CredentialStatus::Absent;
    match (mode, &principal.key) {
        (AuthMode::None, _) => Ok(()),
        // The secret may belong to a stored key, which must be neither rejected nor treated as anonymous.
        (_, None) if is_presented && principal.secret_location.is_none() && !snapshot.keys.is_loaded() => {
            Err(Rejection::KeysLoading)
        }
        (AuthMode::Optional, None) => Ok(()),
        (AuthMode::Required, None) if is_presented => Err(Rejection::InvalidKey),
        (AuthMode::Required, None) => Err(Rejection::MissingKey),
        (_, Some(_)) if principal.plan.is_some() => Ok(()),
        (_, Some(key)) => {
            static LOG_THROTTLE: Throttle = Throttle::new();
            if LOG_THROTTLE.try_acquire() {
                let (key, plan) = (&*key.record.id, &*key.record.plan);
                tracing::error!(key, plan, "the plan of a stored key is not defined in the config");
            }
            Err(Rejection::Forbidden("This key's plan no longer exists."))
        }
    }
}

/// Fails if `key_id` or `client_ip` is banned. With `has_valid_key`, automatic bans of addresses do not apply.
pub(super) fn check_bans(
    bans: &Bans,
    key_id: Option<&Arc<str>>,
    has_valid_key: bool,
    client_ip: IpAddr,
    now: Timestamp,
) -> Result<(), Rejection> {
    let Some(ban) = bans.find_active_ban(key_id, has_valid_key, client_ip, now) else { return Ok(()) };
    Err(Rejection::Banned { wait: ban.until.map(|until| UnixMicros::from(until) - UnixMicros::from(now)) })
}
