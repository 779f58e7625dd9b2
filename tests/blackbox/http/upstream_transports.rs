//! The ways to reach an upstream: TLS, a Unix socket, a host name.

use std::net::SocketAddr;

use futures_util::future::join_all;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::copy_bidirectional;
use tokio::net::{TcpStream, UnixListener};

use super::certificates::{CertificateAuthority, Identity};
use super::*;
use crate::support::{Config, RawUpstream, RequestBuilderExt, TestEnvironment, Tollgate, Upstream, wait_until};

/// Terminates TLS in front of `upstream`.
fn start_tls_terminator(upstream: SocketAddr, identity: &Identity) -> RawUpstream {
    let acceptor = identity.build_acceptor();
    RawUpstream::with_handler(move |connection, _| {
        let handshake = acceptor.accept(connection.stream);
        async move {
            if let Ok(mut downstream) = handshake.await {
                let _ = copy_bidirectional(&mut downstream, &mut TcpStream::connect(upstream).await.unwrap()).await;
            }
        }
    })
}

async fn start_with_ca_file(authority: &CertificateAuthority, url: &str) -> Tollgate {
    TestEnvironment::new(&Config::public(url).upstream("ca_file = \"ca.pem\"").tables("[server]\nthreads = 1"))
        .file("ca.pem", authority.pem())
        .start()
        .await
}

#[tokio::test]
async fn https_upstream_is_reached_by_name_or_address_over_one_connection() {
    let (authority, upstream) = (CertificateAuthority::new(), Upstream::with_handler(|request| async { request.body }));
    for host in ["localhost", "127.0.0.1"] {
        let tls_upstream = start_tls_terminator(upstream.address(), &authority.issue(host));
        let authority_part = format!("{host}:{}", tls_upstream.address().port());
        let tollgate = start_with_ca_file(&authority, &format!("https://{authority_part}")).await;
        for body in [build_pattern(0), build_pattern(8 * MIB), build_pattern(5)] {
            let response = tollgate.post("/").body(body.clone()).fetch().await;
            assert!(response.status == 200 && response.body == body);
        }
        assert_eq!(
            (upstream.last_request().header("host"), tls_upstream.connection_count()),
            (Some(&*authority_part), 1)
        );
    }
}

#[tokio::test]
async fn invalid_certificate_returns_502_and_logs_reason() {
    let (authority, upstream) = (CertificateAuthority::new(), Upstream::start());
    for (host, identity, reason) in [
        ("localhost", CertificateAuthority::new().issue("localhost"), "UnknownIssuer"),
        ("127.0.0.1", CertificateAuthority::new().issue("127.0.0.1"), "UnknownIssuer"),
        ("localhost", authority.issue("other.test"), "not valid for name"),
        ("127.0.0.1", authority.issue("localhost"), "not valid for name"),
        ("localhost", authority.issue_expired("localhost"), "expired"),
    ] {
        let tls_upstream = start_tls_terminator(upstream.address(), &identity);
        let tollgate =
            start_with_ca_file(&authority, &format!("https://{host}:{}", tls_upstream.address().port())).await;
        assert_eq!(tollgate.get("/").fetch().await.status, 502);
        tollgate.wait_for_log(reason).await;
    }
    assert_eq!(upstream.request_count(), 0);
}

#[tokio::test]
async fn without_ca_file_only_system_ca_certificates_are_trusted() {
    let (authority, upstream) = (CertificateAuthority::new(), Upstream::start());
    let tls_upstream = start_tls_terminator(upstream.address(), &authority.issue("127.0.0.1"));
    let build_environment = || {
        TestEnvironment::new(&Config::public(&format!("https://{}", tls_upstream.address())))
            .file("ca.pem", authority.pem())
    };
    assert_eq!(build_environment().start().await.get("/").fetch().await.status, 502);
    assert_eq!(build_environment().env("SSL_CERT_FILE", "ca.pem").start().await.get("/").fetch().await.status, 200);
}

#[tokio::test]
async fn changed_ca_file_is_reloaded() {
    let (authority, upstream) = (CertificateAuthority::new(), Upstream::start());
    let tls_upstream = start_tls_terminator(upstream.address(), &authority.issue("127.0.0.1"));
    let tollgate = start_with_ca_file(&authority, &format!("https://{}", tls_upstream.address())).await;
    assert_eq!(tollgate.get("/").fetch().await.status, 200);
    tollgate.write_file("ca.pem", CertificateAuthority::new().pem());
    wait_until("the old CA certificate is no longer trusted", async || tollgate.get("/").fetch().await.status == 502)
        .await;
}

#[tokio::test]
async fn ca_file_that_is_missing_or_holds_no_certificate_fails_startup() {
    let build_environment =
        || TestEnvironment::new(&Config::public("https://127.0.0.1:1").upstream("ca_file = \"ca.pem\""));
    for environment in [build_environment(), build_environment().file("ca.pem", "hello")] {
        let error = environment.expect_start_failure().await;
        assert!(error.contains("ca.pem") && !error.contains("panicked"), "{error}");
    }
}

#[tokio::test]
async fn unix_socket_upstream_is_served_even_when_its_queue_is_short() {
    let upstream = Upstream::with_handler(|request| async { request.body });
    let tollgate = Tollgate::start(&Config::public("unix:api.sock")).await;
    assert_eq!(tollgate.get("/").fetch().await.status, 502);
    tollgate.wait_for_log("api.sock").await;

    let socket = Socket::new(Domain::UNIX, Type::STREAM, None).unwrap();
    socket.bind(&SockAddr::unix(tollgate.path("api.sock")).unwrap()).unwrap();
    socket.listen(1).unwrap();
    socket.set_nonblocking(true).unwrap();
    let (listener, address) =
        (UnixListener::from_std(std::os::fd::OwnedFd::from(socket).into()).unwrap(), upstream.address());
    let mut clients = Vec::new();
    for _ in 0..20 {
        clients.push(connect_and_send(&tollgate, GET).await);
    }
    tollgate.wait_for_gauge("tollgate_connections", 21).await;
    tokio::spawn(async move {
        while let Ok((mut downstream, _)) = listener.accept().await {
            let mut upstream = TcpStream::connect(address).await.unwrap();
            tokio::spawn(async move { copy_bidirectional(&mut downstream, &mut upstream).await });
        }
    });
    assert_eq!(join_all(clients.iter_mut().map(read_status)).await, [200; 20]);
    assert!(tollgate.post("/a?b").body(build_pattern(MIB)).fetch().await.body == build_pattern(MIB));
    assert_eq!((&*upstream.last_request().target, upstream.last_request().header("host")), ("/a?b", Some("localhost")));
}
