//! A Redis client that routes commands by key and reconnects automatically. It never repeats a command that may have
//! run.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{Cmd, FromRedisValue, Pipeline, RedisError, RedisResult, ToRedisArgs, Value};

use tokio::time::Instant;

use super::pool::{ConnectionPool, PoolRegistry};
use super::slot_map::Node;
use super::topology::RedisTopology;
use crate::store::{Result, StoreError};

/// Extra time after a timeout. If this process stalled and Redis did not, the reply is already in the socket buffer.
const GRACE_PERIOD: Duration = Duration::from_millis(10);
const RETRY_DELAY: Duration = Duration::from_millis(5);

#[derive(Clone)]
pub(super) struct RedisClient(Arc<ConnectionPool>);

pub(super) struct Script {
    source: &'static str,
    hash: String,
}

impl Script {
    pub fn new(source: &'static str) -> Self {
        Self { source, hash: redis::Script::new(source).get_hash().to_owned() }
    }
}

impl RedisClient {
    /// Creates a client whose connections run on the current runtime.
    pub fn new(topology: Arc<RedisTopology>, pools: &PoolRegistry) -> Self {
        Self(pools.create_pool(topology))
    }

    pub fn get_topology(&self) -> &RedisTopology {
        &self.0.topology
    }

    /// Runs `command` on the master that serves `key`.
    pub async fn call<T: FromRedisValue>(&self, command: &Cmd, key: &str, timeout: Duration) -> Result<T> {
        self.run_with_timeout(command, None, key, timeout).await
    }

    /// Runs `script` on the master that serves `keys[0]`.
    pub async fn eval<T: FromRedisValue>(
        &self,
        script: &Script,
        keys: &[String],
        arguments: impl ToRedisArgs + Sync,
        timeout: Duration,
    ) -> Result<T> {
        let build_eval = || build_script_command("EVAL", script.source, keys, &arguments);
        let command = build_script_command("EVALSHA", &script.hash, keys, &arguments);
        self.run_with_timeout(&command, Some(&build_eval), &keys[0], timeout).await
    }

    /// Like [`Self::eval`], without a timeout and without waiting for a slot migration to end.
    pub async fn eval_once<T: FromRedisValue>(
        &self,
        script: &Script,
        keys: &[String],
        arguments: impl ToRedisArgs + Sync,
    ) -> Result<T> {
        let build_eval = || build_script_command("EVAL", script.source, keys, &arguments);
        let command = build_script_command("EVALSHA", &script.hash, keys, &arguments);
        self.run_with_redirects(
            &command,
            Some(&build_eval),
            self.0.topology.get_master(&keys[0])?,
            &AtomicBool::new(false),
        )
        .await
    }

    /// Sends a topology query to `node`. A failure removes only this client's connection to that node, since it implies
    /// nothing about the other nodes.
    pub async fn query_node<T: FromRedisValue>(
        &self,
        node: &Node,
        pipeline: &Pipeline,
        timeout: Duration,
    ) -> Result<T> {
        let (topology, mut connection) = (&self.0.topology, self.0.get_connection(node).await?);
        let cause = match run_with_grace_period(timeout, pipeline.query_async(&mut connection)).await {
            Some(Ok(reply)) => return Ok(reply),
            Some(Err(error)) => error.to_string(),
            None => "the command timed out".to_owned(),
        };
        self.0.remove_connection(node);
        Err(topology.build_error(node, &cause))
    }

