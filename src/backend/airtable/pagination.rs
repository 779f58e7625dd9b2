//! Fetches every page of a table. The result is the complete table or an error, never a partial table.

use http::{Method, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::value::RawValue;
use url::form_urlencoded::Serializer;

use super::snapshot::{TableSnapshot, TableSnapshotBuilder};
use crate::config::{Caps, Route, TableSource, Topic};
use crate::error::{ProxyError, Rejection, UpstreamError};
use crate::http::HeaderBlock;
use crate::limiter::WaiterLimits;
use crate::ratelimit::{Clock, SECOND, SubjectId};
use crate::telemetry::{Event, events, metrics};
use crate::upstream::profile::airtable;
use crate::upstream::{AttemptError, BufferedBody, Response, UpstreamClient, UpstreamRequest, parse_retry_after};

const MAX_RESTARTS: u32 = 3;
pub(super) const TABLE_READ_ERROR: ProxyError =
    ProxyError::Upstream(UpstreamError::InvalidResponse("The table could not be read from Airtable."));

#[derive(Deserialize)]
struct Page<'a> {
    #[serde(borrow)]
    records: Vec<Record<'a>>,
    offset: Option<String>,
}

#[derive(Deserialize)]
struct Record<'a> {
    #[serde(borrow, default)]
    fields: std::collections::HashMap<String, &'a RawValue>,
}

#[derive(Deserialize)]
struct Schema {
    tables: Vec<SchemaTable>,
}

#[derive(Deserialize)]
struct SchemaTable {
    id: String,
    name: String,
}

/// Returns the table and the number of requests that were sent.
pub(super) async fn fetch_table(
    client: &UpstreamClient,
    clock: &Clock,
    route: &Route,
    source: &TableSource,
    caps: &Caps,
) -> (Result<TableSnapshot, ProxyError>, u64) {
    let mut fetcher = PageFetcher { client, route, caps, request_count: 0 };
    let result = fetch_pages(&mut fetcher, source, clock).await.map_err(|(error, reason)| {
        let message = format!("The table {} of the route {} could not be read: {reason}", source.table, route.name);
        tracing::error!(
            route = &*route.name,
            base = source.base,
            table = source.table,
            "{}",
            message.replace('\n', " ")
        );
        events::emit(Event::new(Topic::Upstream, format!("table {}", route.id), message));
        error
    });
    (result, fetcher.request_count)
}

struct PageFetcher<'a> {
    client: &'a UpstreamClient,
    route: &'a Route,
    caps: &'a Caps,
    /// Includes failed attempts, since they also count against the budget.
    request_count: u64,
}

impl PageFetcher<'_> {
    /// Returns the response for `path`, which is relative to `/v0`, and true if its body is completely buffered.
    async fn send_get_request(&mut self, path: &str) -> Result<(Response, bool), ProxyError> {
        let (upstream, mut body) = (&self.route.upstream, BufferedBody::default());
        let target = [if upstream.prefix.ends_with("/v0") { "" } else { "/v0" }, path].concat();
        let request =
            UpstreamRequest::new(upstream, Method::GET, target, HeaderBlock::default().with("Accept-Encoding", "gzip"));
        let waiter_limits = WaiterLimits { subject: SubjectId::from_name(&self.route.id), caps: self.caps };
        let count_request = |result: &Result<Response, AttemptError>| {
            self.request_count += u64::from(result.as_ref().map_or_else(|failure| failure.maybe_sent, |_| true));
        };
        let result = self.client.send_observed(&request, &mut body, waiter_limits, count_request).await;
        let mut response = result.map_err(|failure| failure.error)?;
        let is_buffered = response.buffer_decoded_body(self.caps.table_size, &mut body).await?;
        Ok((response, is_buffered))
    }

    /// Reads the base's schema, since Airtable returns the same 403 for a wrong base, a wrong table and a missing scope.
    async fn explain_denial(&mut self, TableSource { base, table, .. }: &TableSource) -> String {
        let schema = self.send_get_request(&format!("/meta/bases/{base}/tables")).await.ok();
        let schema =
            schema.and_then(|(response, _)| serde_json::from_slice::<Schema>(response.body.get_buffered()).ok());
        match schema.map(|schema| {
            schema.tables.iter().any(|schema_table| schema_table.name == *table || schema_table.id == *table)
        }) {
            Some(true) => "the token may not read records; it needs the scope data.records:read".into(),
            Some(false) => format!("the base has no table {table}"),
            None => format!(
                "the base {base} does not exist, or the token has no access to it; \
                 if the token lacks the scope schema.bases:read, the table's name may be wrong instead"
            ),
        }
    }
}

