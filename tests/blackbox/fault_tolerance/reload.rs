//! Config reloads in a running instance.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::slice::from_ref;
use std::time::Duration;

use reqwest::Method;

use super::outage_scenario::LoadGenerator;
use super::{count_admitted, is_store_up};
use crate::support::{
    Config, Port, Process, Redis, RequestBuilderExt, Signal, Store, TestEnvironment, Tollgate, Upstream, build_secret,
    create_client_builder, on_both_stores, wait_until,
};

fn build_hourly_config(upstream: &Upstream, limit: u64) -> Config {
    Config::with_keys(&upstream.url()).plan(&format!("limits = [\"{limit}/hour\"]"))
}

/// Waits until `X-RateLimit-Limit` is `limit`, using a key whose count no test asserts on.
async fn wait_for_limit(tollgate: &Tollgate, limit: u64) {
    let has_limit = async || {
        tollgate.get("/").key(&build_secret("gary")).fetch().await.numeric_header("x-ratelimit-limit") == limit
    };
    wait_until(&format!("the limit is {limit}"), has_limit).await;
}

async fn has_reload_succeeded(tollgate: &Tollgate) -> bool {
    tollgate.scrape_metrics().await.get("tollgate_config_reload_success", &[]) == Some(1.0)
}

async fn fifty_reloads_under_load_fail_no_request_and_reset_no_counter(store: Store) {
    // Uses a token bucket, since a large sliding window may report a slightly low remaining count.
    let plan = |burst: u64| format!("limits = [{{ rate = \"1/hour\", burst = {burst} }}]");
    let (upstream, mut load) = (Upstream::start(), LoadGenerator::default());
    let mut tollgate = Tollgate::start_on(&store, &Config::with_keys(&upstream.url()).plan(&plan(20_000))).await;
    (0..8).for_each(|_| load.add(tollgate.url("/"), "ash", Duration::MAX));
    for burst in 20_001..=20_050 {
        tollgate.write_config(&Config::with_keys(&upstream.url()).plan(&plan(burst)));
        tollgate.signal(Signal::SIGHUP);
        wait_for_limit(&tollgate, burst).await;
    }
    let served_count = load.finish().await as u64;
    let remaining = tollgate.get("/").key(&build_secret("ash")).fetch().await.numeric_header("x-ratelimit-remaining");
    assert_eq!(remaining, 20_050 - served_count - 1);
}

async fn raising_10_to_20_after_50_attempts_admits_10_more(store: Store) {
    let upstream = Upstream::start();
    let mut tollgate = TestEnvironment::new(&build_hourly_config(&upstream, 10)).store(&store).start().await;
    assert_eq!(count_admitted(from_ref(&tollgate), "ash", 50).await, 10);
    tollgate.write_config(&build_hourly_config(&upstream, 20));
    wait_for_limit(&tollgate, 20).await;
    assert_eq!(count_admitted(from_ref(&tollgate), "ash", 50).await, 10);
}

on_both_stores!(
    fifty_reloads_under_load_fail_no_request_and_reset_no_counter,
    raising_10_to_20_after_50_attempts_admits_10_more
);

#[tokio::test]
async fn sighup_reloads_file_that_has_not_changed() {
    let upstream = Upstream::start();
    let mut tollgate = Tollgate::start(&build_hourly_config(&upstream, 10)).await;
    tollgate.signal(Signal::SIGHUP);
    tollgate.wait_for_log("the config is reloaded").await;
    assert!(has_reload_succeeded(&tollgate).await);
}

#[tokio::test]
async fn config_map_symlink_swap_is_reloaded() {
    let (upstream, environment) = (Upstream::start(), TestEnvironment::empty());
    let publish_config = |environment: &TestEnvironment, limit| {
        let directory = format!("..{limit}");
        fs::create_dir(environment.path(&directory)).unwrap();
        environment.write_file(&format!("{directory}/proxy.toml"), build_hourly_config(&upstream, limit).to_string());
        symlink(directory, environment.path("..new")).unwrap();
        fs::rename(environment.path("..new"), environment.path("..data")).unwrap();
    };
    publish_config(&environment, 10);
    symlink("..data/proxy.toml", environment.path("proxy.toml")).unwrap();
    let tollgate = environment.start().await;
    for limit in [11, 12] {
        publish_config(&tollgate, limit);
        fs::remove_dir_all(tollgate.path(&format!("..{}", limit - 1))).unwrap();
        wait_for_limit(&tollgate, limit).await;
    }
}

#[tokio::test]
async fn copy_that_preserves_size_and_mtime_is_reloaded() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&build_hourly_config(&upstream, 10)).await;
    let mut file = File::options().write(true).open(tollgate.path("proxy.toml")).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all(build_hourly_config(&upstream, 20).to_string().as_bytes()).unwrap();
    file.set_modified(modified).unwrap();
    drop(file);
    wait_for_limit(&tollgate, 20).await;
}

