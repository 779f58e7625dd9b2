//! The admin API's shared state, and the extractors that build a management service from it for each request.

use std::path::PathBuf;
use std::sync::Arc;

use axum::extract::{FromRef, FromRequestParts};
use axum::http::request::Parts;
use futures_util::future::BoxFuture;

use super::problem::Problem;
use crate::config::ConfigError;
use crate::frontend::proxy::SharedState;
use crate::management::{BanService, JobService, KeyService, LoadedBans, UsageService};
use crate::store::Store;
use crate::upstream::UpstreamClient;

/// Why a reload was not applied.
#[derive(Debug, thiserror::Error)]
pub enum ReloadError {
    /// A writer has changed this file and not closed it, or changed it while it was read.
    #[error("{} is still being written; the reload is deferred until it is closed", .0.display())]
    WriteInProgress(PathBuf),
    #[error(transparent)]
    Invalid(#[from] ConfigError),
}

/// The server's config reloader.
pub trait ConfigReloader: Send + Sync {
    /// Returns the changed settings that need a restart.
    fn reload(&self) -> BoxFuture<'_, Result<Vec<&'static str>, ReloadError>>;
    fn get_last_error(&self) -> Option<String>;
}

#[derive(Clone)]
pub struct Admin {
    pub shared: Arc<SharedState>,
    pub store: Arc<Store>,
    pub client: Arc<UpstreamClient>,
    pub instance: Arc<str>,
    pub reloader: Arc<dyn ConfigReloader>,
}

impl Admin {
    pub fn create_job_service(&self) -> JobService {
        JobService::new(self.store.jobs.clone(), self.shared.snapshot.load_full())
    }
}

impl FromRef<Admin> for JobService {
    fn from_ref(admin: &Admin) -> Self {
        admin.create_job_service()
    }
}

impl FromRef<Admin> for UsageService {
    fn from_ref(admin: &Admin) -> Self {
        Self::new(admin.store.records.clone(), admin.store.clock.clone(), admin.shared.snapshot.load().config.retention)
    }
}

/// Responds with 503 until the server has loaded the stored keys and bans.
impl FromRequestParts<Admin> for KeyService {
    type Rejection = Problem;

    async fn from_request_parts(_: &mut Parts, admin: &Admin) -> Result<Self, Problem> {
        let snapshot = admin.shared.snapshot.load_full();
        let bans = LoadedBans::from_replica(&admin.shared.bans, &snapshot.keys)?;
        Ok(Self::new(admin.store.clone(), snapshot, bans, admin.client.limiter.clone(), admin.instance.clone()))
    }
}

/// Responds with 503 until the server has loaded the stored keys and bans.
impl FromRequestParts<Admin> for BanService {
    type Rejection = Problem;

    async fn from_request_parts(_: &mut Parts, admin: &Admin) -> Result<Self, Problem> {
        let snapshot = admin.shared.snapshot.load_full();
        let bans = LoadedBans::from_replica(&admin.shared.bans, &snapshot.keys)?;
        Ok(Self::new(admin.store.clone(), snapshot, bans))
    }
}
