//! Determines who sent a request. A new kind of credential belongs in [`authenticate_request`].

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::Arc;

use http::HeaderValue;
use http::header::AUTHORIZATION;
use jiff::Timestamp;

use super::credentials::{CredentialLocation, SecretLookup, find_secret, parse_bearer_token};
use super::limit_requests::Subject;
use super::request::RequestInfo;
use super::snapshot::ConfigSnapshot;
use crate::config::{AuthMode, Caps, Config, Digest, Plan};
use crate::error::Rejection;
use crate::limiter::WaiterLimits;
use crate::ratelimit::{Limit, SubjectId};
use crate::reporting::usage::ClientIdentity;
use crate::store::Key;

pub(super) const DUPLICATE_KEY: Rejection =
    Rejection::BadRequest(Cow::Borrowed("The API key was sent more than once."));

/// The sender of a request: its subject, account and plan.
pub struct Principal<'a> {
    /// The valid key, which identifies the subject and the account. Always `None` with `auth = "none"`.
    pub key: Option<Arc<Key>>,
    /// Identifies the subject and the account if there is no key.
    pub client_ip: IpAddr,
    /// The key's plan, or `anonymous`. `None` if no plan applies, or if the principal is banned.
    pub plan: Option<&'a Plan>,
    /// Where the request has the secret of a known key, valid or not. Any other secret is meant for the upstream.
    pub secret_location: Option<CredentialLocation>,
    pub(super) credential_status: CredentialStatus,
    pub(super) credential: Option<Credential>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CredentialStatus {
    Absent,
    /// Unknown, expired or revoked.
    Invalid,
    Valid,
}

/// A secret that was valid when its request arrived.
#[derive(Clone, Copy, Debug)]
pub(super) struct Credential {
    pub digest: Digest,
    /// The key that the request was admitted with. `None` with `auth = "none"`.
    pub subject: Option<SubjectId>,
}

impl<'a> Principal<'a> {
    /// Returns a principal without a credential or a plan.
    pub(super) fn from_address(client_ip: IpAddr) -> Self {
        let credential_status = CredentialStatus::Absent;
        Self { key: None, client_ip, plan: None, secret_location: None, credential_status, credential: None }
    }

    /// Returns the principal of a request that presents a secret. `valid_key` is `None` if the secret is invalid.
    pub fn from_key(config: &'a Config, mode: AuthMode, valid_key: Option<Arc<Key>>, client_ip: IpAddr) -> Self {
        let credential_status = if valid_key.is_some() { CredentialStatus::Valid } else { CredentialStatus::Invalid };
        let key = valid_key.filter(|_| mode != AuthMode::None);
        let plan = find_plan(config, mode, key.as_deref());
        Self { key, client_ip, plan, secret_location: None, credential_status, credential: None }
    }

    pub fn get_subject(&self) -> Subject<'_> {
        Subject { key: self.key.as_deref(), ip: self.client_ip }
    }

    pub fn get_key_id(&self) -> Option<&Arc<str>> {
        self.key.as_ref().map(|key| &key.record.id)
    }

    /// Returns the identity that breaches and violations are attributed to.
    pub fn get_client_identity(&self) -> ClientIdentity {
        self.get_key_id().cloned().map_or_else(|| ClientIdentity::Address(self.client_ip.into()), ClientIdentity::Key)
    }

    /// Returns the plan's limits, merged with the key's own.
    pub fn get_plan_limits(&self) -> Cow<'a, [Limit]> {
        let key_rates = self.key.as_ref().map_or(&[][..], |key| &key.rates);
        self.plan.map(|plan| plan.merge_key_limits(key_rates)).unwrap_or_default()
    }

    pub fn get_waiter_limits<'c>(&self, caps: &'c Caps) -> WaiterLimits<'c> {
        WaiterLimits { subject: self.get_subject().get_subject_id(), caps }
    }
}

/// Identifies the sender of `request`. `key_parameter` names the query parameter that may hold the secret.
///
/// Fails only for a malformed credential. Authorization rejects one that is missing or invalid.
pub(super) fn authenticate_request<'a>(
    snapshot: &'a ConfigSnapshot,
    request: &RequestInfo<'_>,
    mode: AuthMode,
    key_parameter: Option<&str>,
    now: Timestamp,
) -> Result<Principal<'a>, Rejection> {
    let (config, client_ip) = (&snapshot.config, request.client_ip);
    let (location, secret) = match find_secret(request, &config.auth.header, key_parameter) {
        SecretLookup::Found(location, secret) => (location, secret),
        SecretLookup::Absent => {
            return Ok(Principal { plan: find_plan(config, mode, None), ..Principal::from_address(client_ip) });
        }
        // Any of the values may be a key's secret, so none is forwarded.
        SecretLookup::Duplicate(location) if mode == AuthMode::None => {
            return Ok(Principal { secret_location: Some(location), ..Principal::from_address(client_ip) });
        }
        SecretLookup::Duplicate(_) => return Err(DUPLICATE_KEY),
    };
    let digest = Digest::compute(&secret);
    let known_key = snapshot.keys.find(&digest);
    let is_known_token = |value: &HeaderValue| {
        parse_bearer_token(value.as_bytes()).is_some_and(|token| snapshot.keys.find(&Digest::compute(token)).is_some())
    };
    let secret_location = match (location, known_key.is_some()) {
        (CredentialLocation::Header | CredentialLocation::Bearer, true) => Some(location),
        (CredentialLocation::Bearer, false) => None,
        // `key_parameter` is removed in any case and an unknown secret is forwarded, so neither needs the location.
        _ if request.headers.get_all(AUTHORIZATION).iter().any(is_known_token) => Some(CredentialLocation::Bearer),
        (_, is_known) => is_known.then_some(location),
    };
    let valid_key = known_key.filter(|key| key.record.accepts(&digest, now));
    let credential =
        valid_key.as_ref().map(|key| Credential { digest, subject: (mode != AuthMode::None).then_some(key.key_id) });
    let mut principal = Principal::from_key(config, mode, valid_key, client_ip);
    (principal.secret_location, principal.credential) = (secret_location, credential);
    Ok(principal)
}

fn find_plan<'a>(config: &'a Config, mode: AuthMode, key: Option<&Key>) -> Option<&'a Plan> {
    match (mode, key) {
        (_, Some(key)) => config.plans.get(&key.record.plan),
        (AuthMode::Optional, None) => config.plans.get("anonymous"),
        (AuthMode::None | AuthMode::Required, None) => None,
    }
}
