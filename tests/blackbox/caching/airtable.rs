//! Cached routes in front of Airtable's own API.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;

use super::*;
use crate::support::mock_airtable::{BASE, TOKEN};
use crate::support::{
    ASH, Airtable, Config, RequestBuilderExt, Tollgate, build_pokemon_path, start_unlimited_airtable, wait_until,
};

#[tokio::test]
async fn write_invalidates_its_whole_base_and_no_other() {
    let airtable = start_unlimited_airtable();
    airtable.add_table(BASE, "Moves", &["name"]);
    airtable.add_table("appOther", "Moves", &["name"]);
    let routes = format!(
        "[[routes]]\npath = '/v0'\nupstream = 'api'\ncache = {SHARED}
        [[routes]]\npath = '/write'\nupstream = 'writer'\nupstream_path = '/v0'
        [upstreams.writer]\nurl = '{}'\npreset = 'airtable'\nheaders = {{ Authorization = 'Bearer {TOKEN}' }}",
        airtable.url()
    );
    let tollgate = Tollgate::start(&Config::airtable(&airtable).tables(&routes)).await;
    send_get(&tollgate, &build_pokemon_path("")).await;
    send_get(&tollgate, "/v0/appOther/Moves").await;
    for prefix in ["/v0", "/write"] {
        let write = tollgate.post(&format!("{prefix}/{BASE}/Moves")).json(&json!({ "fields": { "name": "tackle" } }));
        assert_eq!(write.key(ASH).fetch().await.status, 200);
        assert!(has_cache_status(&send_get(&tollgate, &build_pokemon_path("")).await, "miss"), "{prefix}");
        assert!(has_cache_status(&send_get(&tollgate, "/v0/appOther/Moves").await, "hit"));
    }
}

#[tokio::test]
async fn list_records_is_cached_by_its_body_and_invalidates_nothing() {
    let airtable = start_unlimited_airtable();
    airtable.set_always_gzip(true);
    let tollgate = start_tollgate(&airtable, SHARED).await;
    for (count, status) in [(1, "miss"), (2, "miss"), (1, "hit"), (2, "hit")] {
        let list = tollgate.post(&build_pokemon_path("/listRecords")).json(&json!({ "maxRecords": count }));
        let response = list.key(ASH).fetch().await;
        assert!(has_cache_status(&response, status) && response.header("content-encoding").is_none(), "{response:?}");
        assert_eq!(response.json()["records"].as_array().unwrap().len(), count);
    }
}

#[tokio::test]
async fn page_never_contains_expired_offset() {
    let airtable = start_unlimited_airtable();
    let tollgate = start_tollgate(&airtable, SHARED).await;
    for _ in 0..2 {
        let first = send_get(&tollgate, &build_pokemon_path("?pageSize=10")).await.json();
        let next = format!("?pageSize=10&offset={}", first["offset"].as_str().unwrap());
        assert!(has_cache_status(&send_get(&tollgate, &build_pokemon_path(&next)).await, "miss"));
        airtable.expire_offsets();
    }
    assert_eq!(airtable.count_responses(200), 4);
}

#[tokio::test]
async fn simultaneous_reads_of_page_with_offset_share_one_request() {
    let airtable = start_unlimited_airtable();
    airtable.set_latency(Duration::from_secs(2));
    let tollgate = start_tollgate(&airtable, SHARED).await;
    let responses = join_all((0..20).map(|_| tollgate.get(&build_pokemon_path("?pageSize=10")).key(ASH).fetch())).await;
    assert!(responses.iter().all(|response| response.json()["offset"].is_string()));
    assert_eq!(responses.iter().filter(|response| has_cache_status(response, "collapsed")).count(), 19);
    assert_eq!(airtable.get_requests().len(), 1);
}

#[tokio::test]
async fn stale_responses_are_served_while_airtable_is_throttling_or_unavailable() {
    for failure_status in [429, 503, 0] {
        let airtable = start_unlimited_airtable();
        let routes = format!(
            "[[routes]]\npath = '/v0'\ncache = {{ ttl = '100ms', stale = '1h' }}
            [[routes]]\npath = '/table'\ncache = {{ ttl = '100ms' }}
            airtable = {{ base = '{BASE}', table = 'Pokemon', fields = ['name'] }}"
        );
        let config = Config::airtable(&airtable).upstream("retry = { attempts = 1 }").tables(&routes);
        let tollgate = Tollgate::start(&config).await;
        let paths = [build_pokemon_path(""), "/table".to_owned()];
        let before = join_all(paths.iter().map(|path| send_get(&tollgate, path))).await;
        airtable.set_unavailable(failure_status == 503);
        airtable.lock_out(BASE);
        let _airtable = (failure_status > 0).then_some(airtable);
        wait_until("a refresh fails", async || {
            let has_failed =
                tollgate.read_logs().contains("could not be read") || tollgate.read_logs().contains("paused");
            let now = join_all(paths.iter().map(|path| send_get(&tollgate, path))).await;
            assert!(now.iter().zip(&before).all(|(now, before)| now.status == 200 && now.body == before.body));
            has_failed && now.iter().all(|response| has_cache_status(response, "detail=stale"))
        })
        .await;
    }
}

async fn start_tollgate(airtable: &Airtable, cache: &str) -> Tollgate {
    Tollgate::start(&Config::airtable(airtable).tables(&format!("[[routes]]\npath = '/v0'\ncache = {cache}"))).await
}
