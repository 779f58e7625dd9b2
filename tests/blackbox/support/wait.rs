//! Waits for a condition instead of a guessed time.

use std::time::{Duration, Instant};

/// The timeout of every wait that a test does not assert on. It allows for a heavily loaded machine.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(20);

/// Polls `condition` until it is true. Panics after [`DEFAULT_TIMEOUT`].
pub async fn wait_until(description: &str, condition: impl AsyncFnMut() -> bool) {
    wait_until_with_timeout(DEFAULT_TIMEOUT, description, condition).await;
}

/// Like [`wait_until`], for a test that asserts on `timeout` itself.
pub async fn wait_until_with_timeout(timeout: Duration, description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + timeout;
    loop {
        // Read before the check, so that `condition` is evaluated once more after the deadline.
        let is_past_deadline = Instant::now() >= deadline;
        if condition().await {
            return;
        }
        assert!(!is_past_deadline, "timed out after {timeout:?} waiting until: {description}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
