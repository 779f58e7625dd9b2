//! Finds the `_method` parts of a multipart body.

use memchr::memmem;

use crate::error::Rejection;
use crate::http::MAX_OVERRIDE_LENGTH;

#[derive(Default)]
pub(super) struct MultipartScanner {
    state: PartState,
    /// `--` and the prefix of the boundary that all parsers agree on.
    delimiter: Vec<u8>,
    /// The end of the previous chunks of a part's content, which can hold the start of `delimiter`.
    content_tail: Vec<u8>,
    /// The last bytes of the part's headers in lower case and without backslashes, the newest in the lowest byte.
    recent_bytes: u128,
    value: Vec<u8>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum PartState {
    #[default]
    Headers,
    OverrideHeaders,
    OverrideValue,
    OtherValue,
}

/// Returns the start of the `boundary` parameter, which is empty if parsers can disagree on where the parameter is.
pub(super) fn parse_boundary_prefix(content_type: &[u8]) -> &[u8] {
    let lower_case = content_type.to_ascii_lowercase();
    let mut suffixes =
        memmem::find_iter(&lower_case, b"boundary").map(|index| &content_type[index + "boundary".len()..]);
    let Some([b'=', value @ ..]) = suffixes.next() else { return &[] };
    if suffixes.any(|suffix| matches!(suffix.trim_ascii_start(), [b'=' | b'*', ..])) {
        return &[];
    }
    let value = value.strip_prefix(b"\"").unwrap_or(value);
    // RFC 2046 allows 70 bytes.
    let prefix = value.iter().take(70).take_while(|byte| byte.is_ascii_alphanumeric() || b"-_=.+".contains(byte));
    &value[..prefix.count()]
}

impl MultipartScanner {
    pub fn new(boundary_prefix: &[u8]) -> Self {
        Self { delimiter: [b"--", boundary_prefix].concat(), ..Self::default() }
    }

    pub fn scan_chunk(&mut self, mut chunk: &[u8], add_value: &mut impl FnMut(&[u8])) -> Result<(), Rejection> {
        loop {
            if self.state == PartState::OtherValue {
                let Some(index) = self.find_delimiter_end(chunk) else { return Ok(()) };
                chunk = &chunk[index..];
            }
            let Some(&byte) = chunk.split_off_first() else { return Ok(()) };
            self.state = match self.state {
                PartState::OtherValue => self.start_headers(),
                PartState::Headers | PartState::OverrideHeaders => self.scan_header_byte(byte)?,
                PartState::OverrideValue => {
                    self.value.push(byte);
                    if !self.value.ends_with(b"\n--") && self.value.len() <= MAX_OVERRIDE_LENGTH {
                        continue;
                    }
                    add_value(self.value.strip_suffix(b"\n--").unwrap_or(&self.value));
                    self.start_headers()
                }
            };
        }
    }

    fn start_headers(&mut self) -> PartState {
        self.recent_bytes = 0;
        self.value.clear();
        PartState::Headers
    }

    /// Returns the index in `chunk` of the last byte of the next `delimiter`.
    fn find_delimiter_end(&mut self, chunk: &[u8]) -> Option<usize> {
        let (tail_length, max_tail_length) = (self.content_tail.len(), self.delimiter.len() - 1);
        self.content_tail.extend_from_slice(&chunk[..chunk.len().min(max_tail_length)]);
        let end_index = memmem::find(&self.content_tail, &self.delimiter)
            .map(|index| index + max_tail_length - tail_length)
            .or_else(|| memmem::find(chunk, &self.delimiter).map(|index| index + max_tail_length));
        if end_index.is_some() {
            self.content_tail.clear();
        } else if chunk.len() > max_tail_length {
            self.content_tail.clear();
            self.content_tail.extend_from_slice(&chunk[chunk.len() - max_tail_length..]);
        } else {
            self.content_tail.drain(..self.content_tail.len().saturating_sub(max_tail_length));
        }
        end_index
    }

    fn scan_header_byte(&mut self, byte: u8) -> Result<PartState, Rejection> {
        if byte == b'\\' {
            return Ok(self.state);
        }
        self.recent_bytes = self.recent_bytes << 8 | u128::from(byte.to_ascii_lowercase());
        let is_override = self.state == PartState::OverrideHeaders;
        Ok(match self.recent_bytes.to_be_bytes() {
            [.., b'\r', b'\n', b'\r', b'\n'] if is_override => PartState::OverrideValue,
            [.., b'\r', b'\n', b'\r', b'\n'] => PartState::OtherValue,
            [.., b'\n', b'\n'] | [.., b'\n', b'\r', b'\n'] if is_override => {
                return Err(Rejection::bad_request("The headers of the form's `_method` part must end with CRLF."));
            }
            [.., before, b'_' | b'.', b'm', b'e', b't', b'h', b'o', b'd', after]
                if b"=\"':[] \t".contains(&before) && b"\"';[] \t\r\n\0".contains(&after) =>
            {
                PartState::OverrideHeaders
            }
            _ => self.state,
        })
    }
}
