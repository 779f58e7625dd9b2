//! Job submission: which requests are queued, their cost, the stored data and read access.

use axum::Json;
use futures_util::future::join_all;

use super::*;
use crate::support::{ASH, Config, MISTY, RequestBuilderExt, Store, Tollgate, Upstream, on_both_stores};

on_both_stores!(
    write_returns_202_and_only_its_key_reads_response,
    only_new_job_is_charged,
    idempotency_key_names_one_job_per_key_and_route,
    stored_job_holds_no_credential,
    full_queue_returns_503_until_job_leaves,
    response_of_any_shape_can_be_read_back,
);

async fn write_returns_202_and_only_its_key_reads_response(store: Store) {
    let upstream = Upstream::with_handler(|request| async move { (StatusCode::CREATED, Json(request.json())) });
    let tollgate = Tollgate::start_on(&store, &Config::with_queue(&upstream.url(), "true")).await;

    let response =
        tollgate.post("/orders?from=web").key(ASH).header("x-shop", "7").json(&json!({"n": 1})).fetch().await;
    let id = get_job_id(&response);
    let location = format!("/_tollgate/jobs/{id}");
    assert_eq!(response.json(), json!({ "id": id, "state": "queued" }));
    assert_eq!(response.header("location"), Some(&*location));
    assert_eq!(
        wait_for_job_state(&tollgate, &id, "done").await["response"],
        json!({ "status": 201, "body": { "n": 1 } })
    );

    let sent = upstream.last_request();
    assert_eq!(sent.target, "/orders?from=web");
    assert_eq!(sent.header("x-shop"), Some("7"));
    assert_eq!(sent.header("x-tollgate-key-id"), Some("ash"));
    assert_eq!(sent.header("idempotency-key"), Some(&*id));

    let other_key_response = tollgate.get(&location).key(MISTY).fetch().await;
    let missing = tollgate.get("/_tollgate/jobs/0123").key(MISTY).fetch().await;
    assert_eq!((other_key_response.status, &other_key_response.json()["detail"]), (404, &missing.json()["detail"]));
    assert_eq!(tollgate.get(&location).fetch().await.status, 401);
}

async fn only_new_job_is_charged(store: Store) {
    let upstream = Upstream::start();
    let config = Config::with_queue(&upstream.url(), PAUSED_QUEUE).plan("limits = ['2/hour']");
    let tollgate = Tollgate::start_on(&store, &config).await;
    assert_eq!(tollgate.post("/orders").body("{}").fetch().await.status, 401);

    let first = submit_job(build_order(&tollgate, 1).header("idempotency-key", "a")).await;
    assert_eq!(submit_job(build_order(&tollgate, 1).header("idempotency-key", "a")).await, first);
    assert_eq!(build_order(&tollgate, 2).header("idempotency-key", "a").fetch().await.status, 422);
    get_job(&tollgate, &first).await;
    let second = build_order(&tollgate, 2).fetch().await;
    assert_eq!(second.numeric_header("x-ratelimit-remaining"), 0);

    assert_eq!(build_order(&tollgate, 3).fetch().await.status, 429);
    assert_eq!(list_job_ids(&tollgate, "queued").await, [first, get_job_id(&second)]);
}

async fn idempotency_key_names_one_job_per_key_and_route(store: Store) {
    let upstream = Upstream::start();
    let config = Config::with_queue(&upstream.url(), "true").tables("[[routes]]\npath = \"/refunds\"\nqueue = true\n");
    let mut tollgate = Tollgate::start_on(&store, &config).await;
    let send = |tollgate: &Tollgate, path, secret| {
        submit_job(tollgate.post(path).key(secret).header("idempotency-key", "order-1").body("same"))
    };

    let ids = join_all((0..20).map(|_| send(&tollgate, "/orders", ASH))).await;
    assert!(ids.iter().all(|id| *id == ids[0]), "{ids:?}");
    wait_for_job_state(&tollgate, &ids[0], "done").await;
    tollgate.restart().await;
    assert_eq!(send(&tollgate, "/orders", ASH).await, ids[0]);
    wait_for_job_state(&tollgate, &submit_job(build_order(&tollgate, 2)).await, "done").await;
    assert_eq!(upstream.request_count(), 2);
    assert_eq!(upstream.get_requests()[0].header("idempotency-key"), Some("order-1"));

    assert_ne!(send(&tollgate, "/orders", MISTY).await, ids[0]);
    assert_ne!(send(&tollgate, "/refunds", ASH).await, ids[0]);
}

