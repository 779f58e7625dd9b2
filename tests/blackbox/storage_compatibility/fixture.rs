//! Loads a fixture into a store or into `data_dir`. `tests/fixtures/README.md` describes the contents.

use std::fs;
use std::path::Path;

use jiff::Timestamp;
use rusqlite::Connection;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::support::{Redis, Store, TestEnvironment, Upstream};

const DATABASE: &str = "tollgate-data/tollgate.db";

pub async fn load_fixture(format: u32, store: &Store, upstream: &Upstream) -> TestEnvironment {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    let directory = fixtures.join(format!("format-{format}"));
    let config = fs::read_to_string(fixtures.join("proxy.toml")).unwrap();
    let environment = TestEnvironment::new(&config).env("UPSTREAM", &upstream.url()).store(store);
    let hour = compute_usage_hour();
    let periods = [("hour", hour), ("day", hour / 24)];
    match store {
        Store::Embedded => {
            fs::create_dir(environment.path("tollgate-data")).unwrap();
            fs::write(environment.path(DATABASE), fs::read(directory.join("tollgate.db")).unwrap()).unwrap();
            let database = Connection::open(environment.path(DATABASE)).unwrap();
            for period in periods {
                database.execute("UPDATE usage SET period = ?2 WHERE grain = ?1", period).unwrap();
            }
        }
        Store::Redis(redis) => {
            let mut connection = redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
            for line in fs::read_to_string(directory.join("redis.jsonl")).unwrap().lines() {
                let words: Vec<String> = serde_json::from_str(line).unwrap();
                let bytes: Vec<Vec<u8>> =
                    words[1..].iter().map(|word| word.chars().map(|c| c as u8).collect()).collect();
                redis::cmd(&words[0]).arg(bytes).exec(&mut connection).unwrap();
            }
            for (granularity, period) in periods {
                let start = format!("tollgate:{{records}}:usage:{granularity}:");
                let [stored]: [String; 1] = redis.command(&["KEYS", &format!("{start}*")]).await;
                redis.command::<()>(&["RENAME", &stored, &format!("{start}{period}")]).await;
            }
        }
    }
    environment
}

/// Copies `state-directory-{format}` into the `data_dir` of a new environment that uses `redis`.
pub fn load_state_directory(format: u32, redis: &Redis, upstream: &Upstream) -> TestEnvironment {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    let config = fs::read_to_string(fixtures.join("proxy.toml")).unwrap();
    let environment =
        TestEnvironment::new(&config).env("UPSTREAM", &upstream.url()).env("TOLLGATE_REDIS_URL", &redis.url());
    let state_directory = environment.path(&format!("tollgate-data/{}/0", build_root_name(redis)));
    fs::create_dir_all(&state_directory).unwrap();
    for entry in fixtures.join(format!("state-directory-{format}")).read_dir().unwrap() {
        let entry = entry.unwrap();
        fs::write(state_directory.join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    let spool_path = state_directory.join("usage.json");
    let mut batches: Vec<Value> = serde_json::from_slice(&fs::read(&spool_path).unwrap()).unwrap();
    for batch in &mut batches {
        batch["hour"] = compute_usage_hour().into();
    }
    fs::write(spool_path, serde_json::to_vec(&batches).unwrap()).unwrap();
    environment
}

pub async fn set_format_version(format: u32, store: &Store, environment: &TestEnvironment) {
    match store {
        Store::Embedded => {
            Connection::open(environment.path(DATABASE)).unwrap().pragma_update(None, "user_version", format).unwrap();
        }
        Store::Redis(redis) => redis.command(&["HSET", "tollgate:{records}:meta", "format", &format.to_string()]).await,
    }
}

/// Returns the Unix hour of 24 hours ago, since usage is read only for the recent past.
fn compute_usage_hour() -> i64 {
    Timestamp::now().as_second() / 3600 - 24
}

/// Returns the name of the directory in `data_dir` for `redis`. The name is part of the storage format: a release that
/// derives another one does not find the files of earlier releases.
fn build_root_name(redis: &Redis) -> String {
    let description = format!("Redis at {}, database 0, prefix tollgate", redis.address());
    let digest =
        Sha256::new().chain_update((description.len() as u32).to_be_bytes()).chain_update(description).finalize();
    format!("redis-{:016x}", u64::from_be_bytes(digest[..8].try_into().unwrap()))
}
