//! Loads certificates together with the config, so that an invalid one fails the load instead of a connection.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::config::diagnostic::Diagnostics;
use crate::config::error::invalid;
use crate::config::serde_helpers::SpannedString;
use crate::config::{InvalidValue, raw, read_text};

const VERSIONS_SUPPORTED: &str = "ring supports TLS 1.2 and 1.3";

static SYSTEM_CLIENT_CONFIG: LazyLock<Arc<ClientConfig>> =
    LazyLock::new(|| build_config_with_roots(rustls_native_certs::load_native_certs().certs));

pub(super) fn build_server_config(raw: &raw::Tls, diagnostics: &mut Diagnostics<'_>) -> Option<Arc<ServerConfig>> {
    let (cert, key) = (resolve_pem_path(&raw.cert, diagnostics), resolve_pem_path(&raw.key, diagnostics));
    let (cert, key) = (cert?, key?);
    let chain = diagnostics.parse_value(&raw.cert, |_| read_certificates(&cert))?;
    diagnostics.parse_value(&raw.key, |_| {
        let private_key = PrivateKeyDer::from_pem_slice(read_text(&key).map_err(InvalidValue::new)?.as_bytes())
            .map_err(|_| invalid!("{} contains no private key in PEM format", key.display()))?;
        let mut config = ServerConfig::builder_with_provider(build_crypto_provider())
            .with_safe_default_protocol_versions()
            .expect(VERSIONS_SUPPORTED)
            .with_no_client_auth()
            .with_single_cert(chain, private_key)
            .map_err(|error| {
                invalid!("the private key {} does not match the certificate {}: {error}", key.display(), cert.display())
            })?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok::<_, InvalidValue>(Arc::new(config))
    })
}

/// Trusts the CA certificates in `ca_file` or, without it, the system's.
pub(super) fn build_client_config(
    ca_file: Option<&SpannedString>,
    diagnostics: &mut Diagnostics<'_>,
) -> Option<Arc<ClientConfig>> {
    let Some(raw) = ca_file else {
        return Some(SYSTEM_CLIENT_CONFIG.clone());
    };
    let path = resolve_pem_path(raw, diagnostics)?;
    diagnostics.parse_value(raw, |_| read_certificates(&path).map(build_config_with_roots))
}

/// Returns the contents of a PEM file, which must contain at least one certificate.
pub(super) fn read_ca_file(raw: &SpannedString, diagnostics: &mut Diagnostics<'_>) -> Option<Vec<u8>> {
    let path = resolve_pem_path(raw, diagnostics)?;
    diagnostics.parse_value(raw, |_| {
        read_certificates(&path).and(read_text(&path).map_err(InvalidValue::new)).map(String::into_bytes)
    })
}

/// Rejects inline PEM data first, because a read error would print a private key as the file's name.
fn resolve_pem_path(raw: &SpannedString, diagnostics: &mut Diagnostics<'_>) -> Option<PathBuf> {
    if raw.contains("-----BEGIN") {
        diagnostics.report(raw.span(), "expected the path of a PEM file, not its contents");
        return None;
    }
    Some(diagnostics.watch_file(raw))
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, InvalidValue> {
    let certificates: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(read_text(path).map_err(InvalidValue::new)?.as_bytes()).collect();
    certificates
        .ok()
        .filter(|certificates| !certificates.is_empty())
        .ok_or_else(|| invalid!("{} contains no certificate in PEM format", path.display()))
}

fn build_config_with_roots(ca_certificates: Vec<CertificateDer<'static>>) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(ca_certificates);
    let mut config = ClientConfig::builder_with_provider(build_crypto_provider())
        .with_safe_default_protocol_versions()
        .expect(VERSIONS_SUPPORTED)
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Arc::new(config)
}

#[expect(deprecated, reason = "ring is the provider that pingora builds with")]
fn build_crypto_provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
