//! The HTTP client that sends requests to tollgate.

use std::io::Read;
use std::time::Duration;

use bytes::Bytes;
use flate2::read::GzDecoder;
use reqwest::header::HeaderMap;
use reqwest::{Client, ClientBuilder, RequestBuilder, redirect};
use serde_json::Value;
use tokio::task::JoinHandle;

/// A client with its own connections. It uses no proxy, and never retries or follows a redirect.
pub fn build_client() -> Client {
    create_client_builder().build().expect("an HTTP client")
}

/// The settings of [`build_client`], for a test to add to.
pub fn create_client_builder() -> ClientBuilder {
    // Only the first call in a process installs the provider; later calls fail harmlessly.
    #[allow(deprecated, reason = "loopback needs no post-quantum key exchange")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    Client::builder()
        .no_proxy()
        .redirect(redirect::Policy::none())
        .retry(reqwest::retry::never())
        // Tests trust only their own CA certificates, and loading the system's is slow.
        .tls_certs_only([])
        .timeout(Duration::from_secs(90))
}

/// Extension methods for `RequestBuilder`.
pub trait RequestBuilderExt {
    /// Sends `secret` as `x-api-key`.
    fn key(self, secret: &str) -> Self;

    /// Sends the request and reads the complete response. Panics on a transport error.
    fn fetch(self) -> impl Future<Output = Response> + Send + 'static;
}

impl RequestBuilderExt for RequestBuilder {
    fn key(self, secret: &str) -> Self {
        self.header("x-api-key", secret)
    }

    async fn fetch(self) -> Response {
        let response = self.send().await.expect("a response");
        Response {
            status: response.status().as_u16(),
            headers: response.headers().clone(),
            body: response.bytes().await.expect("a complete body"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    /// The raw body, which may be compressed.
    pub body: Bytes,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        get_header(&self.headers, name)
    }

    /// Parses an integer header such as `Retry-After`. Panics if it is missing or invalid.
    #[track_caller]
    pub fn numeric_header(&self, name: &str) -> u64 {
        match self.header(name).map(str::parse) {
            Some(Ok(number)) => number,
            _ => panic!("header {name} is missing or not an integer: {self:?}"),
        }
    }

    /// Returns the body, decompressed if `Content-Encoding` is `gzip`.
    pub fn text(&self) -> String {
        if self.header("content-encoding") != Some("gzip") {
            return String::from_utf8_lossy(&self.body).into_owned();
        }
        let mut text = String::new();
        (GzDecoder::new(&self.body[..]).read_to_string(&mut text)).expect("gzipped text");
        text
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_str(&self.text()) {
            Ok(json) => json,
            Err(error) => panic!("{error}: {self:?}"),
        }
    }
}

/// Waits for spawned requests, and returns their statuses in the same order.
pub async fn collect_statuses(requests: impl IntoIterator<Item = JoinHandle<Response>>) -> Vec<u16> {
    futures_util::future::join_all(requests).await.into_iter().map(|response| response.unwrap().status).collect()
}

pub fn get_header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let value = headers.get(name)?;
    Some(str::from_utf8(value.as_bytes()).expect("a header in UTF-8"))
}
