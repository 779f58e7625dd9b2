//! Batches counter transactions without a timer: those that arrive during one script call form the next batch.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ahash::AHashMap;
use futures_util::future::{BoxFuture, join_all};
use futures_util::{FutureExt, TryFutureExt};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, MissedTickBehavior};

use super::client::{RedisClient, run_with_grace_period};
use super::counters::{CounterRequest, decode_reply};
use super::store::RedisStore;
use crate::ratelimit::{CounterSetKey, SubjectId, Transaction, TransactionResult, UnixMicros, apply_in_parts};
use crate::store::slots::compute_subject_slot;
use crate::store::{Health, Result, StoreError};
use crate::telemetry::metrics;

/// Bounds the duration of a script call, and keeps its key count far below the 8,000 values that Lua can unpack.
const MAX_BATCH_SIZE: usize = 256;
/// Servers and load balancers close idle connections.
const PING_INTERVAL: Duration = Duration::from_secs(5);
/// How long the reply to a call that timed out is still awaited, so that its updates can be reverted.
const LATE_REPLY_TIMEOUT: Duration = Duration::from_secs(60);

/// One thread's handle to the counters in Redis.
pub struct Batcher {
    queue: mpsc::UnboundedSender<PendingTransaction>,
    redis: Arc<RedisStore>,
}

struct PendingTransaction {
    transaction: Transaction,
    grouping: Grouping,
    queued_at: Instant,
    reply: oneshot::Sender<Result<TransactionResult>>,
}

/// Which counter keys may appear in one script call.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Grouping {
    Unrestricted,
    /// A sharded Redis requires one slot per call, and a subject's keys share a slot.
    BySubject,
    /// A migrating slot accepts only single-key calls.
    ByKey,
}

struct BatchExecutor {
    redis: Arc<RedisStore>,
    health: Arc<Health>,
    client: RedisClient,
}

impl Grouping {
    fn get_group(self, key: CounterSetKey) -> (Option<SubjectId>, Option<u64>) {
        ((self >= Self::BySubject).then_some(key.subject), (self == Self::ByKey).then_some(key.scope))
    }
}

impl Batcher {
    pub(in crate::store) fn start(redis: Arc<RedisStore>, health: Arc<Health>) -> Self {
        let (queue, receiver) = mpsc::unbounded_channel();
        tokio::spawn(
            BatchExecutor {
                client: RedisClient::new(redis.topology.clone(), &redis.pools),
                redis: redis.clone(),
                health,
            }
            .run(receiver),
        );
        Self { queue, redis }
    }

    /// After an error, treat the transaction's acquisitions as not applied: a late reply reverts them. Its releases may
    /// have been applied, unless the error is [`StoreError::NotSent`].
    pub fn apply(&self, transaction: &Transaction) -> impl Future<Output = Result<TransactionResult>> {
        let is_sharded = self.redis.is_sharded.load(Ordering::Relaxed);
        self.apply_grouped(
            transaction,
            if is_sharded { Grouping::BySubject } else { Grouping::Unrestricted },
            Instant::now(),
        )
    }

    async fn apply_grouped(
        &self,
        transaction: &Transaction,
        mut grouping: Grouping,
        queued_at: Instant,
    ) -> Result<TransactionResult> {
        loop {
            if transaction
                .updates
                .array_windows()
                .any(|[left, right]| grouping.get_group(left.key) != grouping.get_group(right.key))
            {
                return self.apply_each_group(transaction, grouping, queued_at).await;
            }
            let (reply, receiver) = oneshot::channel();
            let _ =
                self.queue.send(PendingTransaction { transaction: transaction.clone(), grouping, queued_at, reply });
            grouping = match receiver.await.unwrap_or(Err(StoreError::NotSent)) {
                Err(StoreError::CrossSlot) if grouping < Grouping::BySubject => {
                    self.redis.is_sharded.store(true, Ordering::Relaxed);
                    Grouping::BySubject
                }
                Err(StoreError::SlotMigrating) if grouping < Grouping::ByKey => Grouping::ByKey,
                result => return result,
            };
        }
    }

    fn apply_each_group<'left>(
        &'left self,
        transaction: &'left Transaction,
        grouping: Grouping,
        queued_at: Instant,
    ) -> BoxFuture<'left, Result<TransactionResult>> {
        let apply_part = move |part: Transaction| async move { self.apply_grouped(&part, grouping, queued_at).await };
        // `NotSent` would make the limiter repeat the releases of the groups that were applied.
        let to_unavailable = |error: StoreError| StoreError::Unavailable(error.to_string());
        apply_in_parts(transaction, move |key| grouping.get_group(key), apply_part).map_err(to_unavailable).boxed()
    }
}

