//! The operations on keys.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::lookup::{read_key, read_stored_key};
use super::update::{DEFAULT_PLAN, KeyUpdate, NewKey};
use super::views::{IssuedKey, KeyDetail, KeyFilter, KeyStatus, KeyView};
use crate::admission::{self, ConfigSnapshot, LimitUsage, Subject};
use crate::config::{KeyRecord, PreviousSecret, Secret, validate_name};
use crate::limiter::{LimitRequest, Limiter};
use crate::management::error::{ManagementError, Result};
use crate::management::import::KeyImporter;
use crate::management::loaded_bans::LoadedBans;
use crate::management::pagination::Page;
use crate::management::parameter_error::ParameterError;
use crate::ratelimit::{Micros, parse_duration};
use crate::store::{self, BanTarget, Collection, DurableData, Expect, Key, Notice, Record, Replica, Signal, Store};

pub struct KeyService {
    store: Arc<Store>,
    snapshot: Arc<ConfigSnapshot>,
    bans: LoadedBans,
    limiter: Arc<Limiter>,
    /// The sender of the signal that makes other instances clear their cached counters after a reset.
    instance_id: Arc<str>,
}

impl KeyService {
    pub fn new(
        store: Arc<Store>,
        snapshot: Arc<ConfigSnapshot>,
        bans: LoadedBans,
        limiter: Arc<Limiter>,
        instance_id: Arc<str>,
    ) -> Self {
        Self { store, snapshot, bans, limiter, instance_id }
    }

    pub async fn create_key(&self, NewKey { id, plan, account, expires, note, limits }: NewKey) -> Result<IssuedKey> {
        let id = validate_name("id", &id).map_err(ParameterError::from_name)?;
        let (secret, now) = (Secret::generate(), self.store.clock.now());
        let mut record = KeyRecord::new(id, secret.digest(), DEFAULT_PLAN, None, now.to_timestamp());
        // The default plan is validated too, because the config may not define it.
        let plan = plan.or_else(|| Some(DEFAULT_PLAN.into()));
        KeyUpdate { plan, account, expires, note, limits }.apply_to(&mut record, &self.snapshot.config, now)?;
        self.store.ensure_durable(DurableData::Keys).await?;
        if self.snapshot.keys.get(id).is_some() || !self.store_key(&record, Expect::Absent).await? {
            return Err(match self.get_key(id).await {
                Ok(key) if key.record.revoked => ManagementError::RevokedKeyExists(id.to_owned()),
                Ok(key) if key.is_from_config => ManagementError::ConfigKeyExists(id.to_owned()),
                _ => ManagementError::KeyExists(id.to_owned()),
            });
        }
        Ok(IssuedKey::new(&record, &secret))
    }

    /// Generates a new secret. The previous secret stays valid for `grace`, which defaults to 0.
    pub async fn rotate_key(&self, id: &str, grace: Option<&str>) -> Result<IssuedKey> {
        let parse_grace = |text| parse_duration(text).map_err(|error| ParameterError::from_value("grace", text, error));
        let grace = grace.map(parse_grace).transpose()?.unwrap_or(Micros::ZERO);
        let secret = Secret::generate();
        let replace_secret = |record: &mut KeyRecord| {
            if record.revoked {
                return Err(ManagementError::KeyRevoked(id.to_owned()));
            }
            let until = (self.store.clock.now() + grace).to_timestamp();
            record.previous_secret =
                (grace > Micros::ZERO).then(|| Box::new(PreviousSecret { sha256: record.sha256, until }));
            record.sha256 = secret.digest();
            Ok(())
        };
        Ok(IssuedKey::new(&self.modify_key(id, replace_secret).await?.record, &secret))
    }

    pub async fn update_key(&self, id: &str, update: &KeyUpdate) -> Result<KeyView> {
        let apply_update =
            |record: &mut KeyRecord| Ok(update.apply_to(record, &self.snapshot.config, self.store.clock.now())?);
        Ok(self.build_key_view(&self.modify_key(id, apply_update).await?))
    }

    /// The record is retained, so that no other key can get its id and its usage.
    pub async fn revoke_key(&self, id: &str) -> Result<KeyView> {
        let set_revoked = |record: &mut KeyRecord| {
            record.revoked = true;
            Ok(())
        };
        Ok(self.build_key_view(&self.modify_key(id, set_revoked).await?))
    }

    /// Clears the counters of the key and of its account. Usage is retained.
    pub async fn reset_key(&self, id: &str) -> Result<KeyView> {
        let key = self.get_key(id).await?;
        let counter_set_keys = admission::list_counter_set_keys(&key, &self.snapshot.config);
        self.store.clear_counters(&counter_set_keys).await?;
        self.limiter.clear_cached_counters(&counter_set_keys);
        let signal = Signal {
            sender: self.instance_id.to_string(),
            sent: self.store.clock.get_timestamp(),
            notice: Notice::Reset(counter_set_keys),
        };
        self.store.records.put(Collection::Signals, signal.to_document(), Expect::Anything).await?;
        Ok(self.build_key_view(&key))
    }

    /// Returns the config file's key with this `id`, or otherwise the latest stored record.
    pub async fn get_key(&self, id: &str) -> Result<Arc<Key>> {
        read_key(&self.store, &self.snapshot.keys, id).await
    }

