//! Lets one test body run on both stores.

use super::redis::Redis;

pub enum Store {
    Embedded,
    Redis(Box<Redis>),
}

impl Store {
    /// A Redis with an append-only file, without which tollgate would not queue jobs on it.
    pub async fn redis() -> Self {
        Self::Redis(Box::new(Redis::start_with(&["--appendonly", "yes"]).await))
    }
}

/// Turns each `async fn name(store: Store)` into the tests `name::embedded` and `name::redis`.
macro_rules! on_both_stores {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use $crate::support::Store;

            #[tokio::test]
            async fn embedded() {
                super::$test(Store::Embedded).await;
            }

            #[tokio::test]
            async fn redis() {
                super::$test(Store::redis().await).await;
            }
        }
    )+};
}

pub(crate) use on_both_stores;