impl BatchExecutor {
    async fn run(self, mut queue: mpsc::UnboundedReceiver<PendingTransaction>) {
        let mut ping_interval = tokio::time::interval(PING_INTERVAL);
        ping_interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut batch, mut backlog) = (Vec::with_capacity(MAX_BATCH_SIZE), Vec::new());
        loop {
            batch.extend(backlog.drain(..backlog.len().min(MAX_BATCH_SIZE)));
            if batch.is_empty() {
                tokio::select! {
                    biased;
                    count = queue.recv_many(&mut batch, MAX_BATCH_SIZE) => if count == 0 { return },
                    _ = ping_interval.tick() => {
                        let _ = self.client.call::<()>(&redis::cmd("PING"), "", self.redis.timeout / 2).await;
                        continue;
                    }
                }
            }
            if !self.execute_batch(&mut batch).await {
                // Transactions that were queued behind the failed call must not wait for another timeout.
                backlog.extend(std::iter::from_fn(|| queue.try_recv().ok()));
                for pending in
                    backlog.extract_if(.., |pending| !self.health.is_up_for(pending.transaction.updates[0].key.subject))
                {
                    let _ = pending.reply.send(Err(StoreError::NotSent));
                }
            }
        }
    }

    /// Empties `batch`. Returns false if a master failed.
    async fn execute_batch(&self, batch: &mut Vec<PendingTransaction>) -> bool {
        // Time spent in the local queue is not Redis latency, so each batch gets at least half of the timeout.
        let timeout = self.redis.timeout.saturating_sub(batch[0].queued_at.elapsed()).max(self.redis.timeout / 2);
        let _timer = metrics::STORE_DURATION.start_timer();
        if batch.iter().all(|pending| pending.grouping == Grouping::Unrestricted) {
            return self.execute_group(batch, timeout).await;
        }
        let mut groups: AHashMap<_, Vec<_>> = AHashMap::new();
        for pending in batch.drain(..) {
            groups.entry(pending.grouping.get_group(pending.transaction.updates[0].key)).or_default().push(pending);
        }
        !join_all(groups.values_mut().map(|group| self.execute_group(group, timeout))).await.contains(&false)
    }

    async fn execute_group(&self, group: &mut Vec<PendingTransaction>, timeout: Duration) -> bool {
        let (topology, get_transactions) = (&self.redis.topology, || group.iter().map(|pending| &pending.transaction));
        let request = CounterRequest::encode(&self.redis.prefix, get_transactions());
        let master = topology.get_master(&request.keys[0]);
        let mut call = request.send(self.client.clone()).boxed();
        let result = match (run_with_grace_period(timeout, &mut call).await, master) {
            (Some(reply), _) => reply.and_then(|reply| decode_reply(get_transactions(), &reply)),
            (None, master) => master.and_then(|master| {
                topology.invalidate_connections(&master, topology.get_generation(&master));
                tokio::spawn(revert_late_reply(
                    self.redis.clone(),
                    self.client.clone(),
                    get_transactions().cloned().collect(),
                    call,
                ));
                Err(topology.build_error(&master, &"the command timed out"))
            }),
        };
        match result {
            Ok(results) => {
                group.drain(..).zip(results).for_each(|(pending, result)| drop(pending.reply.send(Ok(result))));
                true
            }
            Err(error) => {
                let is_retryable = matches!(error, StoreError::CrossSlot | StoreError::SlotMigrating);
                if !is_retryable {
                    let slot = compute_subject_slot(group[0].transaction.updates[0].key.subject);
                    self.health.fail_slots(&topology.get_master_slots(slot), &error);
                }
                group.drain(..).for_each(|pending| drop(pending.reply.send(Err(error.clone()))));
                is_retryable
            }
        }
    }
}

/// Reverts what Redis acquired for `transactions` after their timeout. The limiter has decided those requests without
/// Redis and synchronizes them itself, so each would be counted twice, and its concurrency permit released only once.
async fn revert_late_reply(
    redis: Arc<RedisStore>,
    client: RedisClient,
    transactions: Vec<Transaction>,
    call: BoxFuture<'static, Result<Vec<u8>>>,
) {
    let Ok(Ok(reply)) = tokio::time::timeout(LATE_REPLY_TIMEOUT, call).await else { return };
    let (now, results) = (redis.clock.now(), decode_reply(transactions.iter(), &reply).unwrap_or_default());
    let reversals: Vec<_> = transactions
        .iter()
        .zip(&results)
        .filter_map(|(transaction, result)| build_reversal(transaction, result, now))
        .collect();
    if !reversals.is_empty() {
        let request = CounterRequest::encode(&redis.prefix, reversals.iter());
        let _ = tokio::time::timeout(LATE_REPLY_TIMEOUT, request.send(client)).await;
    }
}

fn build_reversal(transaction: &Transaction, result: &TransactionResult, now: UnixMicros) -> Option<Transaction> {
    let updates = transaction.updates.iter().zip(&result.states);
    let acquired =
        updates.filter(|(update, state)| result.is_allowed && update.was_applied(state, transaction.scheduled_at));
    Some(Transaction::new(now, acquired.map(|(update, _)| update.to_release(now - transaction.scheduled_at))))
        .filter(|transaction| !transaction.updates.is_empty())
}
