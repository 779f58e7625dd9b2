//! Adds, lists and removes bans.

use std::cmp::Reverse;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::error::{ManagementError, Result};
use super::keys::read_key;
use super::loaded_bans::LoadedBans;
use super::pagination::Page;
use super::parameter_error::{ParameterError, validate_length};
use crate::admission::ConfigSnapshot;
use crate::http::{Address, parse_network};
use crate::ratelimit::{Micros, parse_duration};
use crate::store::{Ban, BanTarget, Collection, Expect, Record, Replica, Store};

const MAX_REASON_BYTES: usize = 500;

#[derive(Debug, Deserialize, ToSchema, clap::Args)]
#[serde(deny_unknown_fields)]
pub struct NewBan {
    /// A key id, an IP address or a CIDR range. Write key:ID for an id that looks like an address
    pub target: String,
    /// A duration such as 15m. Defaults to "forever"
    #[arg(long, alias = "for")]
    pub duration: Option<String>,
    /// The reason for the ban, which the ban list shows
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<String>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct BanView {
    /// `key` or `address`.
    pub kind: &'static str,
    pub target: String,
    #[schema(value_type = String, format = DateTime)]
    pub since: Timestamp,
    /// Null for a permanent ban.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub until: Option<Timestamp>,
    pub automatic: bool,
    pub reason: String,
}

impl From<&Ban> for BanView {
    fn from(ban: &Ban) -> Self {
        Self {
            kind: ban.target.get_kind(),
            target: ban.target.get_name(),
            since: ban.updated,
            until: ban.until,
            automatic: ban.automatic,
            reason: ban.reason.clone(),
        }
    }
}

pub struct BanService {
    store: Arc<Store>,
    /// Provides the config file's keys, which can be banned too.
    snapshot: Arc<ConfigSnapshot>,
    bans: LoadedBans,
}

impl BanService {
    pub fn new(store: Arc<Store>, snapshot: Arc<ConfigSnapshot>, bans: LoadedBans) -> Self {
        Self { store, snapshot, bans }
    }

    /// Returns the active bans, newest first.
    pub fn list_bans(&self) -> Vec<BanView> {
        let bans = self.bans.list_active_bans(self.store.clock.get_timestamp());
        let mut views: Vec<_> = bans.iter().map(|ban| BanView::from(&**ban)).collect();
        views.sort_by_cached_key(get_sort_key);
        views
    }

    pub fn get_ban_page(&self, after: Option<&str>, limit: usize) -> Result<Page<BanView>> {
        Ok(Page::from_sorted(self.list_bans(), after, limit, get_sort_key)?)
    }

    /// Adds a manual ban, which replaces any existing ban of the same target.
    pub async fn add_ban(&self, NewBan { target, duration, reason }: NewBan) -> Result<BanView> {
        let (target, now) = (parse_target(&target), self.store.clock.now());
        if let BanTarget::Key(id) = &target {
            read_key(&self.store, &self.snapshot.keys, id).await.map_err(|error| match error {
                ManagementError::KeyNotFound(id) => ManagementError::BanTargetNotFound(id),
                error => error,
            })?;
        }
        let duration = parse_ban_duration(duration.as_deref())?;
        let reason = reason.unwrap_or_default();
        validate_length("reason", &reason, MAX_REASON_BYTES)?;
        let until = duration.map(|duration| (now + duration).to_timestamp());
        self.store_ban(Ban { target, updated: now.to_timestamp(), until, automatic: false, reason }).await
    }

    /// Sets the ban's expiry to the current time. The record is not deleted, so that the change is replicated.
    pub async fn remove_ban(&self, target: &str) -> Result<BanView> {
        let (target, now) = (parse_target(target), self.store.clock.get_timestamp());
        let ban = self.bans.list_active_bans(now).into_iter().find(|ban| ban.target == target);
        let ban = ban.ok_or(ManagementError::BanNotFound(target))?;
        self.store_ban(Ban { updated: now.max(ban.updated), until: Some(now), ..Ban::clone(&ban) }).await
    }

    async fn store_ban(&self, ban: Ban) -> Result<BanView> {
        self.store.records.put(Collection::Bans, ban.to_document(), Expect::Anything).await?;
        let view = BanView::from(&ban);
        self.bans.merge_records(vec![ban]);
        Ok(view)
    }
}

fn get_sort_key(ban: &BanView) -> (Reverse<Timestamp>, String, String) {
    (Reverse(ban.since), ban.kind.to_owned(), ban.target.clone())
}

/// Returns `None` for a permanent ban.
fn parse_ban_duration(text: Option<&str>) -> std::result::Result<Option<Micros>, ParameterError> {
    let Some(text) = text.filter(|text| !text.trim().eq_ignore_ascii_case("forever")) else { return Ok(None) };
    match parse_duration(text) {
        Ok(Micros::ZERO) => Err(ParameterError::from_value("duration", text, "must be greater than 0")),
        Ok(duration) => Ok(Some(duration)),
        Err(error) => Err(ParameterError::from_value("duration", text, error)),
    }
}

/// A single IPv6 address is widened to its /64, as it is for rate limiting.
fn parse_target(text: &str) -> BanTarget {
    match (text.trim().strip_prefix("key:"), parse_network(text)) {
        (None, Some(network)) if !text.contains('/') => BanTarget::Address(Address::from(network.addr()).to_network()),
        (None, Some(network)) => BanTarget::Address(network),
        (id, _) => BanTarget::Key(id.unwrap_or(text).trim().into()),
    }
}
