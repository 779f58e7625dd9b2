//! The OpenAPI document matches the behaviour of the admin API.

use reqwest::Method;
use serde_json::{Value, json};

use super::fixture::{AdminFixture, CONFIG_KEY_SECRET, assert_problem};
use crate::support::{ADMIN_TOKEN, RequestBuilderExt, Store, build_client, on_both_stores, run_to_completion, tools};

on_both_stores!(schemathesis_finds_no_server_error_and_no_undocumented_response);

#[tokio::test]
async fn every_documented_endpoint_rejects_missing_or_wrong_token() {
    let (fixture, client) = (AdminFixture::start(&Store::Embedded).await, build_client());
    let secret = fixture.issue_key("acme").await;
    let document = client.get(fixture.tollgate.admin_url("/api/openapi.json")).fetch().await.json();
    assert_eq!(document["security"], json!([{ "token": [] }]));
    let invalid_headers = [
        ("x-nothing", String::new()),
        ("authorization", "Bearer ".into()),
        ("authorization", format!("Bearer {ADMIN_TOKEN}x")),
        ("authorization", format!("Bearer {}", &ADMIN_TOKEN[..ADMIN_TOKEN.len() - 1])),
        ("authorization", format!("Bearer {CONFIG_KEY_SECRET}")),
        ("authorization", format!("Basic {ADMIN_TOKEN}")),
        ("cookie", format!("token={ADMIN_TOKEN}")),
    ];
    let mut operations = 0;
    for (path, item) in document["paths"].as_object().unwrap() {
        let url = fixture.tollgate.admin_url(&path.replace("{id}", "acme").replace("{target}", "acme"));
        for method in item.as_object().unwrap().keys() {
            let method: Method = method.to_uppercase().parse().unwrap();
            for (name, value) in &invalid_headers {
                let response = client.request(method.clone(), &url).header(*name, value).json(&json!({})).fetch().await;
                assert_problem(&response, 401, "admin token");
                assert!(response.header("www-authenticate").is_some_and(|value| value.starts_with("Bearer")));
            }
            operations += 1;
        }
    }
    assert!(operations >= 23, "only {operations} operations are documented");
    assert_eq!(fixture.get_status(&secret).await, 200, "a rejected request changed the key");
}

async fn schemathesis_finds_no_server_error_and_no_undocumented_response(store: Store) {
    let fixture = AdminFixture::start(&store).await;
    fixture.tollgate.get_statuses("/", &fixture.issue_key("acme").await, 4).await;
    fixture.send_ok(Method::POST, "/api/bans", json!({ "target": "192.0.2.0/24" })).await;
    let job = fixture.create_failed_job("an order").await;
    // Generated IDs match no record, so on Redis the requests use the IDs of existing records.
    let known = format!(
        "[[operations]]\ninclude-tag = \"keys\"\nparameters = {{ \"path.id\" = \"acme\" }}\n\
         [[operations]]\ninclude-tag = \"jobs\"\nparameters = {{ \"path.id\" = \"{job}\" }}\n"
    );
    fixture.tollgate.write_file("schemathesis.toml", if matches!(store, Store::Embedded) { "" } else { &known });
    let mut command = tools::build_venv_command("schemathesis");
    command.current_dir(fixture.tollgate.path("")).args(["run", &fixture.tollgate.admin_url("/api/openapi.json")]);
    command.args(["--header", &format!("Authorization: Bearer {ADMIN_TOKEN}")]);
    command.args([
        "--checks",
        "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance",
    ]);
    command.args(["--phases", if matches!(store, Store::Embedded) { "coverage" } else { "fuzzing" }]);
    command.args(["--max-examples", "15", "--seed", "1", "--suppress-health-check", "all", "--no-color"]);
    let report = run_to_completion(&mut command).await.expect_success();
    assert!(report.contains(" passed"), "{report}");
    assert!(!fixture.tollgate.read_logs().contains("panicked"));
    assert_eq!(fixture.get_json("/api/status").await["store_up"], Value::Bool(true));
}
