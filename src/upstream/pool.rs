//! One thread's pools of idle upstream connections, each with a cache of its upstream's DNS addresses.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Duration;

use ahash::AHashMap;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::StatusCode;
use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::time::{Instant, timeout};

use super::connection_auth::{Reuse, has_connection_credentials};
use super::connector::{connect_tcp, connect_tls, connect_unix};
use super::{AttemptError, UpstreamRequest};
use crate::config::{Origin, Upstream};
use crate::error::{ProxyError, UpstreamError};
use crate::http::h1::{BufferedConnection, Timer, Transport};
use crate::ratelimit::Micros;
use crate::telemetry::log::Throttle;
use crate::telemetry::metrics;

/// Shorter than the 60 s after which many servers close an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(50);
/// How long a connection is reserved between two steps of an authentication handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// The maximum number of connections that one pool reserves for handshakes. The oldest is closed first.
const MAX_HANDSHAKE_COUNT: usize = 256;
/// How long a host's addresses are used before it is resolved again.
const ADDRESS_TTL: Duration = Duration::from_secs(5);
/// How long a new connection waits for a DNS lookup if expired addresses are cached.
const LOOKUP_TIMEOUT: Duration = Duration::from_millis(250);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub(super) type Lookup = fn(Arc<str>, u16) -> BoxFuture<'static, io::Result<Vec<SocketAddr>>>;

pub(super) fn system_lookup(host: Arc<str>, port: u16) -> BoxFuture<'static, io::Result<Vec<SocketAddr>>> {
    async move { Ok(tokio::net::lookup_host((&*host, port)).await?.collect()) }.boxed()
}

/// A pool belongs to one config's upstream, so a reload cannot leave a connection to an old address in use.
pub(super) struct Pools {
    /// Keyed by the memory address of the `Upstream`.
    by_upstream: Mutex<AHashMap<usize, Arc<Pool>>>,
    lookup: Lookup,
}

pub(super) struct Pool {
    /// Also prevents the reuse of the memory address that is this pool's key in `by_upstream`.
    upstream: Weak<Upstream>,
    name: Arc<str>,
    origin: Origin,
    lookup: Lookup,
    state: Mutex<PoolState>,
    /// When the host was last resolved. Locked during a lookup, so that concurrent connections share one.
    resolved_at: tokio::sync::Mutex<Option<Instant>>,
    log_throttle: Throttle,
}

#[derive(Default)]
struct PoolState {
    idle: Vec<IdleConnection>,
    /// Connections in an authentication handshake, oldest first, each with its downstream connection's id.
    handshakes: VecDeque<(u64, IdleConnection)>,
    addresses: Vec<SocketAddr>,
    /// Cached `UPSTREAM_REQUESTS` counters, which saves a label lookup per response.
    response_counters: Vec<(StatusCode, IntCounter)>,
}

struct IdleConnection {
    stream: BufferedConnection,
    timer: Timer,
    address: Option<SocketAddr>,
    /// The number of sweeps since the connection became idle.
    sweep_count: u32,
}

pub(super) struct Connection {
    pub stream: BufferedConnection,
    pub timer: Timer,
    pub pool: Arc<Pool>,
    /// Whether the connection was idle in the pool, in which case the upstream may be closing it.
    pub is_reused: bool,
    pub reuse: Reuse,
    address: Option<SocketAddr>,
}

impl Pools {
    pub fn start(lookup: Lookup) -> Arc<Self> {
        let pools = Arc::new(Self { by_upstream: Mutex::default(), lookup });
        tokio::spawn(run_sweep_loop(Arc::downgrade(&pools)));
        pools
    }

    /// Returns the connection of the handshake that `request` continues, or else an idle or new one.
    pub async fn connect(&self, request: &UpstreamRequest, connect_timeout: Micros) -> Result<Connection, ProxyError> {
        let pool = self.get_pool(&request.upstream);
        loop {
            let Some((IdleConnection { stream, timer, address, .. }, reuse)) = pool.state.lock().take_idle(request)
            else {
                break;
            };
            if stream.is_reusable() {
                return Ok(Connection { stream, timer, pool, is_reused: true, reuse, address });
            }
        }
        match Box::pin(pool.open_connection(connect_timeout.to_std())).await {
            Ok((stream, address)) => Ok(Connection {
                stream: BufferedConnection::new(stream),
                timer: Timer::default(),
                pool,
                is_reused: false,
                reuse: Reuse::AnyClient,
                address,
            }),
            Err(error) => {
                if error.kind() == io::ErrorKind::TimedOut {
                    metrics::record_cap_hit("connect_time");
                }
                pool.get_request_counter("unreachable").inc();
                if pool.log_throttle.try_acquire() {
                    tracing::warn!(upstream = &*pool.name, %error, "cannot connect to the upstream");
                }
                Err(ProxyError::Upstream(UpstreamError::Unreachable))
            }
        }
    }

