//! Tests tables and the cache over hours and months, with the real client, the Airtable mock and a shifted clock.

#[allow(dead_code, reason = "the black-box tests use the rest")]
#[path = "../../../examples/airtable/mock_airtable/mod.rs"]
mod mock_airtable;

use std::sync::Arc;

use http::Method;
use mock_airtable::{Airtable, BASE, TOKEN};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::admission::ConfigSnapshot;
use crate::backend::cache::Cache;
use crate::config::{CachePolicy, LoadMode, Loader, Overrides, Route};
use crate::error::ProxyError;
use crate::http::Frame;
use crate::http::HeaderBlock;
use crate::limiter::{SharedLimiterState, WaiterLimits};
use crate::ratelimit::{DAY, HOUR, MINUTE, Micros, SECOND, SubjectId, UnixMicros};
use crate::store::{Role, Store};
use crate::telemetry::requests::CacheResult;
use crate::upstream::{BufferedBody, Response, UpstreamClient, UpstreamRequest};

#[tokio::test]
async fn month_of_steady_reads_uses_under_1000_requests() {
    let fixture = TableFixture::start_month("1000/month", 300).await;
    for _ in 0..31 * 24 * 6 {
        let (rows, age) = fixture.read_table().await.expect("a response");
        assert!(rows.len() == 300 && age < 3 * HOUR, "{} rows, {} minutes old", rows.len(), age / MINUTE);
        fixture.advance_clock(10 * MINUTE).await;
    }
    assert!(
        (850..=900).contains(&fixture.airtable.get_requests().len()),
        "{} requests",
        fixture.airtable.get_requests().len()
    );
    assert_eq!(fixture.airtable.count_responses(429), 0);
}

#[tokio::test]
async fn refreshes_after_writes_leave_tenth_of_monthly_budget() {
    let fixture = TableFixture::start_month("200/month", 300).await;
    for _ in 0..31 * 24 {
        fixture.read_table().await.expect("a response");
        let write = UpstreamRequest::new(
            &fixture.get_route().upstream,
            Method::POST,
            format!("/v0/{BASE}/T"),
            HeaderBlock::default(),
        );
        fixture.cache.invalidation_index.record_attempt(&write, &Ok(Response::from_json(http::StatusCode::OK, &())));
        fixture.advance_clock(HOUR).await;
    }
    assert!(
        (150..=180).contains(&fixture.airtable.get_requests().len()),
        "{} requests",
        fixture.airtable.get_requests().len()
    );
}

#[tokio::test]
async fn snapshot_is_served_while_other_requests_have_exhausted_monthly_budget() {
    let fixture = TableFixture::start_month("40/month", 1).await;
    fixture.read_table().await.expect("a response");
    for _ in 0..37 {
        fixture
            .client
            .send(&fixture.build_list_request(), &mut BufferedBody::default(), fixture.get_waiter_limits())
            .await
            .expect("remaining monthly budget");
        fixture.advance_clock(MINUTE).await;
    }
    for _ in 0..30 {
        fixture.advance_clock(DAY).await;
        fixture.read_table().await.expect("a response");
    }
    assert_eq!(fixture.airtable.get_requests().len(), 38);
    fixture.advance_clock(DAY).await;
    assert_eq!(fixture.read_table().await.expect("a response").1, Micros::ZERO);
}

#[tokio::test]
async fn failing_refreshes_do_not_exhaust_monthly_budget() {
    let fixture = TableFixture::start_month("200/month", 1).await;
    fixture.airtable.set_unavailable(true);
    for _ in 0..3 * 24 * 60 {
        assert!(fixture.read_table().await.is_err());
        fixture.advance_clock(MINUTE).await;
    }
    assert!(fixture.airtable.get_requests().len() < 40, "{} requests", fixture.airtable.get_requests().len());
}

#[tokio::test]
async fn table_never_serves_expired_attachment_url() {
    let fixture = TableFixture::start_month("100000/month", 0).await;
    fixture.airtable.insert(BASE, "T", [json!({ "name": [{ "url": "x", "filename": "a.png" }] })]);
    let read_attachment = async || fixture.read_table().await.expect("a response").0[0]["name"][0].clone();
    assert!(read_attachment().await["url"].is_string());
    fixture.advance_clock(2 * HOUR).await;
    assert!(read_attachment().await["url"].is_string());
    assert_eq!(fixture.airtable.get_requests().len(), 2);

    fixture.airtable.set_unavailable(true);
    fixture.advance_clock(2 * HOUR).await;
    let expired = read_attachment().await;
    assert_eq!((&expired["url"], &expired["filename"]), (&Value::Null, &json!("a.png")));
}

