//! The durable queue, from the 202 to the upstream.

mod batching;
mod billing;
mod commands;
mod crashes;
mod delivery;
mod failures;
mod outages;
mod overwrites;
mod probes;
mod storage;
mod submission;

use std::sync::Arc;

use axum::http::StatusCode;
use futures_util::{StreamExt, stream};
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use crate::support::{ASH, RequestBuilderExt, Response, TestEnvironment, Tollgate, Upstream, wait_until};

/// A `queue` setting whose next scheduled run is years away, so that no job is delivered.
const PAUSED_QUEUE: &str = r#"{ every = "3650d" }"#;

fn build_order(tollgate: &Tollgate, number: u64) -> RequestBuilder {
    tollgate.post("/orders").key(ASH).json(&json!({ "n": number }))
}

/// Sends `request`, asserts a 202, and returns the job ID.
async fn submit_job(request: RequestBuilder) -> String {
    get_job_id(&request.fetch().await)
}

#[track_caller]
fn get_job_id(response: &Response) -> String {
    assert_eq!(response.status, 202, "{response:?}");
    response.json()["id"].as_str().expect("a job's id").to_owned()
}

/// Submits the orders sequentially, so that their order is known.
async fn submit_orders(tollgate: &Tollgate, numbers: impl IntoIterator<Item = u64>) -> Vec<String> {
    stream::iter(numbers).then(|number| submit_job(build_order(tollgate, number))).collect().await
}

/// Reads the job through `/_tollgate/jobs` with the key `ash`.
async fn get_job(tollgate: &Tollgate, id: &str) -> Value {
    let response = tollgate.get(&format!("/_tollgate/jobs/{id}")).key(ASH).fetch().await;
    assert_eq!(response.status, 200, "{response:?}");
    response.json()
}

async fn wait_for_job_state(tollgate: &Tollgate, id: &str, state: &str) -> Value {
    wait_until(&format!("the job {id} is {state}"), async || get_job(tollgate, id).await["state"] == state).await;
    get_job(tollgate, id).await
}

/// Reads the job with `jobs show`.
async fn show_job(environment: &TestEnvironment, id: &str) -> Value {
    environment.run_cli(&["jobs", "show", id, "--json"]).await.json()
}

async fn list_job_ids(environment: &TestEnvironment, state: &str) -> Vec<String> {
    let jobs = environment.run_cli(&["jobs", "list", "--state", state, "--json"]).await.json();
    jobs.as_array().expect("a list").iter().map(|job| job["id"].as_str().expect("an id").to_owned()).collect()
}

async fn get_queue_depth(tollgate: &Tollgate, state: &str) -> Option<f64> {
    tollgate.scrape_metrics().await.get("tollgate_queue_depth", &[("state", state)])
}

/// Returns the order numbers that `upstream` received, in arrival order.
fn get_received_orders(upstream: &Upstream) -> Vec<u64> {
    upstream.get_requests().iter().map(|request| request.json()["n"].as_u64().expect("an order")).collect()
}

/// Starts an upstream that responds with the status `choose(request_index, order_number)`.
fn start_status_upstream(choose: impl Fn(usize, u64) -> u16 + Send + Sync + 'static) -> Upstream {
    Upstream::with_handler(move |request| {
        let status = choose(request.index, request.json()["n"].as_u64().unwrap_or_default());
        async move { (StatusCode::from_u16(status).expect("a status"), "as scripted") }
    })
}

fn build_alerts_table(receiver: &Upstream) -> String {
    format!("\n[[alerts]]\nwebhook = {{ url = \"{}\" }}\non = [\"job\"]\n", receiver.url())
}

async fn wait_for_alert(receiver: &Upstream, id: &str, state: &str) {
    let expected = format!("The job {id} of the queue orders has the state `{state}`.");
    let is_expected = |message: &Value| message.as_str().is_some_and(|message| message.contains(&expected));
    wait_until(&expected, async || receiver.get_requests().iter().any(|alert| is_expected(&alert.json()["message"])))
        .await;
}
