//! Delivers one message to one receiver, and decides whether and when to retry.

use std::time::Duration;

use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::AlertTransport;
use super::email::EmailDelivery;
use super::error::{DeliveryError, ErrorKind};
use super::webhook::post_json;
use crate::config::Receiver;
use crate::ratelimit::Clock;
use crate::telemetry::Event;

const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);
/// Bounds how long one `Retry-After` header can delay a receiver's alerts.
const MAX_PAUSE: Duration = Duration::from_mins(5);
/// The number of transient errors that ends a delivery.
const MAX_ERROR_COUNT: u32 = 3;
/// The attempt limit, including throttled attempts.
const MAX_ATTEMPT_COUNT: u32 = 10;

/// The time before which no message is sent to one receiver.
#[derive(Default)]
pub(super) struct ReceiverPause(Mutex<Option<Instant>>);

pub(super) struct Delivery<'a> {
    pub transport: &'a dyn AlertTransport,
    pub clock: &'a Clock,
    pub pause: &'a ReceiverPause,
    pub shutdown_token: &'a CancellationToken,
}

impl Delivery<'_> {
    pub async fn send_event(&self, receiver: &Receiver, event: &Event) -> Result<(), DeliveryError> {
        let text =
            if event.count > 1 { format!("{} ({} times)", event.message, event.count) } else { event.message.clone() };
        let (endpoint, body, secret) = match receiver {
            Receiver::Slack(endpoint) => {
                let escaped = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
                (endpoint, json!({ "text": format!("tollgate: {escaped}"), "mrkdwn": false }), None)
            }
            Receiver::Webhook { endpoint, secret } => {
                let time = self.clock.get_timestamp();
                let body = json!({ "event": event.topic, "key": event.key, "message": event.message, "count": event.count, "time": time });
                (endpoint, body, secret.as_ref())
            }
            Receiver::Email { smtp, from, to } => {
                let email = EmailDelivery::new(smtp, from, to, &text)
                    .map_err(|error| DeliveryError { kind: ErrorKind::Permanent, message: error.to_string() })?;
                return email.finish(self.send_with_retries(|| email.send_to_pending_recipients()).await);
            }
        };
        let body = body.to_string();
        self.send_with_retries(|| post_json(endpoint, &body, secret, self.transport)).await
    }

    async fn send_with_retries<F>(&self, send: impl Fn() -> F) -> Result<(), DeliveryError>
    where
        F: Future<Output = Result<(), DeliveryError>>,
    {
        let (mut attempt_count, mut error_count, mut delay) = (0, 0, MIN_RETRY_DELAY);
        loop {
            self.pause.wait_until_over().await;
            let Err(error) = send().await else { return Ok(()) };
            attempt_count += 1;
            match error.kind {
                ErrorKind::Permanent => return Err(error),
                ErrorKind::Transient => error_count += 1,
                ErrorKind::Throttled { retry_after } => {
                    let pause = retry_after.clamp(MIN_RETRY_DELAY, MAX_PAUSE);
                    self.pause.extend_by(pause);
                    tracing::info!(error = error.message, ?pause, "an alert receiver throttled a request");
                }
            }
            if error_count == MAX_ERROR_COUNT || attempt_count == MAX_ATTEMPT_COUNT {
                return Err(error);
            }
            // A shutdown shortens `delay` to `MIN_RETRY_DELAY`, so that a retry fits in the flush timeout.
            sleep(MIN_RETRY_DELAY).await;
            self.shutdown_token.run_until_cancelled(sleep(delay - MIN_RETRY_DELAY)).await;
            delay = (delay * 4).min(MAX_RETRY_DELAY);
        }
    }
}

impl ReceiverPause {
    fn extend_by(&self, duration: Duration) {
        let mut end = self.0.lock();
        *end = (*end).max(Some(Instant::now() + duration));
    }

    fn get_end(&self) -> Option<Instant> {
        self.0.lock().filter(|end| *end > Instant::now())
    }

    async fn wait_until_over(&self) {
        while let Some(end) = self.get_end() {
            sleep_until(end).await;
        }
    }
}
