//! Reserves loopback ports for child processes, which cannot be handed a bound socket.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;

use socket2::{Domain, Socket, Type};

/// Below the ephemeral port range, so that no outgoing connection can use a reserved port.
/// The same goes for the port 10,000 higher, which a Redis Cluster node also opens.
const PORT_RANGE: Range<u16> = 12_000..22_000;

/// A port that no other test, in this process or another, gets until this is dropped.
///
/// Nothing listens on it, so it also serves as an address that refuses connections.
pub struct Port {
    address: SocketAddr,
    _lock: File,
}

impl Port {
    pub fn reserve() -> Self {
        std::iter::repeat_with(|| rand::random_range(PORT_RANGE))
            .take(1000)
            .find_map(Self::try_reserve)
            .expect("a free loopback port")
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn number(&self) -> u16 {
        self.address.port()
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    fn try_reserve(number: u16) -> Option<Self> {
        let user = std::env::var("USER").unwrap_or_default();
        let locks = std::env::temp_dir().join(format!("tollgate-test-ports-{user}"));
        fs::create_dir_all(&locks).expect("a directory for port locks");
        let lock = File::create(locks.join(number.to_string())).expect("a lock file");
        lock.try_lock().ok()?;

        // The probe never listens: a child that is being forked briefly inherits the socket,
        // and a listening copy would prevent the server from binding the port.
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, number));
        let probe = Socket::new(Domain::IPV4, Type::STREAM, None).expect("a socket");
        probe.set_reuse_address(true).expect("SO_REUSEADDR");
        probe.bind(&address.into()).ok()?;
        Some(Self { address, _lock: lock })
    }
}
