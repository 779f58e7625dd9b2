//! Serves the Airtable mock with its Pokemon table, so that the demo needs no account.
//!
//! Usage: `cargo run --example airtable -- 127.0.0.1:3001`

#[expect(dead_code, reason = "only the tests use fault injection and the request log")]
mod mock_airtable;

use anyhow::Context;
use mock_airtable::{Airtable, BASE, TOKEN};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let address = std::env::args().nth(1).context("usage: airtable ADDRESS, such as 127.0.0.1:3001")?;
    let airtable = Airtable::listen(&address).with_context(|| format!("cannot listen on {address}"))?;
    println!("Mock Airtable on {}", airtable.url());
    println!("  curl -H 'Authorization: Bearer {TOKEN}' {}/v0/{BASE}/Pokemon", airtable.url());
    tokio::signal::ctrl_c().await?;
    Ok(())
}
