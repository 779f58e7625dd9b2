//! A strict mock of Airtable's Web API: its rate limits, pagination, batches and error bodies.

mod api;
pub mod background;
mod error;
mod formula;
mod http;
mod limits;
mod list;
mod pokemon;
mod table;
mod write;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::http::{HeaderMap, Method};
use parking_lot::Mutex;
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::Value;

use self::api::Workspace;
use self::background::BackgroundServer;
use self::http::Network;
use self::limits::Limits;

/// The token that is valid from the start.
pub const TOKEN: &str = "patStandInToken00.0123456789abcdef";
/// The base that holds the `Pokemon` table, with the fields `name`, `url`, `number` and `type`.
pub const BASE: &str = "appPokedex0000000";

/// A running mock. It stops when dropped.
pub struct Airtable {
    shared: Arc<Shared>,
    server: BackgroundServer,
}

/// One API request and the status of its response.
#[derive(Clone, Debug)]
pub struct LoggedRequest {
    /// When it counted against the limits, which is after any jitter.
    pub received_at: Instant,
    pub method: Method,
    /// Still percent-encoded, like `query`.
    pub path: String,
    pub query: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub status: u16,
}

/// Separate locks, so that sorting a large table never delays the time stamp of an arrival.
#[derive(Default)]
struct Shared {
    network: Mutex<Network>,
    limits: Mutex<Limits>,
    workspace: Mutex<Workspace>,
    requests: Mutex<Vec<LoggedRequest>>,
}

impl Airtable {
    /// Starts on a free loopback port.
    pub fn start() -> Self {
        Self::listen("127.0.0.1:0").expect("a free loopback port")
    }

    pub fn listen(address: &str) -> io::Result<Self> {
        let shared = Arc::<Shared>::default();
        let server = BackgroundServer::serve(TcpListener::bind(address)?, http::build_router(shared.clone()))?;
        let airtable = Self { shared, server };
        airtable.add_token(TOKEN, "usrStandIn0000000");
        airtable.add_table(BASE, "Pokemon", &pokemon::FIELDS);
        airtable.insert(BASE, "Pokemon", pokemon::build_rows());
        Ok(airtable)
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address())
    }

    /// Tokens of one user share that user's 50 requests a second.
    pub fn add_token(&self, token: &str, user: &str) {
        let mut limits = self.shared.limits.lock();
        limits.users.insert(token.to_owned(), user.to_owned());
    }

    /// Adds an empty table, replacing any table of that name. A field that is not in `fields` causes a 422.
    pub fn add_table(&self, base: &str, table: &str, fields: &[&str]) {
        self.shared.workspace.lock().add_table(base, table, fields);
    }

    /// Adds a view of the records that `formula` matches.
    pub fn add_view(&self, base: &str, table: &str, view: &str, formula: &str) {
        let mut workspace = self.shared.workspace.lock();
        let table = workspace.table(base, table).expect("a known table");
        table.views.insert(view.to_owned(), formula.to_owned());
    }

    /// Stores one record per object of cells, without a request, and returns their ids.
    ///
    /// A cell like `[{"url": …}]` becomes a list of attachments.
    pub fn insert(&self, base: &str, table: &str, rows: impl IntoIterator<Item = Value>) -> Vec<String> {
        let mut workspace = self.shared.workspace.lock();
        let table = workspace.table(base, table).expect("a known table");
        rows.into_iter()
            .map(|row| {
                let cells = table.check_cells(&row).expect("known fields");
                table.insert(cells).id.clone()
            })
            .collect()
    }

    /// Every record as `{"id", "createdTime", "fields"}`, oldest first, without a request.
    pub fn get_records(&self, base: &str, table: &str) -> Vec<Value> {
        let mut workspace = self.shared.workspace.lock();
        let table = workspace.table(base, table).expect("a known table");
        table.records().map(|record| record.to_json(&[])).collect()
    }

    /// How long a base or user is rejected after going over its rate. The default is 30 seconds.
    pub fn set_lockout(&self, lockout: Duration) {
        self.shared.limits.lock().lockout = lockout;
    }

    /// Starts a lockout now, as if another client had gone over the base's rate.
    pub fn lock_out(&self, base: &str) {
        self.shared.limits.lock().lock_out(base, Instant::now());
    }

    /// Disables the per-second limits, for tests that do not test pacing.
    pub fn disable_rate_limits(&self) {
        self.shared.limits.lock().are_rate_limits_disabled = true;
    }

    /// Serves `requests` more requests, then only the billing 429. `None` removes the quota.
    pub fn set_monthly_quota(&self, requests: Option<u64>) {
        self.shared.limits.lock().monthly_quota_remaining = requests;
    }

    /// While unavailable, every request gets a 503 and changes nothing.
    pub fn set_unavailable(&self, is_unavailable: bool) {
        self.shared.limits.lock().is_unavailable = is_unavailable;
    }

    /// Delays each arrival by up to `max_delay`, before it counts against the limits.
    pub fn set_jitter(&self, max_delay: Duration, seed: u64) {
        self.shared.network.lock().jitter = Some((max_delay, StdRng::seed_from_u64(seed)));
    }

    /// Delays each response, after the request has taken effect and is in the log.
    pub fn set_latency(&self, latency: Duration) {
        self.shared.network.lock().latency = latency;
    }

    /// Compresses responses regardless of `Accept-Encoding`.
    pub fn set_always_gzip(&self, always: bool) {
        self.shared.network.lock().always_gzip = always;
    }

    /// Expires every pagination offset issued so far.
    pub fn expire_offsets(&self) {
        self.shared.workspace.lock().paginations.expire_all();
    }

    /// Expires every pagination offset once, after serving `pages` more pages.
    pub fn expire_offsets_after(&self, pages: usize) {
        self.shared.workspace.lock().paginations.pages_until_expiry = Some(pages);
    }

    /// The requests so far, in order of arrival.
    pub fn get_requests(&self) -> Vec<LoggedRequest> {
        let mut requests = self.shared.requests.lock().clone();
        requests.sort_by_key(|request| request.received_at);
        requests
    }

    /// Returns the number of responses with `status`.
    pub fn count_responses(&self, status: u16) -> usize {
        let requests = self.shared.requests.lock();
        requests.iter().filter(|request| request.status == status).count()
    }
}
