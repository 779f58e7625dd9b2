//! Decodes the chunked transfer coding (RFC 9112 §7.1) without copying the chunk data. No I/O.

use std::io::{Error, ErrorKind, Result};

use bytes::{Buf, BytesMut};
use http::{HeaderName, HeaderValue};

use crate::http::frame::is_allowed_trailer;
use crate::http::{Frame, HeaderBlock};

/// The maximum length of a chunk size line, including its extensions.
const MAX_SIZE_LINE_LENGTH: usize = 8 << 10;
const MAX_TRAILER_SECTION_LENGTH: usize = 64 << 10;
/// Trailers after this many are discarded.
const MAX_TRAILER_COUNT: u32 = 64;

#[derive(Default)]
pub enum ChunkedDecoder {
    #[default]
    SizeLine,
    Data {
        remaining: u64,
    },
    /// Before the CRLF that follows a chunk's data.
    DataEnd,
    Trailers {
        fields: HeaderBlock,
        /// The number of bytes parsed so far, including those of removed fields.
        section_length: u32,
        line_count: u32,
    },
    Ended,
}

impl ChunkedDecoder {
    /// Removes the next frame from `buffer`. Returns `None` if more input is required or the body has ended.
    ///
    /// Bytes after the end of the body stay in `buffer`. An error has the kind `InvalidData`, and repeats on every call.
    pub fn decode_frame(&mut self, buffer: &mut BytesMut) -> Result<Option<Frame>> {
        loop {
            match self {
                Self::SizeLine => {
                    let Some(line) = find_line(buffer, MAX_SIZE_LINE_LENGTH)? else { return Ok(None) };
                    *self = match parse_size_line(line)? {
                        0 => Self::Trailers { fields: HeaderBlock::default(), section_length: 0, line_count: 0 },
                        remaining => Self::Data { remaining },
                    };
                    buffer.advance(line.len());
                }
                Self::Data { .. } if buffer.is_empty() => return Ok(None),
                Self::Data { remaining } => {
                    let length = (buffer.len() as u64).min(*remaining) as usize;
                    // Checked before the data is returned, so that a chunk of the wrong size is not forwarded.
                    validate_data_end(&buffer[length..])?;
                    *remaining -= length as u64;
                    if *remaining == 0 {
                        *self = Self::DataEnd;
                    }
                    return Ok(Some(Frame::Data(buffer.split_to(length).freeze())));
                }
                Self::DataEnd => {
                    validate_data_end(buffer)?;
                    if buffer.len() < 2 {
                        return Ok(None);
                    }
                    buffer.advance(2);
                    *self = Self::SizeLine;
                }
                Self::Trailers { fields, section_length, line_count } => {
                    let max_length = MAX_TRAILER_SECTION_LENGTH - *section_length as usize;
                    let Some(line) = find_line(buffer, max_length)? else { return Ok(None) };
                    let line_length = line.len();
                    if *line_count < MAX_TRAILER_COUNT {
                        add_trailer(fields, line);
                    }
                    *line_count += 1;
                    *section_length += line_length as u32;
                    buffer.advance(line_length);
                    if line_length == 2 {
                        let fields = std::mem::take(fields);
                        *self = Self::Ended;
                        return Ok((!fields.is_empty()).then_some(Frame::Trailers(fields)));
                    }
                }
                Self::Ended => return Ok(None),
            }
        }
    }
}

/// Returns the first line of `buffer` with its CRLF, or `None` if it is incomplete. A bare CR or LF is an error.
fn find_line(buffer: &[u8], max_length: usize) -> Result<Option<&[u8]>> {
    let window = &buffer[..buffer.len().min(max_length)];
    let end_index = memchr::memchr2(b'\r', b'\n', window).unwrap_or(window.len());
    match window[end_index..] {
        [b'\r', b'\n', ..] => Ok(Some(&window[..end_index + 2])),
        [] | [b'\r'] if window.len() < max_length => Ok(None),
        [] | [b'\r'] => Err(build_error("a chunk size line or the trailer section is too long")),
        _ => Err(build_error("a chunk size line or a trailer does not end with CRLF")),
    }
}

