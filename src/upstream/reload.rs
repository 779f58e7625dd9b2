//! Applies a reloaded config to requests that have not been sent yet.

use std::sync::Arc;

use ahash::AHashMap;
use tokio_util::sync::CancellationToken;

use super::request::UpstreamRequest;
use crate::config::{Config, Upstream};
use crate::error::{ProxyError, Rejection};
use crate::ratelimit::SECOND;

/// The upstreams of one config.
#[derive(Default)]
pub(super) struct UpstreamConfigs {
    by_name: AHashMap<Arc<str>, Arc<Upstream>>,
    /// True if this config or an earlier one has `server.shadow`, which forwards requests without a valid key.
    has_had_shadow_mode: bool,
    /// Cancelled when a reload replaces this config.
    pub reload_token: CancellationToken,
}

impl UpstreamConfigs {
    pub fn new(config: &Config, previous: &Self) -> Self {
        Self {
            by_name: config.upstreams.iter().map(|upstream| (upstream.name.clone(), upstream.clone())).collect(),
            has_had_shadow_mode: config.server.shadow || previous.has_had_shadow_mode,
            reload_token: CancellationToken::new(),
        }
    }

    /// Returns `request` for this config's upstream of the same name, or `None` if it has that upstream already or the
    /// upstream was removed. Returns `Err` if the request must be admitted and built again, so that its client retries.
    pub fn update_request(&self, request: &UpstreamRequest) -> Result<Option<Box<UpstreamRequest>>, ProxyError> {
        let old = &request.upstream;
        let Some(new) = self.by_name.get(&old.name).filter(|new| !Arc::ptr_eq(old, new)) else { return Ok(None) };
        let get_forwarding_mode =
            |upstream: &Upstream| (upstream.is_third_party, upstream.preserve_host, upstream.preset);
        let may_expose_credentials = self.has_had_shadow_mode && new.has_credentials() && !old.has_credentials();
        if get_forwarding_mode(old) != get_forwarding_mode(new) || may_expose_credentials {
            return Err(ProxyError::Rejected(Rejection::BudgetExhausted { wait: SECOND }));
        }
        let mut updated = Box::new(UpstreamRequest { upstream: new.clone(), ..request.clone() });
        updated.headers.retain(|name| !new.sets_header(name));
        Ok(Some(updated))
    }
}
