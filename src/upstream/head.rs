//! Parses a response head directly into the header lines that are forwarded. No I/O.

use std::mem::MaybeUninit;

use http::StatusCode;
use smallvec::SmallVec;

use super::connection_auth::{AuthSignals, has_challenge_token};
use crate::error::{ProxyError, UpstreamError};
use crate::http::h1::Framing;
use crate::http::{HeaderBlock, is_hop_by_hop, is_one_of, split_list};

pub(super) const INVALID_RESPONSE: ProxyError = ProxyError::Upstream(UpstreamError::InvalidResponse(
    "The upstream closed the connection early, or its response is not valid HTTP.",
));
const MAX_HEADERS: usize = 256;

pub(super) struct ResponseHead {
    pub status: StatusCode,
    /// Without `Date`, framing headers and hop-by-hop headers.
    pub headers: HeaderBlock,
    /// The `Content-Length`, even if no body follows.
    pub length: Option<u64>,
    /// How the body is delimited, by RFC 9112 §6.3.
    pub framing: Framing,
    pub is_keep_alive: bool,
    /// Whether `Connection` lists anything other than `keep-alive` and `close`.
    pub has_hop_by_hop_options: bool,
    pub is_websocket: bool,
    pub auth_signals: AuthSignals,
}

impl ResponseHead {
    pub fn parse(bytes: &[u8], is_head_request: bool) -> Result<Self, ProxyError> {
        let (mut header_slots, mut head) =
            ([const { MaybeUninit::uninit() }; MAX_HEADERS], httparse::Response::new(&mut []));
        // RFC 9112 §5.1 and §5.2 require a proxy to repair both of these in a response.
        let mut parser = httparse::ParserConfig::default();
        parser.allow_spaces_after_header_name_in_responses(true).allow_obsolete_multiline_headers_in_responses(true);
        if parser.parse_response_with_uninit_headers(&mut head, bytes, &mut header_slots)
            != Ok(httparse::Status::Complete(bytes.len()))
        {
            return Err(INVALID_RESPONSE);
        }
        let status = head.code.and_then(|code| StatusCode::from_u16(code).ok()).ok_or(INVALID_RESPONSE)?;
        let mut headers = HeaderBlock::with_capacity(bytes.len() + 256);
        let (mut length, mut is_chunked, mut is_websocket, mut options) =
            (None, false, false, SmallVec::<&[u8], 2>::new());
        let mut auth_signals = AuthSignals::default();
        for httparse::Header { name, value } in head.headers.iter() {
            if name.eq_ignore_ascii_case("content-length") {
                for digits in value.split(|&byte| byte == b',') {
                    length = Some(
                        parse_decimal(digits.trim_ascii())
                            .filter(|new| length.is_none_or(|old| old == *new))
                            .ok_or(INVALID_RESPONSE)?,
                    );
                }
            } else if name.eq_ignore_ascii_case("transfer-encoding") {
                if std::mem::replace(&mut is_chunked, true) || !value.eq_ignore_ascii_case(b"chunked") {
                    return Err(ProxyError::Upstream(UpstreamError::InvalidResponse(
                        "The upstream used a transfer coding other than chunked.",
                    )));
                }
            } else if name.eq_ignore_ascii_case("connection") {
                options.extend(split_list(value));
            } else if name.eq_ignore_ascii_case("upgrade") {
                is_websocket = value.eq_ignore_ascii_case(b"websocket");
            } else if name.eq_ignore_ascii_case("persistent-auth") {
                // Not forwarded: the client's next request uses another upstream connection.
                auth_signals.has_persistent_auth |= !value.eq_ignore_ascii_case(b"false");
            } else if !is_hop_by_hop(name.as_bytes()) && !name.eq_ignore_ascii_case("date") {
                auth_signals.has_token |= name.eq_ignore_ascii_case("www-authenticate") && has_challenge_token(value);
                if memchr::memchr(b'\n', value).is_none() {
                    headers.add(name, value);
                } else {
                    headers.add(
                        name,
                        value.iter().map(|&byte| if b"\r\n".contains(&byte) { b' ' } else { byte }).collect::<Vec<_>>(),
                    );
                }
            }
        }
        let has_option = |name: &[u8]| options.iter().any(|option| option.eq_ignore_ascii_case(name));
        let has_hop_by_hop_options = options.iter().any(|option| !is_one_of(option, &["keep-alive", "close"]));
        if options.iter().any(|option| !option.eq_ignore_ascii_case(b"keep-alive")) {
            headers.retain(|name| !has_option(name));
        }
        let is_http11 = head.version == Some(1);
        // A response with conflicting framing is read as chunked, and its connection is not reused.
        let is_ambiguous = is_chunked && (length.is_some() || !is_http11);
        let framing = match length {
            _ if is_head_request || matches!(status.as_u16(), 100..=199 | 204 | 304) => Framing::Empty,
            _ if is_chunked => Framing::Chunked,
            Some(length) => Framing::Length(length),
            None => Framing::UntilClose,
        };
        let is_keep_alive = (is_http11 || has_option(b"keep-alive"))
            && !has_option(b"close")
            && !is_ambiguous
            && framing != Framing::UntilClose;
        Ok(Self {
            status,
            headers,
            length: length.filter(|_| !is_chunked),
            framing,
            is_keep_alive,
            has_hop_by_hop_options,
            is_websocket,
            auth_signals,
        })
    }
}

