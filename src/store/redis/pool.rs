//! Each client's connections to the Redis nodes. They are opened on demand, and replaced when stale or invalidated.

use std::sync::{Arc, Weak};
use std::time::Duration;

use ahash::AHashMap;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, join_all};
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use tokio::runtime::Handle;
use tokio::time::{Instant, timeout};

use super::slot_map::Node;
use super::topology::RedisTopology;
use crate::store::{Result, StoreError};

/// A connection that was idle for this long is replaced, since the server or a load balancer may have closed it.
const MAX_IDLE_DURATION: Duration = Duration::from_secs(20);

type ConnectionFuture = Shared<BoxFuture<'static, Result<MultiplexedConnection>>>;

/// The pools of all clients of one store.
#[derive(Default)]
pub(super) struct PoolRegistry(Mutex<Vec<Weak<ConnectionPool>>>);

/// One client's connections, at most one for each node.
pub(super) struct ConnectionPool {
    pub topology: Arc<RedisTopology>,
    /// The runtime that performs the connections' I/O.
    runtime: Handle,
    connections: Mutex<AHashMap<Node, Connection>>,
}

struct Connection {
    generation: u64,
    future: ConnectionFuture,
    last_used_at: Instant,
}

impl PoolRegistry {
    /// Creates and registers a pool whose connections run on the current runtime.
    pub fn create_pool(&self, topology: Arc<RedisTopology>) -> Arc<ConnectionPool> {
        let pool = Arc::new(ConnectionPool { topology, runtime: Handle::current(), connections: Mutex::default() });
        let mut pools = self.0.lock();
        pools.retain(|pool| pool.strong_count() > 0);
        pools.push(Arc::downgrade(&pool));
        pool
    }

    /// Connects every pool to `master`, so that no request has to wait for a handshake.
    pub async fn preconnect(&self, master: &Node, connect_timeout: Duration) {
        let pools: Vec<_> = self.0.lock().iter().filter_map(Weak::upgrade).collect();
        let connections: Vec<_> = pools.into_iter().map(|pool| pool.get_connection(master)).collect();
        let _ = timeout(connect_timeout, join_all(connections)).await;
    }
}

impl ConnectionPool {
    /// Returns the connection to `node`. A new one is opened in a separate task, so that a slow handshake continues
    /// after the command that started it has timed out.
    pub fn get_connection(&self, node: &Node) -> ConnectionFuture {
        let (generation, now, mut connections) =
            (self.topology.get_generation(node), Instant::now(), self.connections.lock());
        let is_usable = |node: &Node, connection: &Connection| {
            connection.generation == self.topology.get_generation(node)
                && now - connection.last_used_at < MAX_IDLE_DURATION
                && !matches!(connection.future.peek(), Some(Err(_)))
        };
        if let Some(connection) = connections.get_mut(node).filter(|connection| is_usable(node, connection)) {
            connection.last_used_at = now;
            return connection.future.clone();
        }
        connections.retain(|node, connection| is_usable(node, connection));
        let (topology, task_node) = (self.topology.clone(), node.clone());
        let task = self.runtime.spawn(async move { topology.connect(&task_node).await });
        let convert_join_error = |error| Err(StoreError::Unavailable(format!("connecting to Redis: {error}")));
        let future = task.map(move |join_result| join_result.unwrap_or_else(convert_join_error)).boxed().shared();
        // Polls the future to completion. Otherwise `peek` would not see a failure, and the next command would receive
        // it.
        self.runtime.spawn(future.clone());
        connections.insert(node.clone(), Connection { generation, future: future.clone(), last_used_at: now });
        future
    }

    pub fn remove_connection(&self, node: &Node) {
        self.connections.lock().remove(node);
    }
}
