//! The wait queue that orders requests for both client limits (FIFO) and upstream budgets (round-robin).

use std::collections::BTreeMap;
use std::sync::Arc;

use ahash::AHashMap;
use tokio::sync::Notify;

use crate::ratelimit::SubjectId;

/// The scheduling policy of a [`WaitQueue`].
#[derive(Clone, Copy, Debug)]
pub enum QueueOrder {
    /// In order of arrival.
    Fifo,
    /// Round-robin across subjects, and in order of arrival within one subject.
    RoundRobin,
}

/// The request's arrival number, then a tiebreaker for two waiters of one request in the same queue.
type SortKey = (u64, u64);

/// The subject with [`QueueOrder::RoundRobin`]. `None` with [`QueueOrder::Fifo`], which has a single flow.
type FlowId = Option<SubjectId>;

/// One request in a [`WaitQueue`]. `state` belongs to the queue's owner.
pub struct Waiter<T = ()> {
    pub subject: SubjectId,
    pub sort_key: SortKey,
    /// The quota that the request needs.
    pub amount: u64,
    pub notify: Notify,
    pub state: T,
}

/// Not synchronized: the owner locks it.
pub struct WaitQueue<T = ()> {
    order: QueueOrder,
    /// Contains no empty flow.
    flows: AHashMap<FlowId, Flow<T>>,
    /// Every flow by its `rotation_index`. The first is served next.
    rotation: BTreeMap<u64, FlowId>,
    last_rotation_index: u64,
    waiter_count: usize,
    total_amount: u64,
}

/// The waiters that are served in FIFO order relative to each other.
struct Flow<T> {
    waiters: BTreeMap<SortKey, Arc<Waiter<T>>>,
    rotation_index: u64,
}

impl<T> WaitQueue<T> {
    pub fn new(order: QueueOrder) -> Self {
        Self {
            order,
            flows: AHashMap::new(),
            rotation: BTreeMap::new(),
            last_rotation_index: 0,
            waiter_count: 0,
            total_amount: 0,
        }
    }

    pub fn get_waiter_count(&self) -> usize {
        self.waiter_count
    }

    /// Returns the sum of every waiter's `amount`.
    pub fn get_total_amount(&self) -> u64 {
        self.total_amount
    }

    /// Inserts `waiter` by its `sort_key`. A new flow starts at the end of the rotation.
    pub fn insert_waiter(&mut self, waiter: Arc<Waiter<T>>) {
        let flow_id = self.get_flow_id(waiter.subject);
        let flow = self.flows.entry(flow_id).or_insert_with(|| {
            self.last_rotation_index += 1;
            self.rotation.insert(self.last_rotation_index, flow_id);
            Flow { waiters: BTreeMap::new(), rotation_index: self.last_rotation_index }
        });
        self.waiter_count += 1;
        self.total_amount += waiter.amount;
        flow.waiters.insert(waiter.sort_key, waiter);
    }

    /// Returns false if `waiter` was not in the queue.
    pub fn remove_waiter(&mut self, waiter: &Waiter<T>) -> bool {
        let flow_id = self.get_flow_id(waiter.subject);
        let Some(flow) = self.flows.get_mut(&flow_id) else { return false };
        if flow.waiters.remove(&waiter.sort_key).is_none() {
            return false;
        }
        self.waiter_count -= 1;
        self.total_amount -= waiter.amount;
        if flow.waiters.is_empty() {
            self.rotation.remove(&flow.rotation_index);
            self.flows.remove(&flow_id);
        }
        true
    }

    pub fn is_first(&self, waiter: &Waiter<T>) -> bool {
        self.get_first().is_some_and(|first| first.sort_key == waiter.sort_key)
    }

    pub fn wake_first(&self) {
        if let Some(first) = self.get_first() {
            first.notify.notify_one();
        }
    }

    /// Removes the waiter that is served next, and moves its flow to the end of the rotation.
    pub fn pop_first(&mut self) -> Option<Arc<Waiter<T>>> {
        let first = self.get_first()?.clone();
        self.remove_waiter(&first);
        self.rotate_subject(first.subject);
        Some(first)
    }

    /// Moves the flow of `subject`, if it has one, to the end of the rotation.
    pub fn rotate_subject(&mut self, subject: SubjectId) {
        let flow_id = self.get_flow_id(subject);
        let Some(flow) = self.flows.get_mut(&flow_id) else { return };
        self.rotation.remove(&flow.rotation_index);
        self.last_rotation_index += 1;
        flow.rotation_index = self.last_rotation_index;
        self.rotation.insert(flow.rotation_index, flow_id);
    }

    /// Returns an estimate of the waiters that are served before `waiter`, or `None` if it is not in the queue.
    /// To avoid a scan, it is 0 unless `waiter` is the last of its flow, and it counts one waiter per other flow.
    pub fn count_waiters_ahead(&self, waiter: &Waiter<T>) -> Option<usize> {
        let waiters = &self.flows.get(&self.get_flow_id(waiter.subject))?.waiters;
        waiters.contains_key(&waiter.sort_key).then(|| {
            let is_last = waiters.keys().next_back() == Some(&waiter.sort_key);
            if is_last { waiters.len() - 1 + self.flows.len() - 1 } else { 0 }
        })
    }

    fn get_first(&self) -> Option<&Arc<Waiter<T>>> {
        self.flows.get(self.rotation.values().next()?)?.waiters.values().next()
    }

    fn get_flow_id(&self, subject: SubjectId) -> FlowId {
        match self.order {
            QueueOrder::Fifo => None,
            QueueOrder::RoundRobin => Some(subject),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_determines_which_waiter_is_served_next() {
        for (order, expected) in [(QueueOrder::Fifo, [0, 1, 2, 3, 4]), (QueueOrder::RoundRobin, [0, 3, 1, 4, 2])] {
            let mut queue = WaitQueue::new(order);
            for (arrival, key) in [(1, "ash"), (0, "ash"), (2, "ash"), (3, "misty"), (4, "misty")] {
                let (subject, notify) = (SubjectId::from_key(key), Notify::new());
                queue.insert_waiter(Arc::new(Waiter { subject, sort_key: (arrival, 0), amount: 2, notify, state: () }));
            }
            assert_eq!((queue.get_waiter_count(), queue.get_total_amount()), (5, 10));
            let actual: Vec<_> = std::iter::from_fn(|| queue.pop_first()).map(|waiter| waiter.sort_key.0).collect();
            assert_eq!(actual, expected, "{order:?}");
            assert_eq!((queue.get_waiter_count(), queue.get_total_amount()), (0, 0));
        }
    }
}
