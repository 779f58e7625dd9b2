//! Groups the background tasks into phases that stop in a fixed order.

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// Tasks that are cancelled and awaited together.
#[derive(Default)]
pub(super) struct ShutdownPhase {
    cancel: CancellationToken,
    tracker: TaskTracker,
}

impl ShutdownPhase {
    /// Returns the token that [`Self::stop`] cancels.
    pub fn get_token(&self) -> CancellationToken {
        self.cancel.clone()
    }

    /// Spawns `run(cancel)` on the current runtime. The task must finish after `cancel` is cancelled.
    pub fn spawn<F: Future<Output = ()> + Send + 'static>(&self, run: impl FnOnce(CancellationToken) -> F) {
        self.spawn_on(&Handle::current(), run);
    }

    pub fn spawn_on<F: Future<Output = ()> + Send + 'static>(
        &self,
        runtime: &Handle,
        run: impl FnOnce(CancellationToken) -> F,
    ) {
        self.tracker.spawn_on(run(self.cancel.clone()), runtime);
    }

    /// Cancels the tasks and waits until all have finished.
    pub async fn stop(&self) {
        self.cancel.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }
}
