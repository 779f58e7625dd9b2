//! Validates `[server]`, `[metrics]`, `[admin]`, `[log]`, `[auth]`, `[cors]` and `[caps]`.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};

use http::HeaderName;
use url::Url;

use super::tls;
use super::values::{MAX_COUNT, parse_enum, parse_header_name, parse_positive_duration, parse_size, validate_range};
use crate::config::diagnostic::Diagnostics;
use crate::config::error::invalid;
use crate::config::serde_helpers::SpannedString;
use crate::config::{Admin, Auth, Caps, Cors, InvalidValue, Log, Overrides, Secret, Server, raw};
use crate::http::parse_network;
use crate::ratelimit::{Micros, SECOND, parse_duration};

const MIN_ADMIN_TOKEN_LENGTH: usize = 16;

pub(super) fn build_server(raw: &raw::Server, overrides: &Overrides, diagnostics: &mut Diagnostics<'_>) -> Server {
    let core_count = std::thread::available_parallelism().map_or(1, usize::from);
    let parse_trusted_proxy = |text: &str| {
        parse_network(text).ok_or_else(|| invalid!("`{text}` is not an IP address or a CIDR range such as 10.0.0.0/8"))
    };
    Server {
        listen: resolve_listen_address(&raw.listen, overrides.listen.as_deref(), 8080, diagnostics),
        threads: validate_range(&raw.threads, 1..=1024, diagnostics).map_or(core_count, |threads| threads as usize),
        trusted_proxies: raw
            .trusted_proxies
            .iter()
            .filter_map(|text| diagnostics.parse_value(text, parse_trusted_proxy))
            .collect(),
        tls: raw.tls.as_ref().and_then(|raw| tls::build_server_config(raw, diagnostics)),
        drain_delay: diagnostics.parse_optional(&raw.drain_delay, parse_duration).unwrap_or(Micros::ZERO),
        shadow: raw.shadow,
    }
}

pub(super) fn resolve_metrics_address(
    raw: &raw::Metrics,
    overrides: &Overrides,
    diagnostics: &mut Diagnostics<'_>,
) -> SocketAddr {
    resolve_listen_address(&raw.listen, overrides.metrics_listen.as_deref(), 9880, diagnostics)
}

fn resolve_listen_address(
    raw: &Option<SpannedString>,
    override_value: Option<&str>,
    default_port: u16,
    diagnostics: &mut Diagnostics<'_>,
) -> SocketAddr {
    let parse = |text: &str| {
        let addresses = text.trim().to_socket_addrs().ok();
        let address = addresses.and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
        address.ok_or_else(|| {
            invalid!(
                "`{text}` is not an address and port such as \"127.0.0.1:{default_port}\" or \"0.0.0.0:{default_port}\""
            )
        })
    };
    let address = match override_value {
        Some(text) => parse(text).map_err(|message| diagnostics.report(None, message)).ok(),
        None => diagnostics.parse_optional(raw, parse),
    };
    address.unwrap_or((Ipv4Addr::LOCALHOST, default_port).into())
}

pub(super) fn build_admin(raw: &raw::Admin, diagnostics: &mut Diagnostics<'_>) -> Option<Admin> {
    let listen = resolve_listen_address(&raw.listen, None, 9881, diagnostics);
    Some(Admin { listen, token: diagnostics.parse_value(&raw.token, parse_admin_token)? })
}

fn parse_admin_token(text: &str) -> Result<Secret, InvalidValue> {
    match text.chars().count() {
        MIN_ADMIN_TOKEN_LENGTH.. => Secret::parse(text),
        length => Err(invalid!(
            "must have at least {MIN_ADMIN_TOKEN_LENGTH} characters, but has {length}; \
             generate one with `openssl rand -hex 32`"
        )),
    }
}

pub(super) fn build_log(raw: &raw::Log, diagnostics: &mut Diagnostics<'_>) -> Log {
    Log {
        access: raw.access.unwrap_or(true),
        json: diagnostics.parse_optional(&raw.format, parse_enum("format", &[("json", true), ("text", false)])),
    }
}

pub(super) fn build_auth(raw: &raw::Auth, diagnostics: &mut Diagnostics<'_>) -> Auth {
    let header = diagnostics.parse_optional(&raw.header, parse_header_name);
    Auth { header: header.unwrap_or(HeaderName::from_static("x-api-key")), forward: raw.forward }
}

pub(super) fn build_cors(raw: &raw::Cors, diagnostics: &mut Diagnostics<'_>) -> Cors {
    let credentials = raw.credentials.unwrap_or(false);
    let parse_origin = |text: &str| match Url::parse(text) {
        _ if text == "*" && credentials => Err(invalid!(
            "`*` cannot be combined with `credentials`, because any site could send authenticated requests; \
             list the origins"
        )),
        _ if text == "*" => Ok(text.to_owned()),
        Ok(url) if url.has_host() && url.path().len() <= 1 && url.query().is_none() && !text.contains('*') => {
            Ok(url[..url::Position::AfterPort].to_owned())
        }
        _ => Err(invalid!("`{text}` is not an origin such as \"https://app.example.com\"")),
    };
    Cors {
        origins: raw.origins.iter().filter_map(|text| diagnostics.parse_value(text, parse_origin)).collect(),
        credentials,
    }
}

pub(super) fn build_caps(raw: &raw::Caps, diagnostics: &mut Diagnostics<'_>) -> Caps {
    let parse_header_size = |text: &str| match parse_size(text)? {
        bytes if (1 << 10..=1 << 20).contains(&bytes) => Ok(bytes),
        _ => Err(invalid!("`{text}` is out of range: must be from 1KiB to 1MiB")),
    };
    Caps {
        header_size: diagnostics.parse_optional(&raw.header_size, parse_header_size).unwrap_or(32 << 10) as usize,
        header_time: diagnostics.parse_optional(&raw.header_time, parse_positive_duration).unwrap_or(10 * SECOND),
        idle_time: diagnostics.parse_optional(&raw.idle_time, parse_positive_duration).unwrap_or(75 * SECOND),
        stall_time: diagnostics.parse_optional(&raw.stall_time, parse_positive_duration).unwrap_or(60 * SECOND),
        connect_time: diagnostics.parse_optional(&raw.connect_time, parse_positive_duration).unwrap_or(5 * SECOND),
        held_body: diagnostics.parse_optional(&raw.held_body, parse_size).unwrap_or(10 << 20) as usize,
        held_bodies: diagnostics.parse_optional(&raw.held_bodies, parse_size).unwrap_or(512 << 20) as usize,
        waiters_per_caller: validate_range(&raw.waiters_per_caller, 1..=MAX_COUNT, diagnostics).unwrap_or(10_000)
            as usize,
        waiters: validate_range(&raw.waiters, 1..=MAX_COUNT, diagnostics).unwrap_or(50_000) as usize,
        cache_size: diagnostics.parse_optional(&raw.cache_size, parse_size).unwrap_or(128 << 20),
        table_size: diagnostics.parse_optional(&raw.table_size, parse_size).unwrap_or(256 << 20) as usize,
        addresses: validate_range(&raw.addresses, 1..=MAX_COUNT, diagnostics).unwrap_or(250_000) as usize,
    }
}
