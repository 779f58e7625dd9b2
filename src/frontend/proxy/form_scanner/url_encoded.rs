//! Finds the override parameters of an `application/x-www-form-urlencoded` body.

use percent_encoding::percent_decode;
use smallvec::SmallVec;

use crate::http::{MAX_OVERRIDE_LENGTH, is_override_parameter};

/// Enough for `_HttpMethod` and one more byte, all percent-encoded.
const MAX_NAME_LENGTH: usize = 36;

#[derive(Default)]
pub(super) struct UrlEncodedScanner {
    state: FieldState,
    /// The start of the current name, or of the value of an override parameter.
    buffer: SmallVec<u8, MAX_NAME_LENGTH>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum FieldState {
    #[default]
    Name,
    OverrideValue,
    OtherValue,
}

impl UrlEncodedScanner {
    pub fn scan_chunk(&mut self, mut chunk: &[u8], add_value: &mut impl FnMut(&[u8])) {
        loop {
            if self.state == FieldState::OtherValue {
                chunk = &chunk[memchr::memchr(b'&', chunk).unwrap_or(chunk.len())..];
            }
            let Some(&byte) = chunk.split_off_first() else { return };
            match (self.state, byte) {
                (state, b'&') => {
                    if state == FieldState::OverrideValue {
                        add_value(&self.decode_value());
                    }
                    self.start_state(FieldState::Name);
                }
                (FieldState::Name, b'=') if is_override_parameter(&self.buffer) => {
                    self.start_state(FieldState::OverrideValue);
                }
                (FieldState::Name, b'=') => self.start_state(FieldState::OtherValue),
                (FieldState::Name, _) => self.push_name_byte(byte),
                _ => self.buffer.extend((self.buffer.len() <= MAX_OVERRIDE_LENGTH).then_some(byte)),
            }
        }
    }

    fn push_name_byte(&mut self, byte: u8) {
        if self.buffer.len() < MAX_NAME_LENGTH {
            self.buffer.push(byte);
        } else if !is_override_parameter(&self.buffer) {
            self.state = FieldState::OtherValue;
        }
        // Leading bytes that `is_override_parameter` skips must not fill the buffer.
        if matches!(
            self.buffer[..],
            [b' ' | b'+' | b'[' | b']'] | [b'%', b'2', b'0' | b'B' | b'b'] | [b'%', b'5', b'B' | b'b' | b'D' | b'd']
        ) {
            self.buffer.clear();
        }
    }

    /// A truncated value stays encoded, so that it still exceeds `MAX_OVERRIDE_LENGTH`.
    fn decode_value(&self) -> Vec<u8> {
        if self.buffer.len() > MAX_OVERRIDE_LENGTH {
            self.buffer.to_vec()
        } else {
            percent_decode(&self.buffer).collect()
        }
    }

    fn start_state(&mut self, state: FieldState) {
        self.state = state;
        self.buffer.clear();
    }
}
