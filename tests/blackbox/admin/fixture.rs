//! An instance with an admin port, a queue, a cache and a paced upstream, and helpers for its admin API.

use axum::http::StatusCode;
use axum::response::IntoResponse;
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{
    Config, RequestBuilderExt, Response, Store, TestEnvironment, Tollgate, Upstream, get_status, wait_until,
};

/// The secret of `written`, the config's key, whose plan no test exhausts.
pub const CONFIG_KEY_SECRET: &str = "written-secret-0123456789abcdef";
/// Sets the document title if a page renders it as HTML.
pub const MARKUP: &str = "<img src=x onerror=document.title=1><b>bold</b>";

pub struct AdminFixture {
    pub tollgate: Tollgate,
    pub upstream: Upstream,
}

pub fn build_fixture_config(upstream: &Upstream) -> Config {
    let url = upstream.url();
    Config::new(&url)
        .tables(&format!("[upstreams.paced]\nurl = '{url}'\nlimits = ['40/hour']\nmax_wait = '5s'"))
        .plan("limits = ['3/hour']")
        .tables("[plans.pro]\nlimits = ['1000/hour']")
        .key("written", "plan = 'pro'")
        .tables("[[routes]]\npath = '/'\nupstream = 'api'")
        .tables("[[routes]]\npath = '/cached'\nupstream = 'api'\ncache = { ttl = '10m' }")
        .tables("[[routes]]\npath = '/paced'\nupstream = 'paced'")
        .tables("[[routes]]\nname = 'orders'\npath = '/orders'\nmethods = ['POST']\nupstream = 'api'\nqueue = true")
}

impl AdminFixture {
    /// The upstream rejects the first attempt of each order, and responds to `/paced/busy` with 429.
    pub async fn start(store: &Store) -> Self {
        let seen_bodies = parking_lot::Mutex::new(std::collections::HashSet::new());
        let upstream = Upstream::with_handler(move |request| {
            let response = match request.target.as_str() {
                "/orders" if seen_bodies.lock().insert(request.body) => {
                    (StatusCode::UNPROCESSABLE_ENTITY, MARKUP).into_response()
                }
                "/paced/busy" => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "600")]).into_response(),
                _ => "ok".into_response(),
            };
            async { response }
        });
        Self {
            tollgate: TestEnvironment::new(&build_fixture_config(&upstream)).store(store).admin().start().await,
            upstream,
        }
    }

    /// A null `body` is left out.
    pub async fn send_request(&self, method: Method, path: &str, body: Value) -> Response {
        let request = self.tollgate.admin_request(method, path);
        if body.is_null() { request } else { request.json(&body) }.fetch().await
    }

    /// Sends a request that must succeed, and returns its JSON body.
    pub async fn send_ok(&self, method: Method, path: &str, body: Value) -> Value {
        let response = self.send_request(method, path, body).await;
        assert!((200..300).contains(&response.status), "{path}: {response:?}");
        response.json()
    }

    pub async fn get_json(&self, path: &str) -> Value {
        self.send_ok(Method::GET, path, Value::Null).await
    }

    /// Creates a key on the default plan and returns its secret.
    pub async fn issue_key(&self, id: &str) -> String {
        expect_string(&self.send_ok(Method::POST, "/api/keys", json!({ "id": id })).await["secret"])
    }

    pub async fn get_status(&self, secret: &str) -> u16 {
        get_status(&self.tollgate, secret).await
    }

    /// Queues an order, waits for it to fail, and returns its id.
    pub async fn create_failed_job(&self, body: &str) -> String {
        let id = expect_string(
            &self.tollgate.post("/orders").key(CONFIG_KEY_SECRET).body(body.to_owned()).fetch().await.json()["id"],
        );
        self.wait_for_job(&id, "failed").await;
        id
    }

    pub async fn wait_for_job(&self, id: &str, state: &str) {
        wait_until(state, async || self.get_json(&format!("/api/jobs/{id}")).await["state"] == state).await;
    }

    /// Waits until each of `changes`, an action and its subject, is in the log.
    pub async fn assert_logged(&self, changes: &[(&str, &str)]) {
        for (action, subject) in changes {
            self.tollgate.wait_for_log(&format!(r#""action":"{action}","subject":"{subject}""#)).await;
        }
    }
}

#[track_caller]
pub fn expect_string(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string")).to_owned()
}

#[track_caller]
pub fn assert_problem(response: &Response, status: u16, cause: &str) {
    assert_eq!(
        (response.status, response.header("content-type")),
        (status, Some("application/problem+json")),
        "{response:?}"
    );
    assert_eq!(response.json()["status"], status);
    assert!(expect_string(&response.json()["detail"]).contains(cause), "{cause:?} is not in {response:?}");
}
