//! One FIFO wait queue for each counter that blocks a request. Only its first waiter queries the store.
//!
//! A reload moves all waiters to the reload queue of their counter set. They leave it one at a time, in order of
//! arrival, to be admitted again under the new config.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use ahash::AHashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::queue::{QueueOrder, WaitQueue, Waiter};
use crate::limiter::LimitRequest;
use crate::ratelimit::{CounterId, CounterSetKey, Micros, Transaction};

/// Waiters leave one at a time, so one whose quota returns just before its deadline gets this long to become first.
pub(super) const GRACE_PERIOD: Micros = Micros::from_millis(500);

/// Without a `CounterId`, it identifies the counter set's reload queue.
type WaitQueueId = (CounterSetKey, Option<CounterId>);

#[derive(Default)]
pub struct WaitQueues {
    queues: Mutex<AHashMap<WaitQueueId, WaitQueue<WaiterState>>>,
    /// Lets requests skip the lock while it is 0.
    waiter_count: AtomicUsize,
    next_sequence_number: AtomicU64,
}

struct WaiterState {
    /// Changes only while `WaitQueues::queues` is locked.
    is_in_reload_queue: AtomicBool,
}

/// A request's position in a queue. Dropping it removes the request.
pub struct WaitQueueEntry<'a> {
    owner: &'a WaitQueues,
    /// The queue that the request joined, even if a reload has moved it since.
    pub(super) queue_id: WaitQueueId,
    pub(super) grace_period: Micros,
    waiter: Arc<Waiter<WaiterState>>,
}

pub(super) fn get_queue_id(request: &LimitRequest<'_>) -> WaitQueueId {
    (request.key, Some(request.limit.counter))
}

fn create_queue() -> WaitQueue<WaiterState> {
    WaitQueue::new(QueueOrder::Fifo)
}

impl WaitQueues {
    /// Wakes the first waiter of each counter in `transaction`, since quota may have become available.
    pub fn wake(&self, transaction: &Transaction) {
        if self.waiter_count.load(Ordering::Acquire) > 0 {
            let queues = self.queues.lock();
            let queue_ids = transaction.updates.iter().map(|update| (update.key, Some(update.counter)));
            queue_ids.filter_map(|queue_id| queues.get(&queue_id)).for_each(WaitQueue::wake_first);
        }
    }

    pub fn wake_all(&self) {
        self.queues.lock().values().for_each(WaitQueue::wake_first);
    }

    pub(super) fn move_to_reload_queues(&self) {
        let mut queues = self.queues.lock();
        for ((key, _), mut queue) in std::mem::take(&mut *queues) {
            let reload_queue = queues.entry((key, None)).or_insert_with(create_queue);
            while let Some(waiter) = queue.pop_first() {
                waiter.state.is_in_reload_queue.store(true, Ordering::Release);
                reload_queue.insert_waiter(waiter);
            }
        }
        queues.values().for_each(WaitQueue::wake_first);
    }

    pub(super) fn allocate_sequence_number(&self) -> u64 {
        self.next_sequence_number.fetch_add(1, Ordering::Relaxed)
    }

    /// Joins the queue that the request must not overtake: with `is_new` any reload queue, or else the longest queue.
    pub(super) fn join_existing_queue(
        &self,
        requests: &[LimitRequest<'_>],
        arrival: u64,
        is_new: bool,
    ) -> Option<WaitQueueEntry<'_>> {
        if self.waiter_count.load(Ordering::Acquire) == 0 {
            return None;
        }
        let (queue_id, request) = {
            let queues = self.queues.lock();
            let reload_queues = requests.iter().filter(|_| is_new).map(|request| ((request.key, None), request));
            let candidates = reload_queues.chain(requests.iter().map(|request| (get_queue_id(request), request)));
            let existing = candidates.filter(|(queue_id, _)| queues.contains_key(queue_id));
            existing.max_by_key(|(queue_id, _)| (queue_id.1.is_none(), queues[queue_id].get_waiter_count()))?
        };
        Some(self.join_queue(queue_id, request, arrival))
    }

    pub(super) fn join_queue(
        &self,
        queue_id: WaitQueueId,
        request: &LimitRequest<'_>,
        arrival: u64,
    ) -> WaitQueueEntry<'_> {
        let waiter = Arc::new(Waiter {
            subject: request.key.subject,
            sort_key: (arrival, self.allocate_sequence_number()),
            amount: request.amount,
            notify: Notify::new(),
            state: WaiterState { is_in_reload_queue: queue_id.1.is_none().into() },
        });
        let mut queues = self.queues.lock();
        queues.entry(queue_id).or_insert_with(create_queue).insert_waiter(waiter.clone());
        self.waiter_count.fetch_add(1, Ordering::AcqRel);
        let grace_period = if request.limit.is_concurrency() { Micros::ZERO } else { GRACE_PERIOD };
        WaitQueueEntry { owner: self, queue_id, grace_period, waiter }
    }
}

impl WaitQueueEntry<'_> {
    pub(super) fn get_arrival_number(&self) -> u64 {
        self.waiter.sort_key.0
    }

    pub(super) fn get_amount(&self) -> u64 {
        self.waiter.amount
    }

    pub(super) fn wait_for_wakeup(&self) -> impl Future<Output = ()> {
        self.waiter.notify.notified()
    }

    pub(super) fn is_in_reload_queue(&self) -> bool {
        self.waiter.state.is_in_reload_queue.load(Ordering::Acquire)
    }

    pub(super) fn is_first(&self) -> bool {
        let queues = self.owner.queues.lock();
        queues.get(&self.get_current_queue_id()).is_some_and(|queue| queue.is_first(&self.waiter))
    }

    /// Returns the amount that all waiters of the queue need, or only this one's in a reload queue.
    pub(super) fn get_queued_amount(&self) -> u64 {
        let queues = self.owner.queues.lock();
        let queue = queues.get(&self.queue_id).filter(|_| !self.is_in_reload_queue());
        queue.map_or(self.waiter.amount, WaitQueue::get_total_amount)
    }

    /// The result is valid while `WaitQueues::queues` is locked.
    fn get_current_queue_id(&self) -> WaitQueueId {
        if self.is_in_reload_queue() { (self.queue_id.0, None) } else { self.queue_id }
    }
}

impl Drop for WaitQueueEntry<'_> {
    fn drop(&mut self) {
        let mut queues = self.owner.queues.lock();
        self.owner.waiter_count.fetch_sub(1, Ordering::AcqRel);
        let queue_id = self.get_current_queue_id();
        let Some(queue) = queues.get_mut(&queue_id) else { return };
        let was_first = queue.is_first(&self.waiter);
        queue.remove_waiter(&self.waiter);
        if queue.get_waiter_count() == 0 {
            queues.remove(&queue_id);
        } else if was_first {
            queue.wake_first();
        }
    }
}
