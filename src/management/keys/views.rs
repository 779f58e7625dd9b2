//! Keys as the CLI and the admin API return them, and the filter for listing them.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::admission::LimitUsage;
use crate::config::{KeyRecord, Secret};

/// A key with its new secret, which cannot be retrieved later.
#[derive(Serialize, ToSchema)]
#[schema(as = Issued)]
pub struct IssuedKey {
    pub id: String,
    pub secret: String,
    pub plan: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum KeyStatus {
    Active,
    Banned,
    Expired,
    Revoked,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct KeyView {
    pub id: String,
    pub plan: String,
    pub account: String,
    pub status: KeyStatus,
    /// `store`, or `config` for a key in `proxy.toml`, which is read-only.
    pub source: &'static str,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub created: Option<Timestamp>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub expires: Option<Timestamp>,
    /// When the previous secret stops being valid, if the last rotation had a grace period.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub grace_until: Option<Timestamp>,
    pub note: Option<String>,
    /// The rates that override the plan's limits.
    pub limits: Vec<String>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct KeyDetail {
    #[serde(flatten)]
    pub key: KeyView,
    /// The remaining quota under each limit that applies to this key or its account.
    pub usage: Vec<LimitUsage>,
}

#[derive(Debug, Default, Deserialize, IntoParams, clap::Args)]
#[into_params(parameter_in = Query)]
pub struct KeyFilter {
    /// A case-insensitive substring of the id, account or note
    #[arg(long, value_name = "TEXT")]
    pub search: Option<String>,
    /// Only keys on this plan
    #[arg(long)]
    pub plan: Option<String>,
    /// Only keys with this status
    #[arg(long)]
    #[param(inline)]
    pub status: Option<KeyStatus>,
}

impl IssuedKey {
    pub(super) fn new(record: &KeyRecord, secret: &Secret) -> Self {
        Self { id: record.id.to_string(), secret: secret.expose().to_owned(), plan: record.plan.to_string() }
    }
}
