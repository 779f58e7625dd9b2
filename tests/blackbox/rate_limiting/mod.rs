//! Authentication, routing, rate limits, CORS and config validation.

mod authentication;
mod client_retries;
mod commands;
mod concurrency;
mod config;
mod cors;
mod explain;
mod identity_headers;
mod limits;
mod method_override;
mod prefetch;
mod redis;
mod refunds;
mod responses;
mod route_reload;
mod routes;
mod shadow_mode;
mod wait_queue;
mod wrap_routes;

use axum::http::StatusCode;

use crate::support::{RawConnection, RawMessage, Response, Tollgate, Upstream};

/// Responds with the status in the last path segment, or with 200 if there is none.
fn start_status_upstream() -> Upstream {
    Upstream::with_handler(|request| async move {
        request.target.rsplit('/').next().and_then(|last| last.parse::<StatusCode>().ok()).unwrap_or(StatusCode::OK)
    })
}

/// Sends `request_line`, such as `GET /a`, and `headers` without normalization.
async fn send_raw_request(tollgate: &Tollgate, request_line: &str, headers: &[&str]) -> RawMessage {
    let headers: String = headers.iter().flat_map(|line| [line, "\r\n"]).collect();
    let mut connection = RawConnection::connect(tollgate.address()).await;
    connection.send_and_receive(format!("{request_line} HTTP/1.1\r\nHost: front.example\r\n{headers}\r\n")).await
}

/// One parameter of each member of a header, which must be an RFC 9651 list of strings.
#[track_caller]
fn parse_list_parameter(response: &Response, header: &str, parameter: &str) -> Vec<(String, i64)> {
    let text = response.header(header).unwrap_or_else(|| panic!("no {header}: {response:?}"));
    let list: sfv::List = sfv::Parser::new(text).parse().expect("a structured list");
    let member = |entry: &sfv::ListEntry| {
        let sfv::ListEntry::Item(item) = entry else { return None };
        let value = item.params.iter().find(|(name, _)| name.as_str() == parameter)?.1.as_integer()?;
        Some((item.bare_item.as_string()?.as_str().to_owned(), value.into()))
    };
    list.iter().map(|entry| member(entry).unwrap_or_else(|| panic!("{text}"))).collect()
}

/// Returns the remaining quota of `limit` from the `RateLimit` header.
#[track_caller]
fn get_remaining(response: &Response, limit: &str) -> i64 {
    let found = parse_list_parameter(response, "ratelimit", "r").into_iter().find(|(name, _)| name == limit);
    found.unwrap_or_else(|| panic!("no limit {limit}: {response:?}")).1
}
