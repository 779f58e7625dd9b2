//! The TLS listener and its certificate.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::certificates::{CertificateAuthority, TLS};
use super::*;
use crate::support::{ASH, Config, DEFAULT_TIMEOUT, TestEnvironment, Upstream, run_to_completion, tools, wait_until};

#[tokio::test]
async fn curl_sends_and_receives_over_each_version_of_http_and_tls() {
    let (authority, upstream) = (CertificateAuthority::new(), Upstream::with_handler(|request| async { request.body }));
    let tollgate = authority.serve(&Config::with_keys(&upstream.url()).tables(TLS)).await;
    let body = "0123456789abcdef".repeat(100_000);
    tollgate.write_file("body", &body);
    for (options, version) in [("--http2", "2"), ("--http1.1", "1.1"), ("--http1.0 --no-alpn --tls-max 1.2", "1.1")] {
        let curl = async |secret: &str| {
            let mut curl = tools::build_command("curl");
            curl.current_dir(tollgate.path("")).args(options.split(' '));
            curl.args(["-sS", "--cacert", "ca.pem", "--data-binary", "@body", "-w", " %{http_code} %{http_version}"]);
            run_to_completion(curl.args([
                "-H",
                &format!("x-api-key: {secret}"),
                &format!("https://{}/", tollgate.address()),
            ]))
            .await
            .expect_success()
        };
        assert!(curl(ASH).await == format!("{body} 200 {version}"), "{options}");
        assert_eq!(upstream.last_request().header("x-forwarded-proto"), Some("https"));
        let rejection = curl("wrong").await;
        assert!(rejection.ends_with(&format!("}} 401 {version}")), "{options}: {rejection}");
    }
}

#[tokio::test]
async fn new_certificate_is_served_without_dropping_connection() {
    let (old, new, upstream) = (CertificateAuthority::new(), CertificateAuthority::new(), Upstream::start());
    let tollgate = old.serve(&Config::public(&upstream.url()).tables(TLS)).await;
    let mut earlier = old.connect(tollgate.address(), "http/1.1").await.unwrap();
    earlier.write_all(b"GET / HTTP/1.1\r\nHost: x\r\n").await.unwrap();

    let identity = new.issue("127.0.0.1");
    tollgate.write_file("cert.pem", identity.certificate);
    tollgate.wait_for_gauge("tollgate_config_reload_success", 0).await;
    assert!(
        old.connect(tollgate.address(), "h2").await.is_ok(),
        "the old certificate is served until the new key is written"
    );
    tollgate.write_file("key.pem", identity.key);
    wait_until("the new one is served", async || new.connect(tollgate.address(), "h2").await.is_ok()).await;

    let mut response = String::new();
    earlier.write_all(b"Connection: close\r\n\r\n").await.unwrap();
    earlier.read_to_string(&mut response).await.unwrap();
    assert!(response.ends_with("\r\n\r\nok"), "{response}");
}

#[tokio::test]
async fn bad_certificate_or_key_fails_startup_and_is_named() {
    let authority = CertificateAuthority::new();
    let (identity, other) = (authority.issue("127.0.0.1"), authority.issue("127.0.0.1"));
    for (certificate, key, named) in [
        ("hello", &*identity.key, "cert.pem"),
        (&identity.certificate, "", "key.pem"),
        (&identity.certificate, &other.key, "does not match the certificate cert.pem"),
    ] {
        let config = Config::public("http://127.0.0.1:1").tables(TLS);
        let environment = TestEnvironment::new(&config).file("cert.pem", certificate).file("key.pem", key);
        let error = environment.expect_start_failure().await;
        assert!(error.contains(named) && !error.contains("panicked"), "{error}");
    }
}

#[tokio::test]
async fn plain_http_on_tls_port_gets_400_that_names_https() {
    let upstream = Upstream::start();
    let tollgate = CertificateAuthority::new().serve(&Config::public(&upstream.url()).tables(TLS)).await;
    let response = connect_and_send(&tollgate, GET).await.read_message().await.expect("a response");
    assert!(
        response.status() == 400 && response.text().contains("https://") && upstream.request_count() == 0,
        "{response:?}"
    );
}

#[tokio::test]
async fn handshake_that_stalls_is_closed_after_header_time() {
    let authority = CertificateAuthority::new();
    let config = Config::public("http://127.0.0.1:1").tables(&format!("{TLS}\n[caps]\nheader_time = \"1s\""));
    let tollgate = authority.serve(&config).await;
    for start in [&b""[..], b"\x16\x03\x01"] {
        assert_eq!(connect_and_send(&tollgate, start).await.read_to_end().await, "");
    }
    let _without_preface = authority.connect(tollgate.address(), "h2").await.unwrap();
    wait_until("all three are counted", async || get_cap_hits(&tollgate, "header_time").await == 3).await;
    tollgate.wait_for_gauge("tollgate_connections", 0).await;
}

#[tokio::test]
async fn unfinished_handshakes_do_not_delay_drain() {
    let authority = CertificateAuthority::new();
    let config = Config::public("http://127.0.0.1:1").tables(&format!("{TLS}\n[caps]\nheader_time = \"1h\""));
    let mut tollgate = authority.serve(&config).await;
    let _silent = (connect_and_send(&tollgate, "").await, authority.connect(tollgate.address(), "h2").await.unwrap());
    assert!(tollgate.stop().await.status.success() && !tollgate.read_logs().contains("are aborted"));
}

#[tokio::test]
async fn truncated_response_to_http_1_0_lacks_closing_alert() {
    let (authority, upstream) = (CertificateAuthority::new(), ScriptedUpstream::start());
    let tollgate = authority.serve(&Config::public(&upstream.url()).tables(TLS)).await;
    for (end, is_complete) in [("", false), ("0\r\n\r\n", true)] {
        let mut client = authority.connect(tollgate.address(), "http/1.1").await.unwrap();
        client.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
        upstream.accept_request().await.send(format!("{CHUNKED_HEAD}4\r\nhalf\r\n{end}")).await;
        assert_eq!(timeout(DEFAULT_TIMEOUT, client.read_to_end(&mut Vec::new())).await.unwrap().is_ok(), is_complete);
    }
}
