//! Reads stored usage and breaches, and aggregates them into reports.

use std::sync::Arc;

use futures_util::{Stream, StreamExt, TryStreamExt, stream};

use super::breaches;
use super::range::{PeriodRanges, parse_range, select_periods};
use super::views::{ReportGranularity, UsageFilter, UsageLine};
use crate::config::Retention;
use crate::management::error::Result;
use crate::management::pagination::{Page, parse_cursor};
use crate::ratelimit::{Clock, UnixMicros};
use crate::store::{Breach, Granularity, RecordStore, UsageQuery, UsageRow};

/// The number of stored periods that are read concurrently.
const READ_CONCURRENCY: usize = 4;

/// A key id and an account that sort before all others.
const START_POSITION: (&str, &str) = ("", "");

#[derive(Clone)]
pub struct UsageService {
    store: Arc<dyn RecordStore>,
    clock: Arc<Clock>,
    retention: Retention,
}

/// One hour, day or month of a report.
struct ReportPeriod {
    name: Arc<str>,
    /// The granularity and index of each stored period that is summed into this one.
    stored_periods: Vec<(Granularity, i64)>,
}

impl UsageService {
    pub fn new(store: Arc<dyn RecordStore>, clock: Arc<Clock>, retention: Retention) -> Self {
        Self { store, clock, retention }
    }

    /// Yields the lines of one period at a time, oldest period first, each sorted by key and account.
    ///
    /// An invalid `filter` is reported before the stream starts.
    pub fn stream_usage(
        &self,
        filter: UsageFilter,
    ) -> Result<impl Stream<Item = Result<Vec<UsageLine>>> + Send + use<>> {
        let ranges = self.resolve_period_ranges(&filter)?;
        let service = self.clone();
        let lines = async move {
            let periods = service.list_report_periods(&filter, ranges).await?;
            Result::Ok(stream::iter(periods).then(move |period| {
                let (service, filter) = (service.clone(), filter.clone());
                async move { service.read_lines(&filter, period, START_POSITION, usize::MAX).await }
            }))
        };
        Ok(stream::once(lines).try_flatten())
    }

    /// Returns up to `limit` lines after the cursor `after`, newest period first.
    pub async fn get_usage_page(
        &self,
        filter: &UsageFilter,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Page<UsageLine>> {
        let cursor: Option<(Arc<str>, String, String)> = parse_cursor(after)?;
        let mut items = Vec::new();
        for period in self.list_report_periods(filter, self.resolve_period_ranges(filter)?).await?.into_iter().rev() {
            let position = match &cursor {
                Some((name, ..)) if period.name > *name => continue,
                Some((name, key, account)) if period.name == *name => (key.as_str(), account.as_str()),
                _ => START_POSITION,
            };
            items.extend(self.read_lines(filter, period, position, limit + 1 - items.len()).await?);
            if items.len() > limit {
                break;
            }
        }
        Ok(Page::from_items(items, limit, |line| serde_json::json!([line.period, line.key, line.account]).to_string()))
    }

    /// Returns the breaches of `key`, or of all clients, newest minute first.
    pub async fn list_breaches(&self, key: Option<&str>) -> Result<Vec<Breach>> {
        let mut records = self.store.list_breaches().await?;
        records.retain(|record| key.is_none() || record.key.as_deref() == key);
        Ok(breaches::merge_records(records))
    }

    pub async fn get_breach_page(&self, key: Option<&str>, after: Option<&str>, limit: usize) -> Result<Page<Breach>> {
        Ok(Page::from_sorted(self.list_breaches(key).await?, after, limit, breaches::get_sort_key)?)
    }

    fn resolve_period_ranges(&self, filter: &UsageFilter) -> Result<PeriodRanges> {
        let range = parse_range(filter.from.as_deref(), filter.to.as_deref())?;
        Ok(select_periods(range, filter.by.unwrap_or_default(), self.clock.now(), self.retention)?)
    }

    /// Groups the stored periods in `ranges` into report periods, oldest first.
    async fn list_report_periods(&self, filter: &UsageFilter, ranges: PeriodRanges) -> Result<Vec<ReportPeriod>> {
        let name_format = match filter.by.unwrap_or_default() {
            ReportGranularity::Hour => "%Y-%m-%dT%H:00:00Z",
            ReportGranularity::Day => "%Y-%m-%d",
            ReportGranularity::Month => "%Y-%m",
        };
        let mut periods: Vec<ReportPeriod> = Vec::new();
        for (granularity, indexes) in ranges.into_iter().filter(|(_, indexes)| !indexes.is_empty()) {
            for index in self.store.list_usage_periods(granularity, indexes).await? {
                let start = UnixMicros::EPOCH + index * granularity.get_duration();
                let name = start.to_timestamp().strftime(name_format).to_string();
                match periods.last_mut().filter(|last| *last.name == name) {
                    Some(last) => last.stored_periods.push((granularity, index)),
                    None => {
                        periods.push(ReportPeriod { name: name.into(), stored_periods: vec![(granularity, index)] })
                    }
                }
            }
        }
        Ok(periods)
    }

    /// Returns the first `limit` lines of `period` that sort after the key id and account in `after`.
    ///
    /// Reading `limit` rows per stored period is enough: each of these lines is among the first `limit` rows of every
    /// stored period that contains it.
    async fn read_lines(
        &self,
        filter: &UsageFilter,
        period: ReportPeriod,
        after: (&str, &str),
        limit: usize,
    ) -> Result<Vec<UsageLine>> {
        let (key, account) = (filter.key.as_deref(), filter.account.as_deref());
        let mut reads = stream::iter(period.stored_periods)
            .map(|(granularity, period)| {
                self.store.list_usage_rows(UsageQuery { granularity, period, key, account, after, limit })
            })
            .buffered(READ_CONCURRENCY);
        let mut sums = Vec::new();
        while let Some(rows) = reads.try_next().await? {
            add_rows(&mut sums, rows);
            sums.truncate(limit);
        }
        let build_line =
            |UsageRow { key, account, counts }| UsageLine { key, account, period: period.name.clone(), counts };
        Ok(sums.into_iter().map(build_line).collect())
    }
}

/// Adds `rows` to `sums` by key and account. Both are sorted, so the stable sort merges them in one pass.
fn add_rows(sums: &mut Vec<UsageRow>, rows: Vec<UsageRow>) {
    sums.extend(rows);
    sums.sort_by(|a, b| (&a.key, &a.account).cmp(&(&b.key, &b.account)));
    sums.dedup_by(|row, sum| {
        let is_same = row.key == sum.key && row.account == sum.account;
        if is_same {
            sum.counts += row.counts;
        }
        is_same
    });
}
