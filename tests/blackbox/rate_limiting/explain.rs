//! `explain` fails exactly when the server rejects the method, path or query.

use super::send_raw_request;
use crate::support::{ASH, Config, Tollgate, Upstream};

async fn assert_explain_matches_server(config: &Config, cases: &[(&str, &str, u16)]) {
    let tollgate = Tollgate::start(config).await;
    for &(method, target, expected) in cases {
        let response =
            send_raw_request(&tollgate, &format!("{method} {target}"), &[&format!("Authorization: Bearer {ASH}")])
                .await;
        assert_eq!(response.status(), expected, "{method} {target}");
        let output = tollgate.run_cli(&["explain", method, target]).await;
        if expected == 200 {
            output.expect_success();
        } else {
            let error = output.expect_failure();
            assert!(error.contains(&format!("rejected with {expected}")), "{method} {target}: {error}");
        }
    }
}

#[tokio::test]
async fn explain_fails_with_status_of_server() {
    let upstream = Upstream::with_handler(|_| async { r#"{"records":[]}"# });
    let routes = "[[routes]]\npath = '/table'\nkey_query = 'key'\nairtable = { base = 'appA', table = 'T', fields = ['name'] }\n\
                  [[routes]]\npath = '/form'\nupstream_path = '/v0/appA/T'\nqueue = { wrap = true }\n\
                  [[routes]]\npath = '/v0'";
    let cases = [
        ("GET", "/table?name=a&limit=1&key=", 200),
        ("GET", "/table?unknown=1", 400),
        ("GET", "/table?limit=x", 400),
        ("GET", "/table?key=a&key=b", 400),
        ("DELETE", "/table", 405),
        ("GET", "/form", 405),
        ("DELETE", "/form", 405),
        ("CONNECT", "/v0", 405),
        ("TRACE", "/v0", 405),
        ("POST", "/v0?_method=DELETE", 400),
        ("POST", "/v0?_method=post", 200),
        ("GET", "/v0#fragment", 200),
        ("GET", "/v0/../a", 400),
        ("GET", "/other", 404),
    ];
    let settings = "preset = 'airtable'\nheaders = { Authorization = 'Bearer token' }";
    assert_explain_matches_server(&Config::with_keys(&upstream.url()).upstream(settings).tables(routes), &cases).await;
}

#[tokio::test]
async fn explain_accepts_what_shadow_mode_forwards() {
    let upstream = Upstream::start();
    let tables = "[server]\nshadow = true\n[[routes]]\npath = '/a'\nmethods = ['POST']";
    let cases = [("GET", "/other", 200), ("POST", "/A", 200), ("POST", "/a?_method=PUT", 200), ("CONNECT", "/a", 405)];
    assert_explain_matches_server(&Config::with_keys(&upstream.url()).tables(tables), &cases).await;
}