#[tokio::test]
async fn invalid_truncated_or_missing_file_leaves_previous_config_active() {
    let upstream = Upstream::start();
    let mut tollgate = Tollgate::start(&build_hourly_config(&upstream, 100)).await;
    assert!(has_reload_succeeded(&tollgate).await);
    let valid_config = build_hourly_config(&upstream, 100).to_string();
    let truncated_config = &valid_config[..valid_config.find("brock").unwrap()];
    for invalid_config in
        [Some(valid_config.replace("limits", "limts")), Some(truncated_config.to_owned()), Some(String::new()), None]
    {
        match invalid_config {
            Some(text) => tollgate.write_config(&text),
            None => fs::remove_file(tollgate.path("proxy.toml")).unwrap(),
        }
        wait_until("the reload fails", async || !has_reload_succeeded(&tollgate).await).await;
        assert_eq!(count_admitted(from_ref(&tollgate), "misty", 1).await, 1);
        assert!(tollgate.is_ready().await);
        tollgate.write_config(&valid_config);
        wait_until("the reload succeeds", async || has_reload_succeeded(&tollgate).await).await;
    }
    tollgate.wait_for_log("limts").await;
    assert!(!tollgate.read_logs().contains(&build_secret("ash")));
}

#[tokio::test]
async fn secret_in_file_reloads() {
    let upstream = Upstream::start();
    let config = build_hourly_config(&upstream, 10).key("ash", "secret = '${file:ash}'");
    let tollgate = TestEnvironment::new(&config).file("ash", build_secret("old")).start().await;
    tollgate.write_file("ash", build_secret("new"));
    wait_until("the new secret works", async || tollgate.get_statuses("/", &build_secret("new"), 1).await == [200])
        .await;
    assert_eq!(tollgate.get_statuses("/", &build_secret("old"), 1).await, [401]);
}

#[tokio::test]
async fn certificate_reloads_once_its_key_matches() {
    let upstream = Upstream::start();
    let [old, new] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap());
    let config =
        build_hourly_config(&upstream, 100).tables("[server]\ntls = { cert = \"cert.pem\", key = \"key.pem\" }");
    let environment =
        TestEnvironment::new(&config).file("cert.pem", old.cert.pem()).file("key.pem", old.signing_key.serialize_pem());
    let tollgate = environment.start().await;
    let presents_certificate = async |certificate: &rcgen::Certificate| {
        let trusted = reqwest::Certificate::from_der(certificate.der()).unwrap();
        let client = create_client_builder().tls_certs_only([trusted]).build().unwrap();
        client.get(format!("https://{}/", tollgate.address())).send().await.is_ok()
    };
    tollgate.write_file("cert.pem", new.cert.pem());
    wait_until("the certificate without its key is rejected", async || !has_reload_succeeded(&tollgate).await).await;
    assert!(presents_certificate(&old.cert).await);
    tollgate.write_file("key.pem", new.signing_key.serialize_pem());
    wait_until("the new certificate is served", async || presents_certificate(&new.cert).await).await;
}

#[tokio::test]
async fn settings_that_need_restart_are_named_and_rest_applies() {
    let (redis, upstream, closed_port) = (Redis::start().await, Upstream::start(), Port::reserve());
    let initial_config = build_hourly_config(&upstream, 10).tables("[server]\nthreads = 1\n").redis_url(&redis.url());
    let mut tollgate = Tollgate::start(&initial_config).await;
    let new_url = format!("redis://{}", closed_port.address());
    tollgate.write_config(
        &build_hourly_config(&upstream, 20)
            .tables("[server]\nthreads = 2\n")
            .redis_url(&new_url)
            .redis("on_failure = \"deny\""),
    );
    tollgate.wait_for_log("a restart is needed for server.threads, redis.url, redis.on_failure").await;
    wait_for_limit(&tollgate, 20).await;
    assert!(has_reload_succeeded(&tollgate).await && is_store_up(&tollgate).await);
}

/// Asserts that neither the file watcher, SIGHUP nor the admin API reloads while `file_name` is open.
async fn assert_reload_is_deferred(tollgate: &mut Tollgate, file_name: &str) {
    let message = format!("{file_name} is still being written");
    let reload_count = tollgate.read_logs().matches("the config is reloaded").count();
    let deferral_count = tollgate.read_logs().matches(&message).count();
    tollgate.signal(Signal::SIGHUP);
    wait_until("SIGHUP is deferred", async || tollgate.read_logs().matches(&message).count() > deferral_count).await;
    // Longer than the fallback poll interval plus the debounce interval.
    tokio::time::sleep(Duration::from_millis(1500)).await;
    let response = tollgate.admin_request(Method::POST, "/api/reload").fetch().await;
    assert!(response.status == 422 && response.text().contains(&message), "{response:?}");
    assert_eq!(tollgate.read_logs().matches("the config is reloaded").count(), reload_count);
    assert!(has_reload_succeeded(tollgate).await);
}

