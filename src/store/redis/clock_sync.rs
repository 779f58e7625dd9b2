//! Synchronizes the local clock with the time that all instances share: Redis's clock, without its backward steps.
//!
//! A backward step would make counters outlive their windows. After one, the shared time stays ahead of Redis's clock
//! and is slewed: it runs 1% slow until the two are equal again. The Redis key `clock` holds the Redis time at which
//! slewing ends, so that every instance, including one that starts later, computes the same shared time:
//!
//! ```text
//! shared_time = server_time + max(slew_end - server_time, 0) / CLOCK_SLEW_RATIO
//! ```

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::client::RedisClient;
use crate::ratelimit::{Clock, MILLISECOND, Micros, SECOND, UnixMicros};
use crate::store::Result;

/// A correction above this is a clock step. A smaller one is drift.
const STEP_THRESHOLD: Micros = Micros::from_millis(100);
/// The number of seconds that slewing takes for each second of offset.
const CLOCK_SLEW_RATIO: i64 = 100;

#[derive(Default)]
pub(super) struct ClockSynchronizer {
    /// True once a measurement was precise enough that a later difference can be attributed to a step of Redis's clock.
    is_synchronized: AtomicBool,
}

impl ClockSynchronizer {
    /// Corrects `clock` to the shared time, or starts slewing if Redis's clock has stepped back.
    /// `key` is the Redis key that holds the end of slewing.
    pub async fn synchronize(&self, clock: &Clock, client: &RedisClient, key: &str, timeout: Duration) -> Result<()> {
        let slew_end: Option<i64> = client.call(redis::cmd("GET").arg(key), key, timeout).await?;
        let requested_at = clock.now();
        let (seconds, micros): (i64, i64) = client.call(&redis::cmd("TIME"), key, timeout).await?;
        let received_at = clock.now().max(requested_at);
        let server_time = UnixMicros::from_micros(micros) + seconds * SECOND;
        let remaining_slew =
            slew_end.map_or(Micros::ZERO, |end| (UnixMicros::from_micros(end) - server_time).max(Micros::ZERO));
        let shared_time = server_time + remaining_slew / CLOCK_SLEW_RATIO;
        // Redis read its clock between `requested_at` and `received_at`, so only a difference beyond that range counts.
        let correction = shared_time - shared_time.clamp(requested_at, received_at);
        if correction < -STEP_THRESHOLD && self.is_synchronized.load(Ordering::Relaxed) {
            let slew_duration = (requested_at - server_time).saturating_mul(CLOCK_SLEW_RATIO);
            let mut command = redis::cmd("SET");
            command
                .arg(key)
                .arg(server_time.saturating_add(slew_duration).as_micros())
                .arg("PX")
                .arg(slew_duration / MILLISECOND);
            client.call::<()>(&command, key, timeout).await?;
            tracing::warn!(
                milliseconds = -correction / MILLISECOND,
                "Redis's clock has stepped back; the clock of the limits is slewed instead"
            );
        } else if correction.abs() > MILLISECOND / 10 {
            clock.shift(correction);
        }
        // After a slow round trip the clock is too imprecise to detect a step.
        self.is_synchronized.fetch_or(received_at - requested_at < STEP_THRESHOLD / 2, Ordering::Relaxed);
        Ok(())
    }
}
