//! Sums violations across all instances, and bans the keys and addresses that reach `bans.after`.

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};

use super::Bans;
use crate::config::{BanPolicy, Topic};
use crate::limiter::Limiter;
use crate::ratelimit::{CounterSetKey, CounterState, SubjectId, format_duration, hash64};
use crate::store::{self, Ban, BanTarget, Collection, Expect, Record, Replica, Store};
use crate::telemetry::{Event, events, metrics};

/// With this many bans in memory, addresses are no longer banned automatically.
const MAX_BANS: usize = 100_000;
/// The maximum number of bans that are written to the store concurrently.
const MAX_CONCURRENT_WRITES: usize = 64;

/// Adds each target's count in `violations` to its shared counter, and bans the targets that reach `policy.after`.
pub async fn apply_auto_bans(
    mut violations: Vec<(BanTarget, u64)>,
    policy: &BanPolicy,
    bans: &Bans,
    limiter: &Limiter,
    store: &Store,
) {
    let now = store.clock.now();
    violations.retain(|(target, _)| !bans.is_banned(target, now.to_timestamp()));
    let updates =
        violations.iter().map(|(target, count)| policy.after.build_update(get_counter_set_key(target), *count, now));
    let states = join_all(updates.map(|update| limiter.force_update(update))).await;
    let is_exhausted =
        |state: &Result<CounterState, _>| state.as_ref().is_ok_and(|state| policy.after.get_remaining(state) == 0);
    let mut new_bans = Vec::new();
    for ((target, _), _) in violations.into_iter().zip(states).filter(|(_, state)| is_exhausted(state)) {
        if matches!(target, BanTarget::Address(_)) && bans.count_bans() >= MAX_BANS {
            metrics::record_cap_hit("bans");
            continue;
        }
        let until = policy.duration.map(|duration| (now + duration).to_timestamp());
        let reason = format!("rejected {}", policy.after.rate);
        new_bans.push(Ban { target, updated: now.to_timestamp(), until, automatic: true, reason });
    }
    let apply_ban = |ban: Ban| async move {
        // If the store is unavailable, the ban applies on this instance and is stored when the store recovers.
        let existing_ban = if store.health.is_up() { store_ban(&ban, store).await.unwrap_or(None) } else { None };
        existing_ban.unwrap_or_else(|| {
            emit_ban_event(&ban, policy);
            ban
        })
    };
    bans.merge_records(stream::iter(new_bans).map(apply_ban).buffer_unordered(MAX_CONCURRENT_WRITES).collect().await);
}

/// Stores `ban`, unless its target has an active or newer ban, which is returned instead. This keeps an operator's ban
/// from being shortened, and another instance's ban from being reported twice.
async fn store_ban(ban: &Ban, store: &Store) -> store::Result<Option<Ban>> {
    let existing_ban = loop {
        let document = store.records.get(Collection::Bans, &ban.get_id()).await?;
        let stored: Option<Ban> = document.as_ref().map(|document| serde_json::from_str(&document.body)).transpose()?;
        if let Some(stored) = stored.filter(|stored| stored.is_active(ban.updated) || stored.updated > ban.updated) {
            break Some(stored);
        }
        let expected = document.map_or(Expect::Absent, |document| Expect::Revision(document.revision));
        if store.records.put(Collection::Bans, ban.to_document(), expected).await? {
            break None;
        }
    };
    // The target has no violations when its ban ends.
    let _ = store.clear_counters(&[get_counter_set_key(&ban.target)]).await;
    Ok(existing_ban)
}

/// Returns the key of the counter set that counts the violations of `target`.
fn get_counter_set_key(target: &BanTarget) -> CounterSetKey {
    let subject = match target {
        BanTarget::Key(id) => SubjectId::from_key(id),
        BanTarget::Address(_) => SubjectId::from_untrusted(b"network", target.get_name().as_bytes()),
    };
    CounterSetKey { subject, scope: hash64(&[b"strikes"]) }
}

fn emit_ban_event(ban: &Ban, policy: &BanPolicy) {
    let duration =
        policy.duration.map_or("permanently".into(), |duration| format!("for {}", format_duration(duration)));
    let message = format!("The {} is banned {duration}: it was {}.", ban.target, ban.reason);
    tracing::warn!(banned = ban.target.get_name(), "{}", message.escape_debug());
    let event = match &ban.target {
        BanTarget::Key(id) => Event::new(Topic::Ban, ban.target.to_string(), message).with_key(Some(id)),
        BanTarget::Address(_) => Event::new(Topic::Ban, "addresses", message),
    };
    events::emit(event);
}
