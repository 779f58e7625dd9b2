//! Counts the writes to each upstream or budget scope. A cached response is valid while its scope's count is unchanged.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ahash::{AHashMap, AHashSet};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::config::Upstream;
use crate::ratelimit::hash64;
use crate::upstream::profile::get_profile;
use crate::upstream::{AttemptError, Response, UpstreamRequest};

/// Scopes that hash to one counter invalidate each other, which is rare and costs one extra fetch.
const SCOPE_COUNT: usize = 8192;
const FIRST_REPEAT_DELAY: Duration = Duration::from_secs(1);

pub struct InvalidationIndex {
    write_counts: Box<[AtomicU64]>,
    /// The scopes whose writes on this instance have not been published to the other instances.
    unpublished_scopes: Mutex<AHashSet<usize>>,
    /// The scopes with a write that got no response, which the upstream may still apply.
    unconfirmed_writes: Mutex<AHashMap<usize, UnconfirmedWrite>>,
}

struct UnconfirmedWrite {
    failed_at: Instant,
    /// The delays after `failed_at` of the next invalidation and of the last one.
    next_delay: Duration,
    max_delay: Duration,
}

/// A scope's write count, read before a request is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Generation {
    scope: usize,
    write_count: u64,
}

impl Default for InvalidationIndex {
    fn default() -> Self {
        Self {
            write_counts: (0..SCOPE_COUNT).map(|_| AtomicU64::new(0)).collect(),
            unpublished_scopes: Mutex::default(),
            unconfirmed_writes: Mutex::default(),
        }
    }
}

impl InvalidationIndex {
    pub fn get_generation(&self, upstream: &Upstream, budget_scope: Option<&str>) -> Generation {
        let scope = compute_scope_index(upstream, budget_scope);
        Generation { scope, write_count: self.write_counts[scope].load(Ordering::Acquire) }
    }

    pub fn is_current(&self, generation: Generation) -> bool {
        self.write_counts[generation.scope].load(Ordering::Acquire) == generation.write_count
    }

    /// Invalidates the scope of `request` if it is a write that the upstream may have applied.
    pub fn record_attempt(&self, request: &UpstreamRequest, result: &Result<Response, AttemptError>) {
        let may_have_applied =
            result.as_ref().map_or_else(|failure| failure.maybe_sent, |response| !response.status.is_client_error());
        if (request.upstream.is_cached || get_profile(&request.upstream).is_some())
            && may_have_applied
            && !request.is_read()
        {
            let scope = compute_scope_index(&request.upstream, request.find_budget_scope().as_deref());
            self.record_write(scope);
            if result.is_err() {
                let write = UnconfirmedWrite {
                    failed_at: Instant::now(),
                    next_delay: FIRST_REPEAT_DELAY,
                    max_delay: request.upstream.timeout.to_std(),
                };
                self.unconfirmed_writes.lock().insert(scope, write);
            }
        }
    }

    /// Invalidates again after each write that got no response, at growing intervals up to the upstream's `timeout`.
    pub fn repeat_invalidations(&self) {
        self.unconfirmed_writes.lock().retain(|&scope, write| {
            if write.failed_at.elapsed() < write.next_delay {
                return true;
            }
            self.record_write(scope);
            let is_last_repeat = write.next_delay >= write.max_delay;
            write.next_delay = (4 * write.next_delay).min(write.max_delay);
            !is_last_repeat
        });
    }

    fn record_write(&self, scope: usize) {
        self.invalidate(scope);
        self.unpublished_scopes.lock().insert(scope);
    }

    pub fn invalidate(&self, scope: usize) {
        self.write_counts[scope % SCOPE_COUNT].fetch_add(1, Ordering::AcqRel);
    }

    pub fn take_unpublished(&self) -> AHashSet<usize> {
        std::mem::take(&mut self.unpublished_scopes.lock())
    }

    /// Marks `scope` as unpublished again after its publication failed.
    pub fn defer_publication(&self, scope: usize) {
        self.unpublished_scopes.lock().insert(scope);
    }
}

/// A budget scope, such as an Airtable base, has one index across upstreams, which can differ only in their tokens.
fn compute_scope_index(upstream: &Upstream, budget_scope: Option<&str>) -> usize {
    let name =
        budget_scope.map_or([b"upstream", upstream.name.as_bytes()], |budget_scope| [b"base", budget_scope.as_bytes()]);
    hash64(&name) as usize % SCOPE_COUNT
}
