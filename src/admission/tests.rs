//! `Admission::check` on requests that have no connection.

use std::sync::Arc;

use arc_swap::ArcSwap;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use tempfile::TempDir;

use super::*;
use crate::config::{LoadMode, Loader, Overrides};
use crate::error::{ProxyError, Rejection};
use crate::limiter::SharedLimiterState;
use crate::ratelimit::Clock;
use crate::store::{Role, Store};

const SECRET: &str = "test-secret-0123456789abcdef";

struct Fixture {
    admission: Admission,
    snapshot: Arc<ConfigSnapshot>,
    clock: Arc<Clock>,
    _data_directory: TempDir,
}

impl Fixture {
    /// `settings` continues the table of a plan that allows one request per hour.
    fn new(settings: &str) -> Self {
        let data_directory = tempfile::tempdir().unwrap();
        let overrides = Overrides { data_dir: Some(data_directory.path().into()), ..Overrides::default() };
        let text = format!(
            "[upstreams.api]\nurl = 'http://127.0.0.1:3000'\n[[keys]]\nid = 'ash'\nsecret = '{SECRET}'\n\
             [[routes]]\npath = '/a'\n[plans.default]\nlimits = ['1/hour']\n{settings}"
        );
        let loader = Loader { path: "proxy.toml".into(), overrides };
        let config = loader.parse(&text, LoadMode::Server, &|_| None, &mut Vec::new()).unwrap();
        let store = Arc::new(Store::open(&config, Role::Server).unwrap());
        let (clock, limiter) =
            (store.clock.clone(), SharedLimiterState::new(store, &config, Default::default()).create_limiter());
        let snapshot = Arc::new(ConfigSnapshot::new(config, Arc::default()));
        let active_snapshot = Arc::new(ArcSwap::new(snapshot.clone()));
        let access = AccessChecker::start(active_snapshot.clone(), Arc::default(), clock.clone());
        let admission = Admission::new(active_snapshot, access, limiter, Arc::default());
        Self { admission, snapshot, clock, _data_directory: data_directory }
    }

    async fn check_request(
        &self,
        target: &str,
        has_key: bool,
    ) -> (AdmissionReport<'_>, Result<Permit<'_>, ProxyError>) {
        let mut headers = HeaderMap::new();
        if has_key {
            headers.insert(&self.snapshot.config.auth.header, HeaderValue::from_static(SECRET));
        }
        let (mut request, mut wait_state) =
            (RequestInfo::new(&Method::GET, target, &headers), WaitState::new(self.clock.now()));
        match self.admission.check(&self.snapshot, RequestKind::Routed, &mut request, &mut wait_state).await {
            (report, Verdict::Admitted(permit)) => (report, Ok(permit)),
            (report, Verdict::Denied(denial)) => (report, Err(denial.error)),
            (_, Verdict::Reloaded) => panic!("the config was not reloaded"),
        }
    }
}

#[tokio::test]
async fn request_is_routed_authenticated_and_charged() {
    let fixture = Fixture::new("");
    assert_eq!(fixture.check_request("/b", true).await.1.err(), Some(Rejection::NoRoute.into()));
    assert_eq!(fixture.check_request("/a", false).await.1.err(), Some(Rejection::MissingKey.into()));

    let (report, permit) = fixture.check_request("/a", true).await;
    assert_eq!(report.principal.get_key_id().map(|id| &**id), Some("ash"));
    assert_eq!(report.principal.plan.map(|plan| &*plan.name), Some("default"));
    // The charge remains after the permit is dropped.
    drop(permit.unwrap());

    let (report, result) = fixture.check_request("/a", true).await;
    assert!(matches!(result, Err(ProxyError::Rejected(Rejection::Limited { .. }))));
    assert_eq!(report.exceeded_limits, [Arc::<str>::from("hour")]);
}

#[tokio::test]
async fn refund_restores_quota_and_updates_headers() {
    let fixture = Fixture::new("");
    let get_remaining =
        |permit: &Permit<'_>| permit.get_rate_limit_headers()?.get("X-RateLimit-Remaining").map(<[u8]>::to_vec);
    let mut permit = fixture.check_request("/a", true).await.1.unwrap();
    assert_eq!(get_remaining(&permit).unwrap(), b"0");
    let outcome = BackendOutcome {
        status: StatusCode::BAD_GATEWAY,
        is_served: false,
        is_caused_by_client: false,
        keeps_charge: false,
    };
    assert_eq!(permit.apply_refund(outcome).await, None);
    assert_eq!(get_remaining(&permit).unwrap(), b"1");
    assert!(fixture.check_request("/a", true).await.1.is_ok());
}

#[tokio::test]
async fn settling_permit_releases_concurrency_slot() {
    let fixture = Fixture::new("concurrency = 1");
    let mut permit = fixture.check_request("/a", true).await.1.unwrap();
    let outcome = BackendOutcome {
        status: StatusCode::BAD_GATEWAY,
        is_served: false,
        is_caused_by_client: false,
        keeps_charge: false,
    };
    permit.apply_refund(outcome).await;
    assert!(fixture.check_request("/a", true).await.1.is_err());
    permit.settle().await;
    assert!(fixture.check_request("/a", true).await.1.is_ok());
}

#[tokio::test]
async fn shadow_mode_admits_request_and_reports_rejection() {
    let fixture = Fixture::new("[server]\nshadow = true");
    let (report, result) = fixture.check_request("/a", false).await;
    assert!(result.is_ok() && report.is_unverified());
    assert_eq!(report.shadow_rejections, [Rejection::MissingKey]);
}
