//! Holds the state of every published table, and responds to reads of them.

use std::sync::Arc;

use ahash::AHashMap;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::query::Query;
use super::reader::{Read, TableReader};
use super::render::{self, Presentation};
use super::state::TableState;
use crate::backend::cache::add_hit_headers;
use crate::config::{Config, Route};
use crate::error::ProxyError;
use crate::http::HeaderBlock;
use crate::ratelimit::Micros;
use crate::store::Store;
use crate::telemetry::requests::CacheResult;
use crate::upstream::{BodySource, Response};

pub struct Tables {
    /// By [`compute_table_id`].
    pub(super) states: Mutex<AHashMap<u64, Arc<Mutex<TableState>>>>,
    store: Arc<Store>,
    shutdown_token: CancellationToken,
}

impl Tables {
    pub fn new(store: Arc<Store>, shutdown_token: CancellationToken) -> Self {
        Self { states: Mutex::default(), store, shutdown_token }
    }

    /// Serves `query` from the table's snapshot. `downstream` is used only to detect a client disconnect.
    pub async fn read(
        &self,
        read: Read<'_>,
        query: &Query,
        presentation: Presentation,
        downstream: &mut impl BodySource,
    ) -> Result<(Response, CacheResult), ProxyError> {
        let state = self.states.lock().entry(compute_table_id(read.route)).or_default().clone();
        let reader = TableReader { read: &read, store: &self.store, shutdown_token: &self.shutdown_token };
        let (cached, is_miss) = reader.get_snapshot(&state, downstream).await?;
        let (now, mut headers) = (self.store.clock.now(), HeaderBlock::with_capacity(512));
        let result = if is_miss {
            headers.add("Cache-Status", "tollgate; fwd=miss; stored");
            CacheResult::Miss
        } else {
            let fresh_for = cached.get_fresh_until(read.policy) - now;
            add_hit_headers(
                &mut headers,
                now - cached.finished_at,
                if reader.is_valid(&cached, now) { fresh_for } else { fresh_for.min(Micros::ZERO) },
            )
        };
        let table = if cached.has_expired_attachments(now) {
            render::remove_attachment_urls(cached.table).await
        } else {
            cached.table
        };
        Ok((render::build_response(table, query, presentation, headers).await, result))
    }

    /// Removes the snapshots that no route of `config` publishes.
    pub fn retain(&self, config: &Config) {
        self.states
            .lock()
            .retain(|id, _| config.routes.iter().any(|route| route.table.is_some() && compute_table_id(route) == *id));
    }
}

fn compute_table_id(route: &Route) -> u64 {
    ahash::RandomState::with_seeds(1, 2, 3, 4).hash_one((route.upstream.fingerprint, &route.table))
}
