//! `keys import`: status columns, unknown columns, `--map` and `--ignore`.

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{
    Config, RequestBuilderExt, Store, TestEnvironment, Upstream, get_auth_status, on_both_stores, run_cli_err,
    run_cli_list, run_cli_ok, wait_for_auth_status,
};

on_both_stores!(revoked_and_expired_rows_are_stored_counted_and_rejected);

fn build_environment(csv: &str) -> TestEnvironment {
    TestEnvironment::new(&Config::with_two_plans(&Upstream::start().url())).file("keys.csv", csv)
}

async fn list_imported_statuses(environment: &TestEnvironment) -> Value {
    let keys = run_cli_list(environment, "keys list").await;
    keys.iter().filter(|key| key["source"] == "store").map(|key| key["status"].clone()).collect()
}

async fn revoked_and_expired_rows_are_stored_counted_and_rejected(store: Store) {
    let csv =
        "id,secret,status,expires\na,s1,active,\nb,s2,revoked,\nc,s3,expired,2090-01-31\nd,s4,active,2020-01-31\n";
    let upstream = Upstream::start();
    let instances = [TestEnvironment::new(&Config::with_two_plans(&upstream.url()))
        .store(&store)
        .file("keys.csv", csv)
        .start()
        .await];
    let summary = run_cli_ok(&instances[0], "keys import keys.csv").await;
    assert_eq!(summary, "Imported 4 keys: 1 active, 1 revoked, 2 expired.\n");
    wait_for_auth_status(&instances, "s1", 200).await;
    for secret in ["s2", "s3", "s4"] {
        assert_eq!(get_auth_status(&instances[0], secret).await, 401, "{secret}");
    }
}

#[tokio::test]
async fn common_status_columns_and_values_are_recognized() {
    for (header, active_cells, inactive_cells, expected) in [
        ("Status", "✅ Active", "Suspended", "revoked"),
        ("State", "", "CANCELLED", "revoked"),
        ("Active", "checked", "", "revoked"),
        ("Active?", "x", "", "revoked"),
        ("is_enabled", "t", "f", "revoked"),
        ("enabled", "WAHR", "FALSCH", "revoked"),
        ("Disabled", "", "✔️", "revoked"),
        ("isRevoked", "0", "1", "revoked"),
        ("Revoked At", "", "1/2/2024 3:30pm", "revoked"),
        ("revoked_on", "0000-00-00 00:00:00", "1709251200", "revoked"),
        ("deleted_at", "NULL", "2024-03-01 12:00:00.123456", "revoked"),
        ("Expired", "No", "Yes", "expired"),
        ("expired_at", "2090-01-31", "2020-01-31", "expired"),
        ("Expiration Date", "\\N", "2020-01-31", "expired"),
        ("status,disabled,revoked", "active,no,no", "active,yes,no", "revoked"),
    ] {
        let environment =
            build_environment(&format!("id,secret,{header}\na,s1,{active_cells}\nb,s2,{inactive_cells}\n"));
        run_cli_ok(&environment, "keys import keys.csv").await;
        assert_eq!(list_imported_statuses(&environment).await, json!(["active", expected]), "{header}");
    }
}

#[tokio::test]
async fn unknown_columns_stop_import_until_they_are_mapped_or_ignored() {
    let environment = build_environment("Name,API Key,Left us,,Email,\na,s1,,1,a@example.com,\nb,s2,checked,2,,\n");
    assert!(run_cli_err(&environment, "keys import keys.csv").await.contains("--map COLUMN=id"));

    let required = ["keys", "import", "keys.csv", "--map", "name=id", "--map", "API Key=secret"];
    for (flags, expected) in [
        (&[][..], "unknown columns `Left us`, `4`, `Email`"),
        (&[], "`--map 'Left us=FIELD'`"),
        (&[], "`--ignore 'Left us' --ignore 4 --ignore Email`"),
        (&["--ignore", "Phone"], "the column `Phone`, which is not in the file"),
        (&["--map", "Email=mail"], "invalid --map `Email=mail`"),
        (&["--map", "Email=note", "--ignore", "5"], "conflicting rules for the column `Email`"),
    ] {
        let error = environment.run_cli(&[&required, flags].concat()).await.expect_failure();
        assert!(error.contains(expected), "{error}");
    }
    assert_eq!(list_imported_statuses(&environment).await, json!([]));

    let flags = ["--map", "Left us=revoked", "--ignore", "4", "--map", "5=note"];
    environment.run_cli(&[&required[..], &flags].concat()).await.expect_success();
    assert_eq!(list_imported_statuses(&environment).await, json!(["active", "revoked"]));
    assert_eq!(run_cli_list(&environment, "keys list").await[0]["note"], "a@example.com");
}

#[tokio::test]
async fn admin_api_maps_and_ignores_columns_by_query_parameter() {
    let tollgate = build_environment("").admin().start().await;
    let post_import = async |query: &str| {
        let request = tollgate.admin_request(Method::POST, &format!("/api/imports{query}"));
        request.body("id,secret,Left us,Email,Phone\na,s1,yes,,\n").fetch().await
    };
    let rejection = post_import("").await;
    assert!(
        rejection.status == 400 && rejection.text().contains("query parameters `map` and `ignore`"),
        "{rejection:?}"
    );
    assert_eq!(
        post_import("?map=Left+us%3Drevoked&ignore=Email&ignore=Phone").await.json(),
        json!({ "imported": 1, "revoked": 1, "expired": 0, "ignored_columns": ["Email", "Phone"] })
    );
}
