//! A route's `path`, and the `upstream_path` that replaces it.

use std::fmt;
use std::str::FromStr;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::normalize;

/// The characters that clients percent-encode in a path. A literal segment is encoded likewise, so that it matches.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub(super) segments: Vec<Segment>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Segment {
    Literal(String),
    Named(String),
}

/// Why a `path` or an `upstream_path` is invalid. It never quotes the path, which can contain a secret.
#[derive(Debug, thiserror::Error)]
pub enum PatternError {
    #[error("invalid path: {0}")]
    InvalidPath(&'static str),
    #[error("invalid path segment: {0}")]
    InvalidSegment(&'static str),
    #[error("the route's path has no `{{{0}}}`")]
    UnknownParameter(String),
}

impl FromStr for Pattern {
    type Err = PatternError;

    fn from_str(path: &str) -> Result<Self, PatternError> {
        let path = path.trim();
        if !path.starts_with('/') {
            return Err(PatternError::InvalidPath("must start with `/`"));
        }
        if path.contains(['?', '#']) {
            return Err(PatternError::InvalidPath("must have no query or fragment; write a literal `?` as %3F"));
        }
        Ok(Self { segments: normalize::split_path(path).map(parse_segment).collect::<Result<_, _>>()? })
    }
}

fn parse_segment(text: &str) -> Result<Segment, PatternError> {
    let name = text.strip_prefix('{').and_then(|text| text.strip_suffix('}'));
    let build_error = |reason| Err(PatternError::InvalidSegment(reason));
    match name {
        Some(name) if !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)) => {
            Ok(Segment::Named(name.into()))
        }
        Some(_) => {
            build_error("`{name}` matches any one segment, and its name must consist of letters, digits, `_` and `-`")
        }
        _ if text.contains(['{', '}']) => build_error("`{name}` must be a whole segment"),
        // As a literal, another router's wildcard syntax would match no request, so the route would never apply.
        _ if text.starts_with('*') || text.ends_with('*') => {
            build_error("a path has no `*`; a route matches all paths below it, and `{name}` matches one segment")
        }
        _ if text.starts_with(':') || (text.starts_with('<') && text.ends_with('>')) => {
            build_error("write `{name}` to match any one segment")
        }
        _ if text.contains('\\')
            || normalize::normalize_segment(text).is_empty()
            || normalize::is_dot_segment(text) =>
        {
            build_error("a path must have no `//`, `\\`, `.` or `..` segment")
        }
        _ => Ok(Segment::Literal(utf8_percent_encode(text, ESCAPED).to_string())),
    }
}

impl Pattern {
    pub fn root() -> Self {
        Self { segments: Vec::new() }
    }

    pub fn starts_with(&self, literal: &str) -> bool {
        matches!(self.segments.first(), Some(Segment::Literal(first)) if normalize::normalize_segment(first) == literal)
    }

    /// Returns the name of the first `{name}` segment.
    pub fn find_parameter(&self) -> Option<&str> {
        self.segments.iter().find_map(|segment| match segment {
            Segment::Named(name) => Some(name.as_str()),
            Segment::Literal(_) => None,
        })
    }

    /// Returns true if `%2F` in the request's segment at `index` is data instead of a separator.
    pub(super) fn allows_escaped_slash(&self, index: usize) -> bool {
        match self.segments.get(index) {
            Some(Segment::Named(_)) => true,
            Some(Segment::Literal(text)) => normalize::split_segment(text).len() > 1,
            None => false,
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.segments.is_empty() {
            return f.write_str("/");
        }
        self.segments.iter().try_for_each(|segment| match segment {
            Segment::Literal(text) => write!(f, "/{text}"),
            Segment::Named(name) => write!(f, "/{{{name}}}"),
        })
    }
}

/// Replaces the part of a path that a [`Pattern`] matched.
#[derive(Clone, Debug)]
pub struct Template {
    parts: Vec<Part>,
    matched_segment_count: usize,
    has_trailing_slash: bool,
}

#[derive(Clone, Debug)]
enum Part {
    Literal(String),
    /// The request's segment at this index.
    Copied(usize),
}

impl Template {
    pub fn new(text: &str, pattern: &Pattern) -> Result<Self, PatternError> {
        let build_part = |segment: Segment| match &segment {
            Segment::Literal(text) => Ok(Part::Literal(text.clone())),
            Segment::Named(name) => pattern
                .segments
                .iter()
                .position(|candidate| *candidate == segment)
                .map(Part::Copied)
                .ok_or_else(|| PatternError::UnknownParameter(name.to_string())),
        };
        Ok(Self {
            parts: text.parse::<Pattern>()?.segments.into_iter().map(build_part).collect::<Result<_, _>>()?,
            matched_segment_count: pattern.segments.len(),
            has_trailing_slash: text.trim().ends_with('/'),
        })
    }

    pub fn rewrite(&self, path: &str) -> String {
        let mut rewritten = String::new();
        for part in &self.parts {
            rewritten.push('/');
            rewritten.push_str(match part {
                Part::Literal(text) => text,
                Part::Copied(index) => normalize::split_path(path).nth(*index).unwrap_or_default(),
            });
        }
        let prefix_length: usize =
            normalize::split_path(path).take(self.matched_segment_count).map(|segment| segment.len() + 1).sum();
        match &path[prefix_length..] {
            "" if self.has_trailing_slash => rewritten.push('/'),
            // For the root pattern, the path `/` is the matched prefix itself and has no suffix.
            "/" if prefix_length == 0 && !self.has_trailing_slash => {}
            suffix => rewritten.push_str(suffix),
        }
        rewritten
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn upstream_path_replaces_the_matched_prefix() {
        for (pattern, template, path, expected) in [
            ("/search", "/v4/search", "/search", "/v4/search"),
            ("/search", "/v4/search", "/search/a%2Fb/", "/v4/search/a%2Fb/"),
            ("/api", "/", "/api", "/"),
            ("/api", "/", "/api/x", "/x"),
            ("/", "/v1", "/", "/v1"),
            ("/", "/v1/", "/x", "/v1/x"),
            ("/u/{id}/posts", "/posts/{id}", "/u/7/posts/new", "/posts/7/new"),
            ("/hook", "/v0/app1/My Orders", "/hook", "/v0/app1/My%20Orders"),
        ] {
            let template = Template::new(template, &pattern.parse().unwrap()).unwrap();
            assert_eq!(template.rewrite(path), expected);
        }
    }
}
