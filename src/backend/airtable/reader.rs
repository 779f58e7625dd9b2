//! Selects the snapshot that a read is served from, and starts or awaits a refresh if necessary.

use std::sync::Arc;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::state::{CachedSnapshot, RefreshTask, TableState};
use super::{pagination, schedule};
use crate::admission::ConfigSnapshot;
use crate::backend::cache::Cache;
use crate::config::{CachePolicy, Route, TableSource};
use crate::error::{ProxyError, Rejection};
use crate::limiter::WaiterLimits;
use crate::ratelimit::{DAY, Micros, SECOND, UnixMicros};
use crate::store::Store;
use crate::upstream::{BodySource, UpstreamClient};

/// The maximum time after the start of a refresh that a read waits for it, if an outdated snapshot is available.
const MAX_REFRESH_WAIT: Micros = Micros::from_secs(15);

/// A read of one table.
pub struct Read<'a> {
    pub snapshot: &'a Arc<ConfigSnapshot>,
    pub route: &'a Arc<Route>,
    pub source: &'a TableSource,
    pub policy: CachePolicy,
    pub client: &'a Arc<UpstreamClient>,
    pub cache: &'a Arc<Cache>,
    pub waiting: WaiterLimits<'a>,
}

pub(super) struct TableReader<'a> {
    pub read: &'a Read<'a>,
    pub store: &'a Arc<Store>,
    pub shutdown_token: &'a CancellationToken,
}