#[tokio::test]
async fn cache_entry_expires_before_its_attachment_urls() {
    let fixture = TableFixture::start_month("100000/month", 0).await;
    fixture.airtable.insert(BASE, "T", [json!({ "name": [{ "url": "x" }] })]);
    let read = async || {
        let policy = CachePolicy { ttl: DAY, stale: DAY, shared: true };
        let WaiterLimits { subject, caps } = fixture.get_waiter_limits();
        let read = crate::backend::cache::Read {
            request: fixture.build_list_request(),
            body: None,
            policy,
            subject,
            user_identity: None,
        };
        fixture.cache.read(&fixture.client, read, caps, &mut BufferedBody::default()).await.expect("a response").1
    };
    for (wait, is_miss) in [(Micros::ZERO, true), (90 * MINUTE, false), (20 * MINUTE, true)] {
        fixture.advance_clock(wait).await;
        assert_eq!(read().await == CacheResult::Miss, is_miss);
    }
}

struct TableFixture {
    airtable: Airtable,
    snapshot: Arc<ConfigSnapshot>,
    client: Arc<UpstreamClient>,
    cache: Arc<Cache>,
    tables: Tables,
    store: Arc<Store>,
    _directory: TempDir,
}

impl TableFixture {
    /// Starts at the beginning of a 31-day month, with `row_count` rows in the table `T`.
    async fn start_month(budget: &str, row_count: usize) -> Self {
        let (airtable, directory) = (Airtable::start(), TempDir::new().unwrap());
        // The mock's clock is not shifted.
        airtable.disable_rate_limits();
        airtable.add_table(BASE, "T", &["name"]);
        airtable.insert(BASE, "T", (0..row_count).map(|row| json!({ "name": row })));
        let text = format!(
            r#"[upstreams.airtable]
            url = "{}"
            preset = "airtable"
            headers = {{ Authorization = "Bearer {TOKEN}" }}
            limits = ["{budget}"]
            retry = {{ delay = "1ms" }}
            [[routes]]
            path = "/t"
            airtable = {{ base = "{BASE}", table = "T", fields = ["name"] }}"#,
            airtable.url()
        );
        let loader = Loader { path: directory.path().join("proxy.toml"), overrides: Overrides::default() };
        let config = loader.parse(&text, LoadMode::Server, &|_| None, &mut Vec::new()).unwrap();
        let store = Arc::new(Store::open(&config, Role::Server).unwrap());
        let limiter_state = SharedLimiterState::new(store.clone(), &config, Default::default());
        let fixture = Self {
            airtable,
            snapshot: Arc::new(ConfigSnapshot::new(config, Arc::default())),
            client: Arc::new(UpstreamClient::new(
                limiter_state.create_limiter(),
                Arc::default(),
                store.clone(),
                Default::default(),
            )),
            cache: Arc::new(Cache::new(1 << 20, store.clone())),
            tables: Tables::new(store.clone(), Default::default()),
            store,
            _directory: directory,
        };
        let (clock, january) = (&fixture.store.clock, "2100-01-01T00:00:01Z".parse::<jiff::Timestamp>().unwrap());
        clock.shift(UnixMicros::from(january) - clock.now());
        fixture
    }

    fn get_route(&self) -> &Arc<Route> {
        &self.snapshot.config.routes[0]
    }

    fn get_waiter_limits(&self) -> WaiterLimits<'_> {
        WaiterLimits { subject: SubjectId::from_key("ash"), caps: &self.snapshot.config.caps }
    }

    fn build_list_request(&self) -> UpstreamRequest {
        UpstreamRequest::new(&self.get_route().upstream, Method::GET, format!("/v0/{BASE}/T"), HeaderBlock::default())
    }

    /// Waits for any running refresh, and then advances the clock by `duration`.
    async fn advance_clock(&self, duration: Micros) {
        let refresh = self.tables.states.lock().values().find_map(|state| state.lock().refresh.clone());
        if let Some(refresh) = refresh {
            let _ = refresh.result_future.await;
        }
        self.store.clock.shift(duration);
    }

    /// Returns the table's rows and the snapshot's age.
    async fn read_table(&self) -> Result<(Vec<Value>, Micros), ProxyError> {
        let route = self.get_route();
        let read = Read {
            snapshot: &self.snapshot,
            route,
            source: route.table.as_ref().unwrap(),
            policy: route.cache.unwrap(),
            client: &self.client,
            cache: &self.cache,
            waiting: self.get_waiter_limits(),
        };
        let (presentation, mut downstream) =
            (Presentation { consumed: 0, accepts_gzip: false }, BufferedBody::default());
        let (mut response, _) = self.tables.read(read, &Query::default(), presentation, &mut downstream).await?;
        let mut body = Vec::new();
        while let Some(Frame::Data(chunk)) = response.body.next_frame(&mut downstream).await? {
            body.extend_from_slice(&chunk);
        }
        let age = response.headers.get("age").map_or(0, |age| str::from_utf8(age).unwrap().parse().unwrap());
        let mut body: Value = serde_json::from_slice(&body).unwrap();
        Ok((std::mem::take(body["body"].as_array_mut().unwrap()), age * SECOND))
    }
}
