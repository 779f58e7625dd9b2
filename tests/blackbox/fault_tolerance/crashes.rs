//! kill -9.

use std::slice::from_ref;
use std::time::{Duration, Instant};

use super::count_admitted;
use crate::support::{
    Config, RequestBuilderExt, Store, TestEnvironment, Tollgate, Upstream, build_secret, on_both_stores, wait_until,
    wait_until_with_timeout,
};

async fn concurrency_permits_are_renewed_while_held_and_expire_after_kill(store: Store) {
    let upstream = Upstream::with_handler(|request| async move {
        if request.target == "/held" {
            std::future::pending::<()>().await;
        }
    });
    let build_environment =
        || TestEnvironment::new(&Config::with_keys(&upstream.url()).plan("concurrency = 2")).store(&store);
    let mut holder = build_environment().start().await;
    for _ in 0..2 {
        tokio::spawn(holder.get("/held").key(&build_secret("ash")).send());
    }
    wait_until("both concurrency permits are held", async || upstream.request_count() == 2).await;
    // Longer than a lease, so only its renewal can explain a rejection.
    tokio::time::sleep(Duration::from_secs(11)).await;
    assert_eq!(count_admitted(from_ref(&holder), "ash", 1).await, 0);

    holder.kill();
    let killed_at = Instant::now();
    let next_instance = match store {
        Store::Embedded => {
            holder.restart().await;
            holder
        }
        Store::Redis(_) => build_environment().start().await,
    };
    let is_free = async || {
        tokio::time::sleep(Duration::from_millis(200)).await;
        count_admitted(from_ref(&next_instance), "ash", 1).await == 1
    };
    wait_until_with_timeout(
        Duration::from_secs(15).saturating_sub(killed_at.elapsed()),
        "the concurrency permits expire",
        is_free,
    )
    .await;
}

on_both_stores!(concurrency_permits_are_renewed_while_held_and_expire_after_kill);

#[tokio::test]
async fn embedded_store_reopens_after_kill_with_at_most_one_second_lost() {
    const LIMIT: u64 = 100_000;
    let upstream = Upstream::start();
    let config = Config::with_keys(&upstream.url()).plan(&format!("limits = [\"{LIMIT}/day\"]"));
    let mut tollgate = Tollgate::start(&config).await;
    let mut saved_in_time_count = 0;
    // Each kill happens at a different time between two saves. A slow disk may delay one of the saves.
    for (key, duration_ms) in [("ash", 1400), ("brock", 1650), ("misty", 1900)] {
        let (start, mut served_times) = (Instant::now(), Vec::new());
        while start.elapsed() < Duration::from_millis(duration_ms) {
            assert_eq!(count_admitted(from_ref(&tollgate), key, 1).await, 1);
            served_times.push(Instant::now());
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let due_count =
            served_times.iter().filter(|served_at| served_at.elapsed() > Duration::from_secs(1)).count() as u64;
        tollgate.kill();
        tollgate.restart().await;
        let stored_count =
            LIMIT - 1 - tollgate.get("/").key(&build_secret(key)).fetch().await.numeric_header("x-ratelimit-remaining");
        assert!(stored_count <= served_times.len() as u64);
        saved_in_time_count += usize::from(stored_count >= due_count);
    }
    assert!(saved_in_time_count >= 2);
}
