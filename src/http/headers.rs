//! Header fields, stored as serialized HTTP/1.1 header lines.

use std::fmt;

use http::{HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// `Name: value\r\n` lines, in order and in the sender's letter case.
/// Names and values come from an HTTP parser or a validated config, so neither contains a line break.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct HeaderBlock(Vec<u8>);

impl HeaderBlock {
    pub fn with_capacity(byte_count: usize) -> Self {
        Self(Vec::with_capacity(byte_count))
    }

    #[inline]
    pub fn add(&mut self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        let value = value.as_ref();
        debug_assert!(!value.contains(&b'\n') && !value.contains(&b'\r'));
        self.add_with(name, |line| line.extend_from_slice(value));
    }

    pub fn add_number(&mut self, name: &str, value: u64) {
        self.add(name, itoa::Buffer::new().format(value));
    }

    /// Adds a field whose value `write` appends.
    pub fn add_with(&mut self, name: impl AsRef<[u8]>, write: impl FnOnce(&mut Vec<u8>)) {
        self.0.extend_from_slice(name.as_ref());
        self.0.extend_from_slice(b": ");
        write(&mut self.0);
        self.0.extend_from_slice(b"\r\n");
    }

    pub fn with(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.add(name, value);
        self
    }

    pub fn extend(&mut self, other: &Self) {
        self.0.extend_from_slice(&other.0);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut rest = self.0.as_slice();
        std::iter::from_fn(move || {
            let (line, tail) = rest.split_at(memchr::memchr(b'\n', rest)? + 1);
            rest = tail;
            Some(split_line(line))
        })
    }

    /// Converts the fields for HTTP/2, and skips any that are invalid.
    pub fn to_header_map(&self) -> HeaderMap {
        let parse_field = |(name, value)| HeaderName::from_bytes(name).ok().zip(HeaderValue::from_bytes(value).ok());
        self.iter().filter_map(parse_field).collect()
    }

    /// Returns true if the first byte of any name is in `initials`, which must be lower case. Cheaper than a lookup.
    pub fn has_name_starting_with(&self, initials: &[u8]) -> bool {
        let starts = std::iter::once(0).chain(memchr::memchr_iter(b'\n', &self.0).map(|end| end + 1));
        starts.filter_map(|start| self.0.get(start)).any(|initial| initials.contains(&initial.to_ascii_lowercase()))
    }

    pub fn get_all<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        self.iter().filter(move |field| field.0.eq_ignore_ascii_case(name.as_bytes())).map(|field| field.1)
    }

    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.get_all(name).next()
    }

    /// Returns the comma-separated items of all fields called `name`.
    pub fn list_items<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        self.get_all(name).flat_map(split_list)
    }

    /// Removes the fields for whose name `predicate` returns false.
    pub fn retain(&mut self, mut predicate: impl FnMut(&[u8]) -> bool) {
        let (mut read_index, mut write_index) = (0, 0);
        while let Some(length) = memchr::memchr(b'\n', &self.0[read_index..]).map(|index| index + 1) {
            if predicate(split_line(&self.0[read_index..read_index + length]).0) {
                if write_index != read_index {
                    self.0.copy_within(read_index..read_index + length, write_index);
                }
                write_index += length;
            }
            read_index += length;
        }
        self.0.truncate(write_index);
    }

    pub fn remove(&mut self, names: &[&str]) {
        self.retain(|name| !is_one_of(name, names));
    }
}

/// Returns the trimmed, non-empty items of a comma-separated `value`.
pub fn split_list(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    value.split(|&byte| byte == b',').map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
}

/// Returns true if the field `name` applies to a single connection and must not be forwarded.
pub fn is_hop_by_hop(name: &[u8]) -> bool {
    const NAMES: [&str; 9] = [
        "connection",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    ];
    is_one_of(name, &NAMES)
}

pub fn is_rate_limit_header(name: &[u8]) -> bool {
    ["ratelimit", "x-ratelimit-", "x-rate-limit-"].iter().any(|prefix| starts_with_ignore_case(name, prefix))
}

pub fn starts_with_ignore_case(name: &[u8], prefix: &str) -> bool {
    name.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
}

/// Compares header names like a CGI-style server, which ignores letter case and reads `_` as `-`.
#[inline]
pub fn is_same_cgi_name(left: &[u8], right: &[u8]) -> bool {
    let normalize_byte = |byte: &u8| if *byte == b'_' { b'-' } else { byte.to_ascii_lowercase() };
    left.len() == right.len() && left.iter().map(normalize_byte).eq(right.iter().map(normalize_byte))
}

pub fn is_one_of(name: &[u8], names: &[&str]) -> bool {
    names.iter().any(|other| name.eq_ignore_ascii_case(other.as_bytes()))
}

fn split_line(line: &[u8]) -> (&[u8], &[u8]) {
    let colon = line.iter().position(|&byte| byte == b':').unwrap_or(0);
    (&line[..colon], line.get(colon + 2..line.len().saturating_sub(2)).unwrap_or_default())
}

/// Prints only the names, because a value may be a credential.
impl fmt::Debug for HeaderBlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter().map(|field| String::from_utf8_lossy(field.0))).finish()
    }
}

/// Serializes as Latin-1 text, which preserves every byte.
impl Serialize for HeaderBlock {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0.iter().copied().map(char::from).collect::<String>())
    }
}

impl<'de> Deserialize<'de> for HeaderBlock {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(String::deserialize(deserializer)?.chars().map(|c| c as u8).collect()))
    }
}
