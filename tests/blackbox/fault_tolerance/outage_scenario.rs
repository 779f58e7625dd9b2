//! Two instances under load, and the invariants that hold during any Redis failure.

use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::{count_admitted, is_store_up, wait_for_store};
use crate::pacing::grants::{assert_max_rate, assert_within_reservations, collect_grants, start_logging_instances};
use crate::support::{
    Airtable, Config, RequestBuilderExt, Tollgate, Upstream, build_client, build_secret, mock_airtable,
    start_unlimited_airtable, wait_until, wait_until_with_timeout,
};

const LIMIT: usize = 20;
const USED_COUNT: usize = 8;
/// The Redis timeout, plus a margin for scheduling delays.
const MAX_LATENCY: Duration = Duration::from_secs(3);

/// The upstream `airtable` and its route `/v0`.
pub fn build_airtable_tables(airtable: &Airtable) -> String {
    format!(
        "[upstreams.airtable]\nurl = '{}'\npreset = 'airtable'\nheaders = {{ Authorization = 'Bearer {}' }}\n\
         [[routes]]\npath = '/v0'\nupstream = 'airtable'",
        airtable.url(),
        mock_airtable::TOKEN
    )
}

/// Asserts that every request to `airtable` had a permit, and that `instances` granted at most 5 in any second.
pub async fn assert_airtable_rate(instances: &[Tollgate], airtable: &Airtable) {
    let grants = collect_grants(instances, "airtable", airtable.get_requests().len()).await;
    assert_within_reservations(&grants, Duration::from_millis(40));
    assert_max_rate(&grants, 5, Duration::from_secs(1));
}

pub struct OutageScenario {
    pub instances: Vec<Tollgate>,
    airtable: Airtable,
    load: LoadGenerator,
    _upstream: Upstream,
}

impl OutageScenario {
    /// `location` is the `url`, `cluster` or `sentinel` setting of `[redis]`. Two keys use part of their limit.
    pub async fn start(location: &str) -> Self {
        let (upstream, airtable) = (Upstream::start(), start_unlimited_airtable());
        let config = Config::with_keys(&upstream.url())
            .plan(&format!("limits = ['{LIMIT}/hour']"))
            .redis(location)
            .redis("timeout = '1s'")
            .tables("[plans.large]\nlimits = ['1000/second']")
            .key("load", "plan = 'large'")
            .tables("[[routes]]\npath = '/'\nupstream = 'api'\nlimits = [{ rate = '100000/minute', by = 'all' }]")
            .tables(&build_airtable_tables(&airtable));
        let instances = start_logging_instances(&config, 2).await;
        for key in ["ash", "brock"] {
            assert_eq!(count_admitted(&instances, key, USED_COUNT).await, USED_COUNT);
        }
        let mut load = LoadGenerator::default();
        for tollgate in &instances {
            load.add(tollgate.url("/"), "load", MAX_LATENCY);
            load.add(tollgate.url(&format!("/v0/{}/Pokemon?maxRecords=1", mock_airtable::BASE)), "load", Duration::MAX);
        }
        let scenario = Self { instances, airtable, load, _upstream: upstream };
        scenario.wait_for_airtable_requests(6).await;
        scenario
    }

    /// While Redis is unavailable, each instance admits half of the remaining quota that it last read: 13 and 12.
    pub async fn assert_outage_behavior(&self) {
        self.assert_outage_admits(7 + 6).await;
    }

    /// The key's counter is on a master that is still available, so its limit stays exact.
    pub async fn assert_exact_during_partial_outage(&self) {
        self.assert_outage_admits(LIMIT - USED_COUNT).await;
    }

    async fn assert_outage_admits(&self, expected_count: usize) {
        wait_for_store(&self.instances, false).await;
        assert_eq!(count_admitted(&self.instances, "ash", 2 * LIMIT).await, expected_count);
        self.wait_for_airtable_requests(4).await;
        for tollgate in &self.instances {
            assert!(tollgate.is_ready().await);
        }
    }

    /// Call this as soon as Redis is usable after [`Self::assert_outage_behavior`].
    pub async fn assert_recovery(self) {
        let are_up = async || is_store_up(&self.instances[0]).await && is_store_up(&self.instances[1]).await;
        wait_until_with_timeout(Duration::from_secs(5), "shared counting resumes", are_up).await;
        for tollgate in &self.instances {
            tollgate.wait_for_log("the store is back").await;
            let logs = tollgate.read_logs();
            let log_counts = ["the store is down", "the store is back"].map(|text| logs.matches(text).count());
            assert_eq!(
                log_counts,
                [1, 1],
                "{:#?}",
                logs.lines().filter(|line| line.contains("store")).collect::<Vec<_>>()
            );
        }
        assert_eq!(
            count_admitted(&self.instances, "ash", 4).await,
            0,
            "requests admitted during the outage must be counted"
        );
        self.finish().await;
    }

    /// Asserts that no count was lost, that the instances share counters, and that no background request failed.
    pub async fn finish(self) {
        wait_for_store(&self.instances, true).await;
        assert_eq!(count_admitted(&self.instances, "brock", LIMIT).await, LIMIT - USED_COUNT);
        assert_eq!(count_admitted(&self.instances[..1], "misty", LIMIT - 1).await, LIMIT - 1);
        assert_eq!(count_admitted(&self.instances[1..], "misty", 3).await, 1);
        self.wait_for_airtable_requests(6).await;
        self.load.finish().await;
        assert_airtable_rate(&self.instances, &self.airtable).await;
    }

    pub async fn wait_for_airtable_requests(&self, request_count: usize) {
        let expected = self.airtable.get_requests().len() + request_count;
        wait_until("requests reach Airtable", async || self.airtable.get_requests().len() >= expected).await;
    }
}

/// Clients that each send one request after another, and expect 200.
#[derive(Default)]
pub struct LoadGenerator {
    clients: JoinSet<usize>,
    stop: CancellationToken,
}

impl LoadGenerator {
    pub fn add(&mut self, url: String, key: &str, max_latency: Duration) {
        let (client, secret, stop) = (build_client(), build_secret(key), self.stop.clone());
        self.clients.spawn(async move {
            let mut served = 0;
            while !stop.is_cancelled() {
                let sent_at = Instant::now();
                let response = client.get(&url).key(&secret).fetch().await;
                assert_eq!(response.status, 200, "{url}: {response:?}");
                assert!(sent_at.elapsed() < max_latency, "{url} took {:?}", sent_at.elapsed());
                served += 1;
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            served
        });
    }

    /// Stops the clients, and returns how many requests were served.
    pub async fn finish(self) -> usize {
        self.stop.cancel();
        self.clients.join_all().await.into_iter().sum()
    }
}
