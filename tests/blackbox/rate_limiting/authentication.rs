//! Credential locations, key validation, and removal of the secret before forwarding.

use sha2::{Digest, Sha256};

use super::{get_remaining, send_raw_request};
use crate::support::{ASH, Config, MISTY, RequestBuilderExt, Tollgate, Upstream};

#[tokio::test]
async fn only_valid_key_sent_once_is_admitted() {
    let upstream = Upstream::start();
    let digest = hex::encode(Sha256::digest("hashed"));
    let tables = format!(
        "[[keys]]\nid = 'hashed'\nsha256 = '{digest}'\nexpires = 2999-01-01\n\
         [[keys]]\nid = 'old'\nsecret = 'expired'\nexpires = '2020-01-01T00:00:00Z'"
    );
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).tables(&tables)).await;
    let as_digest = format!("x-api-key: {digest}");
    for (headers, status) in [
        (&["X-API-Key: hashed"][..], 200),
        (&["Authorization: Bearer hashed"], 200),
        (&["authorization: bearer  hashed", "x-api-key:"], 200),
        (&[], 401),
        (&["x-api-key:"], 401),
        (&["x-api-key: HASHED"], 401),
        (&["x-api-key: expired"], 401),
        (&["x-api-key: ash"], 401),
        (&[as_digest.as_str()], 401),
        (&["Authorization: Basic hashed"], 401),
        (&["x-api-key: wrong", "Authorization: Bearer hashed"], 401),
        (&["x-api-key: hashed", "x-api-key: hashed"], 400),
        (&["Authorization: Bearer hashed", "Authorization: Bearer other"], 400),
    ] {
        let response = send_raw_request(&tollgate, "GET /?key=hashed", headers).await;
        assert_eq!(response.status(), status, "{headers:?}");
        assert_eq!(response.header("www-authenticate").is_some(), status == 401);
    }
    assert_eq!(upstream.request_count(), 3);
    assert_eq!(tollgate.scrape_metrics().await.count("tollgate_requests_total", &[("outcome", "unauthorized")]), 8);
}

#[tokio::test]
async fn key_secret_is_removed_and_upstream_credential_is_forwarded() {
    let upstream = Upstream::start();
    let tables = "[auth]\nheader = 'X-Token'\n[[routes]]\npath = '/'\nkey_query = 'key'\n\
                [[routes]]\npath = '/open'\nauth = 'none'\n[[routes]]\npath = '/maybe'\nauth = 'optional'";
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).tables(tables)).await;
    for path in ["/", "/open", "/maybe"] {
        tollgate.get(path).header("x-token", ASH).bearer_auth("theirs").fetch().await;
        assert_eq!(upstream.last_request().header("authorization"), Some("Bearer theirs"));
        tollgate.get(path).bearer_auth(ASH).fetch().await;
    }
    for path in ["/open", "/maybe"] {
        tollgate.get(path).header("x-token", "theirs").bearer_auth(ASH).fetch().await;
        assert_eq!(upstream.last_request().header("x-token"), Some("theirs"));
    }
    for query in [format!("key={ASH}"), "key=".into()] {
        tollgate.get(&format!("/?{query}")).bearer_auth(ASH).fetch().await;
        assert_eq!(upstream.last_request().target, "/");
    }
    tollgate.get(&format!("/?a=%2f+b&%6Bey={ASH}&keys=1")).bearer_auth("theirs").fetch().await;
    assert_eq!(upstream.last_request().target, "/?a=%2f+b&keys=1");
    assert_eq!(upstream.last_request().header("authorization"), Some("Bearer theirs"));
    assert_eq!(tollgate.get(&format!("/?key={ASH}&key={MISTY}")).fetch().await.status, 400);
    assert_eq!(upstream.request_count(), 11);
    assert!(!format!("{:?}", upstream.get_requests()).contains(ASH));
}

#[tokio::test]
async fn forward_sends_secret_upstream_except_to_third_party() {
    let upstream = Upstream::start();
    let tables = format!(
        "[auth]\nforward = true\n[upstreams.other]\nurl = '{}'\nthird_party = true\n\
         [[routes]]\npath = '/'\nupstream = 'api'\n[[routes]]\npath = '/other'\nupstream = 'other'\nkey_query = 'key'",
        upstream.url()
    );
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).tables(&tables)).await;
    tollgate.get("/").key(ASH).fetch().await;
    assert_eq!(upstream.last_request().header("x-api-key"), Some(ASH));
    tollgate.get("/").bearer_auth(ASH).fetch().await;
    assert_eq!(upstream.last_request().header("authorization"), Some(&*format!("Bearer {ASH}")));
    tollgate.get(&format!("/other?key={ASH}")).key(ASH).bearer_auth(ASH).fetch().await;
    assert_eq!(upstream.last_request().target, "/other");
    assert!(!format!("{:?}", upstream.last_request()).contains(ASH));
}

#[tokio::test]
async fn optional_puts_unauthenticated_clients_on_anonymous_plan_and_none_ignores_keys() {
    let upstream = Upstream::start();
    let tables = "[plans.anonymous]\nlimits = ['2/hour']\n\
                [[routes]]\npath = '/'\nauth = 'optional'\n[[routes]]\npath = '/open'\nauth = 'none'";
    let config = Config::with_keys(&upstream.url()).plan("limits = ['3/hour']").tables(tables);
    let tollgate = Tollgate::start(&config).await;
    assert_eq!(tollgate.get("/").bearer_auth("a-session").fetch().await.status, 200);
    let anonymous_request = upstream.last_request();
    assert_eq!(anonymous_request.header("authorization"), Some("Bearer a-session"));
    assert_eq!(
        (anonymous_request.header("x-tollgate-plan"), anonymous_request.header("x-tollgate-key-id")),
        (Some("anonymous"), None)
    );
    assert_eq!(tollgate.get_statuses("/", "unknown", 2).await, [200, 429]);

    assert_eq!(tollgate.get_statuses("/open", ASH, 5).await, [200; 5]);
    assert_eq!(
        (upstream.last_request().header("x-tollgate-plan"), upstream.last_request().header("x-tollgate-key-id")),
        (None, None)
    );
    assert_eq!(get_remaining(&tollgate.get("/").key(ASH).fetch().await, "hour"), 2);
}

#[tokio::test]
async fn without_anonymous_plan_unauthenticated_clients_pass_uncounted() {
    let upstream = Upstream::start();
    let config = Config::with_keys(&upstream.url())
        .plan("limits = ['1/hour']")
        .tables("[[routes]]\npath = '/'\nauth = 'optional'");
    let tollgate = Tollgate::start(&config).await;
    assert_eq!(tollgate.get_statuses("/", "unknown", 3).await, [200; 3]);
    assert_eq!(upstream.last_request().header("x-api-key"), Some("unknown"));
    assert_eq!(tollgate.get_statuses("/", ASH, 2).await, [200, 429]);
}
