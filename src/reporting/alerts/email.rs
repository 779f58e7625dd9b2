//! One email over SMTP, with a separate result for each recipient.

use std::time::Duration;

use lettre::address::Envelope;
use lettre::message::Mailbox;
use lettre::message::header::ContentType;
use lettre::{Address, AsyncSmtpTransport, AsyncTransport, Message, Tokio1Executor};
use parking_lot::Mutex;

use super::error::{DeliveryError, ErrorKind};
use crate::config::Secret;

const SMTP_TIMEOUT: Duration = Duration::from_secs(20);
/// Replies about the session (service unavailable, authentication), which no recipient can cause.
const SESSION_REPLY_CODES: [u16; 6] = [421, 454, 530, 534, 535, 538];

pub(super) struct EmailDelivery {
    transport: AsyncSmtpTransport<Tokio1Executor>,
    sender: Address,
    /// Formatted once, so that every attempt has the same `Message-ID`.
    message: Vec<u8>,
    state: Mutex<State>,
}

struct State {
    /// Recipients that the server has neither accepted nor permanently rejected.
    pending_recipients: Vec<Address>,
    has_delivered: bool,
}

struct TransactionError {
    error: DeliveryError,
    /// True if the message was certainly not accepted, and a single recipient may be the cause.
    may_concern_recipient: bool,
}

impl EmailDelivery {
    pub fn new(smtp: &Secret, from: &Mailbox, to: &[Mailbox], text: &str) -> anyhow::Result<Self> {
        let subject: String = format!("tollgate: {text}").chars().filter(|c| !c.is_control()).take(120).collect();
        let message = to.iter().cloned().fold(Message::builder(), |message, to| message.to(to));
        // Large mail services reject a message without a `Message-ID`.
        let message = message.message_id(Some(format!("<{:032x}@{}>", rand::random::<u128>(), from.email.domain())));
        let message =
            message.from(from.clone()).subject(subject).header(ContentType::TEXT_PLAIN).body(text.to_owned())?;
        Ok(Self {
            transport: AsyncSmtpTransport::<Tokio1Executor>::from_url(smtp.expose())?.build(),
            sender: from.email.clone(),
            message: message.formatted(),
            state: Mutex::new(State { pending_recipients: message.envelope().to().to_vec(), has_delivered: false }),
        })
    }

    /// Sends one transaction for all pending recipients. lettre does not report which recipient a server
    /// rejected, so a rejected transaction is split into one for each recipient.
    pub async fn send_to_pending_recipients(&self) -> Result<(), DeliveryError> {
        let recipients = self.state.lock().pending_recipients.clone();
        match self.run_transaction(&recipients).await {
            Err(error) if error.may_concern_recipient && recipients.len() > 1 => {}
            result => return result.map_err(|error| error.error),
        }
        let mut result = Ok(());
        for recipient in &recipients {
            let Err(TransactionError { error, .. }) = self.run_transaction(std::slice::from_ref(recipient)).await
            else {
                continue;
            };
            if matches!(error.kind, ErrorKind::Permanent) {
                log_undelivered_recipient(recipient, &error.message);
                self.state.lock().pending_recipients.retain(|pending| pending != recipient);
            }
            // A transient error takes precedence, because its recipient needs a retry.
            if !matches!(result, Err(DeliveryError { kind: ErrorKind::Transient, .. })) {
                result = Err(error);
            }
        }
        result
    }

    /// Logs the recipients that are still pending. Returns `Ok` if at least one recipient got the message.
    pub fn finish(&self, last_result: Result<(), DeliveryError>) -> Result<(), DeliveryError> {
        let (Err(error), state) = (last_result, self.state.lock()) else { return Ok(()) };
        state.pending_recipients.iter().for_each(|recipient| log_undelivered_recipient(recipient, &error.message));
        if state.has_delivered { Ok(()) } else { Err(error) }
    }

    /// On success, removes `recipients` from `pending_recipients`.
    async fn run_transaction(&self, recipients: &[Address]) -> Result<(), TransactionError> {
        let build_error = |kind, message, may_concern_recipient| TransactionError {
            error: DeliveryError { kind, message },
            may_concern_recipient,
        };
        let envelope = Envelope::new(Some(self.sender.clone()), recipients.to_vec())
            .map_err(|error| build_error(ErrorKind::Permanent, error.to_string(), false))?;
        tokio::time::timeout(SMTP_TIMEOUT, self.transport.send_raw(&envelope, &self.message))
            .await
            .map_err(|_| build_error(ErrorKind::Transient, format!("SMTP timeout after {SMTP_TIMEOUT:?}"), false))?
            .map_err(|error| {
                let is_permanent = error.is_permanent() || error.is_client();
                let kind = if is_permanent { ErrorKind::Permanent } else { ErrorKind::Transient };
                // A client error includes a non-ASCII address on a server without SMTPUTF8.
                let may_concern_recipient =
                    error.status().map_or(error.is_client(), |code| !SESSION_REPLY_CODES.contains(&code.into()));
                build_error(kind, error.to_string(), may_concern_recipient)
            })?;
        let mut state = self.state.lock();
        state.pending_recipients.retain(|pending| !recipients.contains(pending));
        state.has_delivered = true;
        Ok(())
    }
}

fn log_undelivered_recipient(recipient: &Address, error: &str) {
    tracing::warn!(%recipient, error, "an alert email did not reach a recipient");
}
