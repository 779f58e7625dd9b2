//! The facts about a request that are known before its admission.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use http::HeaderMap;
use smallvec::SmallVec;

use super::session::DownstreamSession;
use super::worker::Worker;
use crate::admission::ConfigSnapshot;
use crate::http::find_client_address;
use crate::ratelimit::UnixMicros;

/// The longest `X-Request-Id` that is accepted from a trusted proxy, in bytes.
const MAX_REQUEST_ID_LENGTH: usize = 128;

type RequestId = SmallVec<u8, 40>;

/// Immutable. A request that is checked again after a reload gets a new context.
pub(super) struct RequestContext<'a> {
    pub worker: &'a Worker,
    pub snapshot: &'a Arc<ConfigSnapshot>,
    pub arrived_at: UnixMicros,
    pub request_id: RequestId,
    pub client_ip: IpAddr,
    pub is_from_trusted_proxy: bool,
}

impl<'a> RequestContext<'a> {
    pub fn new(
        worker: &'a Worker,
        snapshot: &'a Arc<ConfigSnapshot>,
        session: &DownstreamSession<'_>,
        arrived_at: UnixMicros,
    ) -> Self {
        let (headers, peer_ip) = (&session.get_head().headers, session.peer.ip);
        let trusted_proxies = &snapshot.config.server.trusted_proxies;
        let is_from_trusted_proxy = trusted_proxies.iter().any(|network| network.contains(&peer_ip));
        let (client_ip, request_id) = if is_from_trusted_proxy {
            let forwarded_for = headers.get_all("x-forwarded-for").into_iter().map(|value| value.as_bytes());
            (find_client_address(peer_ip, forwarded_for, trusted_proxies), parse_request_id(headers))
        } else {
            if session.header_presence.forwarded_for {
                log_ignored_forwarded_for(peer_ip);
            }
            (peer_ip, None)
        };
        let request_id = request_id.unwrap_or_else(generate_request_id);
        Self { worker, snapshot, arrived_at, request_id, client_ip, is_from_trusted_proxy }
    }
}

fn parse_request_id(headers: &HeaderMap) -> Option<RequestId> {
    let id = headers.get("x-request-id")?.as_bytes();
    ((1..=MAX_REQUEST_ID_LENGTH).contains(&id.len()) && id.iter().all(u8::is_ascii_graphic)).then(|| id.into())
}

fn generate_request_id() -> RequestId {
    let mut id = SmallVec::from([0; 32]);
    let _ = hex::encode_to_slice(rand::random::<u128>().to_le_bytes(), &mut id);
    id
}

/// Logs once per process.
fn log_ignored_forwarded_for(peer: IpAddr) {
    static IS_LOGGED: AtomicBool = AtomicBool::new(false);
    if !IS_LOGGED.load(Ordering::Relaxed) && !IS_LOGGED.swap(true, Ordering::Relaxed) {
        tracing::warn!(%peer, "X-Forwarded-For is ignored; if this peer is your load balancer, list it in [server] trusted_proxies");
    }
}
