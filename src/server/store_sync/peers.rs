//! Derives the membership from the heartbeats of the other instances.

use std::time::Duration;

use ahash::AHashMap;
use tokio::time::Instant;

use crate::limiter::HEARTBEAT_TIMEOUT;
use crate::ratelimit::UnixMicros;
use crate::store::Membership;

/// How long a silent instance's share of each budget stays reserved.
const PEER_EXPIRY: Duration = Duration::from_secs(30);
/// Appended to the name in the heartbeat of an instance that cannot reach some Cluster slots.
pub(super) const DEGRADED_SUFFIX: &str = "#degraded";

/// The other instances by name. They are stored in memory, since a Redis that restarts empty lists none.
#[derive(Default)]
pub(super) struct Peers(AHashMap<String, Peer>);

struct Peer {
    last_heartbeat: UnixMicros,
    last_degraded_heartbeat: UnixMicros,
    expires_at: Instant,
}

impl Peers {
    /// Call this after missed heartbeats, since the peers may have been active while this instance could not observe them.
    pub fn extend_expiries(&mut self) {
        self.0.values_mut().for_each(|peer| peer.expires_at = Instant::now() + PEER_EXPIRY);
    }

    /// A degraded peer may be using its share of a budget without Redis, so it counts as silent. The exception is when
    /// this instance `is_degraded` too: both have then lost the same master, and both use the other slots normally.
    pub fn update(
        &mut self,
        local_name: &str,
        mut heartbeats: Vec<(String, UnixMicros)>,
        now: UnixMicros,
        is_degraded: bool,
    ) -> Membership {
        // A peer that has left is removed last, so that its degraded heartbeat does not add it again.
        heartbeats.sort_by_key(|(_, timestamp)| *timestamp == UnixMicros::EPOCH);
        for (full_name, timestamp) in &heartbeats {
            let name = full_name.trim_end_matches(DEGRADED_SUFFIX);
            if *timestamp == UnixMicros::EPOCH {
                self.0.remove(name);
            } else if name != local_name && now - *timestamp < HEARTBEAT_TIMEOUT {
                let expires_at = Instant::now() + PEER_EXPIRY;
                let new_peer =
                    Peer { last_heartbeat: UnixMicros::EPOCH, last_degraded_heartbeat: UnixMicros::EPOCH, expires_at };
                let peer = self.0.entry(name.to_owned()).or_insert(new_peer);
                peer.expires_at = expires_at;
                *if name == full_name { &mut peer.last_heartbeat } else { &mut peer.last_degraded_heartbeat } =
                    *timestamp;
            }
        }
        self.0.retain(|_, peer| peer.expires_at > Instant::now());
        let is_silent = |peer: &&Peer| {
            now - peer.last_heartbeat >= HEARTBEAT_TIMEOUT
                && !(is_degraded && now - peer.last_degraded_heartbeat < HEARTBEAT_TIMEOUT)
        };
        Membership {
            instance_count: self.0.len() as u32 + 1,
            silent_count: self.0.values().filter(is_silent).count() as u32,
            rank: self.0.keys().filter(|name| name.as_str() < local_name).count() as u32,
        }
    }
}
