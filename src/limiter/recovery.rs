//! Brings the counters in Redis up to date after an outage or a data loss.

use futures_util::future::join_all;

use super::handle::Limiter;
use super::outage::SYNC_BATCH_SIZE;
use super::shared_state::SharedLimiterState;
use crate::store::{self, CounterStore, SlotSet};

impl Limiter {
    /// Raises the counters of a store that has lost writes to their cached values, except in `unreachable_slots`.
    pub async fn restore_counters(&self, unreachable_slots: &SlotSet) -> store::Result<()> {
        let CounterStore::Redis(batcher) = &self.counters else { return Ok(()) };
        self.shared.outage_limiter.clear_pending_releases();
        let mut transactions = self.shared.cache.build_restore_transactions(self.shared.store.clock.now());
        transactions.retain(|transaction| !unreachable_slots.contains_subject(transaction.updates[0].key.subject));
        for batch in transactions.chunks(SYNC_BATCH_SIZE) {
            join_all(batch.iter().map(|transaction| batcher.apply(transaction)))
                .await
                .into_iter()
                .try_for_each(|result| result.map(drop))?;
        }
        Ok(())
    }

    /// Writes the updates that were applied locally during an outage, except those in `unreachable_slots`.
    pub async fn sync_to_store(&self, unreachable_slots: &SlotSet) -> store::Result<()> {
        let CounterStore::Redis(batcher) = &self.counters else { return Ok(()) };
        self.shared
            .outage_limiter
            .sync_to_store(batcher, &self.shared.cache, &self.shared.store.clock, unreachable_slots)
            .await
    }

    /// Ends the outage of every slot except `unreachable_slots`.
    pub async fn end_outage(&self, unreachable_slots: &SlotSet) -> store::Result<()> {
        let SharedLimiterState { store, outage_limiter, wait_queues, .. } = &*self.shared;
        self.sync_to_store(unreachable_slots).await?;
        store.health.recover(unreachable_slots);
        self.sync_to_store(unreachable_slots).await?;
        if !store.health.is_degraded() {
            outage_limiter.end_outage();
        }
        wait_queues.wake_all();
        Ok(())
    }
}
