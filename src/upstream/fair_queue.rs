//! Admits requests to each budget from a round-robin [`WaitQueue`].
//!
//! Only an active request queries the store. As many requests are active as the budget last had remaining quota for,
//! and one if it had none. An instance therefore has at most one future reservation per budget.
//!
//! Upstreams that share a budget scope share its queue. A request that a limit of its upstream blocks moves to a queue
//! of that upstream, so that it does not delay the other upstreams' requests.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ahash::AHashMap;
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::reload::UpstreamConfigs;
use crate::config::Config;
use crate::limiter::{QueueOrder, WaitQueue, Waiter};
use crate::ratelimit::{CounterSetKey, SubjectId, UnixMicros};

const MAX_ACTIVE_COUNT: u64 = 1024;
/// How many budget scopes are listed in metrics and the dashboard.
const MAX_RECENT_SCOPES: usize = 32;

/// The queues of all budgets, shared by all threads.
#[derive(Default)]
pub struct FairQueues {
    queues: Mutex<AHashMap<CounterSetKey, FairQueue>>,
    /// Numbers arrivals across all queues, so that a request keeps its order when it changes queues.
    arrival_count: AtomicU64,
    pub(super) configs: ArcSwap<UpstreamConfigs>,
    /// Pairs of an upstream's name and a budget scope, oldest first.
    recent_scopes: Mutex<Vec<(Arc<str>, String)>>,
    /// Notified when this instance releases a concurrency permit.
    pub(super) release_notifier: Arc<Notify>,
}

struct FairQueue {
    /// The requests that are not active.
    waiters: WaitQueue,
    max_active: usize,
    active_count: usize,
    /// No request can be sent before this time.
    available_at: UnixMicros,
}

/// A waiting or active request. Dropping it removes the request from its queue.
pub(super) struct FairQueueEntry<'a> {
    owner: &'a FairQueues,
    pub key: CounterSetKey,
    /// Notified when the request becomes active.
    pub waiter: Arc<Waiter>,
}

impl FairQueues {
    /// Called with the first config and after each reload. Wakes every waiting request to apply `config`.
    pub fn apply_config(&self, config: &Config) {
        let previous = self.configs.swap(Arc::new(UpstreamConfigs::new(config, &self.configs.load())));
        // `available_at` was computed from the previous limits.
        self.queues.lock().values_mut().for_each(|queue| queue.available_at = UnixMicros::EPOCH);
        previous.reload_token.cancel();
    }

    /// `quota`, the budget's smallest quota, sets `max_active` if the queue does not exist yet.
    pub(super) fn join_queue(&self, key: CounterSetKey, subject: SubjectId, quota: u64) -> FairQueueEntry<'_> {
        self.insert_entry(key, subject, self.arrival_count.fetch_add(1, Ordering::Relaxed), quota)
    }

    /// Returns `upstream_key` while earlier requests are in its queue, so that none of them is overtaken.
    pub(super) fn select_queue(&self, shared_key: CounterSetKey, upstream_key: CounterSetKey) -> CounterSetKey {
        let is_in_use = upstream_key != shared_key && self.queues.lock().contains_key(&upstream_key);
        if is_in_use { upstream_key } else { shared_key }
    }

    /// Counts both waiting and active requests.
    pub(super) fn count_requests(&self, key: CounterSetKey) -> usize {
        self.queues.lock().get(&key).map_or(0, |queue| queue.active_count + queue.waiters.get_waiter_count())
    }

    pub(super) fn record_scope(&self, upstream_name: &Arc<str>, scope: &str) {
        let mut recent_scopes = self.recent_scopes.lock();
        if !recent_scopes.iter().any(|(name, recent_scope)| name == upstream_name && recent_scope == scope) {
            if recent_scopes.len() == MAX_RECENT_SCOPES {
                recent_scopes.remove(0);
            }
            recent_scopes.push((upstream_name.clone(), scope.to_owned()));
        }
    }

    pub(super) fn list_recent_scopes(&self, upstream_name: &str) -> Vec<String> {
        let recent_scopes = self.recent_scopes.lock();
        recent_scopes.iter().filter(|(name, _)| &**name == upstream_name).map(|(_, scope)| scope.clone()).collect()
    }

    fn insert_entry(&self, key: CounterSetKey, subject: SubjectId, arrival: u64, quota: u64) -> FairQueueEntry<'_> {
        let waiter = Arc::new(Waiter { subject, sort_key: (arrival, 0), amount: 1, notify: Notify::new(), state: () });
        let mut queues = self.queues.lock();
        let queue = queues.entry(key).or_insert_with(|| FairQueue::new(quota));
        queue.waiters.insert_waiter(waiter.clone());
        queue.activate_waiters();
        FairQueueEntry { owner: self, key, waiter }
    }
}

fn compute_max_active(quota: u64) -> usize {
    quota.clamp(1, MAX_ACTIVE_COUNT) as usize
}

impl FairQueue {
    fn new(quota: u64) -> Self {
        Self {
            waiters: WaitQueue::new(QueueOrder::RoundRobin),
            max_active: compute_max_active(quota),
            active_count: 0,
            available_at: UnixMicros::EPOCH,
        }
    }

    fn activate_waiters(&mut self) {
        while self.active_count < self.max_active
            && let Some(waiter) = self.waiters.pop_first()
        {
            self.active_count += 1;
            waiter.notify.notify_one();
        }
    }
}

impl FairQueueEntry<'_> {
    /// Joins the queue `key` before leaving the current one, so that the next request cannot overtake this one.
    pub fn move_to_queue(&mut self, key: CounterSetKey) {
        *self = self.owner.insert_entry(key, self.waiter.subject, self.waiter.sort_key.0, 1);
    }

    /// Returns the number of requests ahead and the earliest time for the first, or `None` if this request is active.
    pub fn get_backlog(&self) -> Option<(u64, UnixMicros)> {
        self.with_queue(|queue| {
            let ahead_count = queue.active_count + queue.waiters.count_waiters_ahead(&self.waiter)?;
            Some((ahead_count as u64, queue.available_at))
        })
    }

    pub fn set_remaining_quota(&self, remaining: u64) {
        self.with_queue(|queue| queue.max_active = compute_max_active(remaining));
    }

    /// Records that the budget is exhausted until `available_at`. If another request is active, this one becomes a
    /// waiter again, and the result is true.
    pub fn requeue_unless_sole_active(&self, available_at: UnixMicros) -> bool {
        self.with_queue(|queue| {
            (queue.max_active, queue.available_at) = (1, available_at);
            let must_requeue = queue.active_count > 1;
            if must_requeue {
                queue.active_count -= 1;
                queue.waiters.insert_waiter(self.waiter.clone());
            }
            must_requeue
        })
    }

    fn with_queue<T>(&self, access: impl FnOnce(&mut FairQueue) -> T) -> T {
        access(self.owner.queues.lock().entry(self.key).or_insert_with(|| FairQueue::new(1)))
    }
}

impl Drop for FairQueueEntry<'_> {
    fn drop(&mut self) {
        let mut queues = self.owner.queues.lock();
        let Some(queue) = queues.get_mut(&self.key) else { return };
        if !queue.waiters.remove_waiter(&self.waiter) {
            queue.active_count -= 1;
            // A subject that has just been served goes behind those that arrived while its request was active.
            queue.waiters.rotate_subject(self.waiter.subject);
        }
        queue.activate_waiters();
        if queue.active_count == 0 {
            queues.remove(&self.key);
        }
    }
}
