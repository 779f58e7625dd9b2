//! Prefetching quota from Redis for a busy key does not change what the client observes.

use super::*;
use crate::support::{ASH, Config, RequestBuilderExt, Store, Tollgate, Upstream};

/// Starts tollgate with a route `/expensive` that costs `cost`, and sends 30 requests to trigger prefetching.
async fn start_with_busy_key(store: &Store, upstream: &Upstream, cost: u64) -> Tollgate {
    let routes = format!("[[routes]]\npath = '/'\n[[routes]]\npath = '/expensive'\ncost = {cost}");
    let config = Config::with_keys(&upstream.url()).plan("limits = ['100000/day']").tables(&routes);
    let tollgate = Tollgate::start_on(store, &config).await;
    assert_eq!(tollgate.get_statuses("/", ASH, 30).await, [200; 30]);
    tollgate
}

#[tokio::test]
async fn expensive_request_shows_immediately_in_remaining_quota() {
    let (store, upstream) = (Store::redis().await, Upstream::start());
    let tollgate = start_with_busy_key(&store, &upstream, 50_000).await;
    assert_eq!(tollgate.get("/expensive").key(ASH).fetch().await.status, 200);
    let remaining = parse_list_parameter(&tollgate.get("/").key(ASH).fetch().await, "ratelimit", "r")[0].1;
    assert!((49_000..=49_969).contains(&remaining), "{remaining}");
}

#[tokio::test]
async fn one_request_can_use_all_remaining_quota() {
    let (store, upstream) = (Store::redis().await, Upstream::start());
    let tollgate = start_with_busy_key(&store, &upstream, 99_970).await;
    assert_eq!(tollgate.get("/expensive").key(ASH).fetch().await.status, 200);
    assert_eq!(tollgate.get("/").key(ASH).fetch().await.status, 429);
}
