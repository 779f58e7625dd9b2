//! Builds the text of a `proxy.toml`.

use std::fmt;

use toml::{Table, Value};

use super::keys::build_secret;
use super::mock_airtable::{Airtable, TOKEN};
use super::store::Store;

/// A config builder. Each method merges TOML text into the config, and `Display` prints the result.
///
/// A later value replaces an earlier one, except that `[[routes]]`, `[[keys]]` and `[[alerts]]` are appended.
#[derive(Clone, Default)]
pub struct Config(Table);

impl Config {
    /// The upstream `api` at `url`, and nothing else.
    pub fn new(url: &str) -> Self {
        Self::default().upstream(&format!("url = '{url}'"))
    }

    /// The route `/`, which needs no key.
    pub fn public(url: &str) -> Self {
        Self::new(url).tables("[[routes]]\npath = '/'\nauth = 'none'")
    }

    /// The keys `ash`, `brock`, `misty` and `gary` on the default plan, which has no limits.
    pub fn with_keys(url: &str) -> Self {
        let config = Self::new(url).plan("limits = []");
        ["ash", "brock", "misty", "gary"].into_iter().fold(config, |config, id| config.key(id, ""))
    }

    /// [`Self::with_keys`] without the access log, for tests that measure time or send many requests.
    pub fn quiet(url: &str) -> Self {
        Self::with_keys(url).tables("[log]\naccess = false")
    }

    /// [`Self::quiet`] with the Airtable preset and the mock's token.
    pub fn airtable(airtable: &Airtable) -> Self {
        Self::quiet(&airtable.url())
            .upstream(&format!("preset = 'airtable'\nheaders = {{ Authorization = 'Bearer {TOKEN}' }}"))
    }

    /// [`Self::with_keys`] with the route `orders` at `/orders`, whose `queue` setting is `queue`.
    pub fn with_queue(url: &str, queue: &str) -> Self {
        Self::with_keys(url).tables(&format!("[[routes]]\nname = 'orders'\npath = '/orders'\nqueue = {queue}"))
    }

    /// `ash` on the default plan with 3 requests an hour, and `misty` on `pro` with no limits.
    /// The server has one thread and no access log, and trusts `X-Forwarded-For` from loopback.
    pub fn with_two_plans(url: &str) -> Self {
        Self::new(url)
            .tables("[server]\nthreads = 1\ntrusted_proxies = ['127.0.0.1']\n[log]\naccess = false")
            .plan("limits = ['3/hour']")
            .tables("[plans.pro]\nlimits = []")
            .key("ash", "")
            .key("misty", "plan = 'pro'")
    }

    /// Merges whole tables, such as `[server]` or `[[routes]]`.
    pub fn tables(mut self, text: &str) -> Self {
        merge_tables(&mut self.0, parse_table(text));
        self
    }

    /// Merges `settings` into `[upstreams.api]`. Other tables may follow them.
    pub fn upstream(self, settings: &str) -> Self {
        self.tables(&format!("[upstreams.api]\n{settings}"))
    }

    /// Merges `settings` into `[plans.default]`. Other tables may follow them.
    pub fn plan(self, settings: &str) -> Self {
        self.tables(&format!("[plans.default]\n{settings}"))
    }

    /// Merges `settings` into the first route.
    pub fn route(mut self, settings: &str) -> Self {
        merge_tables(self.0["routes"][0].as_table_mut().expect("a route"), parse_table(settings));
        self
    }

    /// Merges `settings` into the key `id`. A new key is added with the secret `build_secret(id)`.
    pub fn key(mut self, id: &str, settings: &str) -> Self {
        let keys = self.0.get_mut("keys").and_then(Value::as_array_mut);
        let Some(key) = keys.into_iter().flatten().find(|key| key["id"].as_str() == Some(id)) else {
            return self.tables(&format!("[[keys]]\nid = '{id}'\nsecret = '{}'", build_secret(id))).key(id, settings);
        };
        merge_tables(key.as_table_mut().expect("a key"), parse_table(settings));
        self
    }

    /// Merges `settings` into `[redis]`.
    pub fn redis(self, settings: &str) -> Self {
        // With the default `timeout`, tollgate would treat a slow test machine as a Redis outage.
        let config = if self.0.contains_key("redis") { self } else { self.tables("[redis]\ntimeout = '5s'") };
        config.tables(&format!("[redis]\n{settings}"))
    }

    pub fn redis_url(self, url: &str) -> Self {
        self.redis(&format!("url = '{url}'"))
    }

    /// Adds the `[redis]` table if `store` needs one.
    pub fn store(self, store: &Store) -> Self {
        match store {
            Store::Embedded => self,
            Store::Redis(redis) => self.redis_url(&redis.url()),
        }
    }

    /// Renames the upstream `api` to `name`.
    pub fn rename_upstream(mut self, name: &str) -> Self {
        let upstreams = self.0["upstreams"].as_table_mut().expect("an upstream");
        let upstream = upstreams.remove("api").expect("the upstream `api`");
        upstreams.insert(name.to_owned(), upstream);
        self
    }
}

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

fn parse_table(text: &str) -> Table {
    text.parse().unwrap_or_else(|error| panic!("invalid TOML: {error}\n{text}"))
}

fn merge_tables(target: &mut Table, source: Table) {
    for (name, value) in source {
        match (target.get_mut(&name), value) {
            (Some(Value::Table(old)), Value::Table(new)) => merge_tables(old, new),
            (Some(Value::Array(old)), Value::Array(new)) if matches!(&*name, "routes" | "keys" | "alerts") => {
                old.extend(new);
            }
            (_, value) => drop(target.insert(name, value)),
        }
    }
}
