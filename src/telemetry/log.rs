//! Logs, as text or JSON lines on standard error.

use std::io::IsTerminal;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};

use jiff::Timestamp;
use serde::Serialize;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, fmt};

use super::sink;
use crate::ratelimit::SECOND;

static JSON: AtomicBool = AtomicBool::new(false);

/// Installs the logger at the level in `TOLLGATE_LOG`. Events of dependencies are filtered out, because
/// they log headers and queries, which may contain secrets.
pub fn init(json: Option<bool>) {
    let is_terminal = std::io::stderr().is_terminal();
    let json = json.unwrap_or(!is_terminal);
    JSON.store(json, Ordering::Relaxed);
    let level =
        std::env::var("TOLLGATE_LOG").ok().filter(|level| !level.trim().is_empty()).map(|level| level.trim().parse());
    let is_level_invalid = matches!(level, Some(Err(_)));
    let target_filter = Targets::new().with_target("tollgate", level.and_then(Result::ok).unwrap_or(LevelFilter::INFO));
    let layer = fmt::layer().with_target(false).with_writer(|| sink::Writer);
    let layer = if json { layer.json().flatten_event(true).boxed() } else { layer.with_ansi(is_terminal).boxed() };
    sink::start_flush_thread();
    tracing_subscriber::registry().with(layer).with(target_filter).init();
    if is_level_invalid {
        tracing::warn!("TOLLGATE_LOG is ignored: expected off, error, warn, info, debug or trace");
    }
}

pub fn flush() {
    sink::flush();
}

/// One access log line. The query is omitted, because it may contain a secret.
#[derive(Serialize)]
pub struct Access<'a> {
    pub request_id: &'a str,
    pub client: IpAddr,
    pub method: &'a str,
    pub path: &'a str,
    pub status: u16,
    pub outcome: &'static str,
    pub duration_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub route: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<&'a str>,
    /// The limits that rejected the request or, in shadow mode, would have rejected it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<&'a str>,
}

impl Access<'_> {
    /// Writes the line. JSON is serialized directly in `tracing`'s format, which is much cheaper than an event.
    pub fn log(&self) {
        #[derive(Serialize)]
        struct Line<'a> {
            timestamp: Timestamp,
            level: &'static str,
            message: &'static str,
            #[serde(flatten)]
            access: &'a Access<'a>,
        }
        if LevelFilter::current() < LevelFilter::INFO {
            return;
        }
        if !JSON.load(Ordering::Relaxed) {
            let Self { request_id, client, method, path, status, outcome, duration_ms, route, key, limits } = *self;
            let path = path.escape_debug();
            return tracing::info!(outcome, duration_ms, route, key, limits, %client, request_id, "{method} {path} {status}");
        }
        let line = Line { timestamp: Timestamp::now(), level: "INFO", message: "request", access: self };
        sink::append_lines(|buffer| {
            let _ = serde_json::to_writer(&mut *buffer, &line);
            buffer.push(b'\n');
        });
    }
}

/// Limits a log message that every request could trigger to one per 10 seconds.
#[derive(Debug, Default)]
pub struct Throttle(AtomicI64);

impl Throttle {
    pub const fn new() -> Self {
        Self(AtomicI64::new(0))
    }

    pub fn try_acquire(&self) -> bool {
        let now = Timestamp::now().as_microsecond();
        let advance_if_due = |last: i64| ((now - last).abs() >= 10 * SECOND.as_micros()).then_some(now);
        self.0.try_update(Ordering::Relaxed, Ordering::Relaxed, advance_if_due).is_ok()
    }
}
