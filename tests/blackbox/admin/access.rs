//! Access control for the admin API, and the files that the admin port serves without a token.

use std::fs;
use std::path::Path;

use reqwest::Method;
use serde_json::{Value, json};

use super::fixture::{AdminFixture, CONFIG_KEY_SECRET, assert_problem, build_fixture_config};
use crate::support::{
    ADMIN_TOKEN, RequestBuilderExt, Store, TestEnvironment, Tollgate, Upstream, build_client, tools, wait_until,
};

#[tokio::test]
async fn neither_proxy_nor_metrics_port_serves_admin_api() {
    let AdminFixture { tollgate, upstream } = AdminFixture::start(&Store::Embedded).await;
    for path in ["/", "/api/keys", "/api/openapi.json", "/_tollgate/api/keys", "/_tollgate/keys"] {
        let with_token = tollgate.get(path).bearer_auth(ADMIN_TOKEN).fetch().await;
        assert!(matches!(with_token.status, 401 | 404), "{path}: {with_token:?}");
    }
    let with_both = tollgate.get("/api/keys").key(CONFIG_KEY_SECRET).bearer_auth(ADMIN_TOKEN).fetch().await;
    assert_eq!((with_both.text(), upstream.last_request().target), ("ok".into(), "/api/keys".into()));
    assert_eq!(
        build_client().get(tollgate.metrics_url("/api/keys")).bearer_auth(ADMIN_TOKEN).fetch().await.status,
        404
    );
}

#[tokio::test]
async fn without_admin_section_no_admin_port_is_opened() {
    let tollgate = Tollgate::start(&build_fixture_config(&Upstream::start())).await;
    tollgate.wait_for_log("serving").await;
    let logs = tollgate.read_logs();
    let serving: Value = serde_json::from_str(logs.lines().find(|line| line.contains("serving")).unwrap()).unwrap();
    assert!(serving["listen"].is_string() && serving["admin"].is_null(), "{serving}");
}

#[tokio::test]
async fn no_other_origin_is_permitted_even_if_proxy_permits_it() {
    let mut fixture = AdminFixture::start(&Store::Embedded).await;
    let origin = "https://app.example.com";
    fixture
        .tollgate
        .write_config(&build_fixture_config(&fixture.upstream).tables(&format!("[cors]\norigins = ['{origin}']")));
    fixture.send_ok(Method::POST, "/api/reload", Value::Null).await;
    let preflight = (build_client().request(Method::OPTIONS, fixture.tollgate.admin_url("/api/keys")))
        .header("access-control-request-method", "POST")
        .header("access-control-request-headers", "authorization");
    for request in [preflight, fixture.tollgate.admin_request(Method::GET, "/api/keys")] {
        let response = request.header("origin", origin).fetch().await;
        let grants_access = |name: &str| name.starts_with("access-control") || name == "set-cookie";
        assert!(!response.headers.keys().any(|name| grants_access(name.as_str())), "{response:?}");
    }
}

#[tokio::test]
async fn changed_token_takes_effect_on_reload() {
    let fixture = AdminFixture::start(&Store::Embedded).await;
    let config_text = fs::read_to_string(fixture.tollgate.path("proxy.toml")).unwrap();
    let new_token = "the-next-admin-token-0123456789";
    fixture.tollgate.write_file("proxy.toml", config_text.replace(ADMIN_TOKEN, new_token));
    let get_status = async |token| {
        build_client().get(fixture.tollgate.admin_url("/api/status")).bearer_auth(token).fetch().await.status
    };
    wait_until("the new token works", async || get_status(new_token).await == 200).await;
    assert_eq!(get_status(ADMIN_TOKEN).await, 401);
}

#[tokio::test]
async fn every_file_of_dashboard_is_served_under_strict_policy() {
    let (fixture, root) =
        (AdminFixture::start(&Store::Embedded).await, tools::get_repository_path("src/frontend/admin/dashboard"));
    let names: Vec<_> =
        list_files(&root).iter().map(|file| file.strip_prefix(&root).unwrap().display().to_string()).collect();
    assert!(names.contains(&"pages/overview.js".to_owned()), "{names:?}");
    for name in names.iter().filter(|name| *name != "types.js") {
        let response = build_client().get(fixture.tollgate.admin_url(&format!("/{name}"))).fetch().await;
        assert_eq!(response.status, 200, "{name} is not embedded by src/frontend/admin/assets.rs");
        assert!(response.text() == fs::read_to_string(root.join(name)).unwrap(), "{name} differs");
        let policy = response.header("content-security-policy").unwrap();
        assert!(policy.starts_with("default-src 'self';") && policy.contains("frame-ancestors 'none'"), "{policy}");
        assert!(!policy.contains("unsafe"), "{policy}");
    }
    assert_problem(&fixture.send_request(Method::GET, "/types.js", Value::Null).await, 404, "GET /types.js");
    assert_problem(&fixture.send_request(Method::POST, "/api/nothing", json!({})).await, 404, "openapi.json");
}

fn list_files(path: &Path) -> Vec<std::path::PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| list_files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

#[tokio::test]
async fn admin_token_needs_16_characters() {
    let build_environment = |token: &str| {
        TestEnvironment::new(&build_fixture_config(&Upstream::start()).tables(&format!("[admin]\ntoken = '{token}'")))
    };
    let error = build_environment("0123456789abcde").run_cli(&["check"]).await.expect_failure();
    assert!(error.contains("admin.token: must have at least 16 characters, but has 15"), "{error}");
    assert!(!error.contains("0123456789abcde"), "{error}");
    build_environment("0123456789abcdef").run_cli(&["check"]).await.expect_success();
}
