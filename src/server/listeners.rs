//! Binds the proxy, metrics and admin ports.

use std::net::SocketAddr;

use anyhow::Context;
use tokio::net::{TcpListener, TcpSocket};

use crate::config::Config;

const LISTEN_BACKLOG: u32 = 16_384;

pub(super) struct Listeners {
    pub proxy: TcpListener,
    pub metrics: TcpListener,
    pub admin: Option<TcpListener>,
}

impl Listeners {
    pub fn bind(config: &Config) -> anyhow::Result<Self> {
        Ok(Self {
            proxy: bind_listener(config.server.listen, "[server]")?,
            metrics: bind_listener(config.metrics_listen, "[metrics]")?,
            admin: config.admin.as_ref().map(|admin| bind_listener(admin.listen, "[admin]")).transpose()?,
        })
    }
}

fn bind_listener(address: SocketAddr, section: &str) -> anyhow::Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(LISTEN_BACKLOG)
    };
    listen().with_context(|| format!("cannot listen on {address} for {section}"))
}
