//! The addresses and credentials of a Redis deployment: a single server, a master found through Sentinel, or a Cluster.

use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, TlsCertificates};

use super::slot_map::{Node, SlotMap};
use crate::config::{self, Secret, Topology};
use crate::store::slots::compute_slot;
use crate::store::{Result, SlotSet, StoreError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, PartialEq, Eq)]
pub(super) enum TopologyKind {
    Single,
    Cluster,
    /// Holds the master's name.
    Sentinel(String),
}

pub(super) struct RedisTopology {
    pub kind: TopologyKind,
    pub slot_map: ArcSwap<SlotMap>,
    options: ArcSwap<ConnectionOptions>,
    /// A connection is reused only while its node has the generation in which it was opened.
    generations: Mutex<AHashMap<Node, u64>>,
}

struct ConnectionOptions {
    seeds: Vec<ConnectionInfo>,
    /// The credentials and TLS settings for a [`Node::Discovered`], whose address replaces the one here.
    discovered_template: ConnectionInfo,
    ca_certificates: Option<Vec<u8>>,
}

impl From<redis::RedisError> for StoreError {
    fn from(error: redis::RedisError) -> Self {
        Self::Unavailable(format!("Redis: {error}"))
    }
}

impl RedisTopology {
    pub fn new(settings: &config::Redis) -> Result<Self> {
        let (kind, options) = parse_settings(settings)?;
        let slot_map =
            if kind == TopologyKind::Single { SlotMap::from_single_master(Node::Seed(0)) } else { SlotMap::default() };
        Ok(Self {
            kind,
            slot_map: ArcSwap::from_pointee(slot_map),
            options: ArcSwap::from_pointee(options),
            generations: Mutex::default(),
        })
    }

    /// Uses the passwords and CA certificates in `settings` for new connections. Returns false, and changes nothing, if
    /// `settings` refers to a different Redis.
    pub fn update_credentials(&self, settings: &config::Redis) -> bool {
        let Ok((kind, new_options)) = parse_settings(settings) else { return false };
        let is_same = kind == self.kind && new_options.get_location() == self.options.load().get_location();
        if is_same {
            self.options.store(Arc::new(new_options));
        }
        is_same
    }

    pub fn is_cluster(&self) -> bool {
        self.kind == TopologyKind::Cluster
    }

    pub fn list_seeds(&self) -> impl Iterator<Item = Node> + use<> {
        (0..self.options.load().seeds.len()).map(Node::Seed)
    }

    pub fn get_master(&self, key: &str) -> Result<Node> {
        let slot = if self.is_cluster() { compute_slot(key) } else { 0 };
        let master = self.slot_map.load().get_master(slot).cloned();
        master.ok_or_else(|| StoreError::Unavailable("the Redis master has not been discovered yet".into()))
    }

    /// Returns the node at an address that `source_node` reported. An empty or `?` host means the host of
    /// `source_node`.
    pub fn resolve_node(&self, source_node: &Node, host: &str, port: u16) -> Node {
        match (host, self.get_connection_info(source_node).addr()) {
            ("" | "?", ConnectionAddr::Tcp(host, _) | ConnectionAddr::TcpTls { host, .. }) => {
                Node::Discovered(host.as_str().into(), port)
            }
            _ => Node::Discovered(host.into(), port),
        }
    }

    pub fn get_generation(&self, node: &Node) -> u64 {
        self.generations.lock().get(node).copied().unwrap_or(0)
    }

    /// Makes every thread reconnect to `node`, unless another failure in `generation` already has.
    pub fn invalidate_connections(&self, node: &Node, generation: u64) {
        let mut generations = self.generations.lock();
        let current_generation = generations.entry(node.clone()).or_default();
        *current_generation = (*current_generation).max(generation + 1);
    }

    /// Returns every slot of the master that serves `slot`.
    pub fn get_master_slots(&self, slot: u16) -> SlotSet {
        let slot_map = self.slot_map.load();
        slot_map.get_master(slot).map_or_else(SlotSet::all, |master| slot_map.get_slots(master))
    }

