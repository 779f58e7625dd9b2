//! A validated `[upstreams.NAME]` table.

use std::path::PathBuf;
use std::sync::Arc;

use crate::http::HeaderBlock;
use crate::ratelimit::{Limit, Micros, SubjectId, Window};

/// A vendor API whose limits and conventions are built in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preset {
    Airtable,
}

#[derive(Debug)]
pub struct Upstream {
    pub name: Arc<str>,
    /// The subject of all of its budgets, so that they share one Redis Cluster slot.
    pub subject: SubjectId,
    /// The subject of the budgets that all Airtable upstreams with this origin share.
    pub origin_id: SubjectId,
    /// A hash of the name, URL and credentials, so that a change to any of them invalidates cached responses.
    pub fingerprint: u64,
    pub origin: Origin,
    /// The value of the `Host` request header.
    pub authority: String,
    /// Empty, or a path without a trailing slash.
    pub prefix: String,
    /// With [`LoadMode::Command`](crate::config::LoadMode::Command), only the names are loaded.
    pub headers: HeaderBlock,
    pub preset: Option<Preset>,
    pub is_third_party: bool,
    pub preserve_host: bool,
    /// The upstream's budget, including any concurrency limit.
    pub limits: Vec<Limit>,
    /// The budget of each Airtable base.
    pub base_limits: Vec<Limit>,
    pub max_wait: Micros,
    pub timeout: Micros,
    pub retry: Retry,
    /// True if a 429 response pauses the upstream, and failed requests are retried.
    pub is_managed: bool,
    /// True if a route caches its responses, which a write must then invalidate.
    pub is_cached: bool,
}

impl Upstream {
    pub fn find_monthly_limit(&self) -> Option<&Limit> {
        self.limits.iter().find(|limit| limit.rate.window == Window::Month && !limit.is_shadow)
    }

    pub fn sets_header(&self, name: &[u8]) -> bool {
        self.headers.iter().any(|(header_name, _)| header_name.eq_ignore_ascii_case(name))
    }

    pub fn has_credentials(&self) -> bool {
        !self.headers.as_bytes().is_empty()
    }
}

#[derive(Clone, Debug)]
pub enum Origin {
    Tcp {
        host: Arc<str>,
        port: u16,
        tls: Option<Arc<rustls::ClientConfig>>,
    },
    Unix(PathBuf),
    /// A command did not load `url`. A server's config never has this variant.
    NotLoaded,
}

#[derive(Clone, Copy, Debug)]
pub struct Retry {
    pub attempts: u32,
    /// `None` selects exponential backoff.
    pub delay: Option<Micros>,
}
