//! Decompresses a gzip or deflate request body for scanning. The upstream receives the compressed bytes.

use std::io::{self, Write};

use flate2::write::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use http::header::CONTENT_ENCODING;
use pingora_http::RequestHeader;

use crate::error::Rejection;
use crate::http::{is_one_of, split_list};

/// The output may be `MAX_RATIO` times the input plus `RATIO_ALLOWANCE` bytes, which bounds the CPU time that a
/// decompression bomb costs.
const MAX_RATIO: u64 = 100;
const RATIO_ALLOWANCE: u64 = 10 << 20;
const GZIP_CODINGS: [&str; 2] = ["gzip", "x-gzip"];

pub(super) struct Decompressor {
    is_gzip: bool,
    /// Created at the first byte, which distinguishes the two formats that clients send as `deflate`.
    decoder: Option<Box<dyn Decoder>>,
    input_length: u64,
    output_length: u64,
    max_output_length: u64,
}

/// A flate2 decoder that writes to a `Vec`.
trait Decoder: Write + Send + Sync {
    fn get_output(&mut self) -> &mut Vec<u8>;
}

macro_rules! implement_decoder {
    ($($decoder:ident),*) => {$(
        impl Decoder for $decoder<Vec<u8>> {
            fn get_output(&mut self) -> &mut Vec<u8> {
                self.get_mut()
            }
        }
    )*};
}
implement_decoder!(DeflateDecoder, MultiGzDecoder, ZlibDecoder);

impl Decompressor {
    /// Returns a decompressor if the `Content-Encoding` of `head` is gzip or deflate.
    pub fn for_request(head: &RequestHeader, max_output_length: u64) -> Result<Option<Self>, Rejection> {
        let values = head.headers.get_all(CONTENT_ENCODING);
        let mut codings = (values.iter().flat_map(|value| split_list(value.as_bytes())))
            .filter(|coding| !coding.eq_ignore_ascii_case(b"identity"));
        let Some(coding) = codings.next() else { return Ok(None) };
        if codings.next().is_some() {
            return Err(Rejection::bad_request("Content-Encoding lists several codings; this route accepts one."));
        }
        let is_gzip = is_one_of(coding, &GZIP_CODINGS);
        let decompressor = Self { is_gzip, decoder: None, input_length: 0, output_length: 0, max_output_length };
        Ok((is_gzip || coding.eq_ignore_ascii_case(b"deflate")).then_some(decompressor))
    }

    /// Passes all output that `chunk` completes to `consume`.
    ///
    /// Invalid data is rejected, because a more lenient upstream could decode content that was not scanned.
    pub fn decompress_chunk(
        &mut self,
        mut chunk: &[u8],
        mut consume: impl FnMut(&[u8]) -> Result<(), Rejection>,
    ) -> Result<(), Rejection> {
        let Some(&first_byte) = chunk.first() else { return Ok(()) };
        let decoder = self.decoder.get_or_insert_with(|| create_decoder(self.is_gzip, first_byte));
        self.input_length += chunk.len() as u64;
        let max =
            self.max_output_length.min(self.input_length.saturating_mul(MAX_RATIO).saturating_add(RATIO_ALLOWANCE));
        while !chunk.is_empty() {
            // One write stops when the decoder's internal buffer is full, which bounds the output's memory.
            let Ok(consumed_length @ 1..) = write_and_flush(&mut **decoder, chunk) else {
                return Err(Rejection::bad_request("The request body is not valid for its Content-Encoding."));
            };
            chunk = &chunk[consumed_length..];
            let output = decoder.get_output();
            self.output_length += output.len() as u64;
            if self.output_length > max {
                return Err(Rejection::BodyTooLarge { max });
            }
            consume(output)?;
            output.clear();
        }
        Ok(())
    }
}

fn create_decoder(is_gzip: bool, first_byte: u8) -> Box<dyn Decoder> {
    // RFC 1950: the low four bits are the method 8, and the high four bits are at most 7.
    let has_zlib_header = first_byte & 0x8f == 0x08;
    match (is_gzip, has_zlib_header) {
        (true, _) => Box::new(MultiGzDecoder::new(Vec::new())),
        (false, true) => Box::new(ZlibDecoder::new(Vec::new())),
        (false, false) => Box::new(DeflateDecoder::new(Vec::new())),
    }
}

fn write_and_flush(decoder: &mut dyn Decoder, input: &[u8]) -> io::Result<usize> {
    let consumed_length = decoder.write(input)?;
    decoder.flush()?;
    Ok(consumed_length)
}
