//! State that an upstream sets for one client, or for the operator, reaches no other client.

use axum::response::AppendHeaders;

use crate::support::{ASH, Config, RawConnection, RawMessage, RawUpstream, RequestBuilderExt, Tollgate, Upstream};

const SINGLE_THREAD: &str = "limits = []\n[server]\nthreads = 1";

/// Authenticates a connection by the token `start` and then a user name, or by a name that starts with `direct`.
/// Each response body is the connection's user.
fn start_authenticating_upstream(scheme: &'static str) -> RawUpstream {
    RawUpstream::with_handler(move |mut connection, _| async move {
        let (mut user, mut is_challenged) = (String::new(), false);
        while let Some(request) = connection.read_message().await {
            let token = request.header("authorization").and_then(|value| value.split(' ').nth(1));
            if let Some(name) = token.filter(|token| is_challenged || token.starts_with("direct")) {
                name.clone_into(&mut user);
            }
            is_challenged = token == Some("start");
            let status = match (is_challenged, user.is_empty()) {
                (true, _) => format!("401 Unauthorized\r\nWWW-Authenticate: Basic realm=a, {scheme} challenge"),
                (false, true) => format!("401 Unauthorized\r\nWWW-Authenticate: {scheme}"),
                (false, false) => "200 OK".to_owned(),
            };
            connection.send(format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{user}", user.len())).await;
        }
    })
}

async fn send_request(connection: &mut RawConnection, authorization: Option<String>) -> RawMessage {
    let header = authorization.map(|value| format!("Authorization: {value}\r\n")).unwrap_or_default();
    connection.send_and_receive(format!("GET / HTTP/1.1\r\nHost: a\r\nx-api-key: {ASH}\r\n{header}\r\n")).await
}

#[tokio::test]
async fn handshake_completes_and_its_connection_serves_no_other_request() {
    for (scheme, settings) in [("NTLM", ""), ("negotiate", "limits = ['100/second']"), ("KERBEROS", "")] {
        let upstream = start_authenticating_upstream(scheme);
        let tollgate = Tollgate::start(&Config::quiet(&upstream.url()).upstream(settings).plan(SINGLE_THREAD)).await;
        let (mut first, mut second) =
            (RawConnection::connect(tollgate.address()).await, RawConnection::connect(tollgate.address()).await);
        let build_credentials = |token| Some(format!("{scheme} {token}"));
        assert_eq!(send_request(&mut first, build_credentials("start")).await.status(), 401);
        assert_eq!(send_request(&mut second, build_credentials("misty")).await.status(), 401, "{scheme}");
        assert_eq!(send_request(&mut first, None).await.status(), 401);
        assert_eq!(send_request(&mut first, build_credentials("ash")).await.text(), "ash", "{scheme}");
        for connection in [&mut second, &mut first] {
            assert_eq!(send_request(connection, None).await.status(), 401, "{scheme}");
        }
        assert_eq!(send_request(&mut first, build_credentials("direct-ash")).await.text(), "direct-ash");
        assert_eq!(send_request(&mut second, None).await.status(), 401, "{scheme}");
    }
}

#[tokio::test]
async fn persistent_auth_closes_connection_unless_credentials_are_configured() {
    for (settings, expected_connection_count) in [("", 3), ("headers = { Authorization = 'Negotiate operator' }", 1)] {
        let upstream = RawUpstream::with_handler(|mut connection, _| async move {
            while connection.read_message().await.is_some() {
                connection.send("HTTP/1.1 200 OK\r\nPersistent-Auth: true\r\nContent-Length: 0\r\n\r\n").await;
            }
        });
        let tollgate = Tollgate::start(&Config::quiet(&upstream.url()).upstream(settings).plan(SINGLE_THREAD)).await;
        for _ in 0..3 {
            let response = tollgate.get("/").key(ASH).fetch().await;
            assert_eq!((response.status, response.header("persistent-auth")), (200, None));
        }
        assert_eq!(upstream.connection_count(), expected_connection_count, "{settings}");
    }
}

#[tokio::test]
async fn origin_headers_are_removed_only_for_third_party() {
    const NAMES: [&str; 6] =
        ["set-cookie", "set-cookie2", "strict-transport-security", "alt-svc", "clear-site-data", "nel"];
    let upstream =
        Upstream::with_handler(|_| async { (AppendHeaders(NAMES.map(|name| (name, "a=1"))), [("etag", "b")]) });
    for (settings, expected) in [("third_party = true", None), ("", Some("a=1"))] {
        let tollgate = Tollgate::start(&Config::quiet(&upstream.url()).upstream(settings)).await;
        let response = tollgate.get("/").key(ASH).fetch().await;
        assert_eq!(NAMES.map(|name| response.header(name)), [expected; 6], "{settings}");
        assert_eq!(response.header("etag"), Some("b"));
    }
}
