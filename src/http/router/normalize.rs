//! The normalizations that different servers apply to a path segment.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;
use smallvec::SmallVec;

pub(super) type Segments<'a> = SmallVec<Cow<'a, str>, 8>;

/// How one kind of server splits a path into segments. Every variant also percent-decodes and folds letter case.
#[derive(Clone, Copy)]
pub(super) struct Normalization {
    pub splits_escaped_slash: bool,
    pub splits_backslash: bool,
    /// Whether a segment that consists only of path parameters, such as `;x`, is removed.
    pub drops_parameters: bool,
}

impl Normalization {
    const MAX_SPLITTING: Self = Self { splits_escaped_slash: true, splits_backslash: true, drops_parameters: true };

    /// Returns every variant that can give a different result for `path`.
    pub fn list_variants(path: &str) -> impl Iterator<Item = Self> {
        let list_options = |markers: &[&str]| {
            let is_relevant = path.contains(['%', '\\', ';']) && markers.iter().any(|marker| path.contains(marker));
            [true, false].into_iter().take(1 + usize::from(is_relevant))
        };
        let (backslashes, parameters) = (list_options(&["\\", "%5C", "%5c"]), list_options(&[";", "%3B", "%3b"]));
        list_options(&["%2F", "%2f", "%5C", "%5c"]).flat_map(move |splits_escaped_slash| {
            let parameters = parameters.clone();
            backslashes.clone().flat_map(move |splits_backslash| {
                parameters.clone().map(move |drops_parameters| Self {
                    splits_escaped_slash,
                    splits_backslash,
                    drops_parameters,
                })
            })
        })
    }

    /// Normalizes `segment` and appends the resulting segments to `output`.
    pub fn append_segments<'a>(self, segment: &'a str, output: &mut Segments<'a>) {
        if is_plain(segment) {
            return output.extend((!segment.is_empty()).then_some(Cow::from(segment)));
        }
        let is_backslash = |c: char| self.splits_backslash && c == '\\';
        for decoded in segment.split(is_backslash).map(decode_segment) {
            for part in decoded.split(|c| self.splits_escaped_slash && (c == '/' || is_backslash(c))) {
                let stripped = strip_parameters(part);
                let normalized = if stripped.is_empty() && !self.drops_parameters { part } else { stripped };
                output.extend((!normalized.is_empty()).then(|| Cow::from(normalized.to_owned())));
            }
        }
    }
}

/// Percent-decodes `segment` and converts it to lower case.
fn decode_segment(segment: &str) -> String {
    let decoded = percent_decode_str(segment).decode_utf8_lossy();
    if decoded.is_ascii() {
        decoded.to_ascii_lowercase()
    } else {
        // Converting to upper case first folds letters such as `ſ`, which equal an ASCII letter only in upper case.
        decoded.to_uppercase().to_lowercase()
    }
}

fn strip_parameters(part: &str) -> &str {
    part.split(';').next().unwrap_or_default()
}

/// Normalizes `segment` like a server that does not split at `%2F`. The result can be empty.
pub(super) fn normalize_segment(segment: &str) -> String {
    strip_parameters(&decode_segment(segment)).to_owned()
}

/// Normalizes `segment` like a server that splits at every slash and backslash, including percent-encoded ones.
pub(super) fn split_segment(segment: &str) -> Segments<'_> {
    let mut parts = Segments::new();
    Normalization::MAX_SPLITTING.append_segments(segment, &mut parts);
    parts
}

/// Returns true if no normalization changes `text`.
pub(super) fn is_plain(text: &str) -> bool {
    text.bytes().all(|byte| !matches!(byte, b'%' | b'\\' | b';' | b'A'..=b'Z' | 0x80..))
}

pub(super) fn is_dot_segment(segment: &str) -> bool {
    let is_dots = |part: &str| part == "." || part == "..";
    if segment.contains(['%', '\\', ';']) {
        split_segment(segment).iter().any(|part| is_dots(part))
    } else {
        is_dots(segment)
    }
}

/// Returns the segments of `path`, which starts with a slash. A trailing slash adds no segment.
pub(super) fn split_path(path: &str) -> impl Iterator<Item = &str> {
    path.get(1..).unwrap_or_default().split_terminator('/')
}
