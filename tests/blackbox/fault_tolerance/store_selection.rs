//! A command must use the store of the server that runs from the same config file.

use std::path::{Path, PathBuf};

use crate::support::{
    Config, Redis, TestEnvironment, Tollgate, Upstream, build_secret, get_status, run_to_completion, wait_until,
};

#[tokio::test]
async fn command_without_server_override_fails_and_names_both_stores() {
    let (redis, upstream) = (Redis::start().await, Upstream::start());
    for (variable, value, expected) in
        [("TOLLGATE_REDIS_URL", &*redis.url(), "Redis at"), ("TOLLGATE_DATA_DIR", "other", "/other")]
    {
        let mut tollgate = TestEnvironment::new(&Config::with_keys(&upstream.url())).env(variable, value).start().await;
        for is_running in [true, false] {
            let error = run_to_completion(tollgate.command().env_remove(variable).args(["bans", "add", "ash"]))
                .await
                .expect_failure();
            assert!(error.contains(expected) && error.contains("would use the embedded store"), "{error}");
            assert!(!tollgate.path("tollgate-data/tollgate.db").exists());
            tollgate.run_cli(&["bans", "add", "ash"]).await.expect_success();
            if is_running {
                wait_until("the ban applies", async || get_status(&tollgate, &build_secret("ash")).await == 403).await;
                tollgate.stop().await.expect_success();
            }
        }
    }
}

#[tokio::test]
async fn command_accepts_another_address_of_same_redis_but_not_another_database() {
    let (redis, upstream) = (Redis::start().await, Upstream::start());
    let config = Config::with_keys(&upstream.url());
    let tollgate = TestEnvironment::new(&config).env("TOLLGATE_REDIS_URL", &redis.url()).start().await;
    let alias = format!("redis://localhost:{}", redis.address().port());
    tollgate.run_cli(&["keys", "create", "acme", "--redis-url", &alias]).await.expect_success();
    let error =
        tollgate.run_cli(&["keys", "create", "acme", "--redis-url", &format!("{alias}/1")]).await.expect_failure();
    assert!(error.contains("database 0") && error.contains("database 1"), "{error}");
}

#[tokio::test]
async fn command_follows_changed_config_only_once_server_has_stopped() {
    let (redis, upstream) = (Redis::start().await, Upstream::start());
    let mut tollgate = Tollgate::start(&Config::with_keys(&upstream.url())).await;
    tollgate.write_config(&Config::with_keys(&upstream.url()).redis_url(&redis.url()));
    assert!(tollgate.run_cli(&["keys", "create", "acme"]).await.expect_failure().contains("restart the server"));
    tollgate.stop().await.expect_success();
    tollgate.run_cli(&["keys", "create", "acme"]).await.expect_success();
}

#[tokio::test]
async fn check_lists_what_store_can_lose() {
    let (redis, upstream) =
        (Redis::start_with(&["--maxmemory", "1gb", "--maxmemory-policy", "volatile-lru"]).await, Upstream::start());
    let environment = TestEnvironment::new(&Config::with_keys(&upstream.url()));
    assert!(environment.run_cli(&["check", "--connect"]).await.expect_success().contains("Losing data_dir"));
    let arguments = ["check", "--connect", "--redis-url", &redis.url()];
    let report = environment.run_cli(&arguments).await.expect_success();
    assert!(report.contains("Set appendonly yes") && report.contains("evicts counters"), "{report}");
    redis.command::<()>(&["CONFIG", "SET", "appendonly", "yes", "maxmemory-policy", "noeviction"]).await;
    let report = environment.run_cli(&arguments).await.expect_success();
    assert!(!report.contains("Set appendonly yes") && !report.contains("evicts"), "{report}");
}

#[tokio::test]
async fn command_fails_after_data_directory_of_running_server_is_edited() {
    let upstream = Upstream::start();
    let build_config =
        |name: &str| Config::with_keys(&upstream.url()).tables(&format!("[server]\ndata_dir = '{name}'"));
    let mut tollgate = Tollgate::start(&build_config("first")).await;
    assert_eq!(list_marker_files(&tollgate.path("")).len(), 1);
    tollgate.write_config(&build_config("second"));
    let error = tollgate.run_cli(&["bans", "add", "ash"]).await.expect_failure();
    assert!(error.contains("/first") && error.contains("second"), "{error}");
}

#[tokio::test]
async fn command_fails_if_variable_in_data_directory_differs_from_server() {
    let upstream = Upstream::start();
    let config = Config::with_keys(&upstream.url()).tables("[server]\ndata_dir = '${STATE}'");
    let tollgate = TestEnvironment::new(&config).env("STATE", "actual").start().await;
    let error = run_to_completion(tollgate.command().env("STATE", "different").args(["bans", "add", "ash"]))
        .await
        .expect_failure();
    assert!(error.contains("/actual") && error.contains("different"), "{error}");
}

/// Removing the marker file simulates a read-only config directory, even if the test runs as root.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn command_detects_running_server_without_marker_file() {
    let upstream = Upstream::start();
    let mut tollgate =
        TestEnvironment::new(&Config::with_keys(&upstream.url())).env("TOLLGATE_DATA_DIR", "other").start().await;
    list_marker_files(&tollgate.path("")).iter().for_each(|path| std::fs::remove_file(path).unwrap());
    let add_ban = async |tollgate: &Tollgate| {
        run_to_completion(tollgate.command().env_remove("TOLLGATE_DATA_DIR").args(["bans", "add", "ash"])).await
    };
    let error = add_ban(&tollgate).await.expect_failure();
    assert!(error.contains("/other") && error.contains("restart the server"), "{error}");
    tollgate.stop().await.expect_success();
    add_ban(&tollgate).await.expect_success();
}

fn list_marker_files(directory: &Path) -> Vec<PathBuf> {
    let entries = directory.read_dir().unwrap().flatten();
    entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(".tollgate-server-"))
        .map(|entry| entry.path())
        .collect()
}