#[tokio::test]
async fn config_is_loaded_only_after_its_writer_closes_it() {
    let upstream = Upstream::start();
    let mut tollgate = TestEnvironment::new(&build_hourly_config(&upstream, 100)).admin().start().await;
    let (path, temporary_path) = (tollgate.path("proxy.toml"), tollgate.path("temporary.toml"));
    let config = fs::read_to_string(&path).unwrap();
    for (limit, method) in [(101, "truncate"), (102, "recreate"), (103, "rename before closing")] {
        if method == "recreate" {
            fs::remove_file(&path).unwrap();
        }
        let mut file = File::create(if method == "rename before closing" { &temporary_path } else { &path }).unwrap();
        file.write_all(config.replace("100/hour", &format!("{limit}/hour")).as_bytes()).unwrap();
        if method == "rename before closing" {
            fs::rename(&temporary_path, &path).unwrap();
        }
        assert_reload_is_deferred(&mut tollgate, "proxy.toml").await;
        drop(file);
        wait_for_limit(&tollgate, limit).await;
        let reload_count = limit as usize - 100;
        wait_until("the reload is logged", async || {
            tollgate.read_logs().matches("is reloaded").count() >= reload_count
        })
        .await;
    }
}

#[tokio::test]
async fn config_is_not_loaded_when_another_process_closes_it_before_its_writer() {
    let upstream = Upstream::start();
    let mut tollgate = TestEnvironment::new(&build_hourly_config(&upstream, 100)).admin().start().await;
    let path = tollgate.path("proxy.toml");
    let config = fs::read_to_string(&path).unwrap();
    let mut file = File::create(&path).unwrap();
    file.write_all(config.replace("100/hour", "101/hour").as_bytes()).unwrap();
    for program in ["cat", "touch", "touch"] {
        assert!(Command::new(program).arg(&path).output().unwrap().status.success());
    }
    assert_reload_is_deferred(&mut tollgate, "proxy.toml").await;
    drop(file);
    wait_for_limit(&tollgate, 101).await;
}

/// Like a single-file bind mount, a hard link causes no event in the config's directory.
#[tokio::test]
async fn secret_written_through_another_path_is_loaded_only_after_it_is_closed() {
    let (upstream, host) = (Upstream::start(), TestEnvironment::empty().file("source", build_secret("old")));
    let environment =
        TestEnvironment::new(&build_hourly_config(&upstream, 10).key("ash", "secret = '${file:ash}'")).admin();
    fs::hard_link(host.path("source"), environment.path("ash")).unwrap();
    let mut tollgate = environment.start().await;
    let mut file = File::create(host.path("source")).unwrap();
    file.write_all(b"new").unwrap();
    assert_reload_is_deferred(&mut tollgate, "ash").await;
    assert_eq!(tollgate.get_statuses("/", "new", 1).await, [401]);
    file.write_all(build_secret("").as_bytes()).unwrap();
    drop(file);
    wait_until("the new secret works", async || tollgate.get_statuses("/", &build_secret("new"), 1).await == [200])
        .await;
}

#[tokio::test]
async fn killed_or_stalled_writer_does_not_block_later_reloads() {
    let upstream = Upstream::start();
    let mut tollgate = TestEnvironment::new(&build_hourly_config(&upstream, 10)).admin().start().await;
    let path = tollgate.path("proxy.toml");
    let mut writer = Process::spawn(
        Command::new("sh").args(["-c", "exec >proxy.toml; printf '['; exec sleep 600"]).current_dir(tollgate.path("")),
    );
    wait_until("the writer has started", async || fs::read(&path).unwrap() == b"[").await;
    assert_reload_is_deferred(&mut tollgate, "proxy.toml").await;
    writer.kill();
    wait_until("the truncated file is rejected", async || !has_reload_succeeded(&tollgate).await).await;

    let _stalled_writer = File::create(&path).unwrap();
    tollgate.write_config(&build_hourly_config(&upstream, 20));
    wait_for_limit(&tollgate, 20).await;
}

/// The directory of an intermediate symbolic link is not watched, so only polling detects its swap.
#[tokio::test]
async fn change_that_causes_no_event_is_detected_by_polling() {
    let (upstream, environment, links) = (Upstream::start(), TestEnvironment::empty(), TestEnvironment::empty());
    let targets = TestEnvironment::empty()
        .file("10", build_hourly_config(&upstream, 10).to_string())
        .file("20", build_hourly_config(&upstream, 20).to_string());
    symlink(targets.path("10"), links.path("current")).unwrap();
    symlink(links.path("current"), environment.path("proxy.toml")).unwrap();
    let tollgate = environment.start().await;
    symlink(targets.path("20"), links.path("next")).unwrap();
    fs::rename(links.path("next"), links.path("current")).unwrap();
    wait_for_limit(&tollgate, 20).await;
}
