//! Hourly and daily usage, with one sorted set for each period.

use std::ops::Range;

use super::script::{CHUNK_SIZE, SCRIPT};
use crate::config::Retention;
use crate::ratelimit::{DAY, UnixMicros};
use crate::store::record_store::get_first_retained_hour;
use crate::store::redis::store::{COMMAND_TIMEOUT, RedisStore};
use crate::store::{Counts, Granularity, Result, StoreError, UsageBatch, UsageQuery, UsageRow};

/// A sorted set of `ACCOUNT\0KEY` for every pair that has had usage.
const ACCOUNT_INDEX_KEY: &str = "usage:accounts";
/// A hash of each writer's last batch number, and a sorted set of each writer's latest hour.
const WRITER_KEYS: [&str; 2] = ["usage:writers", "usage:writers:hours"];
/// The field of `meta` that holds the timestamp of the last [`persist_usage`].
const PERSISTED_AT_FIELD: &str = "usage_persisted_at";

pub(super) async fn add_usage(store: &RedisStore, batch: &UsageBatch) -> Result<()> {
    let encode_row = |UsageRow { key, account, counts }: &UsageRow| {
        (format!("{key}\0{account}\0"), counts.allowed, counts.limited, counts.cost)
    };
    let (rows, start): (Vec<_>, _) = (
        batch.rows.iter().map(encode_row).collect(),
        UnixMicros::EPOCH + batch.hour * Granularity::Hour.get_duration(),
    );
    let keys = [
        &Granularity::BOTH.map(|granularity| build_period_key(store, granularity, granularity.get_period_index(start)))
            [..],
        &Granularity::BOTH.map(|granularity| build_period_index_key(store, granularity)),
        &[store.build_key(ACCOUNT_INDEX_KEY)],
        &WRITER_KEYS.map(|name| store.build_key(name)),
    ]
    .concat();
    let arguments =
        ("add_usage", &batch.writer, batch.number, batch.hour, Granularity::Day.get_period_index(start), rows);
    store.client.eval(&SCRIPT, &keys, arguments, COMMAND_TIMEOUT).await
}

pub(super) async fn list_usage_periods(
    store: &RedisStore,
    granularity: Granularity,
    periods: Range<i64>,
) -> Result<Vec<i64>> {
    let mut used_periods = Vec::new();
    for chunk in periods.collect::<Vec<_>>().chunks(CHUNK_SIZE) {
        let keys: Vec<_> = chunk.iter().map(|&period| build_period_key(store, granularity, period)).collect();
        let existing: Vec<bool> = store.client.eval(&SCRIPT, &keys, "check_keys_exist", COMMAND_TIMEOUT).await?;
        used_periods.extend(chunk.iter().zip(existing).filter(|(_, exists)| *exists).map(|(period, _)| *period));
    }
    Ok(used_periods)
}

pub(super) async fn list_usage_rows(store: &RedisStore, query: UsageQuery<'_>) -> Result<Vec<UsageRow>> {
    let UsageQuery { granularity, period, key, account, after, limit } = query;
    let period_key = build_period_key(store, granularity, period);
    if let (None, Some(account)) = (key, account) {
        return list_account_rows(store, period_key, account, after, limit).await;
    }
    // Keys and accounts contain no control characters, so these bounds sort between the members of adjacent names.
    let build_exclusive_bound = |(key, account): (&str, &str)| format!("({key}\0{account}\x01");
    let end = key.map_or("+".to_owned(), |key| format!("({key}\x01"));
    let (mut rows, page_size) = (Vec::new(), limit.min(2 * CHUNK_SIZE));
    let mut next_bound = Some(build_exclusive_bound(after.max((key.unwrap_or_default(), ""))));
    while let Some(start) = next_bound.filter(|_| rows.len() < limit) {
        let mut range = redis::cmd("ZRANGEBYLEX");
        range.arg(&period_key).arg(start).arg(&end).arg("LIMIT").arg(0).arg(page_size);
        let page = parse_usage_rows(&store.client.call::<Vec<String>>(&range, &period_key, COMMAND_TIMEOUT).await?)?;
        next_bound = page
            .last()
            .filter(|_| page.len() == page_size)
            .map(|last_row| build_exclusive_bound((&last_row.key, &last_row.account)));
        rows.extend(page.into_iter().filter(|row| account.is_none_or(|account| *account == *row.account)));
    }
    rows.truncate(limit);
    Ok(rows)
}

/// Deletes before it writes, because Redis rejects only the writes when it is at `maxmemory`.
pub(super) async fn remove_expired_usage(store: &RedisStore, now: UnixMicros, retention: Retention) -> Result<()> {
    for granularity in Granularity::BOTH {
        delete_periods_before(
            store,
            granularity,
            granularity.get_first_retained_period(now, granularity.get_retention(retention)),
        )
        .await?;
    }
    let keys = WRITER_KEYS.map(|name| store.build_key(name));
    let arguments = ("delete_writers", get_first_retained_hour(now, retention));
    while store.client.eval::<usize>(&SCRIPT, &keys, arguments, COMMAND_TIMEOUT).await? > 0 {}
    persist_usage(store, now, retention).await
}

