//! Sends the first event of a group immediately, and then one message per `every` period across all instances.

use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
use futures_util::{StreamExt, stream};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::AlertTransport;
use super::send::{Delivery, ReceiverPause};
use crate::config::{Alert, Topic};
use crate::ratelimit::{Micros, UnixMicros, hash64};
use crate::store::{AlertDedupResult, AlertDeduplicator, Store};
use crate::telemetry::{Event, metrics};

const POLL_INTERVAL: Micros = Micros::from_millis(500);
/// With this many groups, events that clients can trigger are dropped unless their group exists.
const MAX_GROUP_COUNT: usize = 20_000;
/// Low enough that these queries do not delay the store's heartbeat.
const MAX_CONCURRENT_QUERIES: usize = 64;
/// The maximum number of pending messages per receiver and topic.
const MAX_BACKLOG: usize = 500;
const MAX_CONCURRENT_DELIVERIES: usize = 4;
/// Bounds the whole flush at shutdown.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(2500);
/// The part of `FLUSH_TIMEOUT` that store queries may take.
const FLUSH_STORE_TIMEOUT: Duration = Duration::from_millis(750);

pub struct Alerts {
    /// Returns the `[[alerts]]` of the current config.
    list_alerts: Box<dyn Fn() -> Vec<Arc<Alert>> + Send + Sync>,
    transport: Arc<dyn AlertTransport>,
    store: Arc<Store>,
    groups: AHashMap<u64, AlertGroup>,
    /// Deduplicates within this instance while the store is unavailable.
    local_dedup: AlertDeduplicator,
    /// One per `Alert::id` and topic, so that a burst of breaches does not delay an outage alert.
    outboxes: AHashMap<(u64, Topic), Arc<Outbox>>,
    /// By `Alert::receiver_id`, so that a `Retry-After` applies to all topics and sections with that receiver.
    pauses: AHashMap<u64, Arc<ReceiverPause>>,
    deliveries: TaskTracker,
    /// Cancelled when the flush starts.
    flush_token: CancellationToken,
}

struct AlertGroup {
    alert: Arc<Alert>,
    /// The latest event. Its `count` is the number of events not yet added to the store.
    event: Event,
    /// When to query whether a message is due, even without a new event.
    period_end: UnixMicros,
    /// True if this instance added a count to the store that may not be in any message yet.
    has_stored_count: bool,
}

struct Outbox {
    backlog_permits: Arc<Semaphore>,
    send_permits: Semaphore,
}

impl Alerts {
    pub fn new(
        list_alerts: impl Fn() -> Vec<Arc<Alert>> + Send + Sync + 'static,
        transport: Arc<dyn AlertTransport>,
        store: Arc<Store>,
    ) -> Self {
        Self {
            list_alerts: Box::new(list_alerts),
            transport,
            store,
            groups: AHashMap::new(),
            local_dedup: AlertDeduplicator::default(),
            outboxes: AHashMap::new(),
            pauses: AHashMap::new(),
            deliveries: TaskTracker::new(),
            flush_token: CancellationToken::new(),
        }
    }

    /// Sends alerts until `shutdown_token` is cancelled, then flushes for at most `FLUSH_TIMEOUT`.
    pub async fn run(mut self, mut events: mpsc::Receiver<Event>, shutdown_token: CancellationToken) {
        let send_loop = async {
            loop {
                tokio::time::sleep(POLL_INTERVAL.to_std()).await;
                self.receive_events(&mut events);
                self.send_due_alerts().await;
            }
        };
        shutdown_token.run_until_cancelled(send_loop).await;
        self.receive_events(&mut events);
        if timeout(FLUSH_TIMEOUT, self.flush_alerts()).await.is_err() {
            tracing::warn!(alert_count = self.deliveries.len(), "alerts were not delivered before the exit");
        }
    }

    fn receive_events(&mut self, events: &mut mpsc::Receiver<Event>) {
        let alerts = (self.list_alerts)();
        while let Ok(event) = events.try_recv() {
            self.record_event(&event, &alerts);
        }
        self.remove_unconfigured_receivers(&alerts);
    }

    /// Sends every pending count, even if its period has not ended, and waits for all deliveries.
    async fn flush_alerts(&mut self) {
        self.flush_token.cancel();
        let query_store = async {
            self.send_due_alerts().await;
            self.take_stored_counts().await;
        };
        let _ = timeout(FLUSH_STORE_TIMEOUT, query_store).await;
        for (id, AlertGroup { alert, event, .. }) in std::mem::take(&mut self.groups) {
            let count = event.count + self.local_dedup.deduplicate(id, 0, Micros::ZERO, UnixMicros::NEVER).count;
            if count > 0 {
                self.spawn_delivery(alert, Event { count, ..event });
            }
        }
        self.deliveries.close();
        self.deliveries.wait().await;
    }

