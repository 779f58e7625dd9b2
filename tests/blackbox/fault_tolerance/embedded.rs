//! The embedded store on a clean stop, a full disk and a damaged file.

use std::os::unix::fs::FileExt;

use crate::support::{
    Config, RequestBuilderExt, TestEnvironment, Tollgate, Upstream, build_secret, create_key, get_status, tools,
    wait_until,
};

fn build_queue_config(upstream: &Upstream, queue: &str) -> Config {
    Config::with_keys(&upstream.url())
        .tables(&format!("[log]\naccess = false\n[[routes]]\npath = \"/\"\nqueue = {queue}\n"))
}

const PAUSED_QUEUE: &str = "{ every = \"3650d\" }";

async fn submit_job(tollgate: &Tollgate) -> u16 {
    tollgate.post("/").key(&build_secret("ash")).body("x".repeat(100_000)).fetch().await.status
}

/// Mounts a 40 MiB filesystem on `data_dir`, in a mount namespace that only the server sees.
async fn start_on_small_disk(upstream: &Upstream) -> Tollgate {
    let mut wrapper = tools::build_command("unshare");
    let script = "mkdir -p tollgate-data && mount -t tmpfs -o size=40m tmpfs tollgate-data && exec \"$@\"";
    wrapper.args(["--map-root-user", "--mount", "sh", "-c", script, "sh"]);
    let mut tollgate = TestEnvironment::new(&build_queue_config(upstream, PAUSED_QUEUE)).spawn();
    tollgate.restart_wrapped(&mut wrapper).await;
    tollgate
}

#[tokio::test]
async fn database_file_is_complete_without_wal_after_clean_stop_and_after_command() {
    let upstream = Upstream::start();
    let mut tollgate = Tollgate::start(&build_queue_config(&upstream, PAUSED_QUEUE)).await;
    assert_eq!(submit_job(&tollgate).await, 202);
    tollgate.stop().await.expect_success();
    let copy_database = || {
        let copy = TestEnvironment::new(&build_queue_config(&upstream, PAUSED_QUEUE));
        std::fs::create_dir(copy.path("tollgate-data")).unwrap();
        std::fs::copy(tollgate.path("tollgate-data/tollgate.db"), copy.path("tollgate-data/tollgate.db")).unwrap();
        copy
    };
    assert_eq!(copy_database().run_cli(&["jobs", "list", "--json"]).await.json().as_array().unwrap().len(), 1);
    create_key(&tollgate, "acme").await;
    copy_database().run_cli(&["keys", "show", "acme"]).await.expect_success();
}

#[tokio::test]
async fn queue_that_filled_disk_drains_and_accepts_jobs_again() {
    let upstream = Upstream::start();
    let mut tollgate = start_on_small_disk(&upstream).await;
    let mut accepted_count = 0;
    while submit_job(&tollgate).await == 202 {
        accepted_count += 1;
    }
    assert!((100..400).contains(&accepted_count), "{accepted_count}");
    tollgate.write_config(&build_queue_config(&upstream, "true"));
    wait_until("every job is delivered", async || upstream.request_count() == accepted_count).await;
    wait_until("a job is accepted", async || submit_job(&tollgate).await == 202).await;
}

#[tokio::test]
async fn queue_drains_after_another_program_fills_disk() {
    let upstream = Upstream::with_handler(|_| async { "y".repeat(900_000) });
    let mut tollgate = start_on_small_disk(&upstream).await;
    for _ in 0..30 {
        assert_eq!(submit_job(&tollgate).await, 202);
    }
    let filler_path = format!("/proc/{}/cwd/tollgate-data/filler", tollgate.process.id());
    assert!(std::fs::write(filler_path, vec![1; 40 << 20]).is_err());
    assert_eq!(submit_job(&tollgate).await, 503);
    tollgate.write_config(&build_queue_config(&upstream, "true"));
    wait_until("every job is delivered", async || upstream.request_count() == 30).await;
}

#[tokio::test]
async fn file_size_limit_rejects_jobs_without_ending_process() {
    let (upstream, mut wrapper) = (Upstream::start(), tools::build_command("sh"));
    wrapper.args(["-c", "ulimit -f 2048; exec \"$@\"", "sh"]);
    let mut tollgate = TestEnvironment::new(&build_queue_config(&upstream, PAUSED_QUEUE)).spawn();
    tollgate.restart_wrapped(&mut wrapper).await;
    wait_until("a job is rejected", async || submit_job(&tollgate).await == 503).await;
    assert_eq!(get_status(&tollgate, &build_secret("ash")).await, 200);
}

#[tokio::test]
async fn failed_usage_write_is_logged() {
    let upstream = Upstream::start();
    let mut tollgate = Tollgate::start(&Config::with_keys(&upstream.url())).await;
    tollgate.stop().await.expect_success();
    let path = tollgate.path("tollgate-data/tollgate.db");
    let query = "SELECT (rootpage - 1) * page_size FROM sqlite_master, pragma_page_size WHERE name = 'usage'";
    let offset: u32 = rusqlite::Connection::open(&path).unwrap().query_one(query, [], |row| row.get(0)).unwrap();
    std::fs::File::options().write(true).open(&path).unwrap().write_all_at(&[0xa5; 512], offset.into()).unwrap();

    tollgate.restart().await;
    assert_eq!(get_status(&tollgate, &build_secret("ash")).await, 200);
    tollgate.wait_for_log("a write to the embedded store failed").await;
}
