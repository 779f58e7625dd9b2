//! Alerts, delivered to a mock webhook, a mock Slack and a mock SMTP server.

mod mock_smtp;

use std::time::{Duration, Instant};

use axum::http::StatusCode;
use hmac::{Hmac, KeyInit, Mac};
use serde_json::{Value, json};
use sha2::Sha256;

use self::mock_smtp::MockSmtp;
use crate::support::{
    ASH, Config, MISTY, Port, RecordedRequest, Signal, Store, TestEnvironment, Tollgate, Upstream, on_both_stores,
    run_cli_for_secret, start_instances_on, sum_field, wait_for_auth_status, wait_for_sum, wait_until,
};

on_both_stores!(
    rejection_burst_sends_one_alert_to_each_receiver,
    later_events_are_aggregated_into_one_alert_per_period,
    shutdown_flushes_new_events_and_summed_counts
);

fn build_webhook_table(webhook: &Upstream, settings: &str) -> String {
    format!("[[alerts]]\nwebhook = {{ url = \"{}/hook?a=1\", secret = \"signing\" }}\n{settings}\n", webhook.url())
}

fn get_alerts(webhook: &Upstream, topic: &str) -> Vec<Value> {
    webhook.get_requests().iter().map(RecordedRequest::json).filter(|alert| alert["event"] == topic).collect()
}

async fn wait_for_alert(webhook: &Upstream, topic: &str, text: &str) -> Value {
    let find =
        || get_alerts(webhook, topic).into_iter().find(|alert| alert["message"].as_str().unwrap().contains(text));
    wait_until(&format!("a {topic} alert contains {text:?}"), async || find().is_some()).await;
    find().unwrap()
}

