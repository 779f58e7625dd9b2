//! Builds the upstream request from the client's: removes the headers that must not be forwarded, and adds tollgate's.

use std::io::Write;
use std::net::IpAddr;

use http::HeaderValue;
use http::header::{CONNECTION, COOKIE, HOST};
use smallvec::SmallVec;

use super::context::RequestContext;
use super::session::DownstreamSession;
use super::validation::{is_websocket_upgrade, list_header_items};
use crate::admission::{
    CredentialLocation, Principal, RequestInfo, is_enforcing, is_wrap_route, remove_query_parameter,
};
use crate::config::Route;
use crate::http::{HeaderBlock, is_hop_by_hop, is_one_of, split_list};
use crate::upstream::UpstreamRequest;

pub(super) fn build_upstream_request(
    context: &RequestContext<'_>,
    principal: &Principal<'_>,
    session: &DownstreamSession<'_>,
    route: &Route,
) -> UpstreamRequest {
    let (head, upstream, config) = (session.get_head(), &route.upstream, &context.snapshot.config);
    let request = session.get_request_info(context.client_ip);
    // In shadow mode, the upstream still checks keys itself.
    let forwards_secret = (config.auth.forward || !is_enforcing(config)) && !upstream.is_third_party;
    let forwards_key_query = forwards_secret && route.queue.is_none();
    let mut headers = HeaderBlock::with_capacity(512);
    copy_headers(context, session, route, principal.secret_location.filter(|_| !forwards_secret), &mut headers);
    if !upstream.is_third_party {
        add_identity_headers(principal, &mut headers);
        add_forwarding_headers(context, &request, session.peer.is_secure, &mut headers);
        if upstream.has_credentials() {
            headers.retain(|name| !upstream.sets_header(name));
        }
    }
    // Cloning the header's value, unlike converting its bytes, does not allocate.
    let get_host = || head.headers.get(HOST).cloned().or_else(|| HeaderValue::from_bytes(request.get_host()?).ok());
    UpstreamRequest {
        upstream: upstream.clone(),
        method: head.method.clone(),
        target: build_upstream_target(route, request.path, request.query, forwards_key_query),
        headers,
        downstream_connection_id: Some(session.peer.connection_id),
        host: upstream.preserve_host.then(get_host).flatten(),
        is_websocket: session.header_presence.connection && session.body.is_empty() && is_websocket_upgrade(head),
    }
}

/// Returns the path and query to append to the upstream's URL. Removes `route.key_query` unless `forwards_key_query`.
pub fn build_upstream_target(route: &Route, path: &str, query: Option<&str>, forwards_key_query: bool) -> String {
    let mut target = route.rewrite.as_ref().map_or_else(|| path.to_owned(), |template| template.rewrite(path));
    // Airtable reads options such as `records[]` from the query, and a webhook's sender must not set any.
    let query = query.filter(|_| !(route.upstream.preset.is_some() && is_wrap_route(route)));
    let query_without_key = query
        .zip(route.key_query.as_ref().filter(|_| !forwards_key_query))
        .map(|(query, name)| remove_query_parameter(query, name));
    if let Some(query) = query_without_key.as_ref().map_or(query, Option::as_deref) {
        target.extend(["?", query]);
    }
    target
}

