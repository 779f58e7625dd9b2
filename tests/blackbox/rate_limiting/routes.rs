//! Route selection, including alternative encodings of a path.

use super::send_raw_request;
use crate::support::{ASH, Config, RequestBuilderExt, Tollgate, Upstream, wait_until};

#[tokio::test]
async fn longest_path_that_allows_method_is_selected() {
    let upstream = Upstream::start();
    let routes = [
        "path = '/a'\nupstream_path = '/one'",
        "path = '/a/b'\nmethods = ['get']\nupstream_path = '/two'",
        "path = '/a/b/c'\nexact = true\nupstream_path = '/three'",
        "path = '/u/{id}/posts'\nupstream_path = '/posts/{id}'",
        "path = '/same'",
    ];
    let routes = routes.map(|route| format!("[[routes]]\nauth = 'none'\n{route}\n")).concat();
    let config = Config::with_keys(&(upstream.url() + "/v1/")).tables(&routes);
    let tollgate = Tollgate::start(&config).await;
    for (request_line, target) in [
        ("GET /a", "/v1/one"),
        ("GET /a/bb?x=/a/../b", "/v1/one/bb?x=/a/../b"),
        ("GET /a/b/", "/v1/two/"),
        ("POST /a/b", "/v1/one/b"),
        ("GET /a/b/c", "/v1/three"),
        ("GET /a/b/c/", "/v1/three/"),
        ("GET /a/b/c/d", "/v1/two/c/d"),
        ("GET /u/A%2Fb/posts/1", "/v1/posts/A%2Fb/1"),
        ("GET /same/X%2f%7E//y;v=1/...?", "/v1/same/X%2f%7E//y;v=1/...?"),
    ] {
        assert_eq!(send_raw_request(&tollgate, request_line, &[]).await.status(), 200, "{request_line}");
        assert_eq!(upstream.last_request().target, target);
    }
    tollgate.request(reqwest::Method::HEAD, "/a/b").fetch().await;
    assert_eq!(upstream.last_request().target, "/v1/two");
    for path in ["/", "/ab", "/u/1", "/u/1/2/posts"] {
        let response = tollgate.get(path).key(ASH).fetch().await;
        assert_eq!((response.status, response.text().contains("No route")), (404, true), "{path}");
    }
}

#[tokio::test]
async fn alternative_path_encodings_cannot_bypass_route_rules() {
    let upstream = Upstream::start();
    let routes = "[[routes]]\npath = '/'\nauth = 'none'\n[[routes]]\npath = '/admin/keys'\n\
                  [[routes]]\npath = '/u/{id}/secret'\n[[routes]]\npath = '/Mixed'\nexact = true\n\
                  [[routes]]\npath = '/login'\nmethods = ['POST']";
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).tables(routes)).await;
    for target in ["/admin/keys/", "/admin/keys?x", "/admin/keys//x", "/Mixed/", "http://front.example/admin/keys"] {
        assert_eq!(send_raw_request(&tollgate, &format!("GET {target}"), &[]).await.status(), 401, "{target}");
    }
    let ambiguous_targets = r"//admin/keys /admin//keys /Admin/keys /admin/KEYS /%61dmin/keys /admin%2Fkeys /admin%2fkeys
        /admin\keys /admin%5Ckeys /admin;x/keys /admin/keys;x /admin/keys%3Bx /;x/admin/keys /admin/%E2%84%AAeys
        /admin/./keys /x/../admin/keys /x/%2e%2E/admin/keys /x/..;y/admin/keys /x\..\admin/keys /x/..%2Fadmin/keys
        /mixed /Mixed// /Mixed;x /u/a%2F..%2Fb/secret /u//1/secret /U/1/secret
        /U/a\b/secret /U/;x/secret /%75/a\b/secret /u%2Fa%5Cb%2Fsecret /u%2F;x%2Fsecret";
    for target in ambiguous_targets.split_whitespace() {
        assert_eq!(send_raw_request(&tollgate, &format!("GET {target}"), &[]).await.status(), 400, "{target}");
    }
    assert_eq!(send_raw_request(&tollgate, "post /login", &[]).await.status(), 400);
    assert_eq!(upstream.request_count(), 0);
}

#[tokio::test]
async fn routes_inherit_no_settings_and_plans_setting_rejects_other_plans() {
    let upstream = Upstream::start();
    let tables = "[plans.pro]\n[[keys]]\nid = 'paid'\nsecret = 'paid'\nplan = 'pro'\n\
                [[routes]]\npath = '/a'\nplans = ['pro']\nlimits = ['1/hour']\n[[routes]]\npath = '/a/b'\n\
                [[routes]]\npath = '/c'\nauth = 'optional'\nplans = ['pro']";
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).tables(tables)).await;
    assert_eq!(tollgate.get_statuses("/a", ASH, 1).await, [403]);
    assert_eq!(tollgate.get_statuses("/a", "paid", 2).await, [200, 429]);
    assert_eq!(tollgate.get_statuses("/a/b", ASH, 2).await, [200; 2]);
    assert_eq!(tollgate.get("/c").fetch().await.status, 401);
}

#[tokio::test]
async fn preset_or_second_upstream_is_reached_only_through_route() {
    let upstream = Upstream::start();
    let second = format!("[upstreams.second]\nurl = '{}'", upstream.url());
    for (settings, is_airtable) in [("preset = 'airtable'", true), (second.as_str(), false)] {
        let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).upstream(settings)).await;
        let response = tollgate.get("/v0/meta/bases").key(ASH).fetch().await;
        assert_eq!((response.status, response.json()["error"]["type"] == "NOT_FOUND"), (404, is_airtable));
    }
    assert_eq!(upstream.request_count(), 0);
}

#[tokio::test]
async fn metrics_contain_no_client_supplied_text() {
    let upstream = Upstream::start();
    let routes = "[[routes]]\npath = '/u/{id}'\n[[routes]]\nname = 'search'\npath = '/s'";
    let mut tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).tables(routes)).await;
    for request_line in ["GET /u/chosen", "GET /s/chosen?chosen", "GET /chosen", "CHOSEN /s", "GET /s"] {
        send_raw_request(&tollgate, request_line, &[&format!("x-api-key: {ASH}")]).await;
    }
    let is_counted = async || tollgate.scrape_metrics().await.count("tollgate_requests_total", &[]) == 5;
    wait_until("all are counted", is_counted).await;
    let metrics = tollgate.scrape_metrics().await;
    assert_eq!(metrics.count("tollgate_requests_total", &[("route", "/u/{id}")]), 1);
    assert_eq!(metrics.count("tollgate_requests_total", &[("route", "search")]), 3);
    assert!(!metrics.text.to_lowercase().contains("chosen") && !metrics.text.contains("\"ash\""));
    tollgate.stop().await.expect_success();
}
