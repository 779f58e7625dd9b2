//! Parsing of `proxy.toml`: encodings, variables and error messages.

use std::net::TcpListener;

use crate::support::{Port, RequestBuilderExt, TestEnvironment, Upstream, run_to_completion};

const BASE: &str = "[upstreams.api]\nurl = \"http://127.0.0.1:1\"\n[plans.default]\nlimits = [\"10/minute\"]\n";

async fn get_startup_error(text: &str) -> String {
    TestEnvironment::new(&format!("{BASE}{text}")).env("TOKEN", "hunter2-hunter2").expect_start_failure().await
}

#[tokio::test]
async fn invalid_config_fails_startup_with_line_and_cause() {
    for (text, line, cause) in [
        ("[server]\nlisen = 'x'", 6, "did you mean `listen`"),
        ("[sever]", 5, "did you mean `server`"),
        ("[admin]\nlisten = '9881'\ntoken = '${TOKEN}'", 6, "127.0.0.1:9881"),
        ("[server]\nthreads = '2'", 6, "a whole number, not this string; remove the quotes"),
        ("[server]\nthreads = -1", 6, "a whole number"),
        ("[server]\ndrain_delay = 5", 6, "put it in quotes"),
        ("[server]\ntrusted_proxies = '10.0.0.0/8'", 6, "[brackets]"),
        ("[server]\nlisten\u{a0}= 'x'", 6, "non-breaking"),
        ("[server]\nlisten = “127.0.0.1:1”", 6, "curly quotes"),
        ("[routes]\npath = '/'", 5, "[[routes]]"),
        ("[admin]", 5, "missing field `token`"),
        ("[admin]\ntoken = '${MISSING}'", 6, "MISSING is not set"),
        ("[admin]\ntoken = '${file:gone.txt}'", 6, "gone.txt"),
        ("[plans.a]\nlimits = [\n  '1/hour',\n  \"10/minuet\",\n]", 8, "\"10/minuet\""),
        ("[plans.a]\nlimits = ['10/minute', '5/60s']", 6, "two limits are named `minute`"),
        ("[plans.a]\nlimits = [{ rate = '1/day', window = 'fixed', time_zone = 'Berlin' }]", 6, "Europe/Berlin"),
        ("[plans.a]\nlimits = [{ rate = '1/day', by = 'ip' }]", 6, "only applies to a route"),
        ("[plans.Anonymous]", 5, "lower case"),
        ("[[keys]]\nid = 'a'\nsecret = 's'\nplan = 'defualt'", 8, "did you mean `default`"),
        ("[[keys]]\nid = 'a'\nsecret = 's'\n[[keys]]\nid = 'b'\nsecret = 's'", 9, "same secret"),
        ("[[routes]]\npath = '/a'\nupstream = 'apo'", 7, "did you mean `api`"),
        ("[[routes]]\npath = '/a'\ncost = 11", 7, "exceeds the limit"),
        ("[[routes]]\npath = '/users/:id'", 6, "{name}"),
        ("[[routes]]\npath = '/users/<int:id>'", 6, "{name}"),
        ("[[routes]]\npath = '/files/{*rest}'", 6, "one segment"),
        ("[[routes]]\npath = '/files/*.json'", 6, "no `*`"),
        ("[[routes]]\npath = '/{a\"b}'", 6, "letters, digits"),
        ("[upstreams.b]\nurl = 'http://b'\nretry = { delay = '2m' }", 7, "longer than `max_wait`"),
        ("[upstreams.b]\nurl = 'http://b'\nca_file = 'ca.pem'", 7, "https://"),
        ("[cors]\norigins = ['app.example.com']", 6, "not an origin"),
    ] {
        let error = get_startup_error(text).await;
        assert!(error.contains(cause) && error.contains(&format!("proxy.toml:{line}:")), "{text}\n{error}");
    }
}