    /// Repeats a multi-key command for up to `timeout` while its slot is migrating.
    async fn run_with_timeout<T: FromRedisValue>(
        &self,
        command: &Cmd,
        build_eval: Option<&(dyn Fn() -> Cmd + Sync)>,
        key: &str,
        timeout: Duration,
    ) -> Result<T> {
        let (topology, started_at) = (&self.0.topology, Instant::now());
        loop {
            let (master, is_sent) = (topology.get_master(key)?, AtomicBool::new(false));
            let generation = topology.get_generation(&master);
            match run_with_grace_period(timeout, self.run_with_redirects(command, build_eval, master.clone(), &is_sent))
                .await
            {
                Some(Err(StoreError::SlotMigrating)) if started_at.elapsed() < timeout => {}
                Some(result) => return result,
                None => {
                    if is_sent.load(Ordering::Relaxed) {
                        topology.invalidate_connections(&master, generation);
                    }
                    return Err(topology.build_error(&master, &"the command timed out"));
                }
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    /// Follows redirections and loads a missing script. Each of those replies means that the command did not run.
    async fn run_with_redirects<T: FromRedisValue>(
        &self,
        command: &Cmd,
        build_eval: Option<&(dyn Fn() -> Cmd + Sync)>,
        mut node: Node,
        is_sent: &AtomicBool,
    ) -> Result<T> {
        let (topology, mut is_asking, mut eval_command, mut retry_count) = (&self.0.topology, false, None, 0);
        loop {
            let (generation, mut connection) = (topology.get_generation(&node), self.0.get_connection(&node).await?);
            is_sent.store(true, Ordering::Relaxed);
            let error = match send_command(&mut connection, eval_command.as_ref().unwrap_or(command), is_asking).await {
                Ok(value) => return Ok(redis::from_redis_value(value).map_err(RedisError::from)?),
                Err(error) => error,
            };
            let redirect_node = error.redirect_node().filter(|_| topology.is_cluster()).and_then(|(address, _)| {
                let (host, port) = address.rsplit_once(':')?;
                Some(topology.resolve_node(&node, host, port.parse().ok()?))
            });
            match (error.code(), redirect_node, build_eval) {
                (Some("NOSCRIPT"), _, Some(build_eval)) if eval_command.is_none() => eval_command = Some(build_eval()),
                (Some(code @ ("MOVED" | "ASK")), Some(next_node), _) => (node, is_asking) = (next_node, code == "ASK"),
                (Some("TRYAGAIN"), ..) => return Err(StoreError::SlotMigrating),
                (Some("CROSSSLOT"), ..) => return Err(StoreError::CrossSlot),
                // Redis Enterprise reports it as `ERR CROSSSLOT`.
                _ if error.detail().is_some_and(|detail| detail.starts_with("CROSSSLOT")) => {
                    return Err(StoreError::CrossSlot);
                }
                (Some("MOVED"), ..) => {
                    return Err(topology.build_error(&node, &"it is part of a Cluster; list it under [redis] cluster"));
                }
                _ => {
                    if should_reconnect(&error) {
                        topology.invalidate_connections(&node, generation);
                    }
                    return Err(topology.build_error(&node, &error));
                }
            }
            retry_count += 1;
            if retry_count > 2 {
                tokio::time::sleep(RETRY_DELAY).await;
            }
        }
    }
}

fn build_script_command(name: &str, script: &str, keys: &[String], arguments: &impl ToRedisArgs) -> Cmd {
    let mut command = redis::cmd(name);
    command.arg(script).arg(keys.len()).arg(keys).arg(arguments);
    command
}

/// Returns `None` if `future` does not complete within `timeout` plus `GRACE_PERIOD`.
pub(super) async fn run_with_grace_period<T>(timeout: Duration, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    match tokio::time::timeout(timeout, &mut future).await {
        Ok(output) => Some(output),
        Err(_) => tokio::time::timeout(GRACE_PERIOD, future).await.ok(),
    }
}

async fn send_command(connection: &mut MultiplexedConnection, command: &Cmd, is_asking: bool) -> RedisResult<Value> {
    if !is_asking {
        return command.query_async(connection).await;
    }
    let mut pipeline = redis::pipe();
    pipeline.cmd("ASKING").add_command(command.clone());
    let mut replies = connection.send_packed_commands(&pipeline, 1, 1).await?;
    replies.pop().unwrap_or(Value::Nil).extract_error()
}

/// Returns false for out-of-memory and permission errors, which do not suggest that the master has changed. Redis 6
/// wraps a script's errors in `ERR`.
fn should_reconnect(error: &RedisError) -> bool {
    !matches!(error.code(), Some("OOM" | "NOPERM")) && !error.detail().is_some_and(|detail| detail.contains("OOM "))
}
