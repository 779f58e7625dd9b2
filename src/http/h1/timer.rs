//! A timer that is reused for all timeouts of one connection.

use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use tokio::time::{Instant, Sleep};

use crate::ratelimit::{DAY, Micros};

/// The runtime's timer is reset only for an earlier deadline or after it fires, so most timeouts never update it.
pub struct Timer(Pin<Box<Sleep>>);

impl Default for Timer {
    fn default() -> Self {
        Self(Box::pin(tokio::time::sleep(DAY.to_std())))
    }
}

impl Timer {
    /// Returns the output of `future`, or `None` if it takes longer than `timeout`.
    pub fn run_with_timeout<F: Future>(&mut self, timeout: Micros, future: F) -> WithTimeout<'_, F> {
        WithTimeout { future, sleep: self.0.as_mut(), timeout, deadline: None }
    }
}

pin_project! {
    // An `async fn` would store `future` twice, as its argument and as a local, and copy it between them.
    pub struct WithTimeout<'a, F> {
        #[pin]
        future: F,
        sleep: Pin<&'a mut Sleep>,
        timeout: Micros,
        deadline: Option<Instant>,
    }
}

impl<F: Future> Future for WithTimeout<'_, F> {
    type Output = Option<F::Output>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        if let Poll::Ready(output) = this.future.poll(cx) {
            return Poll::Ready(Some(output));
        }
        let deadline = *this.deadline.get_or_insert_with(|| Instant::now() + (*this.timeout).to_std());
        if this.sleep.deadline() > deadline {
            this.sleep.as_mut().reset(deadline);
        }
        while this.sleep.as_mut().poll(cx).is_ready() {
            if this.sleep.deadline() >= deadline {
                return Poll::Ready(None);
            }
            this.sleep.as_mut().reset(deadline);
        }
        Poll::Pending
    }
}
