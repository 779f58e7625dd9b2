//! Reading usage: periods, bounds, pages, retention and CSV.

use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{
    Config, MISTY, RequestBuilderExt, Store, TestEnvironment, Tollgate, Upstream, on_both_stores, run_cli_err,
    run_cli_for_secret, run_cli_list, run_cli_ok, sum_field, wait_for_sum,
};

on_both_stores!(
    range_selects_whole_days_or_hours_of_partial_day,
    adjacent_ranges_add_up_to_total,
    pagination_returns_each_row_once,
    retention_keeps_whole_months_and_hides_rest,
);

/// The first day of the month that began `months` before this one.
fn get_month_start(months: i32) -> Date {
    Timestamp::now().to_zoned_datetime(TimeZone::UTC).date().first_of_month() - months.months()
}

/// Writes past usage straight into the store: for each key and account, `allowed` requests in each of these hours.
async fn insert_usage(
    environment: &TestEnvironment,
    store: &Store,
    day: Date,
    hours: &[i64],
    subjects: &[(String, &str)],
    allowed: i64,
) {
    let day = day.to_zoned_datetime(TimeZone::UTC).unwrap().timestamp().as_second() / 86_400;
    let periods = hours.iter().map(|hour| ("hour", day * 24 + hour, allowed));
    for (granularity, period, count) in periods.chain([("day", day, allowed * hours.len() as i64)]) {
        if let Store::Redis(redis) = store {
            let mut words = vec!["ZADD".to_owned(), format!("tollgate:{{records}}:usage:{granularity}:{period}")];
            words.extend(
                subjects.iter().flat_map(|(key, account)| ["0".into(), format!("{key}\0{account}\0{count} 0 1")]),
            );
            redis.command::<()>(&words.iter().map(String::as_str).collect::<Vec<_>>()).await;
            let mut words = vec!["ZADD".to_owned(), "tollgate:{records}:usage:accounts".to_owned()];
            words.extend(subjects.iter().flat_map(|(key, account)| ["0".into(), format!("{account}\0{key}")]));
            redis.command::<()>(&words.iter().map(String::as_str).collect::<Vec<_>>()).await;
            continue;
        }
        let mut database = rusqlite::Connection::open(environment.path("tollgate-data/tollgate.db")).unwrap();
        let rows = database.transaction().unwrap();
        for (key, account) in subjects {
            rows.execute("INSERT INTO usage VALUES (?, ?, ?, ?, ?, 0, 1)", (granularity, period, key, account, count))
                .unwrap();
        }
        rows.commit().unwrap();
    }
}

async fn range_selects_whole_days_or_hours_of_partial_day(store: Store) {
    let config = Config::with_two_plans(&Upstream::start().url()).tables("[usage]\nkeep_hourly = \"100d\"");
    let environment = TestEnvironment::new(&config).store(&store);
    assert_eq!(run_cli_ok(&environment, "usage").await, "No recorded usage matches the filter.\n");
    let (previous_day, first, second) =
        (get_month_start(1) - 1.day(), get_month_start(1), get_month_start(1) + 1.day());
    for (day, allowed) in [(previous_day, 1), (first, 10), (second, 100)] {
        insert_usage(&environment, &store, day, &[2, 22], &[("acme".into(), "firm")], allowed).await;
    }
    let (earlier, later) = (previous_day.strftime("%Y-%m").to_string(), first.strftime("%Y-%m").to_string());
    for (flags, expected) in [
        ("--by day".to_owned(), json!([[previous_day, 2], [first, 20], [second, 200]])),
        ("--by month".to_owned(), json!([[earlier, 2], [later, 220]])),
        (format!("--from {later} --to {later} --by month"), json!([[later, 220]])),
        (format!("--to {first}"), json!([[previous_day, 2], [first, 20]])),
        (format!("--from {first}T03:00:00Z --to {first} --by hour"), json!([[format!("{first}T22:00:00Z"), 10]])),
        (
            format!("--from {previous_day}T05:00:00Z --to {second}T05:00:00Z"),
            json!([[previous_day, 1], [first, 20], [second, 100]]),
        ),
        (format!("--from {first}T00:00:00-05:00 --by month"), json!([[later, 210]])),
        (format!("--from {first}T01:00:00Z --to {first}T22:00:00Z"), json!([[first, 10]])),
        ("--from 2999-01".to_owned(), json!([])),
    ] {
        let rows = run_cli_list(&environment, &format!("usage {flags}")).await;
        let actual: Value = rows.iter().map(|line| json!([line["period"], line["allowed"]])).collect();
        assert_eq!(actual, expected, "{flags}");
    }
    let line =
        json!({ "key": "acme", "account": "firm", "period": previous_day, "allowed": 2, "limited": 0, "cost": 1 });
    assert_eq!(run_cli_list(&environment, "usage").await[0], line);
    assert!(
        run_cli_err(&environment, &format!("usage --from {}T05:00:00Z", get_month_start(6)))
            .await
            .contains("usage.keep_hourly (100d)")
    );
    assert!(
        run_cli_err(&environment, &format!("usage --from {second} --to {previous_day}"))
            .await
            .contains("must be before")
    );
}

