//! Sends the HTTP requests of alerts through the upstream client.

use std::sync::Arc;

use arc_swap::ArcSwap;
use async_trait::async_trait;
use bytes::Bytes;
use http::Method;

use crate::admission::ConfigSnapshot;
use crate::config::Endpoint;
use crate::http::HeaderBlock;
use crate::limiter::WaiterLimits;
use crate::ratelimit::{Clock, SubjectId};
use crate::reporting::alerts::{AlertTransport, Alerts, NoResponse, ReceiverResponse};
use crate::store::Store;
use crate::upstream::{BufferedBody, UpstreamClient, UpstreamRequest, parse_retry_after};

/// Returns an `Alerts` that reads its receivers from the current `snapshot`, and sends through `client`.
pub(super) fn build_alerts(
    snapshot: Arc<ArcSwap<ConfigSnapshot>>,
    client: Arc<UpstreamClient>,
    store: Arc<Store>,
) -> Alerts {
    let transport = UpstreamAlertTransport { snapshot: snapshot.clone(), client, clock: store.clock.clone() };
    Alerts::new(move || snapshot.load().config.alerts.clone(), Arc::new(transport), store)
}

struct UpstreamAlertTransport {
    snapshot: Arc<ArcSwap<ConfigSnapshot>>,
    client: Arc<UpstreamClient>,
    clock: Arc<Clock>,
}

#[async_trait]
impl AlertTransport for UpstreamAlertTransport {
    async fn post_request(
        &self,
        endpoint: &Endpoint,
        headers: HeaderBlock,
        body: Bytes,
    ) -> Result<ReceiverResponse, NoResponse> {
        let request =
            UpstreamRequest::new(&endpoint.upstream, Method::POST, endpoint.target.expose().to_owned(), headers);
        let caps = self.snapshot.load().config.caps;
        let waiter_limits = WaiterLimits { subject: SubjectId::from_name("alerts"), caps: &caps };
        let mut body = BufferedBody::new(body);
        let response = self.client.send(&request, &mut body, waiter_limits).await.map_err(|_| NoResponse)?;
        let retry_after = parse_retry_after(&response.headers, self.clock.now()).map(|delay| delay.to_std());
        Ok(ReceiverResponse { status: response.status, retry_after })
    }
}
