//! A request to an upstream, without its body.

use std::borrow::Cow;
use std::sync::Arc;

use http::{HeaderValue, Method};

use super::profile::get_profile;
use crate::config::Upstream;
use crate::http::HeaderBlock;

#[derive(Clone, Debug)]
pub struct UpstreamRequest {
    pub upstream: Arc<Upstream>,
    pub method: Method,
    /// The path and query relative to the upstream's URL.
    pub target: String,
    /// Excludes `Host`, the framing headers and the upstream's configured `headers`.
    pub headers: HeaderBlock,
    /// Overrides the upstream's authority in `Host`.
    pub host: Option<HeaderValue>,
    pub is_websocket: bool,
    /// Identifies the downstream connection within this process. `None` for a request without a client.
    pub downstream_connection_id: Option<u64>,
}

impl UpstreamRequest {
    pub fn new(upstream: &Arc<Upstream>, method: Method, target: String, headers: HeaderBlock) -> Self {
        Self {
            upstream: upstream.clone(),
            method,
            target,
            headers,
            host: None,
            is_websocket: false,
            downstream_connection_id: None,
        }
    }

    pub fn is_read(&self) -> bool {
        self.method.is_safe()
            || get_profile(&self.upstream).is_some_and(|profile| profile.is_read(&self.method, &self.get_full_target()))
    }

    pub fn is_idempotent(&self) -> bool {
        self.method.is_idempotent() || self.is_read()
    }

    /// Returns the part of the API that has a separate budget, if the upstream's profile defines one.
    pub fn find_budget_scope(&self) -> Option<String> {
        get_profile(&self.upstream)?.find_budget_scope(&self.get_full_target())
    }

    pub fn get_full_target(&self) -> Cow<'_, str> {
        match self.upstream.prefix.as_str() {
            "" => self.target.as_str().into(),
            prefix => [prefix, &self.target].concat().into(),
        }
    }
}