fn parse_size_line(line: &[u8]) -> Result<u64> {
    match httparse::parse_chunk_size(line) {
        // httparse reads a missing size as 0. Other parsers overflow on a size above `i64::MAX`.
        Ok(httparse::Status::Complete((_, size))) if line[0].is_ascii_hexdigit() && size <= i64::MAX as u64 => Ok(size),
        _ => Err(build_error("a chunk size is not a hexadecimal number below 2^63")),
    }
}

/// Checks that `suffix`, the bytes received after a chunk's data, can be the start of a CRLF.
fn validate_data_end(suffix: &[u8]) -> Result<()> {
    match suffix {
        [] | [b'\r'] | [b'\r', b'\n', ..] => Ok(()),
        _ => Err(build_error("a chunk's data is not followed by CRLF")),
    }
}

/// Adds the field in `line` to `fields`, unless it is malformed or not allowed in a trailer section.
fn add_trailer(fields: &mut HeaderBlock, line: &[u8]) {
    let Some(colon_index) = memchr::memchr(b':', line) else { return };
    let (name, value) = (&line[..colon_index], line[colon_index + 1..].trim_ascii());
    if HeaderName::from_bytes(name).is_ok() && HeaderValue::from_bytes(value).is_ok() && is_allowed_trailer(name) {
        fields.add(name, value);
    }
}

fn build_error(message: &'static str) -> Error {
    Error::new(ErrorKind::InvalidData, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the data, the trailer lines and the input after the body, or `None` if the body is incomplete.
    fn decode_body(input: &str, read_size: usize) -> Result<Option<[String; 3]>> {
        let (mut decoder, mut buffer) = (ChunkedDecoder::default(), BytesMut::new());
        let (mut data, mut trailers) = (Vec::new(), Vec::new());
        for bytes in input.as_bytes().chunks(read_size) {
            buffer.extend_from_slice(bytes);
            while let Some(frame) = decoder.decode_frame(&mut buffer)? {
                match frame {
                    Frame::Data(chunk) => data.extend_from_slice(&chunk),
                    Frame::Trailers(fields) => trailers.extend_from_slice(fields.as_bytes()),
                }
            }
        }
        let output = [data, trailers, buffer.to_vec()].map(|bytes| String::from_utf8(bytes).unwrap());
        Ok(matches!(decoder, ChunkedDecoder::Ended).then_some(output))
    }

    #[test]
    fn result_does_not_depend_on_read_size() {
        let input = "1;a=b\r\nx\r\nA \r\n0123\r\n6789\r\n00\r\nA:1 \r\nHost: h\r\nno colon\r\n B: 2\r\nC: \0\r\nD: 4\r\n\r\nGET";
        let expected = ["x0123\r\n6789", "A: 1\r\nD: 4\r\n", "GET"].map(String::from);
        for read_size in 1..=input.len() {
            assert_eq!(decode_body(input, read_size).unwrap().as_ref(), Some(&expected), "read_size={read_size}");
        }
        for length in 0..input.len() - "GET".len() {
            assert_eq!(decode_body(&input[..length], 5).unwrap(), None, "length={length}");
        }
    }

    #[test]
    fn malformed_or_oversized_framing_is_error() {
        let long_extension = format!("1;{}", "a".repeat(MAX_SIZE_LINE_LENGTH));
        let many_trailers = format!("0\r\n{}", "Host: a\r\n".repeat(MAX_TRAILER_SECTION_LENGTH / 8));
        for input in [
            "\r\n\r\n",
            ";a\r\n\r\n",
            " 1\r\n",
            "1\n",
            "1;a\nb\r\n",
            "1;a\rb\r\n",
            "1\r\nab",
            "1\r\na\n",
            "1\r\na\rb",
            "8000000000000000\r\n",
            "0\r\n\n",
            "0\r\nA: 1\n",
            "0\r\nA: 1\rB",
            &long_extension,
            &many_trailers,
        ] {
            for read_size in [1, input.len()] {
                assert!(decode_body(input, read_size).is_err(), "input={input:.40?} read_size={read_size}");
            }
        }
    }
}
