//! The header and parameter names with which web frameworks let a request override its method.

use percent_encoding::percent_decode;

use super::headers::is_same_cgi_name;

const HEADER_NAMES: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];
/// The longest override value that is parsed, in bytes.
pub const MAX_OVERRIDE_LENGTH: usize = 128;

pub fn is_override_header(name: &[u8]) -> bool {
    HEADER_NAMES.iter().any(|header| is_same_cgi_name(name, header.as_bytes()))
}

/// Returns true if a server can read the URL-encoded `name` as `_method`, `_HttpMethod` (Salesforce) or
/// `$httpMethod` (Google).
///
/// PHP drops leading spaces, reads `.` as `_` and ends a name at NUL. Rack drops brackets around a name.
pub fn is_override_parameter(name: &[u8]) -> bool {
    let mut bytes = percent_decode(name).skip_while(|byte| b" +[]".contains(byte));
    let suffixes: &[&str] = match bytes.next() {
        Some(b'_' | b'.') => &["method", "httpmethod"],
        Some(b'$') => &["httpmethod"],
        _ => return false,
    };
    let bytes = bytes.take_while(|byte| !b"[]\0".contains(byte)).map(|byte| byte.to_ascii_lowercase());
    suffixes.iter().any(|suffix| bytes.clone().eq(suffix.bytes()))
}