fn parse_decimal(digits: &[u8]) -> Option<u64> {
    let append_digit = |sum: u64, digit: &u8| sum.checked_mul(10)?.checked_add(char::from(*digit).to_digit(10)?.into());
    digits.iter().try_fold(0, append_digit).filter(|_| !digits.is_empty())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::build_proptest_config;

    fn parse_head(lines: &str) -> Result<ResponseHead, ProxyError> {
        ResponseHead::parse(format!("{lines}\r\n\r\n").as_bytes(), false)
    }

    #[test]
    fn connection_is_reused_only_with_unambiguous_framing() {
        for (lines, framing, is_keep_alive) in [
            ("HTTP/1.1 200 OK\r\nContent-Length: 5, 5\r\ncontent-length: 5", Framing::Length(5), true),
            ("HTTP/1.1 304 \r\nContent-Length: 5", Framing::Empty, true),
            ("HTTP/1.1 200 OK\r\nTransfer-Encoding: Chunked", Framing::Chunked, true),
            ("HTTP/1.1 200 OK\r\nContent-Length: 5\r\nTransfer-Encoding: chunked", Framing::Chunked, false),
            ("HTTP/1.1 200 OK\r\nContent-Length: 5\r\nConnection: keep-alive, close", Framing::Length(5), false),
            ("HTTP/1.0 200 OK\r\nContent-Length: 5", Framing::Length(5), false),
            ("HTTP/1.0 200 OK\r\nContent-Length: 5\r\nConnection: Keep-Alive", Framing::Length(5), true),
            ("HTTP/1.1 200 OK", Framing::UntilClose, false),
        ] {
            let head = parse_head(lines).unwrap();
            assert_eq!((head.framing, head.is_keep_alive), (framing, is_keep_alive), "{lines}");
        }
        for length in ["", "+5", "5, 6", "0x5", "5 5", "99999999999999999999"] {
            assert!(parse_head(&format!("HTTP/1.1 200 OK\r\nContent-Length: {length}")).is_err(), "{length}");
        }
    }

    proptest! {
        #![proptest_config(build_proptest_config(512))]

        #[test]
        fn forwarded_header_never_contains_line_break(lines in "(\r?\n(A|B-b|Connection) ?:[ab, \t]{0,4}(\r?\n[ \t]a|\r|)){0,5}") {
            for head in parse_head(&format!("HTTP/1.1 200 OK{lines}")).iter() {
                let lines = head.headers.as_bytes().split_inclusive(|&byte| byte == b'\n');
                prop_assert!(lines.into_iter().all(|line| b"AB".contains(&line[0]) && !line[..line.len() - 2].contains(&b'\r')));
            }
        }
    }
}