/// Uses the account index, so that the cost is independent of the number of other accounts.
async fn list_account_rows(
    store: &RedisStore,
    period_key: String,
    account: &str,
    after: (&str, &str),
    limit: usize,
) -> Result<Vec<UsageRow>> {
    let get_successor = |key: &str| format!("{key}\x01");
    let (keys, mut rows) = ([period_key, store.build_key(ACCOUNT_INDEX_KEY)], Vec::new());
    let mut next_key = Some(if account > after.1 { after.0.to_owned() } else { get_successor(after.0) });
    while let Some(first_key) = next_key.filter(|_| rows.len() < limit) {
        let arguments = ("list_account_usage", account, first_key, limit.clamp(100, CHUNK_SIZE));
        let (last_key, members): (Option<String>, Vec<String>) =
            store.client.eval(&SCRIPT, &keys, arguments, COMMAND_TIMEOUT).await?;
        rows.extend(parse_usage_rows(&members)?);
        next_key = last_key.as_deref().map(get_successor);
    }
    rows.truncate(limit);
    Ok(rows)
}

async fn delete_periods_before(store: &RedisStore, granularity: Granularity, first_retained: i64) -> Result<()> {
    let index_key = build_period_index_key(store, granularity);
    let mut range = redis::cmd("ZRANGEBYSCORE");
    range.arg(&index_key).arg("-inf").arg(first_retained - 1).arg("LIMIT").arg(0).arg(CHUNK_SIZE);
    loop {
        let periods: Vec<i64> = store.client.call(&range, &index_key, COMMAND_TIMEOUT).await?;
        if periods.is_empty() {
            return Ok(());
        }
        let mut keys = vec![index_key.clone()];
        keys.extend(periods.iter().map(|&period| build_period_key(store, granularity, period)));
        store.client.eval::<()>(&SCRIPT, &keys, ("delete_periods", periods), COMMAND_TIMEOUT).await?;
    }
}

/// Removes the TTL that version 0.1 sets on usage, and indexes those periods.
///
/// The first call covers the whole retention. Later calls cover only recent periods, which an instance
/// of that version can still write during a rolling upgrade.
async fn persist_usage(store: &RedisStore, now: UnixMicros, retention: Retention) -> Result<()> {
    let meta_key = store.build_key("meta");
    let persisted_at: Option<i64> = store
        .client
        .call(redis::cmd("HGET").arg(&meta_key).arg(PERSISTED_AT_FIELD), &meta_key, COMMAND_TIMEOUT)
        .await?;
    for granularity in Granularity::BOTH {
        let first_recent = persisted_at
            .map_or(0, |timestamp| granularity.get_period_index(UnixMicros::from_micros(timestamp).min(now) - DAY));
        let periods = granularity.get_first_retained_period(now, granularity.get_retention(retention)).max(first_recent)
            ..=granularity.get_period_index(now);
        for chunk in periods.collect::<Vec<_>>().chunks(CHUNK_SIZE) {
            let mut keys = vec![build_period_index_key(store, granularity), store.build_key(ACCOUNT_INDEX_KEY)];
            keys.extend(chunk.iter().map(|&period| build_period_key(store, granularity, period)));
            store.client.eval::<()>(&SCRIPT, &keys, ("persist_periods", chunk), COMMAND_TIMEOUT).await?;
        }
    }
    store
        .client
        .call(
            redis::cmd("HSET").arg(&meta_key).arg(PERSISTED_AT_FIELD).arg(now.as_micros()),
            &meta_key,
            COMMAND_TIMEOUT,
        )
        .await
}

fn build_period_key(store: &RedisStore, granularity: Granularity, period: i64) -> String {
    store.build_key(&format!("usage:{}:{period}", granularity.as_str()))
}

/// The sorted set of the stored periods of `granularity`, which lets a sweep find them without `SCAN`.
fn build_period_index_key(store: &RedisStore, granularity: Granularity) -> String {
    store.build_key(&format!("usage:periods:{}", granularity.as_str()))
}

fn parse_usage_rows(members: &[String]) -> Result<Vec<UsageRow>> {
    let rows: Option<_> = members.iter().map(|member| parse_usage_row(member)).collect();
    rows.ok_or_else(|| StoreError::Unavailable("a stored usage row in Redis is malformed".into()))
}

fn parse_usage_row(member: &str) -> Option<UsageRow> {
    let (key, remainder) = member.split_once('\0')?;
    let (account, counts) = remainder.split_once('\0')?;
    let mut counts = counts.split(' ');
    let mut parse_count = || counts.next()?.parse().ok();
    let counts = Counts { allowed: parse_count()?, limited: parse_count()?, cost: parse_count()? };
    Some(UsageRow { key: key.into(), account: account.into(), counts })
}
