//! Method overrides in headers, queries, forms and JSON bodies.

use std::io::Read;

use flate2::Compression;
use flate2::read::{GzEncoder, ZlibEncoder};
use reqwest::Method;

use crate::support::{ASH, Config, RawConnection, RequestBuilderExt, Tollgate, Upstream, wait_until};

const ROUTES: &str = "limits = []\n[plans.admin]\n\
                      [[routes]]\npath = '/items'\nmethods = ['GET', 'POST', 'PATCH']\n\
                      [[routes]]\npath = '/items'\nmethods = ['DELETE']\nplans = ['admin']\n";
const FORM_TYPE: &str = "application/x-www-form-urlencoded";
const JSON_TYPE: &str = "application/json";

fn encode_body(coding: &str, body: &str) -> Vec<u8> {
    let (mut input, mut encoded) = (body.as_bytes(), Vec::new());
    let result = match coding {
        "gzip" => GzEncoder::new(input, Compression::default()).read_to_end(&mut encoded),
        "deflate" => ZlibEncoder::new(input, Compression::default()).read_to_end(&mut encoded),
        _ => input.read_to_end(&mut encoded),
    };
    result.map(|_| encoded).unwrap()
}

async fn post_encoded_body(tollgate: &Tollgate, path: &str, content_type: &str, coding: &str, body: &str) -> u16 {
    let request = tollgate.post(path).key(ASH).header("content-type", content_type);
    request.header("content-encoding", coding).body(encode_body(coding, body)).fetch().await.status
}

fn build_multipart_body(method: &str) -> String {
    let first_part = "--b\r\nContent-Disposition: form-data; name=\"title\"\r\n\r\ntext\r\n";
    format!("{first_part}--b\r\nContent-Disposition: form-data; name=\"_method\"\r\n\r\n{method}\r\n--b--\r\n")
}

#[tokio::test]
async fn override_that_selects_another_route_or_none_is_rejected() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).plan(ROUTES)).await;
    for name in ["X-HTTP-Method-Override", "X-HTTP-Method", "x-method-override", "X_HTTP_METHOD_OVERRIDE"] {
        for value in ["DELETE", "delete", "PATCH, DELETE", "PUT"] {
            let response = tollgate.post("/items").key(ASH).header(name, value).fetch().await;
            assert_eq!(response.status, 400, "{name}: {value}");
        }
    }
    for query in
        ["_method=DELETE", "a=1;_method=delete", "%5Fmethod=%44ELETE", ".method=PUT", "_method=GET&_method[]=PUT"]
    {
        assert_eq!(tollgate.post(&format!("/items?{query}")).key(ASH).fetch().await.status, 400, "{query}");
    }
    for (content_type, body) in [
        (Some(FORM_TYPE), "a=1&_method=DELETE".to_owned()),
        (Some(FORM_TYPE), format!("a={}&_method=delete&b=2", "x".repeat(1 << 20))),
        (None, "_method=DELETE".to_owned()),
        (Some("multipart/form-data; boundary=b"), build_multipart_body("DELETE")),
    ] {
        let request = tollgate.post("/items").key(ASH).body(body);
        let request = content_type.into_iter().fold(request, |request, value| request.header("content-type", value));
        assert_eq!(request.fetch().await.status, 400, "{content_type:?}");
    }
    let mut client = RawConnection::connect(tollgate.address()).await;
    let head = format!("POST /items HTTP/1.1\r\nHost: x\r\nx-api-key: {ASH}\r\nTransfer-Encoding: chunked\r\n\r\n");
    assert_eq!(client.send_and_receive(head + "4\r\n_met\r\n7\r\nhod=PUT\r\n0\r\n\r\n").await.status(), 400);
    assert_eq!(upstream.request_count(), 0);
}

#[tokio::test]
async fn override_that_selects_same_route_is_forwarded_unchanged() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).plan(ROUTES)).await;
    for (content_type, body) in [
        (FORM_TYPE, "payment_method=delete&_method=patch".to_owned()),
        ("multipart/form-data; boundary=b", build_multipart_body("PATCH")),
    ] {
        let request = tollgate.post("/items?_method=PATCH").key(ASH).header("x-http-method-override", "GET");
        assert_eq!(request.header("content-type", content_type).body(body.clone()).fetch().await.status, 200);
        let forwarded = upstream.last_request();
        assert_eq!(
            (&*forwarded.target, forwarded.header("x-http-method-override")),
            ("/items?_method=PATCH", Some("GET"))
        );
        assert_eq!(forwarded.body, body);
    }
}

#[tokio::test]
async fn override_cannot_change_caching_queueing_or_retries() {
    let upstream = Upstream::start();
    let routes = "[[routes]]\npath = '/'\n[[routes]]\npath = '/cached'\ncache = { shared = true }\n\
                  [[routes]]\npath = '/queued'\nqueue = true";
    let config = Config::with_keys(&upstream.url()).upstream("retry = { attempts = 2 }").tables(routes);
    let tollgate = Tollgate::start(&config).await;
    for (method, path, override_method, expected) in [
        (Method::GET, "/cached", "HEAD", 400),
        (Method::GET, "/plain", "DELETE", 400),
        (Method::GET, "/queued", "PUT", 400),
        (Method::POST, "/queued", "GET", 400),
        (Method::PUT, "/plain", "POST", 400),
        (Method::POST, "/plain", "CONNECT", 400),
        (Method::GET, "/cached", "get", 200),
        (Method::POST, "/cached", "DELETE", 200),
    ] {
        let request = tollgate.request(method.clone(), path).key(ASH).header("x-http-method", override_method);
        assert_eq!(request.fetch().await.status, expected, "{method} {path} as {override_method}");
    }
    assert_eq!(upstream.request_count(), 2);
}

