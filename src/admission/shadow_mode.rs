//! Shadow mode (`server.shadow`): rejections are recorded, and the requests are forwarded.

use crate::config::Config;
use crate::error::Rejection;

/// A rejection that shadow mode records and does not enforce.
pub type ShadowRejection = Rejection;

/// Decides whether `rejection` is enforced. Returns `Err` if it is, and `Ok` if it is only to be recorded.
///
/// `exposes_credentials` means that forwarding the request would let a client use the upstream's `headers` without
/// authorization. Such a rejection is enforced in shadow mode too.
pub(super) fn apply_shadow_mode(
    config: &Config,
    rejection: Rejection,
    exposes_credentials: bool,
) -> Result<ShadowRejection, Rejection> {
    if is_enforcing(config) || exposes_credentials { Err(rejection) } else { Ok(rejection) }
}

/// False in shadow mode, which also disables everything else that a client could observe: waiting, `max_body`,
/// rate-limit headers, automatic bans, revocation, and the removal of the key from the upstream request.
pub fn is_enforcing(config: &Config) -> bool {
    !config.server.shadow
}
