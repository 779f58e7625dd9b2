//! Rate-limit headers, rejection bodies and `/_tollgate/usage`.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use super::{get_remaining, parse_list_parameter};
use crate::support::{ASH, Config, MISTY, RawConnection, RequestBuilderExt, Store, Tollgate, Upstream, on_both_stores};

on_both_stores!(
    rejected_request_does_not_charge_hourly_limit,
    retry_after_is_neither_too_short_nor_too_long,
    usage_shows_client_its_own_limits_without_charging,
);

async fn rejected_request_does_not_charge_hourly_limit(store: Store) {
    let upstream = Upstream::start();
    let config = Config::with_keys(&upstream.url()).plan("limits = ['10/minute', '60/hour']");
    let tollgate = Tollgate::start_on(&store, &config).await;
    let before = Timestamp::now().as_second() as u64;
    let first = tollgate.get("/").key(ASH).fetch().await;
    assert_eq!(first.header("ratelimit-policy"), Some(r#""minute";q=10;w=60, "hour";q=60;w=3600"#));
    assert_eq!(first.header("ratelimit"), Some(r#""minute";r=9;t=60, "hour";r=59;t=3600"#));
    assert_eq!((first.numeric_header("x-ratelimit-limit"), first.numeric_header("x-ratelimit-remaining")), (10, 9));
    assert!(
        (before + 59..=Timestamp::now().as_second() as u64 + 62).contains(&first.numeric_header("x-ratelimit-reset"))
    );

    assert_eq!(tollgate.get_statuses("/", ASH, 98).await, [vec![200; 9], vec![429; 89]].concat());
    let rejection = tollgate.get("/").key(ASH).fetch().await;
    assert_eq!(
        (rejection.status, get_remaining(&rejection, "minute"), get_remaining(&rejection, "hour")),
        (429, 0, 50)
    );
    assert!((1..=60).contains(&rejection.numeric_header("retry-after")));
    assert_eq!(rejection.header("content-type"), Some("application/problem+json"));
    assert_eq!(rejection.header("cache-control"), Some("no-store"));
    let problem = rejection.json();
    assert_eq!(problem["type"], "https://iana.org/assignments/http-problem-types#quota-exceeded");
    assert_eq!((&problem["status"], &problem["violated-policies"]), (&json!(429), &json!(["minute"])));
    assert_eq!(problem["message"], "You exceeded your limit");
    assert_eq!(upstream.request_count(), 10);
    assert_eq!(tollgate.get_statuses("/", MISTY, 1).await, [200]);

    let metrics = tollgate.scrape_metrics().await;
    let count = |outcome| {
        metrics.count("tollgate_requests_total", &[("route", "/"), ("plan", "default"), ("outcome", outcome)])
    };
    assert_eq!(count("limited"), 90);
    assert!(count("allowed") >= 10);
}

async fn retry_after_is_neither_too_short_nor_too_long(store: Store) {
    let upstream = Upstream::start();
    let routes = "[[routes]]\npath = '/rolling'\nlimits = ['1/4s']\n\
                  [[routes]]\npath = '/bucket'\nlimits = [{ rate = '1/4s', burst = 2 }]\n\
                  [[routes]]\npath = '/fixed'\nlimits = [{ rate = '1/4s', window = 'fixed' }]";
    let tollgate = Tollgate::start_on(&store, &Config::with_keys(&upstream.url()).tables(routes)).await;
    let status = async |path| tollgate.get(path).key(ASH).fetch().await.status;
    let probe = async |path| {
        // A scheduling delay can move the early request past `Retry-After`. That sample is discarded.
        for _ in 0..6 {
            let sent = Instant::now();
            let response = tollgate.get(path).key(ASH).fetch().await;
            let received_at = Instant::now();
            let Some(wait) =
                (response.status == 429).then(|| Duration::from_secs(response.numeric_header("retry-after")))
            else {
                continue;
            };
            sleep_until(sent + wait.saturating_sub(Duration::from_secs(2))).await;
            if status(path).await != 429 {
                assert!(
                    sent.elapsed() + Duration::from_secs(1) >= wait,
                    "{path} admitted a request before Retry-After"
                );
                continue;
            }
            sleep_until(received_at + wait).await;
            return assert_eq!(status(path).await, 200, "{path}");
        }
        panic!("{path} did not reject two consecutive requests");
    };
    tokio::join!(probe("/rolling"), probe("/bucket"), probe("/fixed"));
}

async fn usage_shows_client_its_own_limits_without_charging(store: Store) {
    let upstream = Upstream::start();
    let tables = "[[routes]]\nname = 'all'\npath = '/'\nlimits = ['5/hour']";
    let config = Config::with_keys(&upstream.url())
        .plan("limits = ['2/hour', { rate = '1/day', shadow = true }]")
        .tables(tables);
    let tollgate = Tollgate::start_on(&store, &config).await;
    assert_eq!(tollgate.get_statuses("/_tollgate/usage", ASH, 3).await, [200; 3]);
    assert_eq!(tollgate.get_statuses("/", ASH, 3).await, [200, 200, 429]);
    for (secret, id, expected) in [(ASH, "ash", [0, 3]), (MISTY, "misty", [2, 5])] {
        let usage = tollgate.get("/_tollgate/usage").key(secret).fetch().await.json();
        let limits = usage["limits"].as_array().unwrap().iter().map(|limit| [&limit["name"], &limit["remaining"]]);
        assert_eq!(json!(limits.collect::<Vec<_>>()), json!([["hour", expected[0]], ["all.hour", expected[1]]]));
        assert_eq!(usage["key"], id);
    }
    assert_eq!(tollgate.get("/_tollgate/usage").fetch().await.status, 401);
    assert_eq!(tollgate.post("/_tollgate/usage").key(ASH).fetch().await.status, 405);
    assert_eq!(tollgate.get("/_tollgate/other").key(ASH).fetch().await.status, 404);
    assert_eq!(upstream.request_count(), 2);
}

#[tokio::test]
async fn rate_limit_headers_replace_upstream_headers_and_describe_most_restrictive_limit() {
    let upstream =
        Upstream::with_handler(|_| async { [("x-ratelimit-remaining", "999"), ("ratelimit", "\"theirs\";r=9")] });
    let tables = "[[routes]]\npath = '/u/{id}/ünï'\nlimits = [{ rate = '1/200ms', burst = 7 }]\n\
                [[routes]]\npath = '/open'\nauth = 'none'";
    let config = Config::with_keys(&upstream.url()).plan("limits = ['100/minute', '3/day']").tables(tables);
    let tollgate = Tollgate::start(&config).await;
    let response = tollgate.get("/u/1/ünï").key(ASH).fetch().await;
    let route = "/u/{id}/%C3%BCn%C3%AF.200ms";
    let named = |values: [i64; 3]| ["minute", "day", route].map(String::from).into_iter().zip(values).collect();
    for (parameter, values) in [("q", [100, 3, 7]), ("w", [60, 86_400, 2])] {
        let expected: Vec<_> = named(values);
        assert_eq!(parse_list_parameter(&response, "ratelimit-policy", parameter), expected);
    }
    assert_eq!(parse_list_parameter(&response, "ratelimit", "t"), named([60, 86_400, 1]));
    assert_eq!(
        (response.numeric_header("x-ratelimit-limit"), response.numeric_header("x-ratelimit-remaining")),
        (3, 2)
    );
    for name in ["ratelimit", "x-ratelimit-remaining"] {
        assert_eq!(response.headers.get_all(name).iter().count(), 1);
    }
    assert_eq!(tollgate.get("/open").fetch().await.numeric_header("x-ratelimit-remaining"), 999);
}

#[tokio::test]
async fn rejection_names_every_exceeded_limit_and_longest_retry_after() {
    let upstream = Upstream::start();
    let plan = "limits = ['1/minute', '1/hour', '9/day']\nmessage = 'Zu viele \"Aufrufe\" – später wieder'";
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).plan(plan)).await;
    tollgate.get_statuses("/", ASH, 1).await;
    let rejection = tollgate.get("/").key(ASH).fetch().await;
    assert_eq!(rejection.json()["violated-policies"], json!(["minute", "hour"]));
    assert_eq!(rejection.json()["detail"], "Zu viele \"Aufrufe\" – später wieder");
    assert!(rejection.numeric_header("retry-after") > 3500);
}

#[tokio::test]
async fn rejections_keep_connection_open() {
    let upstream = Upstream::start();
    let tables = "[plans.pro]\n[[routes]]\npath = '/a'\n[[routes]]\npath = '/pro'\nplans = ['pro']";
    let config = Config::with_keys(&upstream.url()).plan("limits = ['1/hour']").tables(tables);
    let tollgate = Tollgate::start(&config).await;
    let mut connection = RawConnection::connect(tollgate.address()).await;
    for (path, secret, status) in
        [("/a", "wrong", 401), ("/b", ASH, 404), ("/A", ASH, 400), ("/pro", ASH, 403), ("/a", ASH, 200)]
            .into_iter()
            .chain([("/a", ASH, 429); 2])
    {
        let request = format!("POST {path} HTTP/1.1\r\nHost: a\r\nx-api-key: {secret}\r\nContent-Length: 2\r\n\r\nhi");
        let response = connection.send_and_receive(request).await;
        assert_eq!(response.status(), status, "{response:?}");
        assert_eq!(response.header("content-type") == Some("application/problem+json"), status != 200);
        assert_eq!(response.header("cache-control") == Some("no-store"), status != 200);
    }
}
