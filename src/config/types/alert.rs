//! A validated `[[alerts]]` table.

use std::sync::Arc;

use lettre::message::Mailbox;

use super::Upstream;
use crate::config::Secret;
use crate::ratelimit::Micros;

#[derive(Debug)]
pub struct Alert {
    /// A hash of the receiver's address and `topics`, equal on all instances.
    pub id: u64,
    /// A hash of the receiver's address.
    pub receiver_id: u64,
    pub receiver: Receiver,
    pub topics: Vec<Topic>,
    pub every: Micros,
}

#[derive(Debug)]
pub enum Receiver {
    Slack(Endpoint),
    Webhook { endpoint: Endpoint, secret: Option<Secret> },
    Email { smtp: Secret, from: Mailbox, to: Vec<Mailbox> },
}

#[derive(Debug)]
pub struct Endpoint {
    pub upstream: Arc<Upstream>,
    /// The path and query, which in a Slack URL are the credential.
    pub target: Secret,
}

/// The kind of event that an alert subscribes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Topic {
    Breach,
    Quota,
    Ban,
    Upstream,
    Store,
    Reload,
    Job,
}

impl Topic {
    pub const NAMED: [(&str, Self); 7] = [
        ("breach", Self::Breach),
        ("quota", Self::Quota),
        ("ban", Self::Ban),
        ("upstream", Self::Upstream),
        ("store", Self::Store),
        ("reload", Self::Reload),
        ("job", Self::Job),
    ];
}