#[tokio::test]
async fn no_error_prints_secret() {
    for text in [
        "[[keys]]\nid = 'a'\nsecret = \"hunter2-hunter2",
        "[[keys]]\nid = 'a'\nsecret = hunter2=",
        "[[keys]]\nid = 'a'\nhunter2==",
        "[[keys]]\nid = 'a'\nsecret: hunter2",
        "[[keys]]\nid = 'a' secret = 'hunter2'",
        "[[keys]]\nid = 'a secret = 'hunter2'",
        "[[keys]]\nid = 'a'\rsecret = 'hunter2'",
        "[[keys]] secret 'hunter2'",
        "[[keys]]\nid = 5#hunter2",
        "[[keys]]\nid = 'a'\nsecret = 's'\nplan = '${TOKEN}'",
        "[[routes]]\npath = '/a'\nupstream_path = 'services/hunter2'",
        "[redis]\ncluster = [\n  'reds://:hunter2@host',\n]",
        "[upstreams.b]\nurl = 'http://b/?id=hunter2'",
        "[upstreams.b]\nurl = 'http://b'\nheaders = { Authorization = 'Bearer hunter2', timeout = 5 }",
        "[server]\ntls = { cert = 'a.pem', key = '-----BEGIN PRIVATE KEY----- hunter2' }",
        "[[alerts]]\nslack = 'hooks.example/hunter2'",
    ] {
        let error = get_startup_error(text).await;
        assert!(error.contains("proxy.toml:") && !error.contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn port_in_use_is_named() {
    let (used_port, free) = (TcpListener::bind("127.0.0.1:0").unwrap(), Port::reserve());
    let (used_port, free) = (used_port.local_addr().unwrap().to_string(), free.address().to_string());
    for [listen, metrics] in [[&used_port, &free], [&free, &used_port]] {
        let environment =
            TestEnvironment::new(BASE).env("TOLLGATE_LISTEN", listen).env("TOLLGATE_METRICS_LISTEN", metrics);
        let error = run_to_completion(environment.command().arg("run")).await.expect_failure();
        assert!(error.contains(&used_port) && error.contains("in use"), "{error}");
    }
}

#[tokio::test]
async fn config_loads_identically_in_any_encoding_and_formatting() {
    let text = "# Größe\n[upstreams.api]\nurl = \"http://127.0.0.1:1\"\n[plans.pro]\nrefund = [\"5xx\"]\n\
                limits = [\"10/minute\", { rate = \"9/day\", window = \"fixed\", time_zone = \"europe/berlin\" }]\n\
                [[routes]]\npath = \"/a\"\nupstream = \"api\"\nmethods = [\"post\"]\nauth = \"optional\"\n\
                plans = [\"pro\"]\nmax_body = \"1mib\"\nlimits = [{ rate = \"1/s\", by = \"header:x-team\" }]\n";
    let values = |change: fn(&str) -> String| {
        let parts = text.split('"').enumerate();
        parts
            .map(|(index, part)| if index % 2 == 1 { change(part) } else { part.into() })
            .collect::<Vec<_>>()
            .join("\"")
    };
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let check =
        async |bytes: Vec<u8>| TestEnvironment::empty().file("proxy.toml", bytes).run_cli(&["check", "--json"]).await;
    let expected = check(text.into()).await.json();
    for (name, bytes) in [
        ("BOM", format!("\u{feff}{text}").into_bytes()),
        ("UTF-16", utf16),
        ("CRLF", text.replace('\n', "\r\n").into()),
        ("spaces", text.replace('\n', " \t\n  ").into()),
        ("padded values", values(|value| format!(" {value}\u{a0}")).into()),
        ("upper case", values(str::to_uppercase).replace("/A", "/a").into()),
    ] {
        assert_eq!(check(bytes).await.json(), expected, "{name}");
    }
    let latin1 = text.chars().map(|c| c as u8).collect();
    assert!(check(latin1).await.expect_failure().contains("line 1 is not UTF-8"));
}

#[tokio::test]
async fn variables_and_files_work_in_any_string() {
    let upstream = Upstream::start();
    let text = "[upstreams.api]\nurl = 'http://${HOST}'\nheaders = { X-Token = '${file:token} $${kept}' }\n\
                [plans.default]\nlimits = ['${CALLS}/hour']\n[[keys]]\nid = 'a'\nsecret = '${file:key}'";
    let environment = TestEnvironment::new(text).env("HOST", &upstream.address().to_string()).env("CALLS", "7");
    let tollgate = environment.file("token", "a\"b${c}\n").file("key", "\u{feff}s\r\n").start().await;
    assert_eq!(tollgate.get("/").key("s").fetch().await.numeric_header("x-ratelimit-limit"), 7);
    assert_eq!(upstream.last_request().header("x-token"), Some("a\"b${c} ${kept}"));
}

#[tokio::test]
async fn data_commands_need_only_store_variables() {
    let text = "[server]\nmax_body = '${A}'\n[upstreams.api]\nurl = '${B}'\ntimeout = '${C}'\n\
                [plans.default]\nlimits = ['${D}/hour', { rate = '${E}' }, '5/day']\n[bans]\nafter = '${F}'\n\
                [[routes]]\npath = '${G}'\n[[keys]]\nid = '${H}'\nsecret = '${I}'\n";
    let created = TestEnvironment::new(text).run_cli(&["keys", "create", "new", "--json"]).await;
    assert!(created.stderr.contains("D is not set"), "{created:?}");
    assert_eq!(created.json()["id"], "new");
    for store in ["[redis]\nurl = '${STORE}'", "[server]\ndata_dir = '${STORE}'"] {
        let error = TestEnvironment::new(&format!("{BASE}{store}")).run_cli(&["keys", "list"]).await.expect_failure();
        assert!(error.contains("STORE is not set"), "{error}");
    }
}
