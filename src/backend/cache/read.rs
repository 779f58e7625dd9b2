//! A read request on a cached route, and its cache keys.

use bytes::Bytes;
use http::Method;

use super::key::encode_public_url;
use crate::config::{CachePolicy, Digest};
use crate::ratelimit::SubjectId;
use crate::upstream::{BufferedBody, UpstreamRequest};

/// A read on a cached route.
#[derive(Clone)]
pub struct Read {
    pub request: UpstreamRequest,
    /// The body of a POST request that only reads.
    pub body: Option<Bytes>,
    pub policy: CachePolicy,
    pub subject: SubjectId,
    /// The hash of everything that identifies the user. `None` if `policy.shared` is set.
    pub user_identity: Option<Digest>,
}

impl Read {
    pub(super) fn create_body_source(&self) -> BufferedBody {
        self.body.clone().map(BufferedBody::new).unwrap_or_default()
    }

    pub(super) fn compute_key(&self) -> Digest {
        let UpstreamRequest { upstream, method, target, host, headers, .. } = &self.request;
        Digest::compute_from_parts([
            &upstream.fingerprint.to_be_bytes()[..],
            if method == Method::HEAD { b"GET" } else { method.as_str().as_bytes() },
            target.as_bytes(),
            host.as_ref().map_or(&[], |host| host.as_bytes()),
            &encode_public_url(headers),
            self.body.as_deref().unwrap_or_default(),
            self.user_identity.as_ref().map_or(&[], |identity| &identity.0),
        ])
    }

    /// Returns the key of the variant that the request's values of the `Vary` headers `names` select.
    pub(super) fn compute_variant_key(&self, primary_key: Digest, names: &[String]) -> Digest {
        let values = names
            .iter()
            .flat_map(|name| [name.as_bytes(), b"\n"].into_iter().chain(self.request.headers.get_all(name)));
        Digest::compute_from_parts([&primary_key.0[..]].into_iter().chain(values))
    }
}
