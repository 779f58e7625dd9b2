//! A bounded channel from event sources to the alert task. If it is full, events are dropped instead of blocking.

use std::sync::OnceLock;

use tokio::sync::mpsc;

use super::{Event, metrics};

const CAPACITY: usize = 20_000;

static SENDER: OnceLock<mpsc::Sender<Event>> = OnceLock::new();

/// Returns the receiver of all later events. Only the first call's receiver gets any.
pub fn listen() -> mpsc::Receiver<Event> {
    let (sender, receiver) = mpsc::channel(CAPACITY);
    let _ = SENDER.set(sender);
    receiver
}

pub fn emit(event: Event) {
    if SENDER.get().is_some_and(|sender| sender.try_send(event).is_err()) {
        metrics::ALERTS.with_label_values(&["dropped"]).inc();
    }
}