#[tokio::test]
async fn forwarded_preflight_has_no_override() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).plan(ROUTES)).await;
    let request = tollgate.request(Method::OPTIONS, "/items?a=1&_method=DELETE").header("origin", "https://app.test");
    let request = request.header("access-control-request-method", "POST").header("x-http-method", "DELETE");
    assert_eq!(request.fetch().await.status, 200);
    assert_eq!(
        (&*upstream.last_request().target, upstream.last_request().header("x-http-method")),
        ("/items?a=1", None)
    );
}

#[tokio::test]
async fn shadow_mode_forwards_and_records_rejected_override() {
    let upstream = Upstream::start();
    let config = Config::with_keys(&upstream.url()).plan(ROUTES).tables("[server]\nshadow = true");
    let tollgate = Tollgate::start(&config).await;
    assert_eq!(tollgate.post("/items?_method=DELETE").key(ASH).fetch().await.status, 200);
    let is_recorded =
        async || tollgate.scrape_metrics().await.count("tollgate_requests_total", &[("outcome", "invalid")]) == 1;
    wait_until("the outcome is recorded", is_recorded).await;
}

#[tokio::test]
async fn override_in_json_compressed_body_or_vendor_parameter_is_rejected() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).plan(ROUTES)).await;
    for query in ["_HttpMethod=DELETE", "$httpMethod=DELETE", "a=1&%24httpmethod=delete"] {
        assert_eq!(tollgate.post(&format!("/items?{query}")).key(ASH).fetch().await.status, 400, "{query}");
    }
    let padding = "x".repeat(1 << 20);
    for coding in ["identity", "gzip", "deflate"] {
        for (content_type, body) in [
            (JSON_TYPE, r#"{"_method":"DELETE"}"#.to_owned()),
            ("application/vnd.api+json", format!(r#"{{"a":["{padding}"], "\u005fmethod": "delete"}}"#)),
            (FORM_TYPE, format!("a={padding}&_method=DELETE")),
            (FORM_TYPE, "_HttpMethod=DELETE".to_owned()),
            (FORM_TYPE, "$httpMethod=DELETE".to_owned()),
            ("multipart/form-data; boundary=b", build_multipart_body("DELETE")),
        ] {
            let status = post_encoded_body(&tollgate, "/items", content_type, coding, &body).await;
            assert_eq!(status, 400, "{coding} {body:.40}");
        }
    }
    assert_eq!(upstream.request_count(), 0);
}

#[tokio::test]
async fn json_or_compressed_body_that_cannot_change_route_is_forwarded_unchanged() {
    let upstream = Upstream::start();
    let routes = format!("{ROUTES}[[routes]]\npath = '/other'");
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).plan(&routes)).await;
    for coding in ["identity", "gzip", "deflate"] {
        for (path, content_type, body) in [
            ("/items", JSON_TYPE, r#"{"_method":"PATCH"}"#),
            ("/items", JSON_TYPE, r#"{"a":{"_method":"DELETE"},"b":"\"_method\":\"DELETE\"","payment_method":"card"}"#),
            ("/items", JSON_TYPE, r#"{"_method":7, not JSON"#),
            ("/items", FORM_TYPE, "payment_method=delete&httpMethod=DELETE"),
            ("/other", JSON_TYPE, r#"{"_method":"CONNECT"}"#),
        ] {
            assert_eq!(post_encoded_body(&tollgate, path, content_type, coding, body).await, 200, "{coding} {body}");
            assert_eq!(upstream.last_request().body, encode_body(coding, body));
        }
    }
}

#[tokio::test]
async fn request_that_is_rejected_during_decompression_stays_charged() {
    let upstream = Upstream::start();
    let routes = "[[routes]]\npath = '/items'\nmethods = ['POST']\nlimits = ['2/hour']";
    let tollgate =
        Tollgate::start(&Config::with_keys(&upstream.url()).plan("limits = ['100/hour']").tables(routes)).await;
    for expected_status in [400, 400, 429] {
        let status = post_encoded_body(&tollgate, "/items", JSON_TYPE, "gzip", r#"{"_method":"DELETE"}"#).await;
        assert_eq!(status, expected_status);
    }
    assert_eq!(upstream.request_count(), 0);
}

#[tokio::test]
async fn shadow_mode_forwards_compressed_bodies_without_scanning_them() {
    let upstream = Upstream::start();
    let tables = "[server]\nshadow = true\n[[routes]]\npath = '/items'\nmethods = ['POST']\nmax_body = '1KiB'";
    let tollgate =
        Tollgate::start(&Config::with_keys(&upstream.url()).plan("limits = ['100/hour']").tables(tables)).await;
    let body = format!(r#"{{"a":"{}"}}"#, "x".repeat(4096));
    for coding in ["gzip", "gzip, br"] {
        assert_eq!(post_encoded_body(&tollgate, "/items", JSON_TYPE, coding, &body).await, 200, "{coding}");
    }
}
