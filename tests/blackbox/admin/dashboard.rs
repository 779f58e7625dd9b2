//! The dashboard in headless Chromium. Each flow is a script in `tests/clients/dashboard/`.

use super::fixture::{AdminFixture, CONFIG_KEY_SECRET, MARKUP};
use crate::support::{ADMIN_TOKEN, Store, run_to_completion, tools};

async fn run_browser_flow(flow: &str, fixture: &AdminFixture) {
    let mut command = tools::build_browser_command(&format!("dashboard/{flow}.js"));
    command.env("ADMIN_URL", fixture.tollgate.admin_url("")).env("ADMIN_TOKEN", ADMIN_TOKEN);
    command
        .env("PROXY_URL", fixture.tollgate.url(""))
        .env("CONFIG_KEY_SECRET", CONFIG_KEY_SECRET)
        .env("MARKUP", MARKUP);
    command.env("OTHER_SITE", fixture.upstream.url()).env("CONFIG", fixture.tollgate.path("proxy.toml"));
    run_to_completion(&mut command).await.expect_success();
}

#[tokio::test]
async fn keys_are_created_edited_reset_rotated_banned_revoked_and_imported() {
    let fixture = AdminFixture::start(&Store::Embedded).await;
    run_browser_flow("keys", &fixture).await;
    let actions = ["create key", "update key", "reset key", "rotate key", "add ban", "remove ban", "revoke key"];
    fixture.assert_logged(&actions.map(|action| (action, "acme/eu #1"))).await;
}

#[tokio::test]
async fn traffic_budgets_and_jobs_update_live_and_untrusted_markup_is_escaped() {
    let store = Store::redis().await;
    let fixture = AdminFixture::start(&store).await;
    let (retried, dropped) = (fixture.create_failed_job(MARKUP).await, fixture.create_failed_job("second").await);
    run_browser_flow("traffic", &fixture).await;
    fixture.wait_for_job(&retried, "done").await;
    fixture.assert_logged(&[("retry job", &retried), ("drop job", &dropped)]).await;
}

#[tokio::test]
async fn dashboard_supports_keyboard_and_mobile_explains_errors_and_blocks_other_origins() {
    let fixture = AdminFixture::start(&Store::Embedded).await;
    run_browser_flow("session", &fixture).await;
    assert_eq!(fixture.tollgate.run_cli(&["keys", "show", "by-keyboard", "--json"]).await.json()["status"], "active");
}
