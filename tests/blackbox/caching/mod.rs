//! Cached routes, and Airtable tables as APIs.

mod airtable;
mod cache_key;
mod invalidation;
mod responses;
mod single_flight;
mod tables;

use crate::support::{ASH, Config, RequestBuilderExt, Response, Tollgate, Upstream};

const SHARED: &str = "{ ttl = '1h', shared = true }";

fn build_cached_config(upstream: &Upstream, settings: &str, cache: &str) -> Config {
    Config::quiet(&upstream.url())
        .upstream(settings)
        .plan("limits = ['10000/hour']")
        .tables(&format!("[[routes]]\npath = '/'\ncache = {cache}"))
}

/// Responds to each request with its index as the body.
fn start_counting_upstream() -> Upstream {
    Upstream::with_handler(|request| async move { request.index.to_string() })
}

async fn send_get(tollgate: &Tollgate, path: &str) -> Response {
    tollgate.get(path).key(ASH).fetch().await
}

/// Returns true if `Cache-Status` contains `expected`.
fn has_cache_status(response: &Response, expected: &str) -> bool {
    response.header("cache-status").is_some_and(|status| status.contains(expected))
}
