//! Runs CLI commands that are given as one string, which is split at spaces.

use std::time::Duration;

use serde_json::Value;

use super::environment::TestEnvironment;
use super::process::Output;
use super::wait::wait_until;

/// Returns the standard output of a command that must succeed.
pub async fn run_cli_ok(environment: &TestEnvironment, command: &str) -> String {
    run_command_line(environment, command).await.expect_success()
}

/// Returns the standard error of a command that must fail.
pub async fn run_cli_err(environment: &TestEnvironment, command: &str) -> String {
    run_command_line(environment, command).await.expect_failure()
}

/// Runs `command --json` and parses its output.
pub async fn run_cli_json(environment: &TestEnvironment, command: &str) -> Value {
    run_command_line(environment, &format!("{command} --json")).await.json()
}

/// Like [`run_cli_json`], for a command that prints an array.
pub async fn run_cli_list(environment: &TestEnvironment, command: &str) -> Vec<Value> {
    run_cli_json(environment, command).await.as_array().expect("a JSON array").clone()
}

/// Returns the secret that `keys create` or `keys rotate` prints.
pub async fn run_cli_for_secret(environment: &TestEnvironment, command: &str) -> String {
    run_cli_json(environment, command).await["secret"].as_str().expect("a secret").to_owned()
}

pub fn sum_field(rows: &[Value], field: &str) -> u64 {
    rows.iter().map(|row| row[field].as_u64().expect("a count")).sum()
}

/// Waits until the sum of `field` over the rows of `command` is `expected`. Panics if it exceeds `expected`.
pub async fn wait_for_sum(environment: &TestEnvironment, command: &str, field: &str, expected: u64) {
    wait_until(&format!("`{command}` has {expected} {field}"), async || {
        let actual = sum_field(&run_cli_list(environment, command).await, field);
        assert!(actual <= expected, "the sum of `{field}` is {actual}; expected {expected}");
        if actual < expected {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        actual == expected
    })
    .await;
}

async fn run_command_line(environment: &TestEnvironment, command: &str) -> Output {
    environment.run_cli(&command.split(' ').collect::<Vec<_>>()).await
}
