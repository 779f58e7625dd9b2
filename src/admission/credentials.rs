//! Extracts the secret from a request's key header, query or bearer token.

use std::borrow::Cow;

use http::header::AUTHORIZATION;
use http::{HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;

use super::request::RequestInfo;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CredentialLocation {
    /// The header that `auth.header` names.
    Header,
    Bearer,
    /// The query parameter that the route's `key_query` names.
    Query,
}

pub(super) enum SecretLookup<'a> {
    Absent,
    Found(CredentialLocation, Cow<'a, [u8]>),
    /// The location holds more than one value.
    Duplicate(CredentialLocation),
}

/// Looks in `key_header`, then in the query parameter `key_parameter`, then in a bearer token.
pub(super) fn find_secret<'a>(
    request: &RequestInfo<'a>,
    key_header: &HeaderName,
    key_parameter: Option<&str>,
) -> SecretLookup<'a> {
    let list_values = |name| request.headers.get_all(name).into_iter().map(HeaderValue::as_bytes);
    let Ok(value) = take_at_most_one(list_values(key_header)) else {
        return SecretLookup::Duplicate(CredentialLocation::Header);
    };
    if let Some(value) = value.filter(|value| !value.is_empty()) {
        let secret = if key_header == AUTHORIZATION { parse_bearer_token(value).unwrap_or(value) } else { value };
        return SecretLookup::Found(CredentialLocation::Header, secret.into());
    }
    let Ok(value) = take_at_most_one(list_parameter_values(request.query, key_parameter)) else {
        return SecretLookup::Duplicate(CredentialLocation::Query);
    };
    if let Some(value) = value.filter(|value| !value.is_empty()) {
        return SecretLookup::Found(CredentialLocation::Query, percent_decode_str(value).into());
    }
    match take_at_most_one(list_values(&AUTHORIZATION)).map(|value| value.and_then(parse_bearer_token)) {
        Ok(Some(secret)) => SecretLookup::Found(CredentialLocation::Bearer, secret.into()),
        Ok(None) => SecretLookup::Absent,
        Err(MultipleValues) => SecretLookup::Duplicate(CredentialLocation::Bearer),
    }
}

struct MultipleValues;

fn take_at_most_one<T>(mut values: impl Iterator<Item = T>) -> Result<Option<T>, MultipleValues> {
    let first = values.next();
    if values.next().is_some() { Err(MultipleValues) } else { Ok(first) }
}

/// Returns the token of an `Authorization` header's `value`, if its scheme is `Bearer`.
pub fn parse_bearer_token(value: &[u8]) -> Option<&[u8]> {
    let (scheme, token) = value.split_at_checked("bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"bearer ").then(|| token.trim_ascii())
}

/// Lists the values of the parameter `name` in `query`, without decoding them.
pub(super) fn list_parameter_values<'a>(query: Option<&'a str>, name: Option<&str>) -> impl Iterator<Item = &'a str> {
    let list_values = |(query, name): (&'a str, _)| query.split('&').filter_map(move |pair| get_value(pair, name));
    query.zip(name).into_iter().flat_map(list_values)
}

/// Returns the value of `pair` if its decoded name is `expected_name`.
fn get_value<'a>(pair: &'a str, expected_name: &str) -> Option<&'a str> {
    let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
    percent_decode_str(name).eq(expected_name.bytes()).then_some(value)
}

/// Returns `query` without the parameter `name` and otherwise unchanged, or `None` if no parameter remains.
pub fn remove_query_parameter(query: &str, name: &str) -> Option<String> {
    let remaining_pairs: Vec<_> = query.split('&').filter(|pair| get_value(pair, name).is_none()).collect();
    (!remaining_pairs.is_empty()).then(|| remaining_pairs.join("&"))
}
