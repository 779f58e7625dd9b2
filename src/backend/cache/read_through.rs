//! Serves a read from the cache, and fetches the response from the upstream if the entry is missing or stale.

use std::sync::Arc;

use bytes::Bytes;
use http::{Method, StatusCode};

use super::entry::{CONDITIONAL_HEADERS, Entry, build_not_modified_response};
use super::invalidation::{Generation, InvalidationIndex};
use super::read::Read;
use super::single_flight::{FetchLeader, FetchResult, FetchRole, SingleFlight};
use super::storage::EntryStorage;
use crate::config::{Caps, Digest};
use crate::error::ProxyError;
use crate::limiter::WaiterLimits;
use crate::store::Store;
use crate::telemetry::requests::CacheResult;
use crate::upstream::profile::get_profile;
use crate::upstream::{AttemptError, BodyLength, BodySource, BufferedBody, Response, UpstreamClient};

pub struct Cache {
    storage: EntryStorage,
    single_flight: SingleFlight,
    /// Provides the clock.
    store: Arc<Store>,
    pub invalidation_index: InvalidationIndex,
}

impl Cache {
    pub fn new(capacity_bytes: u64, store: Arc<Store>) -> Self {
        Self {
            storage: EntryStorage::new(capacity_bytes),
            single_flight: SingleFlight::default(),
            store,
            invalidation_index: InvalidationIndex::default(),
        }
    }

    pub fn get_size(&self) -> u64 {
        self.storage.get_size()
    }

    /// Serves `read` from the cache or the upstream. `downstream` is used only to detect a client disconnect.
    pub async fn read(
        self: &Arc<Self>,
        client: &Arc<UpstreamClient>,
        read: Read,
        caps: &Caps,
        downstream: &mut impl BodySource,
    ) -> Result<(Response, CacheResult), AttemptError> {
        let (primary_key, mut awaited_key) = (read.compute_key(), None);
        loop {
            let (key, entry) = self.find_entry(primary_key, &read);
            let now = self.store.clock.now();
            if let Some(entry) = entry.filter(|entry| entry.is_usable(read.policy, now)) {
                let (response, result) = entry.build_hit_response(&read, now);
                if result == CacheResult::Stale && entry.try_start_refresh(now) {
                    self.spawn_refresh(client, key, read, *caps);
                }
                return Ok((response, result));
            }
            if let Some(result) =
                Box::pin(self.handle_miss(client, &read, caps, key, &mut awaited_key, downstream)).await?
            {
                return Ok(result);
            }
        }
    }

    /// Fetches the response, or waits for a concurrent fetch of it. Returns `None` if the lookup must be repeated.
    /// `awaited_key` is the key of a fetch that this read has waited for. If its response could not be shared, each
    /// waiting read then fetches separately.
    async fn handle_miss(
        &self,
        client: &UpstreamClient,
        read: &Read,
        caps: &Caps,
        key: Digest,
        awaited_key: &mut Option<Digest>,
        downstream: &mut impl BodySource,
    ) -> Result<Option<(Response, CacheResult)>, AttemptError> {
        let leader = match (*awaited_key != Some(key))
            .then(|| self.single_flight.join((key, self.get_generation(read))))
        {
            Some(FetchRole::Follower(follower)) => {
                let _waiter_permit =
                    client.limiter.acquire_waiter_permit(WaiterLimits { subject: read.subject, caps }, "upstream")?;
                let fetch_result = tokio::select! {
                    error = downstream.wait_for_abort() => return Err(error.into()),
                    fetch_result = follower.wait() => fetch_result,
                };
                *awaited_key = fetch_result.is_some().then_some(key);
                return match fetch_result {
                    Some(FetchResult::Response(entry, variant_key))
                        if !self.can_store(&entry)
                            && variant_key == read.compute_variant_key(read.compute_key(), &entry.vary_headers) =>
                    {
                        Ok(Some((entry.build_collapsed_response(&read.request), CacheResult::Miss)))
                    }
                    Some(FetchResult::Error(error)) => Err(error.into()),
                    _ => Ok(None),
                };
            }
            // Another thread's fetch may have completed since this read's lookup.
            Some(FetchRole::Leader(_)) if self.has_usable_entry(read) => return Ok(None),
            Some(FetchRole::Leader(leader)) => Some(leader),
            None => None,
        };
        let mut source = AbortableBody { body: read.create_body_source(), downstream };
        Ok(Some((self.fetch_response(client, read, caps, leader, &mut source).await?, CacheResult::Miss)))
    }

    fn has_usable_entry(&self, read: &Read) -> bool {
        self.find_entry(read.compute_key(), read)
            .1
            .is_some_and(|entry| entry.is_usable(read.policy, self.store.clock.now()))
    }

    fn get_generation(&self, read: &Read) -> Generation {
        self.invalidation_index.get_generation(&read.request.upstream, read.request.find_budget_scope().as_deref())
    }

