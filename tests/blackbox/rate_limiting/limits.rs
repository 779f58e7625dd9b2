//! Each kind of limit, its scope and its refunds, on both stores.

use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use serde_json::json;

use super::{get_remaining, parse_list_parameter, send_raw_request, start_status_upstream};
use crate::support::{ASH, Config, MISTY, Port, RequestBuilderExt, Store, Tollgate, Upstream, on_both_stores};

on_both_stores!(
    fixed_windows_end_at_midnight_in_their_zone,
    token_bucket_admits_exactly_its_burst,
    request_is_charged_to_all_its_limits_or_to_none,
    keys_of_one_account_share_plan_quota_and_route_limit_is_counted_separately,
    route_limit_counts_subject_selected_by_its_by_setting,
    plan_refunds_statuses_that_it_lists,
    request_that_never_reached_upstream_costs_nothing,
    counts_survive_restart_and_changes_of_secret_plan_and_limit,
);

async fn fixed_windows_end_at_midnight_in_their_zone(store: Store) {
    // Midnight must not fall within the test.
    let zone = if TimeZone::UTC.to_datetime(Timestamp::now()).hour() < 12 { "Asia/Kathmandu" } else { "America/Lima" };
    let upstream = Upstream::start();
    let tables = format!(
        "[[routes]]\npath = '/day'\nlimits = [{{ rate = '2/day', window = 'fixed', time_zone = '{zone}' }}]\n\
         [[routes]]\npath = '/month'\nlimits = [{{ rate = '2/month', time_zone = '{zone}' }}]"
    );
    let tollgate = Tollgate::start_on(&store, &Config::with_keys(&upstream.url()).tables(&tables)).await;
    let today = Timestamp::now().in_tz(zone).unwrap().date();
    for (path, next) in [("/day", today + 1.day()), ("/month", today.first_of_month() + 1.month())] {
        assert_eq!(tollgate.get_statuses(path, ASH, 2).await, [200; 2]);
        let rejection = tollgate.get(path).key(ASH).fetch().await;
        let end = next.in_tz(zone).unwrap().timestamp().as_second() as u64;
        assert_eq!((rejection.status, rejection.numeric_header("x-ratelimit-reset")), (429, end));
        assert!(rejection.numeric_header("retry-after").abs_diff(end - Timestamp::now().as_second() as u64) < 20);
    }
}

