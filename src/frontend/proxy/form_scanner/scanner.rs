//! Selects the formats in which a server can read a request body, and collects the overrides found in any of them.

use http::header::CONTENT_TYPE;
use pingora_http::RequestHeader;

use super::decompressor::Decompressor;
use super::json::JsonScanner;
use super::multipart::{MultipartScanner, parse_boundary_prefix};
use super::url_encoded::UrlEncodedScanner;
use crate::error::Rejection;
use crate::http::{split_list, starts_with_ignore_case};

const MAX_VALUE_COUNT: usize = 8;

pub struct FormScanner {
    /// Scans the body as received, even if it is compressed, because some servers ignore `Content-Encoding`.
    raw: FormatScanners,
    decompressed: Option<(Decompressor, FormatScanners)>,
    /// The distinct values found so far.
    values: Vec<Vec<u8>>,
}

/// A request with conflicting `Content-Type` headers is scanned in each of their formats.
struct FormatScanners {
    url_encoded: Option<UrlEncodedScanner>,
    multipart: Option<MultipartScanner>,
    json: Option<JsonScanner>,
}

impl FormScanner {
    /// Returns a scanner if a server can read an override from the body of the POST request `head`.
    ///
    /// JSON and compressed bodies are costly to scan, so they are scanned only if `is_method_dependent`, which means
    /// that another method can select another route. `max_body` limits the decompressed size.
    pub fn for_request(
        head: &RequestHeader,
        is_method_dependent: bool,
        max_body: u64,
    ) -> Result<Option<Box<Self>>, Rejection> {
        let Some(raw) = FormatScanners::for_request(head, is_method_dependent) else { return Ok(None) };
        let decompressor = if is_method_dependent { Decompressor::for_request(head, max_body)? } else { None };
        let decompressed =
            decompressor.and_then(|decompressor| Some((decompressor, FormatScanners::for_request(head, true)?)));
        Ok(Some(Box::new(Self { raw, decompressed, values: Vec::new() })))
    }

    pub fn is_decompressing(&self) -> bool {
        self.decompressed.is_some()
    }

    pub fn get_values(&self) -> &[Vec<u8>] {
        &self.values
    }

    /// Returns true if `chunk` completes a value that was not found before.
    pub fn scan_chunk(&mut self, chunk: &[u8], is_last: bool) -> Result<bool, Rejection> {
        let (previous_count, values) = (self.values.len(), &mut self.values);
        let mut add_value = |value: &[u8]| {
            if values.len() <= MAX_VALUE_COUNT && !values.iter().any(|known| known == value) {
                values.push(value.to_vec());
            }
        };
        self.raw.scan_chunk(chunk, is_last, &mut add_value)?;
        if let Some((decompressor, scanners)) = &mut self.decompressed {
            decompressor.decompress_chunk(chunk, |output| scanners.scan_chunk(output, false, &mut add_value))?;
            scanners.scan_chunk(b"", is_last, &mut add_value)?;
        }
        if self.values.len() > MAX_VALUE_COUNT {
            let message = format!("The request body has more than {MAX_VALUE_COUNT} different method overrides.");
            return Err(Rejection::bad_request(message));
        }
        Ok(self.values.len() > previous_count)
    }
}

impl FormatScanners {
    fn for_request(head: &RequestHeader, includes_json: bool) -> Option<Self> {
        let content_types = head.headers.get_all(CONTENT_TYPE);
        let (mut has_type, mut is_url_encoded, mut is_multipart, mut is_json) = (false, false, false, false);
        for media_type in content_types.iter().flat_map(|value| split_list(value.as_bytes())) {
            has_type |= !media_type.starts_with(b";");
            is_url_encoded |= starts_with_ignore_case(media_type, "application/x-www-form-urlencoded");
            is_multipart |= starts_with_ignore_case(media_type, "multipart/");
            is_json |= includes_json && has_json_marker(media_type);
        }
        let boundary = match (is_multipart, content_types.iter().next()) {
            (true, Some(value)) if content_types.iter().count() == 1 => parse_boundary_prefix(value.as_bytes()),
            _ => &[],
        };
        // Rack reads a body as URL-encoded if it has no `Content-Type`, or is multipart without a boundary.
        is_url_encoded |= !has_type || (is_multipart && boundary.is_empty());
        (is_url_encoded || is_multipart || is_json).then(|| Self {
            url_encoded: is_url_encoded.then(UrlEncodedScanner::default),
            multipart: is_multipart.then(|| MultipartScanner::new(boundary)),
            json: is_json.then(JsonScanner::default),
        })
    }

    fn scan_chunk(&mut self, chunk: &[u8], is_last: bool, add_value: &mut impl FnMut(&[u8])) -> Result<(), Rejection> {
        if let Some(scanner) = &mut self.url_encoded {
            scanner.scan_chunk(chunk, add_value);
            scanner.scan_chunk(if is_last { b"&" } else { b"" }, add_value);
        }
        if let Some(scanner) = &mut self.multipart {
            scanner.scan_chunk(chunk, add_value)?;
            scanner.scan_chunk(if is_last { b"\r\n--" } else { b"" }, add_value)?;
        }
        if let Some(scanner) = &mut self.json {
            scanner.scan_chunk(chunk, add_value);
        }
        Ok(())
    }
}

