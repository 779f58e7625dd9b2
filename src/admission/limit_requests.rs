//! Maps a subject and its limits to the counters that a request is charged to.

use std::net::IpAddr;

use http::HeaderMap;
use smallvec::SmallVec;

use crate::config::{Config, Plan, Route};
use crate::error::Rejection;
use crate::http::Address;
use crate::limiter::{Decision, LimitRequest};
use crate::ratelimit::{CounterSetKey, Limit, LimitScope, SECOND, SubjectId};
use crate::store::Key;

pub type LimitRequests<'a> = SmallVec<LimitRequest<'a>, 2>;

/// Who is counted: the key if there is one, and otherwise the client address.
#[derive(Clone, Copy, Debug)]
pub struct Subject<'a> {
    pub key: Option<&'a Key>,
    pub ip: IpAddr,
}

impl<'a> Subject<'a> {
    /// Returns the subject of `key` outside a request, where there is no client address.
    pub fn from_key(key: &'a Key) -> Self {
        Self { key: Some(key), ip: std::net::Ipv4Addr::UNSPECIFIED.into() }
    }

    pub fn get_account_id(&self) -> SubjectId {
        self.key.map_or_else(|| self.get_address_id(), |key| key.account_id)
    }

    /// Returns the ID of the key, which is narrower than its account, or else of the address.
    pub fn get_subject_id(&self) -> SubjectId {
        self.key.map_or_else(|| self.get_address_id(), |key| key.key_id)
    }

    pub fn get_address_id(&self) -> SubjectId {
        Address::from(self.ip).to_subject_id()
    }
}

/// Returns a request for each of a plan's `limits`, or none if `cost` is 0.
pub fn build_plan_requests<'a>(limits: &'a [Limit], subject: Subject<'_>, cost: u64) -> LimitRequests<'a> {
    if cost == 0 || limits.is_empty() {
        return LimitRequests::new();
    }
    let key = CounterSetKey::for_plan(subject.get_account_id());
    limits
        .iter()
        .map(|limit| LimitRequest { key, limit, amount: if limit.is_concurrency() { 1 } else { cost } })
        .collect()
}

/// Appends a request for each of `route.limits`, which count requests regardless of their cost.
pub fn add_route_requests<'a>(
    requests: &mut LimitRequests<'a>,
    route: &'a Route,
    subject: Subject<'_>,
    headers: &HeaderMap,
) -> Result<(), Rejection> {
    for limit in &route.limits {
        let subject_id = match &limit.scope {
            LimitScope::Account => subject.get_account_id(),
            LimitScope::Key => subject.get_subject_id(),
            LimitScope::Address => subject.get_address_id(),
            LimitScope::All => SubjectId::from_name(&route.id),
            LimitScope::Header(name) => match headers.get_all(&**name).iter().collect::<SmallVec<_, 2>>()[..] {
                [value] if !value.is_empty() => SubjectId::from_untrusted(b"header", value.as_bytes()),
                [] | [_] => subject.get_address_id(),
                // The upstream might read a value other than the one that was counted.
                _ => return Err(Rejection::bad_request(format!("The header {name} was sent more than once."))),
            },
        };
        requests.push(LimitRequest {
            key: CounterSetKey { subject: subject_id, scope: route.scope },
            limit,
            amount: 1,
        });
    }
    Ok(())
}

/// Returns the 429 rejection for a `decision` that is not allowed.
pub fn build_limit_rejection(requests: &[LimitRequest<'_>], decision: &Decision, plan: Option<&Plan>) -> Rejection {
    let wait = decision
        .find_blocking_limit(requests)
        .filter(|(request, _)| !request.limit.is_concurrency())
        .map(|(_, available_at)| available_at - decision.get_timestamp());
    Rejection::Limited {
        wait: wait.unwrap_or(SECOND),
        policies: decision
            .list_exceeded(requests)
            .filter(|(request, _)| !request.limit.is_shadow)
            .map(|(request, _)| request.limit.name.clone())
            .collect(),
        message: plan.map_or_else(|| Plan::DEFAULT_MESSAGE.into(), |plan| plan.message.clone()),
    }
}

/// Lists every counter set whose subject is `key` or its account.
pub fn list_counter_set_keys(key: &Key, config: &Config) -> Vec<CounterSetKey> {
    let mut counter_set_keys = vec![CounterSetKey::for_plan(key.account_id)];
    for route in &config.routes {
        for (scope, subject_id) in [(LimitScope::Account, key.account_id), (LimitScope::Key, key.key_id)] {
            counter_set_keys.extend(
                route
                    .limits
                    .iter()
                    .any(|limit| limit.scope == scope)
                    .then_some(CounterSetKey { subject: subject_id, scope: route.scope }),
            );
        }
    }
    counter_set_keys
}
