//! Connecting to Redis over TLS, and as a restricted ACL user.

use std::fs;

use super::{count_admitted, is_store_up, wait_for_store};
use crate::support::{
    Config, Port, Redis, TestEnvironment, Upstream, build_secret, start_instances, start_instances_in, tools,
    wait_until,
};

#[tokio::test]
async fn server_or_cluster_over_tls_is_trusted_only_with_its_ca_certificate() {
    let (upstream, port, files) = (Upstream::start(), Port::reserve(), TestEnvironment::empty());
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    files.write_file("cert.pem", identity.cert.pem());
    files.write_file("key.pem", identity.signing_key.serialize_pem());
    let [cert, key] = ["cert.pem", "key.pem"].map(|name| files.path(name).display().to_string());
    let number = port.number().to_string();
    let tls = ["--tls-port", &number, "--tls-cert-file", &cert, "--tls-key-file", &key, "--tls-auth-clients", "no"];
    let redis = Redis::start_with(&tls).await;
    let (base_config, url) =
        (Config::with_keys(&upstream.url()).plan("limits = [\"5/hour\"]"), format!("rediss://{}", port.address()));
    let (config, ca_file) = (base_config.clone().redis_url(&url), format!("ca_file = '{cert}'"));

    let error = TestEnvironment::new(&config).run_cli(&["keys", "list"]).await.expect_failure();
    assert!(error.contains("certificate"), "{error}");
    let instances = start_instances(&config.redis(&ca_file), 2).await;
    assert_eq!(count_admitted(&instances, "ash", 10).await, 5);

    drop((instances, redis));
    let node = Redis::start_with(
        &[&tls[..], &["--tls-ca-cert-file", &cert, "--tls-cluster", "yes", "--cluster-enabled", "yes"]].concat(),
    )
    .await;
    super::cluster::assign_slots(&node, 0..super::cluster::SLOTS).await;
    let config = base_config.redis(&format!("cluster = ['{url}']"));
    let instances = start_instances(&config.redis(&ca_file), 2).await;
    assert_eq!(count_admitted(&instances, "ash", 10).await, 5);
}

#[tokio::test]
async fn documented_acl_user_has_every_required_permission() {
    let (redis, upstream) = (Redis::start_with(&["--appendonly", "yes"]).await, Upstream::start());
    let page = fs::read_to_string(tools::get_repository_path("docs/redis.md")).unwrap();
    let rule = page.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap();
    redis.command::<()>(&rule.split(' ').collect::<Vec<_>>()).await;
    let routes = "[[routes]]\npath = \"/\"\n[[routes]]\npath = \"/hook\"\nqueue = true\n";
    let url = format!("redis://tollgate:PASSWORD@{}/2", redis.address());
    let config = Config::with_keys(&upstream.url()).plan("limits = [\"5/hour\"]").tables(routes).redis_url(&url);
    let instances = start_instances(&config, 2).await;

    assert_eq!(count_admitted(&instances, "ash", 10).await, 5);
    let queued = instances[0].post("/hook").header("x-api-key", build_secret("brock")).body("{}").send().await.unwrap();
    assert_eq!(queued.status(), 202);
    wait_until("the job is delivered", async || upstream.request_count() == 6).await;
    for command in [&["keys", "create", "new"][..], &["keys", "reset", "ash"], &["jobs", "list"], &["breaches"]] {
        instances[0].run_cli(command).await.expect_success();
    }
    wait_until("usage is stored", async || instances[0].run_cli(&["usage"]).await.expect_success().contains("ash"))
        .await;
    assert_eq!(redis.command::<Vec<redis::Value>>(&["ACL", "LOG"]).await, []);
}

#[tokio::test]
async fn wrong_password_is_named_but_not_shown_and_new_one_needs_no_restart() {
    let (redis, upstream) = (Redis::start().await, Upstream::start());
    redis.command::<()>(&["ACL", "SETUSER", "gate", "on", ">open-sesame", "~*", "+@all"]).await;
    let url = format!("redis://gate:${{file:password}}@{}", redis.address());
    let config = Config::with_keys(&upstream.url()).redis_url(&url);
    let environment = TestEnvironment::new(&config).file("password", "open-barley\n");
    let tollgate = environment.start().await;
    assert!(!is_store_up(&tollgate).await);
    tollgate.wait_for_log("WRONGPASS").await;

    tollgate.write_file("password", "open-sesame\n");
    wait_for_store(std::slice::from_ref(&tollgate), true).await;
    let logs = tollgate.read_logs();
    assert!(!logs.contains("open-") && !logs.contains("restart"), "{logs}");
}

#[tokio::test]
async fn deployments_with_their_own_prefix_share_redis_and_nothing_else() {
    let (redis, upstream) = (Redis::start().await, Upstream::start());
    let config = Config::with_keys(&upstream.url()).plan("limits = [\"3/hour\"]").redis_url(&redis.url());
    for prefix in ["one", "two"] {
        let instances =
            start_instances_in([TestEnvironment::new(&config.clone().redis(&format!("prefix = '{prefix}'")))]).await;
        assert_eq!(count_admitted(&instances, "ash", 5).await, 3);
    }
    let keys: Vec<String> = redis.command(&["KEYS", "*"]).await;
    assert!(keys.iter().all(|key| key.starts_with("one:") || key.starts_with("two:")), "{keys:?}");
}