/// Laravel parses a body as JSON if its `Content-Type` contains `/json` or `+json` at any position.
fn has_json_marker(media_type: &[u8]) -> bool {
    memchr::memchr2_iter(b'/', b'+', media_type).any(|index| starts_with_ignore_case(&media_type[index + 1..], "json"))
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use flate2::Compression;
    use flate2::read::{DeflateEncoder, GzEncoder, ZlibEncoder};

    use super::*;

    const FORM_TYPE: &str = "application/x-www-form-urlencoded";

    fn scan_body(content_type: &str, coding: &str, body: &[u8], chunk_length: usize) -> Result<Vec<String>, Rejection> {
        let mut head = RequestHeader::build("POST", b"/", None).unwrap();
        head.insert_header(CONTENT_TYPE, content_type).unwrap();
        head.insert_header("content-encoding", coding).unwrap();
        let mut scanner = FormScanner::for_request(&head, true, u64::MAX)?.unwrap();
        for chunk in body.chunks(chunk_length) {
            scanner.scan_chunk(chunk, false)?;
        }
        scanner.scan_chunk(b"", true)?;
        Ok(scanner.get_values().iter().map(|value| str::from_utf8(value).unwrap().trim().to_owned()).collect())
    }

    fn read_all(mut reader: impl Read) -> Vec<u8> {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).unwrap();
        bytes
    }

    fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
        read_all(GzEncoder::new(bytes, Compression::default()))
    }

    /// Scans `body` in every supported coding and with every chunk length.
    #[track_caller]
    fn assert_values(content_type: &str, body: &str, expected: &[&str]) {
        let (bytes, level) = (body.as_bytes(), Compression::default());
        let (first_half, second_half) = bytes.split_at(bytes.len() / 2);
        for (coding, encoded) in [
            ("identity", bytes.to_vec()),
            ("gzip", compress_gzip(bytes)),
            ("X-Gzip", [compress_gzip(first_half), compress_gzip(second_half)].concat()),
            ("deflate", read_all(ZlibEncoder::new(bytes, level))),
            ("deflate", read_all(DeflateEncoder::new(bytes, level))),
        ] {
            for chunk_length in 1..=encoded.len() {
                let mut values = scan_body(content_type, coding, &encoded, chunk_length).unwrap();
                // Deflate can store short input verbatim, where the scan of the raw bytes finds further values.
                values.retain(|value| coding == "identity" || expected.contains(&value.as_str()));
                assert_eq!(values, expected, "coding={coding} chunk_length={chunk_length} body={body}");
            }
        }
    }

    #[test]
    fn vendor_parameters_are_found() {
        let body = "httpMethod=a&$method=b&_HttpMethod=PUT&%24httpMethod=GET&_HttpMethods=c";
        assert_values(FORM_TYPE, body, &["PUT", "GET"]);
    }

    #[test]
    fn only_top_level_json_key_is_found() {
        let body = r#" {"a\\":[1,{"b":"}\""}],"_method" : "PUT","\u005fmethod":"\u0047ET"}"#;
        assert_values("application/vnd.api+JSON", body, &["PUT", "GET"]);
        for body in [
            r#"{"a":{"b":1,"_method":"PUT"},"c":["_method","PUT"],"payment_method":"PUT"}"#,
            r#"{"a":"_method","b":"\",\"_method\":\"PUT"}"#,
            r#"{"_method":null,"a":"PUT","_method":["PUT"],"_method":{"PUT":"PUT"}}"#,
            r#"[{"_method":"PUT"},"_method","PUT"]"#,
        ] {
            assert_values("application/json", body, &[]);
        }
    }

    #[test]
    fn invalid_compression_and_excessive_ratio_are_rejected() {
        let zlib = read_all(ZlibEncoder::new(&b"a=1"[..], Compression::default()));
        for (coding, body) in [
            ("gzip", b"a=1&b=2&c=3&d=4".to_vec()),
            ("deflate", vec![0xff; 16]),
            ("deflate", [&zlib[..], &zlib].concat()),
            ("gzip, gzip", compress_gzip(&compress_gzip(b"a=1"))),
        ] {
            assert!(matches!(scan_body(FORM_TYPE, coding, &body, 64), Err(Rejection::BadRequest(_))), "{coding}");
        }
        let member = compress_gzip(&[b'a'; 1 << 20]);
        assert_eq!(scan_body(FORM_TYPE, "gzip", &member, 4096), Ok(Vec::new()));
        assert!(matches!(scan_body(FORM_TYPE, "gzip", &member.repeat(16), 4096), Err(Rejection::BodyTooLarge { .. })));
    }

    #[test]
    fn url_encoded_values_are_found_with_any_chunk_length() {
        let body = format!("payment_method=a&b=_method=c&%5Fmethod=%50UT&{}.method=get&_method=x", "+%20".repeat(20));
        assert_values("application/x-www-form-urlencoded", &body, &["PUT", "get", "x"]);
        assert_values("multipart/form-data", "a=1&_method=PUT&b=2", &["PUT"]);
    }

    #[test]
    fn multipart_values_are_found_with_any_chunk_length() {
        let build_part =
            |name, content| format!("--abc\r\nContent-Disposition: form-data; name={name}\r\n\r\n{content}\r\n");
        let parts =
            build_part("a", "1") + &build_part("\"_method\"", "PUT") + &build_part("_method", "GET") + "--abc--";
        for parameters in ["boundary=abc", "boundary=\"abc\"", "boundary=x; boundary=abc", "boundary=\"a\\bc\""] {
            assert_values(&format!("multipart/form-data; {parameters}"), &parts, &["PUT", "GET"]);
        }
        let file = build_part("file", "<!-- form --> <input name=\"_method\">\n\n\r\n\r\nDELETE") + "--abc--";
        assert_values("multipart/form-data; boundary=abc", &file, &[]);
    }
}
