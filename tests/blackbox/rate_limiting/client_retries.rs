//! Unmodified curl and urllib3 obey `Retry-After`.

use serde_json::json;

use crate::support::{ASH, Config, Tollgate, Upstream, run_to_completion, tools};

/// Longer than the default backoff of both clients, so one retry succeeds only if they obey `Retry-After`.
const LIMIT: &str = "limits = ['1/3s']";

#[tokio::test]
async fn curl_is_admitted_on_its_first_retry() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).plan(LIMIT)).await;
    let mut curl = tools::build_command("curl");
    curl.args(["--disable", "--fail", "--silent", "--retry", "1", "--header", &format!("x-api-key: {ASH}")]);
    assert_eq!(run_to_completion(curl.arg(tollgate.url("/[1-3]"))).await.expect_success(), "okokok");
    let limited = tollgate.scrape_metrics().await.count("tollgate_requests_total", &[("outcome", "limited")]);
    assert!((1..=2).contains(&limited), "{limited}");
}

#[tokio::test]
async fn urllib3_is_admitted_on_its_first_retry() {
    let upstream = Upstream::start();
    let tollgate = Tollgate::start(&Config::with_keys(&upstream.url()).plan(LIMIT)).await;
    assert_eq!(
        run_to_completion(tools::build_python_command("retry_after.py").args([&tollgate.url("/"), ASH])).await.json(),
        json!([429, 200])
    );
}
