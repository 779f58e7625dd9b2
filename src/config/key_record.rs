//! The stored form of an API key.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::error::invalid;
use super::{Digest, InvalidValue};

/// The maximum length of `KeyRecord::limits`, for config keys and stored keys.
pub const MAX_KEY_LIMITS: usize = 16;
const MAX_NAME_BYTES: usize = 200;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyRecord {
    pub id: Arc<str>,
    pub sha256: Digest,
    pub plan: Arc<str>,
    pub account: Arc<str>,
    pub created: Timestamp,
    /// Determines which of two versions of the record is newer, after a store has lost writes.
    pub updated: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub revoked: bool,
    #[serde(rename = "former", default, skip_serializing_if = "Option::is_none")]
    pub previous_secret: Option<Box<PreviousSecret>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<Box<str>>,
    /// Each rate replaces the plan's limit with the same window, or is added if the plan has none.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub limits: Box<[Box<str>]>,
}

/// The secret before the last rotation, which is valid until its grace period ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PreviousSecret {
    pub sha256: Digest,
    pub until: Timestamp,
}

impl KeyRecord {
    pub fn new(id: &str, sha256: Digest, plan: &str, account: Option<&str>, now: Timestamp) -> Self {
        let id: Arc<str> = id.into();
        Self {
            account: account.map_or_else(|| id.clone(), Arc::from),
            id,
            sha256,
            plan: plan.into(),
            created: now,
            updated: now,
            expires: None,
            revoked: false,
            previous_secret: None,
            note: None,
            limits: Box::default(),
        }
    }

    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires.is_some_and(|expires| expires <= now)
    }

    /// Returns true if the secret with `digest` authenticates this key at `now`.
    pub fn accepts(&self, digest: &Digest, now: Timestamp) -> bool {
        let is_in_grace_period = |previous: &PreviousSecret| previous.sha256 == *digest && now < previous.until;
        let is_match = self.sha256 == *digest || self.previous_secret.as_deref().is_some_and(is_in_grace_period);
        is_match && !self.revoked && !self.has_expired(now)
    }

    pub fn list_digests(&self) -> impl Iterator<Item = Digest> {
        std::iter::once(self.sha256).chain(self.previous_secret.as_ref().map(|previous| previous.sha256))
    }
}

/// Trims and validates a key id, account or plan name, each of which is sent in a header. Errors name `field`.
pub fn validate_name<'a>(field: &str, text: &'a str) -> Result<&'a str, InvalidValue> {
    let name = text.trim();
    if name.is_empty() {
        Err(invalid!("the {field} is empty"))
    } else if name.len() > MAX_NAME_BYTES {
        Err(invalid!("the {field} is {} bytes; the maximum is {MAX_NAME_BYTES}", name.len()))
    } else if name.chars().any(char::is_control) {
        Err(invalid!("the {field} contains a control character"))
    } else if name == "." || name == ".." {
        Err(invalid!("the {field} cannot be `{name}`, which is not usable as a URL path segment"))
    } else {
        Ok(name)
    }
}