async fn rejection_burst_sends_one_alert_to_each_receiver(store: Store) {
    let (upstream, webhook, slack, smtp) =
        (Upstream::start(), Upstream::start(), Upstream::start(), MockSmtp::start().await);
    let receivers = format!(
        r#"{}
[[alerts]]
slack = "{}/services/T0/B0"
[[alerts]]
email = {{ smtp = "smtp://{}", from = "tollgate@example.com", to = ["ops@example.com", "oncall@example.com"] }}
"#,
        build_webhook_table(&webhook, ""),
        slack.url(),
        smtp.address
    );
    let instances = start_instances_on(&store, &Config::with_two_plans(&upstream.url()).tables(&receivers)).await;
    let mut last_keys = Vec::new();
    for index in 0..instances.len() {
        last_keys.push(run_cli_for_secret(&instances[0], &format!("keys create <!here>{index}")).await);
    }
    let (started, mut alerted) = (Instant::now(), None);
    while alerted.is_none_or(|alerted: Instant| alerted.elapsed() < Duration::from_secs(2)) {
        for tollgate in &instances {
            tollgate.get_statuses("/", ASH, 10).await;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
        alerted = webhook.get_requests().first().map(|first| first.received_at);
        assert!(started.elapsed() < Duration::from_secs(30), "no alert arrived");
    }
    assert!(alerted.unwrap() - started < Duration::from_secs(5));
    // Once each instance has alerted on a later breach, any duplicate of the first alert would have arrived.
    for (tollgate, key) in instances.iter().zip(&last_keys) {
        tollgate.get_statuses("/", key, 4).await;
    }
    let counts = || [webhook.request_count(), slack.request_count(), smtp.get_messages().len()];
    wait_until("every receiver has all alerts", async || counts().iter().all(|count| *count > instances.len())).await;
    assert_eq!(counts(), [instances.len() + 1; 3]);

    let first = &webhook.get_requests()[0];
    assert_eq!(
        json!([first.json()["event"], first.json()["key"], first.target]),
        json!(["breach", "ash", "/hook?a=1"])
    );
    let signature = Hmac::<Sha256>::new_from_slice(b"signing").unwrap().chain_update(&first.body).finalize();
    assert_eq!(
        first.header("x-tollgate-signature").unwrap(),
        format!("sha256={}", hex::encode(signature.into_bytes()))
    );
    let texts = slack.get_requests().iter().map(|message| message.json()["text"].to_string()).collect::<String>();
    assert!(texts.contains("The key ash exceeded the limit hour") && texts.contains("&lt;!here&gt;0"), "{texts}");
    let mail = &smtp.get_messages()[0];
    for text in ["RCPT TO:<ops@example.com>", "RCPT TO:<oncall@", "Subject: tollgate: The key ash", "Message-ID: <"] {
        assert!(mail.contains(text), "{mail}");
    }
    assert!(!format!("{mail}{texts}{}", first.json()).contains(ASH));
}

async fn later_events_are_aggregated_into_one_alert_per_period(store: Store) {
    let (upstream, webhook) = (Upstream::start(), Upstream::start());
    let config = Config::with_two_plans(&upstream.url()).tables(&build_webhook_table(&webhook, "every = \"3s\""));
    let instances = start_instances_on(&store, &config).await;
    let (started_at, mut rejections) = (Instant::now(), 0);
    instances[0].get_statuses("/", ASH, 3).await;
    wait_until("a second message arrives", async || {
        for tollgate in &instances {
            assert_eq!(tollgate.get_statuses("/", ASH, 1).await, [429]);
            rejections += 1;
        }
        webhook.request_count() >= 2
    })
    .await;
    wait_until("every rejection is reported", async || {
        sum_field(&get_alerts(&webhook, "breach"), "count") >= rejections
    })
    .await;
    assert_eq!(sum_field(&get_alerts(&webhook, "breach"), "count"), rejections);
    assert!(
        webhook.request_count() as u64 <= 1 + started_at.elapsed().as_secs() / 3,
        "{:?}",
        get_alerts(&webhook, "breach")
    );
}

#[tokio::test]
async fn quota_ban_reload_and_outage_alert_subscribed_receivers() {
    let (upstream, webhook, store_only_webhook, mut store) =
        (Upstream::start(), Upstream::start(), Upstream::start(), Store::redis().await);
    let tables = format!(
        "[bans]\nafter = \"2/10m\"\n{}{}",
        build_webhook_table(&webhook, ""),
        build_webhook_table(&store_only_webhook, "on = [\"store\"]")
    );
    let environment = TestEnvironment::new(&Config::with_two_plans(&upstream.url()).tables(&tables)).store(&store);
    let daily = run_cli_for_secret(&environment, "keys create daily --plan pro --limit 10/day").await;
    let monthly = run_cli_for_secret(&environment, "keys create monthly --plan pro --limit 5/month").await;
    let mut tollgate = environment.start().await;

    tollgate.get_statuses("/", &daily, 7).await;
    tollgate.get_statuses("/", &monthly, 4).await;
    tollgate.get_statuses("/", ASH, 5).await;
    assert_eq!(wait_for_alert(&webhook, "ban", "banned for 15m").await["key"], "ash");
    assert_eq!(wait_for_alert(&webhook, "quota", "80%").await["key"], "monthly");
    assert_eq!(get_alerts(&webhook, "quota").len(), 1);
    tollgate.get_statuses("/", &daily, 1).await;
    assert_eq!(wait_for_alert(&webhook, "quota", "10/day").await["key"], "daily");

    tollgate.write_config(&Config::with_two_plans(&upstream.url()).tables("[nonsense]"));
    tollgate.signal(Signal::SIGHUP);
    wait_for_alert(&webhook, "reload", "").await;
    let Store::Redis(redis) = &mut store else { unreachable!() };
    redis.kill();
    wait_for_alert(&webhook, "store", "The store is down").await;
    wait_for_alert(&store_only_webhook, "store", "The store is down").await;
    assert_eq!(store_only_webhook.request_count(), 1);
}

#[tokio::test]
async fn upstream_pause_and_low_budget_trigger_alerts() {
    let webhook = Upstream::start();
    let upstream = Upstream::with_handler(|request| async move {
        (if request.index < 4 { StatusCode::OK } else { StatusCode::TOO_MANY_REQUESTS }, [("retry-after", "600")])
    });
    let config = Config::with_two_plans(&upstream.url())
        .tables(&build_webhook_table(&webhook, ""))
        .upstream("limits = ['5/month']");
    let tollgate = Tollgate::start(&config).await;
    assert_eq!(tollgate.get_statuses("/", MISTY, 5).await, [200, 200, 200, 200, 429]);
    wait_for_alert(&webhook, "upstream", "80% of its budget").await;
    wait_until("the pause is reported too", async || get_alerts(&webhook, "upstream").len() == 2).await;
}

#[tokio::test]
async fn unavailable_receivers_delay_no_request_and_no_other_alert() {
    let (upstream, closed_port) = (Upstream::start(), Port::reserve());
    let unresponsive = Upstream::with_handler(|_| std::future::pending::<()>());
    let flaky = Upstream::with_handler(|request| async move {
        if request.index == 0 { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK }
    });
    let mail = format!("smtp = \"smtp://{}\", from = \"a@example.com\", to = \"b@example.com\"", closed_port.address());
    let tables = format!(
        "[[alerts]]\nemail = {{ {mail} }}\n{}{}",
        build_webhook_table(&unresponsive, ""),
        build_webhook_table(&flaky, "")
    );
    let mut tollgate = Tollgate::start(&Config::with_two_plans(&upstream.url()).tables(&tables)).await;
    tollgate.get_statuses("/", ASH, 4).await;
    wait_until("the unresponsive receiver gets an alert", async || unresponsive.request_count() == 1).await;
    assert_eq!(tollgate.get_statuses("/", ASH, 20).await, [429; 20]);
    assert_eq!(tollgate.get_statuses("/", MISTY, 20).await, [200; 20]);
    tollgate.write_config("broken");
    tollgate.signal(Signal::SIGHUP);
    wait_for_alert(&unresponsive, "reload", "").await;
    assert_eq!(get_alerts(&unresponsive, "breach").len(), 1, "the first attempt must still be in progress");

    wait_until("the rejected message is sent again", async || get_alerts(&flaky, "breach").len() == 2).await;
    tollgate.wait_for_log("an alert could not be delivered").await;
}

#[tokio::test]
async fn receiver_removed_by_reload_gets_no_more_alerts() {
    let (upstream, removed_webhook, retained_webhook) = (Upstream::start(), Upstream::start(), Upstream::start());
    let both_receivers = build_webhook_table(&removed_webhook, "every = \"6s\"")
        + &build_webhook_table(&retained_webhook, "every = \"7s\"");
    let mut tollgate = Tollgate::start(&Config::with_two_plans(&upstream.url()).tables(&both_receivers)).await;
    tollgate.get_statuses("/", ASH, 4).await;
    wait_for_alert(&removed_webhook, "breach", "ash").await;
    tollgate.get_statuses("/", ASH, 1).await;
    wait_for_sum(&tollgate, "usage", "limited", 2).await;
    tollgate.write_config(
        &Config::with_two_plans(&upstream.url()).tables(&build_webhook_table(&retained_webhook, "every = \"7s\"")),
    );
    tollgate.signal(Signal::SIGHUP);
    wait_until("the period's message arrives", async || retained_webhook.request_count() == 2).await;
    assert_eq!(removed_webhook.request_count(), 1);
}

async fn shutdown_flushes_new_events_and_summed_counts(store: Store) {
    let (upstream, webhook) = (Upstream::start(), Upstream::start());
    let config = Config::with_two_plans(&upstream.url()).tables(&build_webhook_table(&webhook, ""));
    let mut tollgate = Tollgate::start_on(&store, &config).await;
    let key = run_cli_for_secret(&tollgate, "keys create brock").await;
    wait_for_auth_status(std::slice::from_ref(&tollgate), &key, 200).await;
    tollgate.get_statuses("/", ASH, 4).await;
    wait_for_alert(&webhook, "breach", "ash").await;
    tollgate.get_statuses("/", ASH, 5).await;
    tollgate.get_statuses("/", &key, 4).await;
    tollgate.stop().await.expect_success();
    assert_eq!((webhook.request_count(), sum_field(&get_alerts(&webhook, "breach"), "count")), (3, 7));
}

#[tokio::test]
async fn shutdown_flushes_count_added_to_period_of_another_instance() {
    let (upstream, webhook, store) = (Upstream::start(), Upstream::start(), Store::redis().await);
    let config = Config::with_two_plans(&upstream.url()).tables(&build_webhook_table(&webhook, ""));
    let mut instances = start_instances_on(&store, &config).await;
    instances[0].get_statuses("/", ASH, 4).await;
    wait_for_alert(&webhook, "breach", "ash").await;
    assert_eq!(instances[1].get_statuses("/", ASH, 2).await, [429, 429]);
    instances[1].stop().await.expect_success();
    assert_eq!((webhook.request_count(), sum_field(&get_alerts(&webhook, "breach"), "count")), (2, 3));
}

#[tokio::test]
async fn unresponsive_receiver_does_not_block_exit() {
    let (upstream, webhook) = (Upstream::start(), Upstream::with_handler(|_| std::future::pending::<()>()));
    let config = Config::with_two_plans(&upstream.url()).tables(&build_webhook_table(&webhook, ""));
    let mut tollgate = Tollgate::start(&config).await;
    tollgate.get_statuses("/", ASH, 4).await;
    tollgate.stop().await.expect_success();
    assert_eq!(webhook.request_count(), 1);
    assert!(tollgate.read_logs().contains("alerts were not delivered before the exit"), "{}", tollgate.read_logs());
}

#[tokio::test]
async fn retry_after_delays_every_message_to_that_receiver() {
    let upstream = Upstream::start();
    let webhook = Upstream::with_handler(|request| async move {
        (if request.index == 0 { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::OK }, [("retry-after", "6")])
    });
    let sections = build_webhook_table(&webhook, "on = ['breach']") + &build_webhook_table(&webhook, "on = ['reload']");
    let mut tollgate = Tollgate::start(&Config::with_two_plans(&upstream.url()).tables(&sections)).await;
    tollgate.get_statuses("/", ASH, 4).await;
    tollgate.wait_for_log("an alert receiver throttled a request").await;
    tollgate.write_config("broken");
    tollgate.signal(Signal::SIGHUP);
    wait_for_alert(&webhook, "reload", "").await;
    wait_until("the throttled message is sent again", async || get_alerts(&webhook, "breach").len() == 2).await;
    let received = webhook.get_requests();
    assert!(
        received[1..].iter().all(|request| request.received_at - received[0].received_at >= Duration::from_secs(6)),
        "{received:?}"
    );
}

#[tokio::test]
async fn permanent_error_is_not_retried() {
    let (upstream, webhook) = (Upstream::start(), Upstream::with_handler(|_| async { StatusCode::NOT_FOUND }));
    let config = Config::with_two_plans(&upstream.url()).tables(&build_webhook_table(&webhook, ""));
    let tollgate = Tollgate::start(&config).await;
    tollgate.get_statuses("/", ASH, 4).await;
    tollgate.wait_for_log("an alert could not be delivered").await;
    assert_eq!(webhook.request_count(), 1);
}

#[tokio::test]
async fn email_reaches_each_valid_recipient_once_when_others_are_rejected() {
    for (url_path, expected_ehlo) in [("", "EHLO example.com\n"), ("/proxy.example.com", "EHLO proxy.example.com\n")] {
        let (upstream, smtp) = (Upstream::start(), MockSmtp::start().await);
        let section = format!(
            "[[alerts]]\nemail = {{ smtp = 'smtp://{}{url_path}', from = 'tollgate@example.com', \
             to = ['ops@example.com', 'unknown@example.com', 'deferred@example.com'] }}",
            smtp.address
        );
        let tollgate = Tollgate::start(&Config::with_two_plans(&upstream.url()).tables(&section)).await;
        tollgate.get_statuses("/", ASH, 4).await;
        let get_sent_count =
            async || tollgate.scrape_metrics().await.count("tollgate_alerts_total", &[("result", "sent")]);
        wait_until("the alert is sent", async || get_sent_count().await == 1).await;
        let mails = smtp.get_messages();
        let recipients: Vec<_> =
            mails.iter().flat_map(|mail| mail.lines()).filter_map(|line| line.strip_prefix("RCPT TO:")).collect();
        assert_eq!(recipients, ["<ops@example.com>", "<deferred@example.com>"]);
        assert!(mails.iter().all(|mail| mail.starts_with(expected_ehlo)), "{mails:?}");
        tollgate.wait_for_log("unknown@example.com").await;
    }
}
