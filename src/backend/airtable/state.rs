//! One table's state on this instance: its snapshot, the running refresh, and the last failure.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};

use super::snapshot::TableSnapshot;
use crate::backend::cache::Generation;
use crate::config::CachePolicy;
use crate::error::{ProxyError, Rejection};
use crate::ratelimit::{MINUTE, Micros, SECOND, UnixMicros};
use crate::upstream::profile::airtable::ATTACHMENT_TTL;

#[derive(Default)]
pub(super) struct TableState {
    pub cached: Option<CachedSnapshot>,
    pub refresh: Option<RefreshTask>,
    /// The error of the last refresh, and the earliest time of the next one.
    failure: Option<(ProxyError, UnixMicros)>,
    failure_count: u32,
    /// True if the last refresh was deferred because the monthly budget could not cover it.
    is_deferred: bool,
}

#[derive(Clone)]
pub(super) struct CachedSnapshot {
    pub table: Arc<TableSnapshot>,
    pub generation: Generation,
    pub finished_at: UnixMicros,
    /// The refresh interval that the monthly budget requires, or 0 without such a budget.
    pub min_refresh_interval: Micros,
}

#[derive(Clone)]
pub(super) struct RefreshTask {
    /// The base's write count when the refresh started.
    pub generation: Generation,
    pub started_at: UnixMicros,
    pub result_future: Shared<BoxFuture<'static, Result<CachedSnapshot, ProxyError>>>,
}

impl CachedSnapshot {
    pub fn get_fresh_until(&self, policy: CachePolicy) -> UnixMicros {
        let ttl = if self.table.has_attachments { policy.ttl.min(ATTACHMENT_TTL / 2) } else { policy.ttl };
        self.finished_at + ttl.max(self.min_refresh_interval)
    }

    pub fn has_expired_attachments(&self, now: UnixMicros) -> bool {
        self.table.has_attachments && now >= self.table.started_at + ATTACHMENT_TTL
    }
}

impl TableState {
    /// Returns a refresh that finishes after `seen_finished_at`, or `None` if a new one is needed and may start.
    pub fn find_refresh_after(
        &self,
        seen_finished_at: Option<UnixMicros>,
        now: UnixMicros,
    ) -> Result<Option<RefreshTask>, ProxyError> {
        if let Some(cached) = self.cached.clone().filter(|cached| Some(cached.finished_at) != seen_finished_at) {
            let (generation, started_at) = (cached.generation, cached.table.started_at);
            return Ok(Some(RefreshTask {
                generation,
                started_at,
                result_future: std::future::ready(Ok(cached)).boxed().shared(),
            }));
        }
        match self.failure.as_ref().filter(|(_, retry_at)| now < *retry_at) {
            Some((ProxyError::Rejected(Rejection::BudgetExhausted { wait }), retry_at)) => {
                Err(ProxyError::Rejected(Rejection::BudgetExhausted { wait: (*retry_at - now).max(*wait) }))
            }
            Some((error, _)) => Err(error.clone()),
            None => Ok(self.refresh.clone()),
        }
    }

    /// After a failure, delays the next refresh with exponential backoff, and by at least `min_delay`.
    pub fn finish_refresh(&mut self, result: &Result<CachedSnapshot, ProxyError>, now: UnixMicros, min_delay: Micros) {
        (self.refresh, self.is_deferred) = (None, false);
        match result {
            Ok(cached) => *self = Self { cached: Some(cached.clone()), ..Self::default() },
            Err(error) => {
                let delay = (SECOND / 2 * (1 << self.failure_count.min(10))).min(MINUTE).max(min_delay);
                (self.failure, self.failure_count) = (Some((error.clone(), now + delay)), self.failure_count + 1);
            }
        }
    }

    /// Cancels a refresh that exceeds the monthly budget. The budget is rechecked after 5 s, since a reload may raise it.
    pub fn defer_refresh(&mut self, month_end: UnixMicros, now: UnixMicros) -> ProxyError {
        let error = ProxyError::Rejected(Rejection::BudgetExhausted { wait: month_end - now });
        (self.refresh, self.is_deferred, self.failure) = (None, true, Some((error.clone(), now + 5 * SECOND)));
        error
    }

    /// Returns the snapshot, regardless of its age, if only the monthly budget prevents its refresh.
    pub fn get_snapshot_if_deferred(&self) -> Option<CachedSnapshot> {
        self.cached.clone().filter(|_| self.is_deferred)
    }
}