async fn fetch_pages(
    fetcher: &mut PageFetcher<'_>,
    source: &TableSource,
    clock: &Clock,
) -> Result<TableSnapshot, (ProxyError, String)> {
    let caps = fetcher.caps;
    let (mut builder, mut offset, mut restart_count, mut page_count) =
        (TableSnapshotBuilder::new(&source.fields, clock.now()), None, 0, 0);
    loop {
        let (response, is_buffered) = fetcher
            .send_get_request(&build_page_target(source, offset.as_deref()))
            .await
            .map_err(explain_request_error)?;
        let body = response.body.get_buffered();
        if !response.status.is_success() {
            let (code, message) = airtable::parse_error(body);
            if code == airtable::OFFSET_EXPIRED && restart_count < MAX_RESTARTS {
                (builder, offset, restart_count, page_count) =
                    (TableSnapshotBuilder::new(&source.fields, clock.now()), None, restart_count + 1, 0);
                continue;
            }
            let error = match response.status {
                StatusCode::TOO_MANY_REQUESTS => ProxyError::Rejected(Rejection::BudgetExhausted {
                    wait: parse_retry_after(&response.headers, clock.now()).unwrap_or(SECOND),
                }),
                _ => TABLE_READ_ERROR,
            };
            let cause = match response.status {
                StatusCode::FORBIDDEN => fetcher.explain_denial(source).await,
                status => explain_error_response(status, &code, source),
            };
            return Err((error, format!("{cause} ({} {code} {message})", response.status.as_u16())));
        }
        if !is_buffered || builder.get_size() > caps.table_size {
            metrics::record_cap_hit("table_size");
            return Err((TABLE_READ_ERROR, format!("its size exceeds [caps] table_size ({} bytes)", caps.table_size)));
        }
        let page: Page<'_> = serde_json::from_slice(body)
            .map_err(|error| (TABLE_READ_ERROR, format!("the response is not a page of records ({error})")))?;
        page.records.iter().for_each(|record| builder.add_row(|field| record.fields.get(field).map(|cell| cell.get())));
        if page.offset.is_some() && page.offset == offset {
            return Err((TABLE_READ_ERROR, "Airtable returned the same pagination offset twice".into()));
        }
        (offset, page_count) = (page.offset, page_count + 1);
        if offset.is_none() {
            return Ok(builder.finish(page_count));
        }
    }
}

fn build_page_target(source: &TableSource, offset: Option<&str>) -> String {
    let mut query = Serializer::new(String::new());
    query.append_pair("pageSize", "100").extend_pairs(source.fields.iter().map(|field| ("fields[]", field)));
    query.extend_pairs(source.view.iter().map(|view| ("view", view)));
    query.extend_pairs(source.filter.iter().map(|formula| ("filterByFormula", formula)));
    for (index, (field, descending)) in source.sort.iter().enumerate() {
        query.append_pair(&format!("sort[{index}][field]"), field);
        query.append_pair(&format!("sort[{index}][direction]"), if *descending { "desc" } else { "asc" });
    }
    query.extend_pairs(offset.map(|offset| ("offset", offset)));
    format!("/{}/{}?{}", source.base, utf8_percent_encode(&source.table, NON_ALPHANUMERIC), query.finish())
}

fn explain_request_error(error: ProxyError) -> (ProxyError, String) {
    let reason = match error {
        ProxyError::Upstream(UpstreamError::Unreachable) => "Airtable cannot be reached",
        ProxyError::Upstream(UpstreamError::Timeout) => "Airtable did not respond within the upstream's `timeout`",
        ProxyError::Upstream(UpstreamError::InvalidResponse(reason)) => reason,
        ProxyError::Rejected(Rejection::BudgetExhausted { .. }) => {
            "the upstream's budget is exhausted for longer than its `max_wait`"
        }
        _ => "the store is unavailable or a resource limit was reached",
    };
    (error, reason.into())
}

/// Names the setting that caused an error response.
fn explain_error_response(status: StatusCode, code: &str, source: &TableSource) -> String {
    let TableSource { base, table, .. } = source;
    match (status.as_u16(), code) {
        (401, _) => "Airtable rejected the token in the upstream's Authorization header".into(),
        (_, "UNKNOWN_FIELD_NAME") => "a field in `fields` or `sort` does not exist".into(),
        (_, "TABLE_NOT_FOUND") => format!("the base has no table {table}"),
        (_, "VIEW_NAME_NOT_FOUND" | "VIEW_ID_NOT_FOUND") => "the view does not exist".into(),
        (_, "INVALID_FILTER_BY_FORMULA") => "the formula in `filter` is invalid".into(),
        (404, _) => format!("the base {base} does not exist"),
        (429, _) => "Airtable's rate limit or monthly quota was exceeded".into(),
        _ => "Airtable responded with an error".into(),
    }
}