    pub async fn get_key_detail(&self, id: &str) -> Result<KeyDetail> {
        let (key, config) = (self.get_key(id).await?, &self.snapshot.config);
        let plan = config.plans.get(&key.record.plan);
        let limits = plan.map(|plan| plan.merge_key_limits(&key.rates)).unwrap_or_default();
        let requests = admission::build_subject_requests(config, plan, &limits, Subject::from_key(&key));
        Ok(KeyDetail { key: self.build_key_view(&key), usage: self.read_limit_usage(&requests).await? })
    }

    /// Returns the remaining quota under the limit of each of `requests`, without consuming any.
    pub async fn read_limit_usage(&self, requests: &[LimitRequest<'_>]) -> Result<Vec<LimitUsage>> {
        self.store.load_counters(&requests.iter().map(|request| request.key).collect::<Vec<_>>()).await?;
        let usage = admission::read_limit_usage(&self.limiter, requests).await;
        // During a Redis outage the limiter returns this process's local counters, which are incomplete.
        let is_outage = self.store.is_shared() && !self.store.health.is_up();
        usage.ok().filter(|_| !is_outage).ok_or(ManagementError::CountersUnavailable)
    }

    /// Returns up to `limit` keys that match `filter`, in order of id, starting after the id `after`.
    pub async fn list_keys(&self, filter: &KeyFilter, after: Option<&str>, limit: usize) -> Result<Page<KeyView>> {
        self.ensure_keys_loaded().await?;
        let search = filter.search.as_deref().unwrap_or_default().trim().to_lowercase();
        let now = self.store.clock.get_timestamp();
        let matches_filter = |key: &Key| {
            let KeyRecord { id, account, note, plan, .. } = &key.record;
            let searched_texts = [&**id, account, note.as_deref().unwrap_or_default()];
            filter.plan.as_ref().is_none_or(|expected| *expected == **plan)
                && (search.is_empty() || searched_texts.iter().any(|text| text.to_lowercase().contains(&search)))
                && filter.status.is_none_or(|expected| expected == self.get_key_status(&key.record, now))
        };
        let keys = self.snapshot.keys.list(after, limit.saturating_add(1), matches_filter);
        Ok(Page::from_items(keys.iter().map(|key| self.build_key_view(key)).collect(), limit, |key| key.id.clone()))
    }

    /// Returns an importer, after loading the stored keys that it compares each row with.
    pub async fn create_importer(&self) -> Result<KeyImporter> {
        self.ensure_keys_loaded().await?;
        Ok(KeyImporter::new(self.store.clone(), self.snapshot.clone()))
    }

    /// Reads every stored key into the registry, unless it is loaded already, as a server's is. This is not done in
    /// the constructor, so that a command on a single key does not read all keys.
    async fn ensure_keys_loaded(&self) -> Result<()> {
        if !self.snapshot.keys.is_loaded() {
            let index = self.snapshot.keys.get_stored_index();
            store::catch_up(&*self.store.records, &**index, &mut 0).await?;
            index.set_loaded();
        }
        Ok(())
    }

    /// Applies `modify` to the stored record with compare-and-swap. Retries after a concurrent write, so that no
    /// update is lost.
    async fn modify_key(&self, id: &str, modify: impl Fn(&mut KeyRecord) -> Result<()>) -> Result<Key> {
        if self.snapshot.keys.get_config_key(id).is_some() {
            return Err(ManagementError::KeyReadOnly(id.to_owned()));
        }
        loop {
            let (revision, mut record) = read_stored_key(&self.store, id).await?;
            modify(&mut record)?;
            record.updated = self.store.clock.get_timestamp().max(record.updated + SignedDuration::from_micros(1));
            if self.store_key(&record, Expect::Revision(revision)).await? {
                return Ok(Key::new(record, false));
            }
        }
    }

    /// Writes `record` to the store and to the local replica. Returns false if `precondition` does not hold.
    async fn store_key(&self, record: &KeyRecord, precondition: Expect) -> Result<bool> {
        let is_stored = self.store.records.put(Collection::Keys, record.to_document(), precondition).await?;
        if is_stored {
            self.snapshot.keys.get_stored_index().merge_records(vec![record.clone()]);
        }
        Ok(is_stored)
    }

    fn get_key_status(&self, record: &KeyRecord, now: Timestamp) -> KeyStatus {
        match record {
            _ if record.revoked => KeyStatus::Revoked,
            _ if record.has_expired(now) => KeyStatus::Expired,
            _ if self.bans.is_banned(&BanTarget::Key(record.id.clone()), now) => KeyStatus::Banned,
            _ => KeyStatus::Active,
        }
    }

    fn build_key_view(&self, key: &Key) -> KeyView {
        let (record, now) = (&key.record, self.store.clock.get_timestamp());
        KeyView {
            id: record.id.to_string(),
            plan: record.plan.to_string(),
            account: record.account.to_string(),
            status: self.get_key_status(record, now),
            source: if key.is_from_config { "config" } else { "store" },
            created: (!key.is_from_config).then_some(record.created),
            expires: record.expires,
            grace_until: record.previous_secret.as_ref().map(|previous| previous.until).filter(|until| *until > now),
            note: record.note.as_deref().map(str::to_owned),
            limits: record.limits.iter().map(|rate| rate.to_string()).collect(),
        }
    }
}
