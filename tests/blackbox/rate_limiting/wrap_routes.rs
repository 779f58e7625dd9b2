//! What a `wrap` route lets an anonymous sender do with the operator's credential.

use reqwest::Method;

use crate::support::{Config, RequestBuilderExt, TestEnvironment, Tollgate, Upstream, wait_until};

const PRESET: &str = "preset = 'airtable'";
const ROUTE: &str =
    "[[routes]]\npath = '/form/{id}'\nauth = 'none'\nupstream_path = '/v0/appA/T/{id}'\nqueue = { wrap = true }\n";

#[tokio::test]
async fn wrap_route_forwards_only_creates_and_updates_without_query() {
    let upstream = Upstream::with_handler(|_| async { "{}" });
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).upstream(PRESET).tables(ROUTE)).await;
    for (method, target, expected) in [
        ("DELETE", "/form/rec1?records[]=rec2", 405),
        ("delete", "/form/rec1", 405),
        ("GET", "/form/rec1", 405),
        ("POST", "/form/listRecords", 405),
        ("POST", "/form/rec1?_method=DELETE", 400),
        ("PATCH", "/form/rec1?typecast=true&records[]=rec2", 202),
    ] {
        let request = tollgate.request(Method::from_bytes(method.as_bytes()).unwrap(), target).body(r#"{"n":1}"#);
        assert_eq!(request.fetch().await.status, expected, "{method} {target}");
    }
    wait_until("the job is delivered", async || upstream.request_count() > 0).await;
    let delivered: Vec<_> =
        upstream.get_requests().into_iter().map(|request| (request.method, request.target)).collect();
    assert_eq!(delivered, [(Method::PATCH, "/v0/appA/T/rec1".to_owned())]);
}

#[tokio::test]
async fn wrap_route_without_accepted_method_is_config_error() {
    let config =
        Config::with_keys(&Upstream::start().url()).upstream(PRESET).tables(ROUTE).route("methods = ['DELETE']");
    let environment = TestEnvironment::new(&config);
    let error = environment.run_cli(&["check"]).await.expect_failure();
    assert!(error.contains("accepts only POST, PUT and PATCH"), "{error}");
}
