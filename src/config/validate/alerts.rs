//! Validates `[[alerts]]`.

use std::sync::Arc;

use lettre::message::{Mailbox, Mailboxes};
use lettre::{AsyncSmtpTransport, Tokio1Executor};
use url::{Host, Position, Url};

use super::upstreams::build_default_upstream;
use super::values::{parse_enum, parse_positive_duration};
use crate::config::diagnostic::Diagnostics;
use crate::config::error::invalid;
use crate::config::serde_helpers::{Spanned, SpannedString};
use crate::config::{Alert, Endpoint, InvalidValue, Receiver, Secret, Topic, Upstream, raw};
use crate::ratelimit::{MINUTE, SECOND, hash64};

pub(super) fn build_alert(raw: &Spanned<raw::Alert>, diagnostics: &mut Diagnostics<'_>) -> Option<Alert> {
    let topics: Vec<_> = match &raw.on {
        Some(names) => {
            names.iter().filter_map(|name| diagnostics.parse_value(name, parse_enum("event", &Topic::NAMED))).collect()
        }
        None => Topic::NAMED.iter().map(|named| named.1).collect(),
    };
    let every = diagnostics.parse_optional(&raw.every, parse_positive_duration).unwrap_or(15 * MINUTE);
    let (receiver, address) = match (&raw.slack, &raw.webhook, &raw.email) {
        (Some(url), None, None) => (Receiver::Slack(build_endpoint(url, diagnostics)?), format!("slack {}", **url)),
        (None, Some(webhook), None) => {
            let secret = diagnostics.parse_optional(&webhook.secret, Secret::parse);
            (
                Receiver::Webhook { endpoint: build_endpoint(&webhook.url, diagnostics)?, secret },
                format!("webhook {}", *webhook.url),
            )
        }
        (None, None, Some(raw)) => build_email_receiver(raw, diagnostics)?,
        _ => {
            diagnostics.report(raw.span(), "an alert needs exactly one of `slack`, `webhook` and `email`");
            return None;
        }
    };
    let id = hash64(&[address.as_bytes(), format!("{topics:?}").as_bytes()]);
    Some(Alert { id, receiver_id: hash64(&[address.as_bytes()]), receiver, topics, every })
}

fn build_endpoint(raw: &SpannedString, diagnostics: &mut Diagnostics<'_>) -> Option<Endpoint> {
    let (upstream, url) = build_default_upstream("alerts", raw, None, diagnostics)?;
    let target = Secret::new(&url[Position::BeforePath..Position::AfterQuery]);
    Some(Endpoint { upstream: Arc::new(Upstream { timeout: 10 * SECOND, ..upstream }), target })
}

fn build_email_receiver(raw: &raw::Email, diagnostics: &mut Diagnostics<'_>) -> Option<(Receiver, String)> {
    let smtp = diagnostics.parse_value(&raw.smtp, parse_smtp_url);
    let from = diagnostics.parse_value(&raw.from, |text| {
        text.parse::<Mailbox>().map_err(|_| invalid!("`{text}` is not an email address"))
    });
    let address_list = match &*raw.to {
        raw::Recipients::One(address) => address.trim().to_owned(),
        raw::Recipients::Several(addresses) => addresses.join(", "),
    };
    let to: Vec<_> = address_list.parse::<Mailboxes>().into_iter().flatten().collect();
    if to.is_empty() {
        diagnostics.report(raw.to.span(), "expected one or more valid email addresses");
    }
    let (smtp, from) = (smtp?, from?);
    Some((Receiver::Email { smtp: add_ehlo_name(smtp, &from), from, to }, format!("email {address_list}")))
}

/// lettre takes the EHLO name from the URL's path. Its default is `[127.0.0.1]`, which many servers reject.
fn add_ehlo_name(mut url: Url, sender: &Mailbox) -> Secret {
    if url.path().trim_matches('/').is_empty() {
        let domain = sender.email.domain();
        // `Host` converts an internationalized domain to ASCII.
        url.set_path(&Host::parse(domain).map_or_else(|_| domain.to_owned(), |host| host.to_string()));
    }
    Secret::new(url.as_str())
}

fn parse_smtp_url(text: &str) -> Result<Url, InvalidValue> {
    let build_error =
        || invalid!("the value is not a URL such as \"smtp://127.0.0.1:25\" or \"smtps://USER:PASSWORD@HOST\"");
    let text = if text.contains("://") { text.to_owned() } else { format!("smtp://{text}") };
    let mut url = Url::parse(&text).map_err(|_| build_error())?;
    // A password is sent unencrypted only to a loopback address.
    let is_local = matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
    if url.scheme() == "smtp" && url.password().is_some() && url.query().is_none() && !is_local {
        url.set_query(Some("tls=required"));
    }
    AsyncSmtpTransport::<Tokio1Executor>::from_url(url.as_str()).map_err(|_| build_error())?;
    Ok(url)
}