    /// Moves counts from the store back to `groups`, because no other instance may remain to send them.
    async fn take_stored_counts(&mut self) {
        let store = &self.store;
        let stored_groups = self.groups.iter().filter(|(_, group)| group.has_stored_count && store.health.is_up());
        let period_ends: Vec<_> = stored_groups.map(|(id, group)| (*id, group.period_end)).collect();
        // A period of duration 0 at `period_end` returns the count and leaves the period's end unchanged.
        let take_count = |(id, period_end)| async move {
            (id, store.records.deduplicate_alert(id, 0, Micros::ZERO, period_end).await)
        };
        let mut results = stream::iter(period_ends).map(take_count).buffer_unordered(MAX_CONCURRENT_QUERIES);
        while let Some((id, result)) = results.next().await {
            if let (Some(group), Ok(result)) = (self.groups.get_mut(&id), result) {
                group.event.count += result.count;
            }
        }
    }

    fn remove_unconfigured_receivers(&mut self, alerts: &[Arc<Alert>]) {
        let is_configured = |id| alerts.iter().any(|alert| alert.id == id);
        self.groups.retain(|_, group| is_configured(group.alert.id));
        self.outboxes.retain(|(id, _), _| is_configured(*id));
        self.pauses.retain(|id, _| alerts.iter().any(|alert| alert.receiver_id == *id));
    }

    fn record_event(&mut self, event: &Event, alerts: &[Arc<Alert>]) {
        for alert in alerts.iter().filter(|alert| alert.topics.contains(&event.topic)) {
            let id = hash64(&[&alert.id.to_be_bytes(), &[event.topic as u8], event.cause.as_bytes()]);
            let existing = self.groups.remove(&id);
            let is_client_triggered = matches!(event.topic, Topic::Breach | Topic::Quota | Topic::Ban);
            if existing.is_none() && is_client_triggered && self.groups.len() >= MAX_GROUP_COUNT {
                metrics::ALERTS.with_label_values(&["dropped"]).inc();
                continue;
            }
            let (count, period_end, has_stored_count) = existing.map_or((0, UnixMicros::EPOCH, false), |existing| {
                (existing.event.count, existing.period_end, existing.has_stored_count)
            });
            let event = Event { count: count + event.count, ..event.clone() };
            self.groups.insert(id, AlertGroup { alert: alert.clone(), event, period_end, has_stored_count });
        }
    }

    async fn send_due_alerts(&mut self) {
        let store = self.store.clone();
        let now = store.clock.now();
        // Counts are stored shortly before a period ends, so that its message includes those of all instances.
        let is_due = |group: &AlertGroup| {
            group.period_end <= now || (group.event.count > 0 && group.period_end <= now + 3 * POLL_INTERVAL)
        };
        let due_groups: Vec<_> = self
            .groups
            .iter()
            .filter(|(_, group)| is_due(group))
            .map(|(id, group)| (*id, group.event.count, group.alert.every, group.event.topic))
            .collect();
        let store = &store;
        let query_store = |(id, count, every, topic)| async move {
            let should_query = store.health.is_up() && topic != Topic::Store;
            let result =
                if should_query { store.records.deduplicate_alert(id, count, every, now).await.ok() } else { None };
            (id, count, every, result)
        };
        let mut results = stream::iter(due_groups).map(query_store).buffer_unordered(MAX_CONCURRENT_QUERIES);
        while let Some((id, count, every, result)) = results.next().await {
            let is_stored = result.is_some() && count > 0;
            let AlertDedupResult { count, next: period_end } =
                result.unwrap_or_else(|| self.local_dedup.deduplicate(id, count, every, now));
            let Some(mut group) = self.groups.remove(&id) else { continue };
            if count > 0 {
                self.spawn_delivery(group.alert.clone(), Event { count, ..group.event.clone() });
            }
            group.has_stored_count = count == 0 && (group.has_stored_count || is_stored);
            (group.event.count, group.period_end) = (0, period_end);
            if period_end > now {
                self.groups.insert(id, group);
            }
        }
        self.local_dedup.remove_expired(now);
    }

    fn spawn_delivery(&mut self, alert: Arc<Alert>, event: Event) {
        let build_outbox = || {
            Arc::new(Outbox {
                backlog_permits: Arc::new(Semaphore::new(MAX_BACKLOG)),
                send_permits: Semaphore::new(MAX_CONCURRENT_DELIVERIES),
            })
        };
        let outbox = self.outboxes.entry((alert.id, event.topic)).or_insert_with(build_outbox).clone();
        let Ok(backlog_permit) = outbox.backlog_permits.clone().try_acquire_owned() else {
            return metrics::ALERTS.with_label_values(&["dropped"]).inc();
        };
        let (transport, clock) = (self.transport.clone(), self.store.clock.clone());
        let (pause, shutdown_token) =
            (self.pauses.entry(alert.receiver_id).or_default().clone(), self.flush_token.clone());
        self.deliveries.spawn(async move {
            let (_backlog_permit, _send_permit) = (backlog_permit, outbox.send_permits.acquire().await);
            let delivery =
                Delivery { transport: &*transport, clock: &clock, pause: &pause, shutdown_token: &shutdown_token };
            let result = delivery.send_event(&alert.receiver, &event).await;
            metrics::ALERTS.with_label_values(&[if result.is_ok() { "sent" } else { "failed" }]).inc();
            if let Err(error) = result {
                tracing::warn!(error = error.message, alert = event.message, "an alert could not be delivered");
            }
        });
    }
}
