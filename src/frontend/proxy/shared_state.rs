//! The state that all worker threads share.

use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio_util::sync::CancellationToken;

use super::cors::KnownOrigins;
use super::request_body::HeldBodies;
use crate::admission::ConfigSnapshot;
use crate::admission::bans::Bans;
use crate::backend::airtable::Tables;
use crate::backend::cache::Cache;
use crate::backend::queue::Queues;
use crate::limiter::SharedLimiterState;
use crate::store::Store;
use crate::upstream::{FairQueues, UpstreamClient};

/// A reload replaces only the snapshots.
pub struct SharedState {
    /// The config for new requests.
    pub snapshot: Arc<ArcSwap<ConfigSnapshot>>,
    /// The config that admitted requests are checked against again. Differs from `snapshot` only during a reload.
    pub(super) latest_snapshot: Arc<ArcSwap<ConfigSnapshot>>,
    pub store: Arc<Store>,
    /// Cancelled when graceful shutdown begins.
    pub shutdown_token: CancellationToken,
    pub limiter_state: Arc<SharedLimiterState>,
    pub bans: Arc<Bans>,
    pub cache: Arc<Cache>,
    pub tables: Tables,
    pub queues: Arc<Queues>,
    fair_queues: Arc<FairQueues>,
    pub(super) held_bodies: HeldBodies,
    pub(super) known_origins: KnownOrigins,
}

impl SharedState {
    pub fn new(snapshot: ConfigSnapshot, store: Arc<Store>, shutdown_token: CancellationToken) -> Arc<Self> {
        let limiter_state = SharedLimiterState::new(store.clone(), &snapshot.config, shutdown_token.clone());
        let (snapshot, fair_queues) = (Arc::new(snapshot), Arc::<FairQueues>::default());
        fair_queues.apply_config(&snapshot.config);
        Arc::new(Self {
            cache: Arc::new(Cache::new(snapshot.config.caps.cache_size, store.clone())),
            tables: Tables::new(store.clone(), shutdown_token.clone()),
            latest_snapshot: Arc::new(ArcSwap::new(snapshot.clone())),
            snapshot: Arc::new(ArcSwap::new(snapshot)),
            queues: Arc::new(Queues::new(store.clone())),
            store,
            shutdown_token,
            limiter_state,
            bans: Arc::default(),

            fair_queues,
            held_bodies: HeldBodies::default(),
            known_origins: KnownOrigins::default(),
        })
    }

    /// Replaces the active config after a reload.
    pub fn apply_snapshot(&self, snapshot: ConfigSnapshot) {
        let snapshot = Arc::new(snapshot);
        self.tables.retain(&snapshot.config);
        // `apply_config` wakes the requests that wait for a budget, and they must see the new routes and plans. But no
        // new request may start under the new config until `fair_queues` has its upstreams.
        self.latest_snapshot.store(snapshot.clone());
        self.fair_queues.apply_config(&snapshot.config);
        self.snapshot.store(snapshot);
        self.limiter_state.readmit_waiters();
    }

    /// Creates an upstream client, with its own limiter, for the current runtime.
    pub fn create_client(&self) -> Arc<UpstreamClient> {
        let (limiter, fair_queues) = (self.limiter_state.create_limiter(), self.fair_queues.clone());
        Arc::new(UpstreamClient::new(limiter, fair_queues, self.store.clone(), self.shutdown_token.clone()))
    }
}
