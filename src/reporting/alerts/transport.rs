//! The HTTP client interface that alert delivery requires.

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::StatusCode;

use crate::config::Endpoint;
use crate::http::HeaderBlock;

#[async_trait]
pub trait AlertTransport: Send + Sync {
    /// Sends one POST request, without retries.
    async fn post_request(
        &self,
        endpoint: &Endpoint,
        headers: HeaderBlock,
        body: Bytes,
    ) -> Result<ReceiverResponse, NoResponse>;
}

pub struct ReceiverResponse {
    pub status: StatusCode,
    /// The delay in the `Retry-After` header.
    pub retry_after: Option<Duration>,
}

/// The connection failed or timed out before the response headers arrived.
#[derive(Debug)]
pub struct NoResponse;