    fn get_pool(&self, upstream: &Arc<Upstream>) -> Arc<Pool> {
        let build_pool = || Pool {
            upstream: Arc::downgrade(upstream),
            name: upstream.name.clone(),
            origin: upstream.origin.clone(),
            lookup: self.lookup,
            state: Mutex::default(),
            resolved_at: tokio::sync::Mutex::default(),
            log_throttle: Throttle::new(),
        };
        self.by_upstream.lock().entry(Arc::as_ptr(upstream).addr()).or_insert_with(|| Arc::new(build_pool())).clone()
    }
}

/// Opens and closes one connection to `upstream`, to report why connecting fails.
pub async fn probe_connection(upstream: &Arc<Upstream>, connect_timeout: Micros) -> io::Result<()> {
    Pools::start(system_lookup).get_pool(upstream).open_connection(connect_timeout.to_std()).await.map(drop)
}

/// Closes expired and disconnected idle connections, refreshes DNS addresses, and removes pools of dropped upstreams.
async fn run_sweep_loop(pools: Weak<Pools>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(pools) = pools.upgrade() else { return };
        pools.by_upstream.lock().retain(|_, pool| {
            let PoolState { idle, handshakes, .. } = &mut *pool.state.lock();
            handshakes.retain_mut(|(_, idle)| {
                idle.sweep_count += 1;
                SWEEP_INTERVAL * idle.sweep_count < HANDSHAKE_TIMEOUT && idle.stream.is_reusable()
            });
            let was_used = !idle.is_empty() || Arc::strong_count(pool) > 1;
            idle.retain_mut(|idle| {
                idle.sweep_count += 1;
                SWEEP_INTERVAL * idle.sweep_count < IDLE_TIMEOUT && idle.stream.is_reusable()
            });
            if was_used && pool.needs_resolving() {
                let pool = pool.clone();
                tokio::spawn(async move { pool.resolve_host().await });
            }
            pool.upstream.strong_count() > 0
        });
    }
}

impl PoolState {
    fn take_idle(&mut self, request: &UpstreamRequest) -> Option<(IdleConnection, Reuse)> {
        if let Some(index) = self.handshakes.iter().position(|(id, _)| Some(*id) == request.downstream_connection_id)
            && has_connection_credentials(&request.headers)
        {
            return self.handshakes.remove(index).map(|(id, idle)| (idle, Reuse::Handshake(id)));
        }
        self.idle.pop().map(|idle| (idle, Reuse::AnyClient))
    }

    fn add_idle(&mut self, idle: IdleConnection, reuse: Reuse) {
        match reuse {
            Reuse::AnyClient => self.idle.push(idle),
            Reuse::Handshake(id) => {
                self.handshakes.retain(|(other_id, _)| *other_id != id);
                if self.handshakes.len() == MAX_HANDSHAKE_COUNT {
                    self.handshakes.pop_front();
                }
                self.handshakes.push_back((id, idle));
            }
            Reuse::Never => {}
        }
    }
}

impl Pool {
    pub fn record_response(&self, status: StatusCode) {
        let response_counters = &mut self.state.lock().response_counters;
        let index = response_counters.iter().position(|entry| entry.0 == status).unwrap_or_else(|| {
            response_counters.push((status, self.get_request_counter(status.as_str())));
            response_counters.len() - 1
        });
        response_counters[index].1.inc();
    }

    pub fn record_error(&self, attempt_error: &AttemptError) {
        let label = match attempt_error.error {
            ProxyError::Upstream(UpstreamError::Timeout) => "timeout",
            ProxyError::Upstream(UpstreamError::InvalidResponse(_)) => "broken",
            _ => "abandoned",
        };
        self.get_request_counter(label).inc();
        // The retry must use a new connection. A request that makes the upstream disconnect would otherwise try them all.
        if attempt_error.stale_connection {
            self.state.lock().idle.clear();
        }
    }

    fn get_request_counter(&self, status: &str) -> IntCounter {
        metrics::UPSTREAM_REQUESTS.with_label_values(&[&self.name, status])
    }

    async fn open_connection(
        self: &Arc<Self>,
        connect_timeout: Duration,
    ) -> io::Result<(Transport, Option<SocketAddr>)> {
        let connect = async {
            match &self.origin {
                Origin::NotLoaded => Err(io::Error::other("the upstream's url was not loaded")),
                Origin::Unix(path) => Ok((connect_unix(path).await?, None)),
                Origin::Tcp { host, tls, .. } => {
                    let (socket, address) = connect_tcp(&self.get_addresses().await?, connect_timeout).await?;
                    let transport = match tls {
                        None => Transport::Left(socket),
                        Some(config) => connect_tls(config, host, socket).await?,
                    };
                    Ok((transport, Some(address)))
                }
            }
        };
        timeout(connect_timeout, connect).await?
    }

