//! The input and the result of a counter store: counter identifiers, updates and transactions.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use smallvec::SmallVec;

use super::{Micros, UnixMicros};

/// The subject whose requests are counted, as a truncated SHA-256 hash, so that no store holds text from a client.
///
/// The lowest bit of the last byte is set if the subject is untrusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SubjectId(pub [u8; 16]);

impl SubjectId {
    pub fn from_account(name: &str) -> Self {
        Self::new(b"account", name.as_bytes(), false)
    }

    pub fn from_key(id: &str) -> Self {
        Self::new(b"key", id.as_bytes(), false)
    }

    /// Returns the subject for a name from the config, such as an upstream's.
    pub fn from_name(name: &str) -> Self {
        Self::new(b"shared", name.as_bytes(), false)
    }

    /// Returns the subject for an address or a header value. Clients can create any number of these, so the in-memory
    /// stores bound their count.
    pub fn from_untrusted(kind: &[u8], value: &[u8]) -> Self {
        Self::new(kind, value, true)
    }

    pub fn is_untrusted(self) -> bool {
        self.0[15] & 1 == 1
    }

    fn new(kind: &[u8], value: &[u8], is_untrusted: bool) -> Self {
        let mut id: [u8; 16] = compute_digest(&[kind, value]);
        id[15] = id[15] & !1 | u8::from(is_untrusted);
        Self(id)
    }
}

/// Identifies the counters of one subject in one scope: a route, an upstream or the plans.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CounterSetKey {
    #[serde(rename = "caller")]
    pub subject: SubjectId,
    pub scope: u64,
}

impl CounterSetKey {
    /// Returns the key in the scope that all plans share, so that a change of plan preserves the counts.
    pub fn for_plan(subject: SubjectId) -> Self {
        Self { subject, scope: 0 }
    }

    pub fn is_plan_scope(self) -> bool {
        self.scope == 0
    }
}

/// Identifies a counter within a counter set. It has 52 bits, so that a Lua number represents it exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CounterId(pub u64);

impl CounterId {
    pub fn new(kind: &str, name: &str) -> Self {
        Self(hash64(&[kind.as_bytes(), name.as_bytes()]) >> 12)
    }
}

/// Returns a hash of `parts` that is equal on every instance and in every release. Stored keys depend on it.
pub fn hash64(parts: &[&[u8]]) -> u64 {
    u64::from_be_bytes(compute_digest(parts))
}

/// Returns the first `N` bytes of the SHA-256 of `parts`, each preceded by its length as a big-endian `u32`.
fn compute_digest<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u32).to_be_bytes());
        hasher.update(part);
    }
    let hash = hasher.finalize();
    std::array::from_fn(|index| hash[index])
}

/// How an update changes its counter. The discriminants are part of the protocol with `counters.lua`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UpdateMode {
    /// Adds the amount. Rejects the whole transaction if the amount is not available.
    Acquire = 1,
    /// Adds the amount if it is available, and never rejects the transaction. Shadow limits use it.
    AcquireIfAvailable = 2,
    /// Adds the amount regardless of the capacity.
    ForceAdd = 3,
    /// Subtracts an amount that was added earlier. It is applied even if the transaction is rejected.
    Release = 4,
    /// Raises the counter to the amount, if it is lower.
    RaiseTo = 5,
    /// Only returns the counter's state.
    Read = 6,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Algorithm {
    /// The whole amount is removed from the counter at `expires`.
    ExpiryLog { expires: UnixMicros },
    /// The counter drains by `rate` per microsecond.
    LeakyBucket { rate: f64 },
}

/// One operation on one counter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CounterUpdate {
    pub key: CounterSetKey,
    pub counter: CounterId,
    pub mode: UpdateMode,
    pub amount: f64,
    pub capacity: f64,
    pub algorithm: Algorithm,
}

impl CounterUpdate {
    pub fn with_mode(self, mode: UpdateMode) -> Self {
        Self { mode, ..self }
    }

    /// Returns true if this update added its whole amount, given that its transaction was allowed and returned `state`.
    pub fn was_applied(&self, state: &CounterState, scheduled_at: UnixMicros) -> bool {
        let is_applied = matches!(self.mode, UpdateMode::Acquire | UpdateMode::ForceAdd)
            || (self.mode == UpdateMode::AcquireIfAvailable && state.available_at <= scheduled_at);
        is_applied && self.amount > 0.0
    }

    /// Returns the update that reverts this one, which was applied `elapsed` ago.
    ///
    /// The part that a leaky bucket may have drained since is not released, because other requests may already have
    /// used that capacity.
    pub fn to_release(self, elapsed: Micros) -> Self {
        let amount = match self.algorithm {
            Algorithm::ExpiryLog { .. } => self.amount,
            Algorithm::LeakyBucket { rate } => (self.amount - rate * elapsed.as_micros().max(0) as f64).max(0.0),
        };
        Self { mode: UpdateMode::Release, amount, ..self }
    }
}

/// Updates whose amounts are added atomically: all of them or none.
#[derive(Clone, Debug)]
pub struct Transaction {
    pub now: UnixMicros,
    /// When the request will be sent. A time after `now` reserves quota that becomes available by then.
    pub scheduled_at: UnixMicros,
    pub updates: SmallVec<CounterUpdate, 2>,
}

impl Transaction {
    pub fn new(now: UnixMicros, updates: impl IntoIterator<Item = CounterUpdate>) -> Self {
        Self { now, scheduled_at: now, updates: updates.into_iter().collect() }
    }
}

/// The state of a counter after a transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CounterState {
    pub used: f64,
    /// When the oldest entry of an expiry log expires, or a leaky bucket is empty. `now` if the counter is empty.
    pub next_expiry: UnixMicros,
    /// When the update's amount is available, computed before the amount is added.
    pub available_at: UnixMicros,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TransactionResult {
    pub is_allowed: bool,
    /// One state for each update, in the same order.
    pub states: SmallVec<CounterState, 2>,
}
