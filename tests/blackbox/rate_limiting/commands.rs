//! `init`, `check` and `explain`, and the example for a SaaS API.

use std::fs;
use std::net::TcpListener;

use serde_json::json;

use super::get_remaining;
use crate::support::{
    ASH, Config, Port, RequestBuilderExt, Store, TestEnvironment, Tollgate, Upstream, on_both_stores, tools, wait_until,
};

on_both_stores!(explain_shows_remaining_quota_without_charging);

#[tokio::test]
async fn init_writes_config_that_serves_and_never_overwrites() {
    let (upstream, environment) = (Upstream::start(), TestEnvironment::empty());
    let error = environment.run_cli(&["init", "--upstream", "localhost:3000"]).await.expect_failure();
    assert!(error.contains("not a URL") && !environment.path("proxy.toml").exists(), "{error}");
    let issued = environment.run_cli(&["init", "--upstream", &upstream.url(), "--json"]).await.json();
    let (secret, written) =
        (issued["secret"].as_str().unwrap(), fs::read_to_string(environment.path("proxy.toml")).unwrap());
    assert_eq!(issued, json!({ "id": "first", "secret": secret, "plan": "default" }));
    assert!(!written.contains(secret));
    assert!(
        environment.run_cli(&["init", "--upstream", "http://127.0.0.1:1"]).await.expect_failure().contains("exists")
    );
    assert_eq!(fs::read_to_string(environment.path("proxy.toml")).unwrap(), written);
    assert_eq!(environment.start().await.get_statuses("/a", secret, 11).await, [vec![200; 10], vec![429]].concat());
}

#[tokio::test]
async fn check_prints_routes_and_limits_and_binds_nothing() {
    let (upstream, used_port) = (Upstream::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    let tables = format!(
        "[server]\nlisten = '{}'\n\
         [[routes]]\npath = '/login'\nlimits = [{{ rate = '5/min', by = 'ip' }}]",
        used_port.local_addr().unwrap()
    );
    let environment = TestEnvironment::empty().file(
        "other.toml",
        Config::with_keys(&upstream.url()).plan("limits = ['10 per Minute']").tables(&tables).to_string(),
    );
    assert!(environment.run_cli(&["check"]).await.expect_failure().contains("tollgate init"));
    let text = environment.run_cli(&["check", "--config", "other.toml"]).await.expect_success();
    assert!(["/login", "5/minute by ip", "10/minute"].iter().all(|part| text.contains(part)), "{text}");
    assert!(!text.contains(ASH) && !environment.path("tollgate-data").exists());
    let checked = environment.run_cli(&["check", "--config", "other.toml", "--json", "--connect"]).await.json();
    assert_eq!(checked["routes"][0]["limits"], json!(["5/minute by ip"]));
    assert_eq!(upstream.request_count(), 0);
}

#[tokio::test]
async fn check_connect_names_every_unreachable_service() {
    let closed_port = Port::reserve();
    let config = Config::new(&closed_port.url()).redis_url(&format!("redis://:hunter2@{}", closed_port.address()));
    let environment = TestEnvironment::new(&config);
    environment.run_cli(&["check"]).await.expect_success();
    let error = environment.run_cli(&["check", "--connect"]).await.expect_failure();
    assert!(error.contains("upstream `api`") && error.contains("store") && !error.contains("hunter2"), "{error}");
}

async fn explain_shows_remaining_quota_without_charging(store: Store) {
    let upstream = Upstream::start();
    let tables = "[plans.pro]\n[[routes]]\npath = '/'\n[[routes]]\npath = '/pro'\nplans = ['pro']\n\
                [[routes]]\nname = 'search'\npath = '/s'\nupstream_path = '/v4'\ncost = 5\ncache = { ttl = '90s' }";
    let config = Config::with_keys(&upstream.url()).plan("limits = ['9/hour']").tables(tables);
    let tollgate = Tollgate::start_on(&store, &config).await;
    let explain = async |path| tollgate.run_cli(&["explain", "get", path, "--key", "ash", "--json"]).await.json();
    let fresh = explain("/s/x?q=1").await;
    assert_eq!([&fresh["route"]["name"], &fresh["route"]["cache"]], ["search", "per client for 90s"]);
    assert_eq!([&fresh["target"], &fresh["key"]["verdict"]], ["/v4/x?q=1", "allowed"]);
    assert_eq!(fresh["route"]["cost"], 5);
    assert_eq!(get_remaining(&tollgate.get("/s").key(ASH).fetch().await, "hour"), 4);
    wait_until("the request is counted", async || explain("/s").await["key"]["limits"][0]["remaining"] == 4).await;
    for (path, verdict) in [("/s", "429"), ("/pro", "403"), ("/", "allowed")] {
        assert!(explain(path).await["key"]["verdict"].as_str().unwrap().starts_with(verdict), "{path}");
    }
    for (path, key, cause) in [("/S", "ash", "400"), ("/_tollgate/usage", "ash", "built-in"), ("/", "nobody", "nobody")]
    {
        assert!(
            tollgate.run_cli(&["explain", "GET", path, "--key", key]).await.expect_failure().contains(cause),
            "{path}"
        );
    }
}

#[tokio::test]
async fn saas_example_behaves_as_documented() {
    let upstream = Upstream::start();
    let example = fs::read_to_string(tools::get_repository_path("examples/saas.toml")).unwrap();
    let example = example.replace("http://127.0.0.1:3000", &upstream.url()).replace("10.0.0.0/8", "127.0.0.1");
    let environment = TestEnvironment::new(&example).env("ACME_PRODUCTION_KEY", "one").env("ACME_STAGING_KEY", "two");
    let tollgate = environment.env("HOBBY_KEY", "free").start().await;
    assert_eq!(get_remaining(&tollgate.get("/v1/search").key("free").fetch().await, "minute"), 55);
    assert_eq!(upstream.last_request().header("x-api-key"), Some("free"));
    assert_eq!(tollgate.post("/v1/exports").key("free").fetch().await.status, 403);
    for (secret, exports) in [("one", 9), ("two", 8)] {
        assert_eq!(get_remaining(&tollgate.post("/v1/exports").key(secret).fetch().await, "exports.hour"), exports);
    }
    for (host, status) in [(1, 200); 5].into_iter().chain([(1, 429), (2, 200)]) {
        let login = tollgate.post("/login").header("x-forwarded-for", format!("192.0.2.{host}"));
        let response = login.header("origin", "https://app.example.com").fetch().await;
        assert_eq!((response.status, response.header("access-control-allow-credentials")), (status, Some("true")));
    }
    assert_eq!(get_remaining(&tollgate.get("/app/me").header("cookie", "session=1").fetch().await, "minute"), 299);
    assert_eq!(tollgate.get("/health").fetch().await.status, 200);
}