/// Copies the client's headers that may be forwarded. The header at `removed_secret` is omitted.
fn copy_headers(
    context: &RequestContext<'_>,
    session: &DownstreamSession<'_>,
    route: &Route,
    removed_secret: Option<CredentialLocation>,
    headers: &mut HeaderBlock,
) {
    let (upstream, key_header) = (&route.upstream, context.snapshot.config.auth.header.as_str());
    let secret_header = match removed_secret {
        Some(CredentialLocation::Header) => key_header,
        Some(CredentialLocation::Bearer) => "authorization",
        Some(CredentialLocation::Query) | None => "",
    };
    let head = session.get_head();
    let connection_options: SmallVec<_, 2> = if session.header_presence.connection {
        list_header_items(head, CONNECTION).collect()
    } else {
        SmallVec::new()
    };
    let is_forwarded = |name: &[u8]| {
        !(is_hop_by_hop(name)
            || is_one_of(name, &["host", "content-length", "expect", secret_header])
            || connection_options.iter().any(|option| option.eq_ignore_ascii_case(name))
            || is_reserved_header(name, context.is_from_trusted_proxy && !upstream.is_third_party)
            || (upstream.is_third_party
                && (is_one_of(name, &["authorization", "cookie", key_header]) || upstream.sets_header(name))))
    };
    if head.has_case() {
        head.case_header_iter()
            .filter(|(name, _)| is_forwarded(name.as_slice()))
            .for_each(|(name, value)| headers.add(name.as_slice(), value));
        return;
    }
    head.headers
        .iter()
        .filter(|(name, _)| *name != COOKIE && is_forwarded(name.as_ref()))
        .for_each(|(name, value)| headers.add(name, value));
    // HTTP/2 allows several `Cookie` headers, and HTTP/1.1 requires a single one.
    let cookies: Vec<_> = head.headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if !cookies.is_empty() && is_forwarded(b"cookie") {
        headers.add("cookie", cookies.join(&b"; "[..]));
    }
}

/// Whether `name` states the client's identity or origin, so that only tollgate or a trusted proxy may set it.
/// CGI-style servers read `_` as `-`.
fn is_reserved_header(name: &[u8], is_from_trusted_proxy: bool) -> bool {
    if !matches!(name.first(), Some(b'x' | b'X' | b'f' | b'F')) {
        return false;
    }
    let starts_with = |prefix: &str| {
        name.len() >= prefix.len()
            && name.iter().zip(prefix.bytes()).all(|(actual, expected)| {
                actual.to_ascii_lowercase() == expected || (*actual == b'_' && expected == b'-')
            })
    };
    let equals = |full_name: &str| name.len() == full_name.len() && starts_with(full_name);
    starts_with("x-tollgate-")
        || ["x-forwarded-for", "x-forwarded-proto", "x-forwarded-host", "x-request-id", "forwarded"]
            .into_iter()
            .any(equals)
        || (!is_from_trusted_proxy && (starts_with("x-forwarded-") || equals("x-real-ip")))
}

fn add_identity_headers(principal: &Principal<'_>, headers: &mut HeaderBlock) {
    if let Some(key) = &principal.key {
        headers.add("X-Tollgate-Key-Id", &*key.record.id);
        headers.add("X-Tollgate-Account", &*key.record.account);
    }
    if let Some(plan) = principal.plan {
        headers.add("X-Tollgate-Plan", &*plan.name);
    }
}

/// Adds `X-Forwarded-*` and `X-Request-Id`. A trusted proxy's protocol and host take precedence.
fn add_forwarding_headers(
    context: &RequestContext<'_>,
    request: &RequestInfo<'_>,
    is_secure: bool,
    headers: &mut HeaderBlock,
) {
    headers.add_with("X-Forwarded-For", |line| write_address(request.client_ip, line));
    let find_trusted_value = |name: &str| {
        let values = context.is_from_trusted_proxy.then(|| request.headers.get_all(name));
        values.into_iter().flatten().flat_map(|value| split_list(value.as_bytes())).last()
    };
    let protocol = find_trusted_value("x-forwarded-proto").unwrap_or(if is_secure { b"https" } else { b"http" });
    headers.add("X-Forwarded-Proto", protocol);
    if let Some(host) = find_trusted_value("x-forwarded-host").or_else(|| request.get_host()) {
        headers.add("X-Forwarded-Host", host);
    }
    headers.add("X-Request-Id", &context.request_id);
}

fn write_address(ip: IpAddr, line: &mut Vec<u8>) {
    let IpAddr::V4(ip) = ip else { return drop(write!(line, "{ip}")) };
    // `write!` is several times slower.
    for octet in ip.octets() {
        line.extend_from_slice(itoa::Buffer::new().format(octet).as_bytes());
        line.push(b'.');
    }
    line.pop();
}
