//! A tiny API with no keys or limits of its own, for the demo to put tollgate in front of.
//!
//! Usage: `cargo run --example upstream -- 127.0.0.1:3000`

use anyhow::Context;
use axum::http::{HeaderMap, Uri};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::net::TcpListener;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let address = std::env::args().nth(1).context("usage: upstream ADDRESS, such as 127.0.0.1:3000")?;
    let listener = TcpListener::bind(&address).await.with_context(|| format!("cannot listen on {address}"))?;
    println!("Example API on http://{}", listener.local_addr()?);
    axum::serve(listener, Router::new().fallback(handle_request)).await?;
    Ok(())
}

/// tollgate has already authenticated the key, so the API only reads its ID from a header.
async fn handle_request(uri: Uri, headers: HeaderMap) -> Json<Value> {
    let client = headers.get("x-tollgate-key-id").and_then(|id| id.to_str().ok()).unwrap_or("stranger");
    Json(json!({ "hello": client, "path": uri.path() }))
}