    /// Returns the configured addresses and the database number, without credentials.
    pub fn describe(&self) -> String {
        let (addresses, database) = self.options.load().get_location();
        let mut addresses: Vec<_> = addresses.iter().map(ToString::to_string).collect();
        addresses.sort_unstable();
        let master_name =
            if let TopologyKind::Sentinel(name) = &self.kind { format!(", master {name}") } else { String::new() };
        format!("{}{master_name}, database {database}", addresses.join(" "))
    }

    pub async fn connect(&self, node: &Node) -> Result<MultiplexedConnection> {
        let connect = async {
            let (info, ca_certificates) = (self.get_connection_info(node), self.options.load().ca_certificates.clone());
            let client = if ca_certificates.is_some() && matches!(info.addr(), ConnectionAddr::TcpTls { .. }) {
                Client::build_with_tls(info, TlsCertificates { client_tls: None, root_cert: ca_certificates })?
            } else {
                Client::open(info)?
            };
            let config =
                AsyncConnectionConfig::new().set_connection_timeout(Some(CONNECT_TIMEOUT)).set_response_timeout(None);
            client.get_multiplexed_async_connection_with_config(&config).await
        };
        connect.await.map_err(|error| self.build_error(node, &error))
    }

    pub fn build_error(&self, node: &Node, cause: &dyn std::fmt::Display) -> StoreError {
        StoreError::Unavailable(format!("Redis at {}: {cause}", self.get_connection_info(node).addr()))
    }

    fn get_connection_info(&self, node: &Node) -> ConnectionInfo {
        let options = self.options.load();
        let (host, port) = match node {
            Node::Seed(index) => return options.seeds[*index].clone(),
            Node::Discovered(host, port) => (host.to_string(), *port),
        };
        options.discovered_template.clone().set_addr(match options.discovered_template.addr().clone() {
            ConnectionAddr::TcpTls { insecure, tls_params, .. } => {
                ConnectionAddr::TcpTls { host, port, insecure, tls_params }
            }
            _ => ConnectionAddr::Tcp(host, port),
        })
    }
}

impl ConnectionOptions {
    /// Returns the seed addresses and the database number, which together identify the deployment.
    fn get_location(&self) -> (Vec<ConnectionAddr>, i64) {
        (self.seeds.iter().map(|seed| seed.addr().clone()).collect(), self.discovered_template.redis_settings().db())
    }
}

fn parse_settings(settings: &config::Redis) -> Result<(TopologyKind, ConnectionOptions)> {
    let (kind, urls) = match &settings.topology {
        Topology::Single(url) => (TopologyKind::Single, std::slice::from_ref(url)),
        Topology::Cluster(urls) => (TopologyKind::Cluster, &urls[..]),
        Topology::Sentinel { urls, name, .. } => (TopologyKind::Sentinel(name.clone()), &urls[..]),
    };
    let parse_url = |url: &Secret| {
        let info = url.expose().into_connection_info()?;
        // Setting the library name needs `CLIENT SETINFO`, which a restricted user may not be allowed to run.
        let redis_settings = info.redis_settings().clone().set_skip_set_lib_name();
        Ok(info.set_redis_settings(redis_settings).set_tcp_settings(TcpSettings::default().set_nodelay(true)))
    };
    let mut seeds = urls.iter().map(parse_url).collect::<Result<Vec<_>>>()?;
    let mut redis_settings = seeds[0].redis_settings().clone();
    if let Topology::Sentinel { username, password, .. } = &settings.topology {
        if let Some(username) = username {
            redis_settings = redis_settings.set_username(username);
        }
        if let Some(password) = password {
            redis_settings = redis_settings.set_password(password.expose());
        }
        // A database number in the URL is the master's. A Sentinel has none.
        for seed in &mut seeds {
            *seed = seed.clone().set_redis_settings(seed.redis_settings().clone().set_db(0));
        }
    }
    let discovered_template = seeds[0].clone().set_redis_settings(redis_settings);
    Ok((kind, ConnectionOptions { seeds, discovered_template, ca_certificates: settings.ca_certificates.clone() }))
}
