//! Request coalescing: one of several concurrent misses fetches from the upstream, and the others wait for it.

use std::collections::hash_map;
use std::sync::Arc;

use ahash::AHashMap;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::Generation;
use super::entry::Entry;
use crate::config::Digest;
use crate::error::ProxyError;

/// Includes the generation, so that a read that follows a write never joins a fetch that started before it.
pub(super) type FetchId = (Digest, Generation);

#[derive(Clone, Default)]
pub(super) struct SingleFlight(Arc<Mutex<AHashMap<FetchId, watch::Receiver<Option<FetchResult>>>>>);

/// The result that a leader publishes to its followers.
#[derive(Clone)]
pub(super) enum FetchResult {
    /// A response that is valid for every read with this variant key, whether or not it is stored.
    Response(Arc<Entry>, Digest),
    Error(ProxyError),
    /// The result applies only to the leader's request.
    NotShareable,
}

pub(super) enum FetchRole {
    Leader(FetchLeader),
    Follower(FetchFollower),
}

pub(super) struct FetchLeader {
    single_flight: SingleFlight,
    id: FetchId,
    result_sender: watch::Sender<Option<FetchResult>>,
}

pub(super) struct FetchFollower(watch::Receiver<Option<FetchResult>>);

impl SingleFlight {
    pub fn join(&self, id: FetchId) -> FetchRole {
        match self.0.lock().entry(id) {
            hash_map::Entry::Occupied(entry) => FetchRole::Follower(FetchFollower(entry.get().clone())),
            hash_map::Entry::Vacant(entry) => {
                let (result_sender, result_receiver) = watch::channel(None);
                entry.insert(result_receiver);
                FetchRole::Leader(FetchLeader { single_flight: self.clone(), id, result_sender })
            }
        }
    }
}

impl FetchLeader {
    pub fn publish_result(self, fetch_result: FetchResult) {
        self.result_sender.send_replace(Some(fetch_result));
    }
}

impl Drop for FetchLeader {
    fn drop(&mut self) {
        self.single_flight.0.lock().remove(&self.id);
    }
}

impl FetchFollower {
    /// Returns `None` if the leader was dropped without a result.
    pub async fn wait(mut self) -> Option<FetchResult> {
        self.0.wait_for(Option::is_some).await.ok()?.clone()
    }
}
