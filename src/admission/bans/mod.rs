//! The in-memory replica of the stored bans, and automatic bans.

mod auto_ban;

use std::net::IpAddr;
use std::sync::Arc;

use ahash::AHashMap;
use arc_swap::ArcSwap;
use ipnet::IpNet;
use jiff::Timestamp;

pub use self::auto_ban::apply_auto_bans;
use crate::ratelimit::{DAY, Micros, UnixMicros};
use crate::store::{self, Ban, BanTarget, Document, Replica};

/// How long an ended ban is retained, so that an instance that was disconnected cannot restore an older version of it.
pub const ENDED_BAN_RETENTION: Micros = DAY;

#[derive(Default)]
pub struct Bans(ArcSwap<BanTable>);

#[derive(Clone, Default)]
struct BanTable {
    bans: AHashMap<BanTarget, Arc<Ban>>,
    /// The distinct prefix lengths of the banned networks.
    prefix_lengths: Vec<u8>,
    version: u64,
}

impl Bans {
    /// Returns the active ban of `key_id` or `ip` that ends last. With `has_valid_key`, ignores automatic address bans.
    pub fn find_active_ban(
        &self,
        key_id: Option<&Arc<str>>,
        has_valid_key: bool,
        ip: IpAddr,
        now: Timestamp,
    ) -> Option<Arc<Ban>> {
        let table = self.0.load();
        if table.bans.is_empty() {
            return None;
        }
        let networks = table.prefix_lengths.iter().filter_map(|&length| IpNet::new(ip, length).ok());
        let targets =
            networks.map(|network| BanTarget::Address(network.trunc())).chain(key_id.cloned().map(BanTarget::Key));
        let is_exempt = |ban: &Ban| has_valid_key && ban.automatic && matches!(ban.target, BanTarget::Address(_));
        let active_bans =
            targets.filter_map(|target| table.bans.get(&target)).filter(|ban| ban.is_active(now) && !is_exempt(ban));
        active_bans.max_by_key(|ban| ban.until.unwrap_or(Timestamp::MAX)).cloned()
    }

    pub fn is_banned(&self, target: &BanTarget, now: Timestamp) -> bool {
        self.0.load().bans.get(target).is_some_and(|ban| ban.is_active(now))
    }

    pub fn list_active_bans(&self, now: Timestamp) -> Vec<Arc<Ban>> {
        self.0.load().bans.values().filter(|ban| ban.is_active(now)).cloned().collect()
    }

    /// Returns the number of bans, including ended ones that are still retained.
    fn count_bans(&self) -> usize {
        self.0.load().bans.len()
    }

    pub fn remove_expired(&self, now: Timestamp) {
        self.update_table(|bans| {
            bans.retain(|_, ban| get_expiry(ban).is_none_or(|expiry| expiry > UnixMicros::from(now)))
        });
    }

    fn update_table(&self, update: impl Fn(&mut AHashMap<BanTarget, Arc<Ban>>)) {
        self.0.rcu(|table| {
            let mut bans = table.bans.clone();
            update(&mut bans);
            let mut prefix_lengths = Vec::new();
            for target in bans.keys() {
                if let BanTarget::Address(network) = target
                    && !prefix_lengths.contains(&network.prefix_len())
                {
                    prefix_lengths.push(network.prefix_len());
                }
            }
            BanTable { bans, prefix_lengths, version: table.version + 1 }
        });
    }
}

/// Returns when the record of `ban` is deleted, or `None` for a permanent ban.
fn get_expiry(ban: &Ban) -> Option<UnixMicros> {
    ban.until.map(|until| UnixMicros::from(until) + ENDED_BAN_RETENTION)
}

impl Replica for Bans {
    type Record = Ban;

    fn merge_records(&self, records: Vec<Ban>) {
        if records.is_empty() {
            return;
        }
        self.update_table(|bans| {
            for ban in &records {
                if bans.get(&ban.target).is_none_or(|existing| existing.updated <= ban.updated) {
                    bans.insert(ban.target.clone(), Arc::new(ban.clone()));
                }
            }
        });
    }

    fn get_version(&self) -> u64 {
        self.0.load().version
    }

    fn list_records(&self) -> Vec<Ban> {
        self.0.load().bans.values().map(|ban| Ban::clone(ban)).collect()
    }
}

impl store::Record for Ban {
    const COLLECTION: store::Collection = store::Collection::Bans;

    fn get_id(&self) -> String {
        self.target.to_string()
    }

    fn get_updated_at(&self) -> Timestamp {
        self.updated
    }

    fn to_document(&self) -> Document {
        Document::from_record(self, get_expiry(self))
    }
}
