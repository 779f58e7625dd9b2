//! A validated `[[routes]]` table.

use std::sync::Arc;

use super::Upstream;
use crate::http::router::{Methods, Pattern, Template};
use crate::ratelimit::{Limit, Micros};

#[derive(Debug)]
pub struct Route {
    /// The index in [`Config::routes`], or that list's length for [`Config::shadow_route`].
    pub index: usize,
    pub name: Arc<str>,
    /// `name`, made unique. It identifies the route's counters and queue.
    pub id: Arc<str>,
    pub scope: u64,
    pub pattern: Pattern,
    pub is_exact: bool,
    pub methods: Methods,
    pub upstream: Arc<Upstream>,
    pub rewrite: Option<Template>,
    pub auth: AuthMode,
    pub key_query: Option<String>,
    pub cost: u64,
    pub limits: Vec<Limit>,
    pub plans: Option<Vec<Arc<str>>>,
    pub max_wait: Option<Micros>,
    pub max_body: u64,
    pub cache: Option<CachePolicy>,
    pub table: Option<TableSource>,
    pub queue: Option<QueuePolicy>,
}

impl Route {
    pub fn allows_plan(&self, plan: Option<&str>) -> bool {
        self.plans.as_ref().is_none_or(|plans| plans.iter().any(|allowed| Some(&**allowed) == plan))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AuthMode {
    Required,
    Optional,
    None,
}

#[derive(Clone, Copy, Debug)]
pub struct CachePolicy {
    pub ttl: Micros,
    pub stale: Micros,
    pub shared: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TableSource {
    pub base: String,
    pub table: String,
    pub fields: Vec<String>,
    pub view: Option<String>,
    pub filter: Option<String>,
    /// Pairs of a field name and whether its order is descending.
    pub sort: Vec<(String, bool)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueuePolicy {
    pub batch: usize,
    pub wrap: bool,
    pub every: Option<Micros>,
    pub per_run: u64,
    pub concurrency: usize,
    pub redeliver: bool,
    pub max_jobs: u64,
    pub keep: Micros,
}

impl Default for QueuePolicy {
    fn default() -> Self {
        Self {
            batch: 1,
            wrap: false,
            every: None,
            per_run: u64::MAX,
            concurrency: 1,
            redeliver: false,
            max_jobs: 2_000_000,
            keep: crate::ratelimit::DAY,
        }
    }
}