async fn pagination_returns_each_row_once(store: Store) {
    let upstream = Upstream::start();
    let tollgate = TestEnvironment::new(&Config::with_two_plans(&upstream.url())).store(&store).admin().start().await;
    // IDs that are prefixes of each other, each under two accounts, and more than one Redis read returns.
    let subjects: Vec<_> = (0..2100).map(|n| (format!("k{}", n / 2), ["a", "a b"][n % 2])).collect();
    insert_usage(&tollgate, &store, get_month_start(2), &[0], &subjects[..3], 1).await;
    insert_usage(&tollgate, &store, get_month_start(1), &[0], &subjects, 1).await;
    insert_usage(&tollgate, &store, get_month_start(1) + 1.day(), &[0], &subjects[1500..], 1).await;
    for (filter, flags, limit, allowed) in [
        ("by=month", "--by month", 333, 2703),
        ("by=day&account=a", "--account a", 1000, 1352),
        ("by=day&key=k1", "--key k1", 1, 3),
    ] {
        let (mut paged, mut after) = (Vec::new(), String::new());
        loop {
            let path = format!("/api/usage?{filter}&limit={limit}{after}");
            let page = tollgate.admin_request(Method::GET, &path).fetch().await.json();
            paged.extend(page["items"].as_array().unwrap().clone());
            let Some(next) = page["next"].as_str() else { break };
            after = format!("&after={}", url::form_urlencoded::byte_serialize(next.as_bytes()).collect::<String>());
        }
        paged.sort_by_key(|line| line["period"].to_string());
        assert_eq!(sum_field(&paged, "allowed"), allowed, "{filter}");
        assert!(paged == run_cli_list(&tollgate, &format!("usage {flags}")).await, "{filter}");
    }
}

async fn retention_keeps_whole_months_and_hides_rest(store: Store) {
    let upstream = Upstream::start();
    let days = (Timestamp::now().to_zoned_datetime(TimeZone::UTC).date() - (get_month_start(2) + 14.days())).get_days();
    let retention = format!("[usage]\nkeep_hourly = \"2h\"\nkeep_daily = \"{days}d\"");
    let tollgate = Tollgate::start_on(&store, &Config::with_two_plans(&upstream.url()).tables(&retention)).await;
    for (day, allowed) in [(get_month_start(2) - 1.day(), 100), (get_month_start(2), 10)] {
        insert_usage(&tollgate, &store, day, &[0], &[("old".into(), "old")], allowed).await;
    }
    tollgate.get_statuses("/", MISTY, 1).await;
    wait_for_sum(&tollgate, "usage --by month", "allowed", 11).await;
    assert_eq!(sum_field(&run_cli_list(&tollgate, "usage --by hour").await, "allowed"), 1);
}

async fn adjacent_ranges_add_up_to_total(store: Store) {
    let config = Config::with_two_plans(&Upstream::start().url()).tables("[usage]\nkeep_hourly = \"100d\"");
    let environment = TestEnvironment::new(&config).store(&store);
    assert!(run_cli_list(&environment, "usage").await.is_empty());
    insert_usage(&environment, &store, get_month_start(1) - 1.day(), &[17, 18, 19], &[("acme".into(), "firm")], 1)
        .await;
    insert_usage(&environment, &store, get_month_start(1), &[0, 3], &[("acme".into(), "firm")], 10).await;
    for (time, expected_before) in [("00:00:00+05:30", 1), ("00:00:00Z", 3), ("00:59:59Z", 3), ("00:00:00-03:30", 13)] {
        for by in ["hour", "day", "month"] {
            let get_allowed = async |flag| {
                sum_field(
                    &run_cli_list(&environment, &format!("usage --by {by} {flag} {}T{time}", get_month_start(1))).await,
                    "allowed",
                )
            };
            let counts = [get_allowed("--to").await, get_allowed("--from").await];
            assert_eq!(counts, [expected_before, 23 - expected_before], "{time} by {by}");
        }
    }
}

#[tokio::test]
async fn no_csv_cell_turns_into_formula() {
    let upstream = Upstream::start();
    let environment = TestEnvironment::new(&Config::with_two_plans(&upstream.url()));
    let mut keys = Vec::new();
    for words in ["=1+1 --account=@SUM(A1)", "+a,\"b\" --account=-2", "plain --account=x;=cmd"] {
        keys.push(run_cli_for_secret(&environment, &format!("keys create {words}")).await);
    }
    let mut tollgate = environment.start().await;
    for key in &keys {
        assert_eq!(tollgate.get_statuses("/", key, 1).await, [200]);
    }
    tollgate.stop().await.expect_success();
    let text = run_cli_ok(&tollgate, "usage --csv").await;
    assert!(text.starts_with("key,account,period,allowed,limited,cost\n"), "{text}");
    let rows: Vec<_> = csv::Reader::from_reader(text.as_bytes()).into_records().map(Result::unwrap).collect();
    let mut cells: Vec<_> = rows.iter().map(|row| [&row[0], &row[1], &row[3]]).collect();
    cells.sort_unstable();
    assert_eq!(cells, [["'+a,\"b\"", "'-2", "1"], ["'=1+1", "'@SUM(A1)", "1"], ["plain", "x;'=cmd", "1"]]);
    assert_eq!(run_cli_list(&tollgate, "usage --key =1+1").await[0]["account"], "@SUM(A1)");
}
