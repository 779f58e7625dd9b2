//! Fixed windows and token buckets leave a margin for latency. The tests assert only lower bounds on time.

use std::time::UNIX_EPOCH;

use super::*;
use crate::support::{ASH, Config, Store, Tollgate, Upstream, on_both_stores};

on_both_stores!(request_just_before_boundary_also_counts_in_next_period, bucket_spaces_requests_by_margin);

async fn request_just_before_boundary_also_counts_in_next_period(store: Store) {
    let upstream = Upstream::start();
    let settings = "limits = [{ rate = '1/2s', window = 'fixed' }]";
    let tollgate = Tollgate::start_on(&store, &Config::quiet(&upstream.url()).upstream(settings)).await;
    let get_time = || UNIX_EPOCH.elapsed().unwrap();
    let boundary = Duration::from_secs((get_time().as_secs() / 2 + 1) * 2);
    tokio::time::sleep(boundary.saturating_sub(get_time() + Duration::from_millis(100))).await;
    assert_eq!(tollgate.get_statuses("/", ASH, 2).await, [200, 200]);
    // The margin is 160 ms.
    let elapsed = get_time().saturating_sub(boundary);
    assert!(elapsed >= Duration::from_millis(2100), "the second request ended {elapsed:?} after the boundary");
}

async fn bucket_spaces_requests_by_margin(store: Store) {
    let upstream = Upstream::start();
    let settings = "limits = [{ rate = '1/second', burst = 1 }]";
    let tollgate = Tollgate::start_on(&store, &Config::quiet(&upstream.url()).upstream(settings)).await;
    let start = Instant::now();
    assert_eq!(tollgate.get_statuses("/", ASH, 3).await, [200; 3]);
    assert!(start.elapsed() >= Duration::from_millis(2140), "3 requests took {:?}", start.elapsed());
}
