//! API keys: their secrets, and the status with which an instance responds to them.

use super::cli::run_cli_for_secret;
use super::client::RequestBuilderExt;
use super::environment::TestEnvironment;
use super::tollgate::Tollgate;
use super::wait::wait_until;

/// `build_secret("ash")` and `build_secret("misty")`.
pub const ASH: &str = "ash-secret-0123456789abcdef";
pub const MISTY: &str = "misty-secret-0123456789abcdef";

/// Returns the secret that `Config` gives to the key `id`.
pub fn build_secret(id: &str) -> String {
    format!("{id}-secret-0123456789abcdef")
}

/// Creates a key in the store and returns its secret.
pub async fn create_key(environment: &TestEnvironment, id: &str) -> String {
    run_cli_for_secret(environment, &format!("keys create {id}")).await
}

/// Returns the status of `GET /` with `secret`.
pub async fn get_status(tollgate: &Tollgate, secret: &str) -> u16 {
    tollgate.get("/").key(secret).fetch().await.status
}

/// Returns the status of `GET /_tollgate/usage`, which authenticates `secret` and charges no limit.
pub async fn get_auth_status(tollgate: &Tollgate, secret: &str) -> u16 {
    tollgate.get("/_tollgate/usage").key(secret).fetch().await.status
}

/// Waits until [`get_auth_status`] is `expected` on every instance.
pub async fn wait_for_auth_status(instances: &[Tollgate], secret: &str, expected: u16) {
    for tollgate in instances {
        wait_until(&format!("the key gets {expected}"), async || get_auth_status(tollgate, secret).await == expected)
            .await;
    }
}