    /// A slow DNS server blocks only the first connection. Later ones use the cached addresses after `LOOKUP_TIMEOUT`.
    async fn get_addresses(self: &Arc<Self>) -> io::Result<Vec<SocketAddr>> {
        if self.state.lock().addresses.is_empty() {
            return self.resolve_host().await;
        }
        if self.needs_resolving() {
            let pool = self.clone();
            let _ = timeout(LOOKUP_TIMEOUT, tokio::spawn(async move { pool.resolve_host().await })).await;
        }
        Ok(self.state.lock().addresses.clone())
    }

    /// Returns true if the addresses are older than `ADDRESS_TTL` and no lookup is in progress.
    fn needs_resolving(&self) -> bool {
        self.resolved_at.try_lock().is_ok_and(|guard| guard.is_some_and(|time| time.elapsed() >= ADDRESS_TTL))
    }

    /// Resolves the host and closes idle connections to other addresses. A failed lookup retains the cached addresses.
    async fn resolve_host(&self) -> io::Result<Vec<SocketAddr>> {
        let Origin::Tcp { host, port, .. } = &self.origin else { return Ok(Vec::new()) };
        if let Ok(ip) = host.parse::<IpAddr>() {
            return Ok(vec![(ip, *port).into()]);
        }
        let mut resolved_at = self.resolved_at.lock().await;
        if resolved_at.is_none_or(|time| time.elapsed() >= ADDRESS_TTL) {
            let result = (self.lookup)(host.clone(), *port).await;
            let PoolState { idle, addresses, .. } = &mut *self.state.lock();
            match result {
                Ok(resolved) => *addresses = resolved,
                Err(error) if addresses.is_empty() => return Err(error),
                Err(_) => {}
            }
            idle.retain(|idle| idle.address.is_some_and(|address| addresses.contains(&address)));
            *resolved_at = Some(Instant::now());
        }
        Ok(self.state.lock().addresses.clone())
    }
}

impl Connection {
    pub fn return_to_pool(self) {
        let Self { stream, timer, pool, reuse, address, .. } = self;
        let mut state = pool.state.lock();
        if state.addresses.is_empty() || address.is_some_and(|address| state.addresses.contains(&address)) {
            stream.shrink_buffers();
            state.add_idle(IdleConnection { stream, timer, address, sweep_count: 0 }, reuse);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU16, Ordering};

    use tokio::net::TcpListener;

    use super::*;
    use crate::config::{LoadMode, Loader, Overrides};
    use crate::ratelimit::MINUTE;

    fn build_upstream() -> Arc<Upstream> {
        let loader = Loader { path: "proxy.toml".into(), overrides: Overrides::default() };
        let config =
            loader.parse("[upstreams.a]\nurl = \"http://api.test\"", LoadMode::Server, &|_| None, &mut Vec::new());
        config.unwrap().upstreams.remove(0)
    }

    fn build_request(upstream: &Arc<Upstream>) -> UpstreamRequest {
        UpstreamRequest::new(upstream, http::Method::GET, "/".into(), Default::default())
    }

    #[tokio::test]
    async fn cached_address_is_used_while_dns_does_not_respond() {
        static PORT: AtomicU16 = AtomicU16::new(0);
        let lookup: Lookup = |_, _| match PORT.swap(0, Ordering::SeqCst) {
            0 => std::future::pending().boxed(),
            port => async move { Ok(vec![([127, 0, 0, 1], port).into()]) }.boxed(),
        };
        let (upstream, pools) = (build_upstream(), Pools::start(lookup));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        PORT.store(listener.local_addr().unwrap().port(), Ordering::SeqCst);
        for _ in 0..3 {
            assert!(pools.connect(&build_request(&upstream), MINUTE / 6).await.is_ok());
            tokio::time::pause();
            tokio::time::sleep(2 * ADDRESS_TTL).await;
            tokio::time::resume();
        }
    }

    #[tokio::test]
    async fn dns_change_closes_pooled_connection() {
        static PORT: AtomicU16 = AtomicU16::new(0);
        let lookup: Lookup = |_, _| async { Ok(vec![([127, 0, 0, 1], PORT.load(Ordering::SeqCst)).into()]) }.boxed();
        let (upstream, pools) = (build_upstream(), Pools::start(lookup));
        let mut listeners = Vec::new();
        for _ in 0..2 {
            listeners.push(TcpListener::bind("127.0.0.1:0").await.unwrap());
            let address = listeners.last().unwrap().local_addr().unwrap();
            PORT.store(address.port(), Ordering::SeqCst);
            tokio::time::pause();
            tokio::time::sleep(2 * ADDRESS_TTL).await;
            tokio::time::resume();
            let connection = pools.connect(&build_request(&upstream), MINUTE).await.unwrap();
            assert_eq!((connection.address, connection.is_reused), (Some(address), false));
            connection.return_to_pool();
        }
    }
}