async fn token_bucket_admits_exactly_its_burst(store: Store) {
    let upstream = Upstream::start();
    let config = Config::with_keys(&upstream.url()).plan("limits = [{ rate = '2/hour', burst = 5 }]");
    let tollgate = Tollgate::start_on(&store, &config).await;
    assert_eq!(tollgate.get_statuses("/", ASH, 5).await, [200; 5]);
    let rejection = tollgate.get("/").key(ASH).fetch().await;
    assert_eq!(rejection.header("ratelimit-policy"), Some(r#""hour";q=5;w=9000"#));
    assert!((1740..=1800).contains(&rejection.numeric_header("retry-after")));
}

async fn request_is_charged_to_all_its_limits_or_to_none(store: Store) {
    let upstream = Upstream::start();
    let tables = "[[routes]]\npath = '/'\n\
                [[routes]]\npath = '/free'\ncost = 0\nlimits = ['1/hour']\n\
                [[routes]]\nname = 'expensive'\npath = '/expensive'\ncost = 5\nlimits = ['3/hour']\n\
                [[routes]]\npath = '/once'\nlimits = [{ rate = '1/hour', by = 'all' }]";
    let config = Config::with_keys(&upstream.url())
        .plan(
            "limits = ['12/hour', { rate = '1/day', burst = 50 }, { rate = '70/3650d', window = 'fixed' }]\n\
                concurrency = 1",
        )
        .tables(tables);
    let tollgate = Tollgate::start_on(&store, &config).await;
    assert_eq!(tollgate.get_statuses("/once", MISTY, 1).await, [200]);
    assert_eq!(tollgate.get_statuses("/once", ASH, 3).await, [429; 3]);
    assert_eq!(tollgate.get_statuses("/expensive", ASH, 3).await, [200, 200, 429]);
    let rejection = tollgate.get("/expensive").key(ASH).fetch().await;
    assert_eq!(
        ["hour", "day", "3650d", "expensive.hour"].map(|limit| get_remaining(&rejection, limit)),
        [2, 40, 60, 1]
    );
    assert_eq!(tollgate.get_statuses("/", ASH, 3).await, [200, 200, 429]);
    assert_eq!(tollgate.get_statuses("/free", ASH, 2).await, [200, 429]);
}

async fn keys_of_one_account_share_plan_quota_and_route_limit_is_counted_separately(store: Store) {
    let upstream = Upstream::start();
    let tables = "[[keys]]\nid = 'second'\naccount = 'ash'\nsecret = 'second'\n\
                [[routes]]\npath = '/'\n[[routes]]\nname = 'search'\npath = '/search'\nlimits = ['2/minute']";
    let config = Config::with_keys(&upstream.url()).plan("limits = ['4/minute']").tables(tables);
    let tollgate = Tollgate::start_on(&store, &config).await;
    assert_eq!(tollgate.get_statuses("/", ASH, 2).await, [200; 2]);
    let search = tollgate.get("/search").key("second").fetch().await;
    assert_eq!((get_remaining(&search, "minute"), get_remaining(&search, "search.minute")), (1, 1));
    assert_eq!(tollgate.get_statuses("/", "second", 2).await, [200, 429]);
    assert_eq!(tollgate.get_statuses("/", ASH, 1).await, [429]);
    assert_eq!(tollgate.get_statuses("/", MISTY, 1).await, [200]);
}

async fn route_limit_counts_subject_selected_by_its_by_setting(store: Store) {
    let upstream = Upstream::start();
    let route = |(path, by)| format!("[[routes]]\npath = '/{path}'\nlimits = [{{ rate = '1/hour', by = '{by}' }}]\n");
    let routes = [("account", "account"), ("key", "key"), ("ip", "ip"), ("all", "all"), ("header", "header:X-Team")];
    let tables =
        "[[keys]]\nid = 'second'\naccount = 'ash'\nsecret = 'second'\n[server]\ntrusted_proxies = ['127.0.0.1']\n";
    let config = Config::with_keys(&upstream.url()).tables(tables).tables(&routes.map(route).concat());
    let tollgate = Tollgate::start_on(&store, &config).await;
    let cases = [(ASH, 1, "red"), ("second", 2, "blue"), (MISTY, 1, "blue"), (ASH, 3, ""), (MISTY, 3, "")];
    for (path, expected) in [
        ("/account", [200, 429, 200, 429, 429]),
        ("/key", [200, 200, 200, 429, 429]),
        ("/ip", [200, 200, 429, 200, 429]),
        ("/all", [200, 429, 429, 429, 429]),
        ("/header", [200, 200, 429, 200, 429]),
    ] {
        for ((secret, host, team), status) in cases.into_iter().zip(expected) {
            let request = tollgate.get(path).key(secret).header("x-forwarded-for", format!("192.0.2.{host}"));
            let request = if team.is_empty() { request } else { request.header("x-team", team) };
            assert_eq!(request.fetch().await.status, status, "{path} {secret} {host} {team}");
        }
    }
    let duplicate_header_response =
        send_raw_request(&tollgate, "GET /header", &["x-api-key: second", "x-team: new", "x-team: red"]).await;
    assert_eq!(duplicate_header_response.status(), 400);
}

async fn plan_refunds_statuses_that_it_lists(store: Store) {
    let upstream = start_status_upstream();
    let tables = "[[routes]]\nname = 'all'\npath = '/'\ncost = 2\nlimits = ['50/hour']";
    let config = Config::with_keys(&upstream.url())
        .plan("limits = ['6/hour', { rate = '1/day', burst = 6 }, '600/3650d']\nrefund = ['5xx', '404']")
        .tables(tables);
    let tollgate = Tollgate::start_on(&store, &config).await;
    for (status, plan, route) in [(500, 6, 49), (404, 6, 48), (400, 4, 47), (503, 4, 46), (200, 2, 45)] {
        let response = tollgate.get(&format!("/{status}")).key(ASH).fetch().await;
        assert_eq!(response.status, status);
        assert_eq!(
            ["hour", "day", "all.hour"].map(|limit| get_remaining(&response, limit)),
            [plan, plan, route],
            "{status}"
        );
    }
}

async fn request_that_never_reached_upstream_costs_nothing(store: Store) {
    let (upstream, closed_port) = (Upstream::start(), Port::reserve());
    let tables = format!(
        "[upstreams.down]\nurl = '{}'\n\
         [[routes]]\npath = '/down'\nupstream = 'down'\nlimits = ['1/hour']\n\
         [[routes]]\npath = '/up'\nupstream = 'api'\nmax_body = '1KiB'",
        closed_port.url()
    );
    let config = Config::with_keys(&upstream.url()).plan("limits = ['1/hour']").tables(&tables);
    let tollgate = Tollgate::start_on(&store, &config).await;
    assert_eq!(tollgate.get_statuses("/down", ASH, 3).await, [502; 3]);
    assert_eq!(tollgate.get_statuses("/nowhere", ASH, 2).await, [404; 2]);
    assert_eq!(tollgate.post("/up").key(ASH).body(vec![0; 1025]).fetch().await.status, 413);
    assert_eq!(tollgate.post("/up").key(ASH).body(vec![0; 1024]).fetch().await.status, 200);
    assert_eq!(tollgate.get_statuses("/up", ASH, 1).await, [429]);
}

async fn counts_survive_restart_and_changes_of_secret_plan_and_limit(store: Store) {
    let upstream = Upstream::start();
    let initial_config =
        Config::with_keys(&upstream.url()).plan("limits = ['3/hour']").tables("[plans.pro]\nlimits = ['5/60m']");
    let mut tollgate = Tollgate::start_on(&store, &initial_config).await;
    assert_eq!(tollgate.get_statuses("/", ASH, 5).await, [200, 200, 200, 429, 429]);
    tollgate.stop().await.expect_success();
    tollgate.write_config(&initial_config.key("ash", "secret = 'rotated'\nplan = 'pro'"));
    tollgate.restart().await;
    assert_eq!(tollgate.get_statuses("/", "rotated", 3).await, [200, 200, 429]);
}

#[tokio::test]
async fn route_count_survives_new_route_on_its_path() {
    let upstream = Upstream::start();
    let login = "[[routes]]\npath = '/login'\nmethods = ['GET']\nlimits = ['1/hour']\n";
    let mut tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).tables(login)).await;
    assert_eq!(tollgate.get_statuses("/login", ASH, 1).await, [200]);
    tollgate.stop().await.expect_success();
    tollgate.write_config(&Config::with_keys(&upstream.url()).tables(&format!("[[routes]]\npath = '/login'\n{login}")));
    tollgate.restart().await;
    assert_eq!(tollgate.get_statuses("/login", ASH, 1).await, [429]);
}

#[tokio::test]
async fn key_limit_never_shares_counter_with_plan_limit() {
    let upstream = Upstream::start();
    let tables = "[[keys]]\nid = 'own'\nsecret = 'own'\nlimits = ['4/hour', '50/day']";
    let config = Config::with_keys(&upstream.url())
        .plan("limits = ['1/day', { rate = '9/hour', shadow = true }]")
        .tables(tables);
    let tollgate = Tollgate::start(&config).await;
    assert_eq!(tollgate.get_statuses("/", "own", 4).await, [200; 4]);
    let rejection = tollgate.get("/").key("own").fetch().await;
    assert_eq!(rejection.json()["violated-policies"], json!(["key.hour"]));
    assert_eq!(parse_list_parameter(&rejection, "ratelimit", "r"), [("day".into(), 46), ("key.hour".into(), 0)]);
}
