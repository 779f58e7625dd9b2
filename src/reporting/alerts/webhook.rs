//! One HTTP request to Slack or a webhook.

use bytes::Bytes;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::AlertTransport;
use super::error::{DeliveryError, ErrorKind};
use crate::config::{Endpoint, Secret};
use crate::http::HeaderBlock;

pub(super) async fn post_json(
    endpoint: &Endpoint,
    body: &str,
    secret: Option<&Secret>,
    transport: &dyn AlertTransport,
) -> Result<(), DeliveryError> {
    let mut headers = HeaderBlock::default().with("Content-Type", "application/json").with("User-Agent", "tollgate");
    if let Some(secret) = secret {
        let signer =
            Hmac::<Sha256>::new_from_slice(secret.expose().as_bytes()).expect("HMAC takes a key of any length");
        headers.add(
            "X-Tollgate-Signature",
            format!("sha256={}", hex::encode(signer.chain_update(body).finalize().into_bytes())),
        );
    }
    let authority = &endpoint.upstream.authority;
    let Ok(response) = transport.post_request(endpoint, headers, Bytes::copy_from_slice(body.as_bytes())).await else {
        return Err(DeliveryError { kind: ErrorKind::Transient, message: format!("no response from {authority}") });
    };
    let kind = match (response.status.as_u16(), response.retry_after) {
        (200..=299, _) => return Ok(()),
        (400.., Some(retry_after)) => ErrorKind::Throttled { retry_after },
        (429, None) => ErrorKind::Throttled { retry_after: std::time::Duration::ZERO },
        (408 | 425 | 500.., None) => ErrorKind::Transient,
        _ => ErrorKind::Permanent,
    };
    Err(DeliveryError { kind, message: format!("{authority} responded with status {}", response.status) })
}
