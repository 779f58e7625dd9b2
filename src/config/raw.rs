//! The unvalidated structure of `proxy.toml`. The doc comments of the tables become the JSON Schema's descriptions.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use serde::Deserialize;

use super::serde_helpers::{Either, Spanned, SpannedString, remove_null_types};

/// Builds the JSON Schema of `proxy.toml`, for editors.
pub fn build_schema() -> schemars::Schema {
    let settings = SchemaSettings::draft07().with_transform(RecursiveTransform(remove_null_types));
    settings.into_generator().into_root_schema_for::<File>()
}

/// Declares tables that reject unknown fields. A field with `Option` or `#[serde(default)]` is optional.
macro_rules! tables {
    ($($(#[$meta:meta])* struct $name:ident { $($(#[$field_meta:meta])* $field:ident: $kind:ty,)* })*) => {$(
        #[derive(Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields, expecting = "a table")]
        $(#[$meta])*
        pub(super) struct $name { $($(#[$field_meta])* pub $field: $kind,)* }
    )*};
}

pub(super) type LimitEntry = Spanned<Either<String, Limit>>;

tables! {
    /// The configuration of tollgate. `${NAME}` and `${file:PATH}` are expanded in any string.
    #[derive(Default)]
    #[serde(default)]
    #[schemars(title = "proxy.toml")]
    struct File {
        server: Server,
        metrics: Metrics,
        admin: Option<Admin>,
        log: Log,
        auth: Auth,
        cors: Option<Cors>,
        redis: Option<Spanned<Redis>>,
        upstreams: BTreeMap<String, Spanned<Upstream>>,
        plans: BTreeMap<String, Spanned<Plan>>,
        keys: Vec<Spanned<Key>>,
        routes: Vec<Spanned<Route>>,
        bans: Option<Bans>,
        alerts: Vec<Spanned<Alert>>,
        usage: Usage,
        caps: Caps,
    }

    /// The proxy port, to which clients connect.
    #[derive(Default)]
    #[serde(default)]
    struct Server {
        /// The listen address. Default "127.0.0.1:8080".
        listen: Option<SpannedString>,
        /// The number of worker threads. Default: the number of available cores.
        threads: Option<Spanned<u64>>,
        /// IP addresses and CIDR ranges whose X-Forwarded-* headers are trusted.
        trusted_proxies: Vec<SpannedString>,
        /// The directory of the embedded store or, with Redis, of the snapshot and the spool. Default "tollgate-data", beside this file.
        data_dir: Option<SpannedString>,
        /// The maximum size of a request body. Default "100MiB".
        max_body: Option<SpannedString>,
        tls: Option<Tls>,
        /// How long to keep accepting requests after SIGTERM. Default "0s".
        drain_delay: Option<SpannedString>,
        /// Shadow mode (dry run): record the requests that would be rejected, and forward them.
        shadow: bool,
    }

    /// The paths of the PEM certificate chain and private key, which enable HTTPS and HTTP/2.
    struct Tls {
        cert: SpannedString,
        key: SpannedString,
    }

    /// The port that serves /metrics, /live and /ready.
    #[derive(Default)]
    struct Metrics {
        /// The listen address. Default "127.0.0.1:9880".
        listen: Option<SpannedString>,
    }

    /// The admin API and the dashboard.
    struct Admin {
        /// The listen address. Default "127.0.0.1:9881".
        listen: Option<SpannedString>,
        token: SpannedString,
    }

    #[derive(Default)]
    struct Log {
        /// Write one access log line per request. Default true.
        access: Option<bool>,
        /// "text" or "json". Default: text on a terminal, else json.
        #[schemars(extend("examples" = ["text", "json"]))]
        format: Option<SpannedString>,
    }

    #[derive(Default)]
    #[serde(default)]
    struct Auth {
        /// The request header with the secret. Default "x-api-key". If it is absent, "Authorization: Bearer" is used.
        header: Option<SpannedString>,
        /// Forward the secret to the upstream.
        forward: bool,
    }

    /// Respond to CORS preflight requests instead of forwarding them.
    struct Cors {
        /// Origins such as "https://app.example.com", or "*".
        origins: Vec<SpannedString>,
        credentials: Option<bool>,
    }

    /// Use Redis as the store. Set exactly one of url, cluster and sentinel.
    struct Redis {
        /// redis:// or rediss://, with any user and password.
        url: Option<SpannedString>,
        /// The URLs of the seed nodes of a Redis Cluster.
        cluster: Option<Vec<SpannedString>>,
        sentinel: Option<Sentinel>,
        /// A PEM file of the CA certificates to trust for rediss://.
        ca_file: Option<SpannedString>,
        /// The prefix of every Redis key. Default "tollgate".
        prefix: Option<SpannedString>,
        /// The timeout of a Redis request. Default "250ms".
        timeout: Option<SpannedString>,
        /// The behavior while Redis is unavailable: "local" (default), "allow" (fail-open) or "deny" (fail-closed).
        #[schemars(extend("examples" = ["local", "allow", "deny"]))]
        on_failure: Option<SpannedString>,
        /// Accept jobs even if Redis may lose them.
        allow_volatile_jobs: Option<bool>,
    }

    struct Sentinel {
        urls: Vec<SpannedString>,
        /// The master's name.
        name: SpannedString,
        /// The master's user. Default: the one in the first URL.
        username: Option<SpannedString>,
        /// The master's password. Default: the one in the first URL.
        password: Option<SpannedString>,
    }

    struct Upstream {
        /// http://, https:// or unix:PATH. May include a path prefix.
        #[schemars(required)]
        url: Option<SpannedString>,
        /// The built-in limits and conventions of a vendor API: "airtable".
        #[schemars(extend("examples" = ["airtable"]))]
        preset: Option<SpannedString>,
        /// Headers to set on every request, replacing the client's headers of the same name.
        headers: Option<BTreeMap<String, SpannedString>>,
        /// Withhold identity headers and the client's cookies and credentials. Default true with a preset.
        third_party: Option<bool>,
        /// Forward the client's Host header.
        preserve_host: Option<bool>,
        /// A PEM file of the CA certificates to trust instead of the system's.
        ca_file: Option<SpannedString>,
        /// The upstream's rate limits (its budget), shared by all instances.
        limits: Option<Vec<LimitEntry>>,
        concurrency: Option<Spanned<u64>>,
        /// The maximum time that a request waits for the budget and between attempts. Default "60s".
        max_wait: Option<SpannedString>,
        /// The read timeout, for the start of the response and for each chunk. Default "60s".
        timeout: Option<SpannedString>,
        retry: Option<Retry>,
    }

    struct Retry {
        /// The maximum number of attempts, including the first. Default 3.
        attempts: Option<Spanned<u64>>,
        /// A constant delay between attempts. Default: exponential backoff from 200 ms.
        delay: Option<SpannedString>,
    }

    struct Limit {
        /// A count per window, such as "10/minute".
        rate: SpannedString,
        /// Makes the limit a token bucket with this capacity.
        burst: Option<Spanned<u64>>,
        /// "rolling" (sliding window, the default) or "fixed".
        #[schemars(extend("examples" = ["rolling", "fixed"]))]
        window: Option<SpannedString>,
        /// The IANA time zone of a fixed window. Default "UTC".
        time_zone: Option<SpannedString>,
        /// The name in headers and metrics. Default: the window, such as "minute".
        name: Option<SpannedString>,
        /// Shadow mode: count requests, but reject none.
        shadow: Option<bool>,
        /// The scope of a route's limit: "account" (default), "key", "ip", "header:NAME" or "all".
        #[schemars(extend("examples" = ["account", "key", "ip", "header:NAME", "all"]))]
        by: Option<SpannedString>,
    }

    struct Plan {
        limits: Option<Vec<LimitEntry>>,
        /// The maximum number of in-flight requests per account.
        concurrency: Option<Spanned<u64>>,
        /// How long a request over a limit may wait for quota before it is rejected. Default "0s".
        max_wait: Option<SpannedString>,
        /// Response statuses whose cost is refunded, such as "5xx" or "404".
        refund: Option<Vec<SpannedString>>,
        /// The message in the body of a 429 response.
        message: Option<String>,
    }

    /// An API key. Set exactly one of secret and sha256.
    struct Key {
        id: SpannedString,
        secret: Option<SpannedString>,
        /// The secret's SHA-256, in hex.
        sha256: Option<SpannedString>,
        /// The name of the key's plan. Default "default".
        plan: Option<SpannedString>,
        /// Keys of one account share its counters. Default: the id.
        account: Option<SpannedString>,
        /// A date or an RFC 3339 timestamp.
        expires: Option<SpannedString>,
        note: Option<String>,
        /// Each rate replaces the plan's limit with the same window, or is added if the plan has none.
        limits: Option<Vec<SpannedString>>,
    }

    struct Route {
        /// A path prefix, matched by whole segments. `{name}` matches one segment.
        path: SpannedString,
        /// The route's label in metrics and headers. Default: the path.
        name: Option<SpannedString>,
        /// Match only the path itself, not the paths below it.
        exact: Option<bool>,
        /// The HTTP methods to match. Default: all. GET includes HEAD.
        methods: Option<Vec<SpannedString>>,
        /// The name of the upstream. Optional if there is only one.
        upstream: Option<SpannedString>,
        /// Replaces the matched prefix.
        upstream_path: Option<SpannedString>,
        /// "required" (default), "optional" or "none".
        #[schemars(extend("examples" = ["required", "optional", "none"]))]
        auth: Option<SpannedString>,
        /// A query parameter that may contain the secret.
        key_query: Option<SpannedString>,
        /// The amount that each request counts against the plan's limits. Default 1; 0 disables them.
        cost: Option<Spanned<u64>>,
        /// Limits that apply in addition to the plan's.
        limits: Option<Vec<LimitEntry>>,
        /// The plans that may use the route. Default: all.
        plans: Option<Vec<SpannedString>>,
        /// Overrides the plan's max_wait.
        max_wait: Option<SpannedString>,
        /// Overrides server.max_body.
        max_body: Option<SpannedString>,
        cache: Option<Spanned<Either<bool, Cache>>>,
        airtable: Option<Spanned<Airtable>>,
        queue: Option<Spanned<Either<bool, Queue>>>,
    }

    #[derive(Default)]
    struct Cache {
        /// How long a cached response is fresh. Default "60s", and "15m" for an airtable route.
        ttl: Option<SpannedString>,
        /// How long after ttl a stale response may be served. Default "0s", and "1d" for an airtable route.
        stale: Option<SpannedString>,
        /// Share each cache entry among all clients.
        shared: Option<bool>,
    }

    /// Publish a table as a read-only API.
    struct Airtable {
        base: SpannedString,
        table: SpannedString,
        /// The fields to publish. Clients receive no other field.
        fields: Vec<String>,
        view: Option<String>,
        /// An Airtable formula.
        filter: Option<String>,
        /// Field names, with a leading "-" for descending order.
        sort: Option<Vec<Either<String, Sort>>>,
    }

    struct Sort {
        field: String,
        /// "asc" (default) or "desc".
        #[schemars(extend("examples" = ["asc", "desc"]))]
        direction: Option<SpannedString>,
    }

    /// Store write requests durably, respond with 202, and deliver them in order.
    #[derive(Default)]
    struct Queue {
        /// The maximum number of single-record Airtable writes to merge into one request.
        batch: Option<Spanned<u64>>,
        /// Send a flat JSON body as {"fields": …}.
        wrap: Option<bool>,
        /// Deliver jobs only at this interval.
        every: Option<SpannedString>,
        /// The maximum number of jobs that one scheduled run delivers.
        per_run: Option<Spanned<u64>>,
        /// The maximum number of in-flight deliveries. Default 1, which preserves the order.
        concurrency: Option<Spanned<u64>>,
        /// Resend a write that the upstream may have received (at-least-once delivery).
        redeliver: Option<bool>,
        /// The maximum number of unfinished jobs. Default 2,000,000.
        max_jobs: Option<Spanned<u64>>,
        /// How long a job in the state "done" is retained. Default "1d".
        keep: Option<SpannedString>,
    }

    /// Automatically ban clients that are rejected repeatedly.
    struct Bans {
        /// The rate of rejections that triggers a ban, such as "100/10m".
        after: SpannedString,
        /// A duration or "forever". Default "15m".
        duration: Option<SpannedString>,
    }

    /// An alert receiver. Set exactly one of slack, webhook and email.
    struct Alert {
        /// The URL of a Slack incoming webhook.
        slack: Option<SpannedString>,
        webhook: Option<Webhook>,
        email: Option<Email>,
        /// The events to send. Default: all of breach, quota, ban, upstream, store, reload and job.
        on: Option<Vec<SpannedString>>,
        /// The minimum interval between messages for one group of events. Default "15m".
        every: Option<SpannedString>,
    }

    struct Webhook {
        url: SpannedString,
        /// Signs each body with HMAC-SHA256.
        secret: Option<SpannedString>,
    }

    struct Email {
        /// smtp://HOST:PORT or smtps://USER:PASSWORD@HOST.
        smtp: SpannedString,
        from: SpannedString,
        /// One address, or a list of them.
        to: Spanned<Recipients>,
    }

    /// Usage retention.
    #[derive(Default)]
    struct Usage {
        /// How long hourly usage is retained. Default "35d".
        keep_hourly: Option<SpannedString>,
        /// How long daily usage is retained. Default "400d".
        keep_daily: Option<SpannedString>,
    }

    /// The resource limits and timeouts of one instance.
    #[derive(Default)]
    struct Caps {
        /// The maximum size of the request line and headers. Default "32KiB".
        header_size: Option<SpannedString>,
        /// The timeout for receiving the request line and headers. Default "10s".
        header_time: Option<SpannedString>,
        /// The timeout of an idle client connection. Default "75s".
        idle_time: Option<SpannedString>,
        /// The timeout for a client to send or read the next chunk of a body. Default "60s".
        stall_time: Option<SpannedString>,
        /// The timeout for connecting to an upstream. Default "5s".
        connect_time: Option<SpannedString>,
        /// The maximum size of a body that is buffered for a wait, a retry, the cache or a job. Default "10MiB".
        held_body: Option<SpannedString>,
        /// The maximum total size of buffered request bodies. Default "512MiB".
        held_bodies: Option<SpannedString>,
        /// The maximum number of waiting requests per client. Default 10,000.
        waiters_per_caller: Option<Spanned<u64>>,
        /// The maximum total number of waiting requests. Default 50,000.
        waiters: Option<Spanned<u64>>,
        /// The maximum size of the response cache. Default "128MiB".
        cache_size: Option<SpannedString>,
        /// The maximum size of one published Airtable table. Default "256MiB".
        table_size: Option<SpannedString>,
        /// The maximum number of IP addresses and header values with counters in memory. Default 250,000.
        addresses: Option<Spanned<u64>>,
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected an address or a list of addresses")]
pub(super) enum Recipients {
    One(String),
    Several(Vec<String>),
}
