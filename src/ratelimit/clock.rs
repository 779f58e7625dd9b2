//! The clock that provides the timestamps of counters.

use std::sync::atomic::{AtomicI64, Ordering};

use jiff::Timestamp;

use tokio::time::Instant;

use super::{Micros, UnixMicros};

/// Unix time that is derived from the monotonic clock, so that a step of the system clock has no effect.
///
/// The store corrects it with [`Self::shift`]: to Redis's clock, or, in the embedded store, forward to the system
/// clock.
#[derive(Debug)]
pub struct Clock {
    origin: Instant,
    /// The Unix time of `origin`, in microseconds.
    offset: AtomicI64,
}

impl Default for Clock {
    fn default() -> Self {
        Self { origin: Instant::now(), offset: AtomicI64::new(Timestamp::now().as_microsecond()) }
    }
}

impl Clock {
    pub fn now(&self) -> UnixMicros {
        UnixMicros::from_micros(self.offset.load(Ordering::Relaxed) + self.origin.elapsed().as_micros() as i64)
    }

    pub fn get_timestamp(&self) -> Timestamp {
        self.now().to_timestamp()
    }

    pub fn shift(&self, correction: Micros) {
        self.offset.fetch_add(correction.as_micros(), Ordering::Relaxed);
    }

    pub async fn sleep_until(&self, deadline: UnixMicros) {
        tokio::time::sleep((deadline - self.now()).to_std()).await;
    }
}
