//! [`Config`], and the sections that apply to the whole process.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use ahash::AHashMap;
use http::HeaderName;
use ipnet::IpNet;

use super::{Alert, Plan, Route, Upstream};
use crate::config::{KeyRecord, Secret};
use crate::http::router::Router;
use crate::ratelimit::{Limit, Micros};

#[derive(Debug)]
pub struct Config {
    pub server: Server,
    pub metrics_listen: SocketAddr,
    pub admin: Option<Admin>,
    pub log: Log,
    pub auth: Auth,
    pub cors: Option<Cors>,
    pub store: StoreConfig,
    /// `server.data_dir`: the embedded store, or with Redis the snapshot and the spool.
    pub data_directory: PathBuf,
    pub upstreams: Vec<Arc<Upstream>>,
    pub plans: AHashMap<Arc<str>, Plan>,
    pub keys: Vec<KeyRecord>,
    pub routes: Vec<Arc<Route>>,
    pub route_table: Router,
    /// The route that shadow mode uses for a request that matches no route.
    pub shadow_route: Option<Arc<Route>>,
    pub bans: Option<BanPolicy>,
    pub alerts: Vec<Arc<Alert>>,
    pub retention: Retention,
    pub caps: Caps,
}

impl Config {
    pub fn find_upstream(&self, name: &str) -> Option<&Arc<Upstream>> {
        self.upstreams.iter().find(|upstream| &*upstream.name == name)
    }

    pub fn list_plans(&self) -> Vec<&Plan> {
        let mut plans: Vec<_> = self.plans.values().collect();
        plans.sort_by_key(|plan| plan.index);
        plans
    }
}

#[derive(Debug)]
pub struct Server {
    pub listen: SocketAddr,
    pub threads: usize,
    pub trusted_proxies: Vec<IpNet>,
    pub tls: Option<Arc<rustls::ServerConfig>>,
    pub drain_delay: Micros,
    pub shadow: bool,
}

#[derive(Debug)]
pub struct Admin {
    pub listen: SocketAddr,
    pub token: Secret,
}

#[derive(Clone, Copy, Debug)]
pub struct Log {
    pub access: bool,
    /// `None` selects text on a terminal, and JSON otherwise.
    pub json: Option<bool>,
}

#[derive(Debug)]
pub struct Auth {
    pub header: HeaderName,
    pub forward: bool,
}

#[derive(Debug)]
pub struct Cors {
    /// In the form of the `Origin` header. `*` matches every origin.
    pub origins: Vec<String>,
    pub credentials: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum StoreConfig {
    Embedded,
    Redis(Box<Redis>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Redis {
    pub topology: Topology,
    /// In PEM format.
    pub ca_certificates: Option<Vec<u8>>,
    pub prefix: String,
    pub timeout: Micros,
    pub on_failure: OnFailure,
    pub allow_volatile_jobs: bool,
}

/// The URLs are secrets, because they may contain a password.
#[derive(Clone, Debug, PartialEq)]
pub enum Topology {
    Single(Secret),
    Cluster(Vec<Secret>),
    Sentinel { urls: Vec<Secret>, name: String, username: Option<String>, password: Option<Secret> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnFailure {
    Local,
    Allow,
    Deny,
}

#[derive(Debug)]
pub struct BanPolicy {
    pub after: Limit,
    /// `None` for a permanent ban.
    pub duration: Option<Micros>,
}

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub hourly: Micros,
    pub daily: Micros,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caps {
    pub header_size: usize,
    pub header_time: Micros,
    pub idle_time: Micros,
    pub stall_time: Micros,
    pub connect_time: Micros,
    pub held_body: usize,
    pub held_bodies: usize,
    pub waiters_per_caller: usize,
    pub waiters: usize,
    pub cache_size: u64,
    pub table_size: usize,
    pub addresses: usize,
}