    fn can_store(&self, entry: &Entry) -> bool {
        entry.is_storable && self.invalidation_index.is_current(entry.generation)
    }

    /// Returns the key of the response to `read`, and its entry unless a write has invalidated it.
    fn find_entry(&self, primary_key: Digest, read: &Read) -> (Digest, Option<Arc<Entry>>) {
        let (key, entry) = self.storage.find_entry(primary_key, read);
        (key, entry.filter(|entry| self.invalidation_index.is_current(entry.generation)))
    }

    async fn fetch_response(
        &self,
        client: &UpstreamClient,
        read: &Read,
        caps: &Caps,
        leader: Option<FetchLeader>,
        source: &mut impl BodySource,
    ) -> Result<Response, AttemptError> {
        let mut request = read.request.clone();
        request.headers.remove(&CONDITIONAL_HEADERS);
        if request.method == Method::HEAD {
            request.method = Method::GET;
        }
        if get_profile(&request.upstream).is_some() {
            request.headers.remove(&["accept-encoding"]);
        }
        let (generation, requested_at, max_body_size) =
            (self.get_generation(read), self.store.clock.now(), caps.held_body.min(self.storage.max_body_size));
        let fetch = async {
            let mut response = client.send(&request, source, WaiterLimits { subject: read.subject, caps }).await?;
            let entry = Entry::from_response(
                &request,
                &mut response,
                generation,
                (requested_at, &self.store.clock),
                max_body_size,
                source,
            )
            .await;
            Ok::<_, AttemptError>((response, entry.map_err(AttemptError::after_sending)?))
        };
        let result = fetch.await;
        let fetch_result = match &result {
            Ok((_, Some(entry))) => {
                if self.can_store(entry) {
                    self.storage.insert_entry(read, entry.clone());
                }
                Some(FetchResult::Response(
                    entry.clone(),
                    read.compute_variant_key(read.compute_key(), &entry.vary_headers),
                ))
            }
            // Its client disconnected or lost access, so a waiting read becomes the leader.
            Err(AttemptError { error, .. }) if error.is_caused_by_client() => None,
            Err(AttemptError { error: error @ ProxyError::Upstream(_), .. }) => Some(FetchResult::Error(error.clone())),
            _ => Some(FetchResult::NotShareable),
        };
        leader.zip(fetch_result).into_iter().for_each(|(leader, fetch_result)| leader.publish_result(fetch_result));
        let (mut response, entry) = result?;
        let stored_entry = entry.filter(|entry| self.can_store(entry));
        response.headers.add(
            "Cache-Status",
            if stored_entry.is_some() { "tollgate; fwd=miss; stored" } else { "tollgate; fwd=miss" },
        );
        Ok(if stored_entry.is_some_and(|entry| entry.is_not_modified(&read.request)) {
            build_not_modified_response(response.headers)
        } else {
            response
        })
    }

    /// Revalidates a stale entry in the background. The entry is still served while revalidation fails.
    fn spawn_refresh(self: &Arc<Self>, client: &Arc<UpstreamClient>, key: Digest, mut read: Read, caps: Caps) {
        let FetchRole::Leader(leader) = self.single_flight.join((key, self.get_generation(&read))) else { return };
        // One client's `no-store` must not evict an entry that other clients share.
        read.request.headers.remove(&["cache-control"]);
        let (cache, client) = (self.clone(), client.clone());
        tokio::spawn(async move {
            let budget = client.read_monthly_budget(&read.request.upstream).await;
            if budget.is_some_and(|budget| !budget.can_afford(1, cache.store.clock.now())) {
                return;
            }
            let (requested_at, mut body) = (cache.store.clock.now(), read.create_body_source());
            let response = cache.fetch_response(&client, &read, &caps, Some(leader), &mut body).await;
            if response.is_ok_and(|response| {
                !response.status.is_server_error() && response.status != StatusCode::TOO_MANY_REQUESTS
            }) {
                cache.storage.remove_if_stored_before(key, requested_at);
            }
        });
    }
}

/// A buffered request body whose request is aborted if the downstream client disconnects.
struct AbortableBody<'a, S> {
    body: BufferedBody,
    downstream: &'a mut S,
}

impl<S: BodySource> BodySource for AbortableBody<'_, S> {
    fn get_length(&self) -> BodyLength {
        self.body.get_length()
    }

    async fn next_chunk(&mut self) -> Result<Option<Bytes>, ProxyError> {
        self.body.next_chunk().await
    }

    async fn wait_for_abort(&mut self) -> ProxyError {
        self.downstream.wait_for_abort().await
    }

    fn check_admission(&self) -> Result<(), ProxyError> {
        self.downstream.check_admission()
    }

    fn rewind(&mut self) -> bool {
        self.body.rewind()
    }
}