impl TableReader<'_> {
    /// Returns the snapshot to serve, and true if this read waited for it to be fetched.
    pub async fn get_snapshot(
        &self,
        state: &Arc<Mutex<TableState>>,
        downstream: &mut impl BodySource,
    ) -> Result<(CachedSnapshot, bool), ProxyError> {
        let (now, latest) = (self.now(), state.lock().cached.clone());
        let seen_finished_at = latest.as_ref().map(|cached| cached.finished_at);
        let Some(cached) =
            latest.filter(|cached| now < cached.get_fresh_until(self.read.policy) + self.read.policy.stale)
        else {
            return match Box::pin(self.wait_for_refresh(state, seen_finished_at, downstream)).await {
                Ok(refreshed) => Ok((refreshed, true)),
                Err(error) => Ok((state.lock().get_snapshot_if_deferred().ok_or(error)?, false)),
            };
        };
        let is_due = now >= cached.get_fresh_until(self.read.policy);
        if self.is_valid(&cached, now) {
            if is_due {
                let _ = self.start_refresh(state, seen_finished_at);
            }
            return Ok((cached, false));
        }
        // The snapshot is invalid, but is still served if a refresh is slow or exceeds the monthly budget.
        let try_refresh = Box::pin(async {
            let is_refreshing = state
                .lock()
                .refresh
                .as_ref()
                .is_some_and(|refresh| self.read.cache.invalidation_index.is_current(refresh.generation));
            if !is_due && !is_refreshing {
                let budget = self.read.client.read_monthly_budget(&self.read.route.upstream).await;
                let is_latest = state.lock().cached.as_ref().map(|cached| cached.finished_at) == seen_finished_at;
                if is_latest && budget.is_some_and(|budget| !budget.can_afford(cached.table.request_count, now)) {
                    return None;
                }
            }
            // The timeout starts with the refresh, so that an Airtable lockout does not delay each read in full.
            let started_at = state.lock().refresh.as_ref().map_or(now, |refresh| refresh.started_at);
            let timeout = (3 * SECOND + cached.table.request_count as i64 * SECOND / 2).min(MAX_REFRESH_WAIT);
            let wait = tokio::time::timeout(
                (started_at + timeout - now).to_std(),
                self.wait_for_refresh(state, seen_finished_at, downstream),
            );
            wait.await.ok()?.ok()
        });
        Ok(match try_refresh.await {
            Some(refreshed) => (refreshed, true),
            None => (state.lock().cached.clone().unwrap_or(cached), false),
        })
    }

    /// Returns true if no write has invalidated `cached` and its attachment URLs have not expired.
    pub fn is_valid(&self, cached: &CachedSnapshot, now: UnixMicros) -> bool {
        self.read.cache.invalidation_index.is_current(cached.generation) && !cached.has_expired_attachments(now)
    }

    /// Waits for a refresh that started after every write that this client can have observed.
    async fn wait_for_refresh(
        &self,
        state: &Arc<Mutex<TableState>>,
        seen_finished_at: Option<UnixMicros>,
        downstream: &mut impl BodySource,
    ) -> Result<CachedSnapshot, ProxyError> {
        let _waiter_permit = self.read.client.limiter.acquire_waiter_permit(self.read.waiting, "upstream")?;
        let mut wait_for_result = async |refresh: RefreshTask| {
            tokio::select! {
                biased;
                result = refresh.result_future => result,
                error = downstream.wait_for_abort() => Err(error),
                () = self.shutdown_token.cancelled() => Err(ProxyError::Rejected(Rejection::BudgetExhausted { wait: SECOND })),
            }
        };
        let refresh = self.start_refresh(state, seen_finished_at)?;
        let is_current = self.read.cache.invalidation_index.is_current(refresh.generation);
        let cached = wait_for_result(refresh).await?;
        if is_current {
            Ok(cached)
        } else {
            wait_for_result(self.start_refresh(state, Some(cached.finished_at))?).await
        }
    }

    /// Returns a refresh that finishes after `seen_finished_at`: a finished one, the running one, or a new one.
    /// A refresh runs in its own task, so it continues after the client that started it disconnects.
    fn start_refresh(
        &self,
        shared_state: &Arc<Mutex<TableState>>,
        seen_finished_at: Option<UnixMicros>,
    ) -> Result<RefreshTask, ProxyError> {
        let (mut state, started_at) = (shared_state.lock(), self.now());
        if let Some(refresh) = state.find_refresh_after(seen_finished_at, started_at)? {
            return Ok(refresh);
        }
        let generation = self
            .read
            .cache
            .invalidation_index
            .get_generation(&self.read.route.upstream, Some(&self.read.source.base.to_ascii_lowercase()));
        let (snapshot, route, client, source) =
            (self.read.snapshot.clone(), self.read.route.clone(), self.read.client.clone(), self.read.source.clone());
        let (store, shared_state, expected_request_count) =
            (self.store.clone(), shared_state.clone(), state.cached.as_ref().map(|cached| cached.table.request_count));
        let task = tokio::spawn(async move {
            if let (Some(request_count), Some(budget)) =
                (expected_request_count, client.read_monthly_budget(&route.upstream).await)
                && budget.get_available() < request_count
            {
                return Err(shared_state.lock().defer_refresh(budget.end, started_at));
            }
            let (fetch_result, request_count) =
                pagination::fetch_table(&client, &store.clock, &route, &source, &snapshot.config.caps).await;
            let (budget, now) = (client.read_monthly_budget(&route.upstream).await, store.clock.now());
            let table_routes = snapshot
                .config
                .routes
                .iter()
                .filter(|other| other.table.is_some() && other.upstream.name == route.upstream.name);
            let snapshot_count = table_routes.count() as u64 * u64::from(store.health.get_instance_count());
            let min_refresh_interval = budget.map_or(Micros::ZERO, |budget| {
                schedule::compute_min_refresh_interval(budget, request_count * snapshot_count, now)
            });
            let result = fetch_result.map(|table| CachedSnapshot {
                table: Arc::new(table),
                generation,
                finished_at: now,
                min_refresh_interval,
            });
            let is_budget_low =
                request_count > 0 && budget.is_some_and(|budget| !budget.can_afford(request_count, now));
            shared_state.lock().finish_refresh(
                &result,
                now,
                if is_budget_low { min_refresh_interval.min(DAY) } else { Micros::ZERO },
            );
            result
        });
        let result_future =
            task.map(|join_result| join_result.unwrap_or(Err(pagination::TABLE_READ_ERROR))).boxed().shared();
        Ok(state.refresh.insert(RefreshTask { generation, started_at, result_future }).clone())
    }

    fn now(&self) -> UnixMicros {
        self.store.clock.now()
    }
}
