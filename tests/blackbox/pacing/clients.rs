//! Airtable's own client libraries, given only tollgate's URL and a tollgate key.

use std::process::Command;

use serde_json::json;

use crate::support::mock_airtable::BASE;
use crate::support::{ASH, Config, Tollgate, run_to_completion, start_unlimited_airtable, tools};

const TABLE: &str = "Tasks / 2030 🚀";

#[tokio::test]
async fn pyairtable_lists_pages_creates_updates_and_deletes() {
    assert_client_library_works(tools::build_python_command("airtable_client.py")).await;
}

#[tokio::test]
async fn airtable_js_lists_pages_creates_updates_and_deletes() {
    assert_client_library_works(tools::build_node_command("airtable_client.js")).await;
}

/// Through a cached route, so that each listing also shows that the write before it invalidated the cache.
async fn assert_client_library_works(mut script: Command) {
    let airtable = start_unlimited_airtable();
    airtable.add_table(BASE, TABLE, &["name", "note"]);
    airtable.insert(BASE, TABLE, (0..150).map(|row| json!({ "name": format!("row {row}") })));
    let route = format!("[[routes]]\npath = '/v0/{BASE}'\ncache = {{ ttl = '1h', shared = true }}");
    let tollgate = Tollgate::start(&Config::airtable(&airtable).tables(&route)).await;
    let recorded = run_to_completion(script.args([&tollgate.url(""), ASH, BASE, TABLE])).await.json();
    let expected = json!({
        "pages": [100, 50],
        "before": [],
        "created": [{ "name": "new ✓" }],
        "updated": [{ "name": "new ✓", "note": "changed" }],
        "long_formula": 1,
        "deleted": [],
        "wrong_key": 401,
    });
    assert_eq!(recorded, expected);
    assert!(airtable.get_requests().iter().any(|request| request.path.ends_with("/listRecords")));
    assert_eq!(airtable.get_records(BASE, TABLE).len(), 150);
}
