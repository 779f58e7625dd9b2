//! Counters shared between instances, and the data stored in Redis.

use futures_util::future::join_all;

use crate::support::{
    ASH, Config, MISTY, Redis, RequestBuilderExt, Store, Tollgate, Upstream, create_key, start_instances,
};

#[tokio::test]
async fn three_instances_together_admit_exactly_limit() {
    let (store, upstream) = (Store::Redis(Box::new(Redis::start().await)), Upstream::start());
    let config = Config::with_keys(&upstream.url()).plan("limits = ['100/hour']");
    let instances = start_instances(&config.store(&store), 3).await;
    let responses = join_all((0..500).map(|index| instances[index % 3].get("/").key(ASH).fetch())).await;
    let count = |status| responses.iter().filter(|response| response.status == status).count();
    assert_eq!((count(200), count(429), upstream.request_count()), (100, 400, 100));
}

#[tokio::test]
async fn every_counter_expires_and_no_secret_is_stored_or_logged() {
    const TOKEN: &str = "secret-of-the-upstream";
    const WRONG: &str = "secret-that-is-wrong";
    const TEAM: &str = "secret-in-a-header";
    // Without compression, a value's bytes show in its dump.
    let store = Store::Redis(Box::new(Redis::start_with(&["--rdbcompression", "no"]).await));
    let Store::Redis(redis) = &store else { unreachable!() };
    let upstream = Upstream::start();
    let tables = "[bans]\nafter = '100/10m'\n\
                [[routes]]\npath = '/'\nkey_query = 'key'\n\
                limits = [{ rate = '9/hour', by = 'header:x-team' }, { rate = '9/day', by = 'ip' }]";
    let config = Config::with_keys(&upstream.url())
        .upstream(&format!("headers = {{ X-Token = '{TOKEN}' }}"))
        .plan(
            "limits = ['3/hour', '500/month', { rate = '1/minute', burst = 9 }, { rate = '1/day', shadow = true }]\n\
                concurrency = 5",
        )
        .tables(tables);
    let mut tollgate = Tollgate::start_on(&store, &config).await;
    let stored: &str = &create_key(&tollgate, "stored").await;
    let before: Vec<String> = redis.command(&["KEYS", "*"]).await;
    for secret in [ASH, MISTY, stored, WRONG] {
        for _ in 0..2 {
            tollgate.get("/").key(secret).header("x-team", TEAM).fetch().await;
            tollgate.get("/").bearer_auth(secret).fetch().await;
            tollgate.get(&format!("/?key={secret}")).fetch().await;
        }
    }
    assert!(upstream.request_count() >= 6);
    let metrics = tollgate.scrape_metrics().await.text;
    tollgate.stop().await.expect_success();

    let (mut stored_text, mut counters) = (String::new(), 0);
    for name in redis.command::<Vec<String>>(&["KEYS", "*"]).await {
        assert!(name.starts_with("tollgate:"), "{name}");
        let dump: Option<Vec<u8>> = redis.command(&["DUMP", &name]).await;
        stored_text += &format!("{name} {}\n", String::from_utf8_lossy(&dump.unwrap_or_default()));
        if redis.command::<String>(&["TYPE", &name]).await == "string" && !before.contains(&name) {
            assert_ne!(redis.command::<i64>(&["PTTL", &name]).await, -1, "{name} never expires");
            counters += 1;
        }
    }
    assert!(counters >= 4, "{stored_text}");
    let (sent, logs) = (format!("{:?}", upstream.get_requests()), tollgate.read_logs());
    assert!(logs.contains("request_id"), "{logs}");
    for secret in [ASH, MISTY, stored, WRONG, TOKEN, TEAM] {
        for (location, text) in [("Redis", &stored_text), ("the log", &logs), ("the metrics", &metrics)] {
            assert!(!text.contains(secret), "{secret} is in {location}");
        }
        assert_eq!(sent.contains(secret), secret == TOKEN || secret == TEAM, "{secret}");
    }
}