async fn stored_job_holds_no_credential(store: Store) {
    let upstream = Upstream::start();
    let settings = r#"headers = { X-Token = "operators-token" }"#;
    let config = Config::with_queue(&upstream.url(), "true")
        .upstream(settings)
        .route("key_query = 'key'")
        .tables("[auth]\nforward = true");
    let mut tollgate = Tollgate::start_on(&store, &config).await;
    let requests = [
        tollgate.post("/orders").key(ASH).bearer_auth("users-token").header("cookie", "session=users-cookie"),
        tollgate.post("/orders").bearer_auth(ASH),
        tollgate.post(&format!("/orders?key={ASH}&a=b")),
    ];
    for request in requests {
        wait_for_job_state(&tollgate, &submit_job(request.header("x-note", "visible-note").body("{}")).await, "done")
            .await;
    }
    assert!(upstream.get_requests().iter().all(|request| request.header("x-token") == Some("operators-token")));
    assert_eq!(upstream.last_request().target, "/orders?a=b");

    tollgate.kill();
    let mut stored = String::new();
    if let Store::Redis(redis) = &store {
        stored = redis.command::<Vec<String>>(&["HVALS", "tollgate:{records}:jobs:requests"]).await.concat();
    } else {
        for file in std::fs::read_dir(tollgate.path("tollgate-data")).unwrap() {
            stored += &String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap());
        }
    }
    assert!(stored.contains("visible-note"));
    for secret in [ASH, "users-token", "users-cookie", "operators-token"] {
        assert!(!stored.contains(secret), "{secret}");
    }
}

async fn full_queue_returns_503_until_job_leaves(store: Store) {
    let upstream = Upstream::start();
    let config = Config::with_queue(&upstream.url(), r#"{ every = "3650d", max_jobs = 5 }"#);
    let tollgate = Tollgate::start_on(&store, &config).await;

    let responses = join_all((0..20).map(|number| build_order(&tollgate, number).fetch())).await;
    let (accepted, rejections): (Vec<_>, Vec<_>) = responses.iter().partition(|response| response.status == 202);
    assert_eq!(accepted.len(), 5);
    assert!(rejections.iter().all(|response| response.status == 503 && response.numeric_header("retry-after") > 0));

    tollgate.run_cli(&["jobs", "drop", &get_job_id(accepted[0])]).await.expect_success();
    submit_job(build_order(&tollgate, 20)).await;
}

async fn response_of_any_shape_can_be_read_back(store: Store) {
    let upstream = Upstream::with_handler(|request| async move { request.body });
    let tollgate = Tollgate::start_on(&store, &Config::with_queue(&upstream.url(), "true")).await;
    let deep = "[".repeat(127) + &"]".repeat(127);
    let cases = [
        (b"plain \0 text".to_vec(), "plain \0 text".to_owned()),
        (Vec::new(), String::new()),
        (vec![b'a', 0xff], "a\u{fffd}".to_owned()),
        (deep.clone().into_bytes(), deep),
        (vec![b'x'; 2 << 20], "x".repeat(1 << 20)),
    ];
    for (body, expected) in cases {
        let id = submit_job(tollgate.post("/orders").key(ASH).body(body.clone())).await;
        assert!(wait_for_job_state(&tollgate, &id, "done").await["response"]["body"] == expected);
        assert!(upstream.last_request().body == body);
    }
    assert_eq!(list_job_ids(&tollgate, "done").await.len(), 5);
}

#[tokio::test]
async fn read_is_never_queued() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::with_queue(&upstream.url(), PAUSED_QUEUE)).await;
    let response = tollgate.get("/orders").key(ASH).fetch().await;
    assert_eq!((response.status, &*response.text()), (200, "ok"));
    assert!(list_job_ids(&tollgate, "queued").await.is_empty());
}

#[tokio::test]
async fn body_larger_than_held_body_is_rejected_and_not_stored() {
    let upstream = Upstream::start();
    let config = Config::with_queue(&upstream.url(), PAUSED_QUEUE).tables("[caps]\nheld_body = \"1KiB\"\n");
    let tollgate = Tollgate::start(&config).await;
    assert_eq!(tollgate.post("/orders").key(ASH).body(vec![b'x'; 1025]).fetch().await.status, 413);
    let id = submit_job(tollgate.post("/orders").key(ASH).body(vec![b'x'; 1024])).await;
    assert_eq!(list_job_ids(&tollgate, "queued").await, [id]);
}

#[tokio::test]
async fn job_sent_without_key_is_read_by_its_id() {
    let upstream = Upstream::start();
    let config = Config::with_queue(&upstream.url(), PAUSED_QUEUE).route("auth = \"optional\"\n");
    let tollgate = Tollgate::start(&config).await;
    let (open, owned) =
        (submit_job(tollgate.post("/orders").body("{}")).await, submit_job(build_order(&tollgate, 1)).await);
    assert_eq!(tollgate.get(&format!("/_tollgate/jobs/{open}")).fetch().await.status, 200);
    assert_eq!(tollgate.get(&format!("/_tollgate/jobs/{owned}")).fetch().await.status, 401);
}

#[tokio::test]
async fn job_id_cannot_be_computed_from_request() {
    let config = Config::with_queue(&Upstream::start().url(), PAUSED_QUEUE).route("auth = \"none\"\n");
    let (tollgate, other_deployment) = (Tollgate::start(&config).await, Tollgate::start(&config).await);
    let submit =
        |tollgate: &Tollgate| submit_job(tollgate.post("/orders").header("idempotency-key", "order-1").body("{}"));
    let (id, computed_id) = (submit(&tollgate).await, submit(&other_deployment).await);
    let get_job_status = async |id: &str| tollgate.get(&format!("/_tollgate/jobs/{id}")).fetch().await.status;
    assert_eq!(
        (get_job_status(&id).await, get_job_status(&computed_id).await, get_job_status(&id[..36]).await),
        (200, 401, 401)
    );
    assert_eq!(submit(&tollgate).await, id);
}
