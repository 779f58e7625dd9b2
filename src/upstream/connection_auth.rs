//! Detects authentication that applies to a connection instead of a request: NTLM, Negotiate and Kerberos. No I/O.

use http::StatusCode;

use super::UpstreamRequest;
use crate::http::{HeaderBlock, split_list, starts_with_ignore_case};

const SCHEMES: [&str; 4] = ["ntlm", "negotiate", "nego2", "kerberos"];

/// Which requests may use a connection next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reuse {
    AnyClient,
    /// Only the next step of the handshake, from the downstream connection with this id.
    Handshake(u64),
    Never,
}

/// What a response's headers show about its connection's authentication.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct AuthSignals {
    /// `WWW-Authenticate` has one of `SCHEMES` with a token.
    pub has_token: bool,
    pub has_persistent_auth: bool,
}

/// Returns true if a `WWW-Authenticate` value has one of `SCHEMES` with a token.
pub(super) fn has_challenge_token(value: &[u8]) -> bool {
    split_list(value).any(|challenge| has_scheme(challenge) && challenge.iter().any(u8::is_ascii_whitespace))
}

/// Returns true if an `Authorization` header has one of `SCHEMES`. It runs for every request, so it splits no line.
pub(super) fn has_connection_credentials(headers: &HeaderBlock) -> bool {
    const PREFIX: &str = "authorization:";
    let bytes = headers.as_bytes();
    let line_starts = std::iter::once(0).chain(memchr::memchr_iter(b'\n', bytes).map(|index| index + 1));
    line_starts
        .map(|start| &bytes[start..])
        .any(|line| starts_with_ignore_case(line, PREFIX) && has_scheme(line[PREFIX.len()..].trim_ascii_start()))
}

/// An authenticated connection is not reused even for the same downstream connection, because a load balancer may
/// send several clients' requests on that one.
pub(super) fn decide_reuse(request: &UpstreamRequest, status: StatusCode, signals: AuthSignals) -> Reuse {
    if has_connection_credentials(&request.headers) {
        let is_handshake = status == StatusCode::UNAUTHORIZED && signals.has_token;
        return request.downstream_connection_id.filter(|_| is_handshake).map_or(Reuse::Never, Reuse::Handshake);
    }
    // An `Authorization` from the upstream's `headers` setting is the same for all clients.
    let has_client_identity =
        (signals.has_token || signals.has_persistent_auth) && !request.upstream.sets_header(b"authorization");
    if has_client_identity { Reuse::Never } else { Reuse::AnyClient }
}

fn has_scheme(value: &[u8]) -> bool {
    SCHEMES.iter().any(|scheme| starts_with_ignore_case(value, scheme))
}
