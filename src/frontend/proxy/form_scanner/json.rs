//! Finds the string values of the top-level `_method` keys of a JSON object, which Laravel reads as an override.
//!
//! It tracks only strings and nesting, and leaves the validation of the JSON to the upstream.

use std::borrow::Cow;

use smallvec::SmallVec;

use crate::http::MAX_OVERRIDE_LENGTH;

#[derive(Default)]
pub(super) struct JsonScanner {
    state: JsonState,
    /// The number of open objects and arrays.
    depth: usize,
    /// The role of the current string, or of the next one.
    role: StringRole,
    /// The undecoded start of the current string, unless `role` is `Other`.
    buffer: SmallVec<u8, 32>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum JsonState {
    #[default]
    Structure,
    String,
    /// After a backslash in a string.
    Escape,
    /// The top-level value has ended or is not an object.
    Ended,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum StringRole {
    TopLevelKey,
    OverrideValue,
    #[default]
    Other,
}

impl JsonScanner {
    pub fn scan_chunk(&mut self, mut chunk: &[u8], add_value: &mut impl FnMut(&[u8])) {
        while self.state != JsonState::Ended {
            if self.state == JsonState::String {
                let text_length = memchr::memchr2(b'"', b'\\', chunk).unwrap_or(chunk.len());
                self.append_text(&chunk[..text_length]);
                chunk = &chunk[text_length..];
            }
            let Some(&byte) = chunk.split_off_first() else { return };
            self.state = match (self.state, byte) {
                (JsonState::String, b'"') => {
                    self.end_string(add_value);
                    JsonState::Structure
                }
                (JsonState::String, _) => {
                    self.append_text(&[byte]);
                    JsonState::Escape
                }
                (JsonState::Escape, _) => {
                    self.append_text(&[byte]);
                    JsonState::String
                }
                _ => self.scan_structure_byte(byte),
            };
        }
    }

    fn scan_structure_byte(&mut self, byte: u8) -> JsonState {
        match (byte, self.depth) {
            (b'[' | b'"', 0) | (b'}' | b']', 0 | 1) => return JsonState::Ended,
            (b'"', _) => return JsonState::String,
            (b'{', 0) | (b',', 1) => (self.depth, self.role) = (1, StringRole::TopLevelKey),
            (b'{' | b'[', _) => (self.depth, self.role) = (self.depth + 1, StringRole::Other),
            (b'}' | b']', _) => self.depth -= 1,
            _ => {}
        }
        JsonState::Structure
    }

    /// Buffers one byte more than `MAX_OVERRIDE_LENGTH`, so that a truncated value is rejected as too long.
    fn append_text(&mut self, text: &[u8]) {
        if self.role != StringRole::Other {
            let capacity = MAX_OVERRIDE_LENGTH + 1 - self.buffer.len();
            self.buffer.extend(&text[..text.len().min(capacity)]);
        }
    }

    fn end_string(&mut self, add_value: &mut impl FnMut(&[u8])) {
        self.role = match self.role {
            StringRole::TopLevelKey if *self.decode_string() == *b"_method" => StringRole::OverrideValue,
            StringRole::OverrideValue => {
                add_value(&self.decode_string());
                StringRole::Other
            }
            _ => StringRole::Other,
        };
        self.buffer.clear();
    }

    /// Resolves the escape sequences in `buffer`. A truncated or invalid string is returned unchanged.
    fn decode_string(&self) -> Cow<'_, [u8]> {
        let text = &self.buffer[..];
        if text.len() > MAX_OVERRIDE_LENGTH || !text.contains(&b'\\') {
            return text.into();
        }
        let decoded = serde_json::from_slice::<String>(&[b"\"", text, b"\""].concat());
        decoded.map_or(text.into(), |decoded| decoded.into_bytes().into())
    }
}
