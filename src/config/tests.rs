//! The configs that the loader accepts, and its errors for the others.

use super::*;

const BASE: &str = "[upstreams.api]\nurl = \"http://127.0.0.1:3000\"\n[plans.default]\nlimits = [\"10/minute\"]\n";

fn load_config(text: &str, mode: LoadMode) -> Result<Config, ConfigError> {
    let loader = Loader { path: "proxy.toml".into(), overrides: Overrides::default() };
    let get_variable = |name: &str| (name == "TOKEN").then(|| "hunter2-hunter2".to_owned());
    loader.parse(&format!("{BASE}{text}"), mode, &get_variable, &mut Vec::new())
}

#[test]
fn each_error_has_its_cause_and_line() {
    for (text, line, expected_text) in [
        ("[server]\nlisen = \"x\"", 6, "did you mean `listen`"),
        ("[plans.pro]\nlimits = [\"10/minuet\"]", 6, "did you mean `minute`"),
        ("[plans.pro]\nlimits = [\"10/minute\", \"5/60s\"]", 6, "two limits are named `minute`"),
        ("[plans.pro]\nlimits = [{ rate = \"1/s\", brust = 2 }]", 6, "did you mean `burst`"),
        ("[[keys]]\nid = \"a\"\nsecret = \"${MISSING}\"", 7, "MISSING is not set"),
        ("[[keys]]\nid = \"a\"\nsecret = \"s\"\nplan = \"defualt\"", 8, "did you mean `default`"),
        ("[[routes]]\npath = \"/a\"\ncost = 11", 7, "exceeds the limit"),
        ("[[routes]]\npath = \"/a\"\n[[routes]]\npath = \"/A/\"", 8, "matches the same requests"),
        ("[[routes]]\npath = \"/a\"\nmethods = [\"PSOT\"]", 7, "did you mean `POST`"),
        ("[upstreams.b]\nurl = \"http://b\"\nretry = { delay = \"2m\" }", 7, "longer than `max_wait`"),
    ] {
        let error = load_config(text, LoadMode::Server).unwrap_err().0;
        assert!(error.contains(expected_text) && error.contains(&format!("proxy.toml:{line}:")), "{error}");
    }
}

#[test]
fn no_error_prints_a_secret() {
    for text in [
        "[[keys]]\nid = \"a\"\nsecret = \"hunter2-hunter2",
        "[[keys]]\nid = \"a\"\nsecret = hunter2-hunter2",
        "[[keys]]\nid = \"a\"\nsecrte = \"hunter2-hunter2\"",
        "[[keys]]\nid = \"a\"\nsha256 = \"hunter2-hunter2\"",
        "[[keys]]\nid = \"a\"\nsecret = \"s\"\nplan = \"${TOKEN}\"",
        "[redis]\nurl = \"reds://:hunter2-hunter2@host\"",
        "[upstreams.b]\nurl = \"http://me:hunter2-hunter2@b\"",
        "[upstreams.b]\nurl = \"http://b\"\nheaders = \"Bearer hunter2-hunter2\"",
        "[upstreams.b]\nurl = \"http://b\"\nheaders = { \"A B\" = \"hunter2-hunter2\" }",
    ] {
        let error = load_config(text, LoadMode::Server).unwrap_err().0;
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[test]
fn all_errors_are_reported_at_once() {
    let error =
        load_config("[plans.a]\nlimits = [\"x\"]\n[plans.b]\nmax_wait = \"soon\"", LoadMode::Server).unwrap_err().0;
    assert!(error.contains("proxy.toml:6:") && error.contains("proxy.toml:8:"), "{error}");
}

#[test]
fn data_commands_need_only_the_stores_variables() {
    let text = "[admin]\ntoken = \"${A}\"\n[upstreams.b]\nurl = \"${B}\"\nheaders = { X = \"${C}\" }\n[[keys]]\nid = \"a\"\nsecret = \"${D}\"\n";
    assert_eq!(load_config(text, LoadMode::Command).unwrap().keys.len(), 1);
    assert!(load_config("[redis]\nurl = \"${R}\"", LoadMode::Command).unwrap_err().0.contains("R is not set"));
}

#[test]
fn error_names_key_path_and_line() {
    for (text, line, expected_text) in [
        ("[server]\nthreads = 0", 6, "server.threads: 0 is out of range: must be from 1 to 1024"),
        ("[caps]\nheld_body = '10M'", 6, "caps.held_body: invalid size `10M`"),
        ("[upstreams.b]", 5, "upstreams.b: missing field `url`"),
        ("[[routes]]\npath = '/'\n[routes.queue]\nwrap = true\nbatch = 11", 9, "routes[0].queue.batch: 11 is"),
        ("[[routes]]\npath = '/'\n[routes.queue]\nwrap = true\nevery = 5", 9, "queue.every: expected a string, not"),
        ("[[routes]]\npath = '/'\n[routes.queue]\nwrap = true\nbatch = -1", 9, "queue.batch: expected a whole"),
        ("[[routes]]\npath = '/'\n[routes.queue]\nwrap = true\nbatsh = 5", 9, "did you mean `batch`"),
        ("[[routes]]\npath = '/'\ncache = 'yes'", 7, "routes[0].cache: expected true, false or a table"),
    ] {
        let error = load_config(text, LoadMode::Server).unwrap_err().0;
        assert!(error.contains(expected_text) && error.contains(&format!("proxy.toml:{line}:")), "{error}");
    }
}

#[test]
fn booleans_are_not_redacted() {
    let redact = |line| redact::redact_line("", line);
    assert_eq!(redact("queue = { wrap = true, redeliver = false }"), "queue = { wrap = true, redeliver = false }");
    assert_eq!(redact("secret = true1"), "secret = *****");
    assert_eq!(redact("secret = 'true'"), "secret = '****'");
}

#[test]
fn sizes_have_decimal_and_binary_units() {
    for (text, expected_bytes) in [
        ("512", 512),
        ("64KiB", 64 << 10),
        ("1mib", 1 << 20),
        ("2GiB", 2 << 30),
        ("1.5GB", 1_500_000_000),
        ("1.5 MB", 1_500_000),
        ("1,024kb", 1_024_000),
    ] {
        let config = load_config(&format!("[caps]\ncache_size = '{text}'"), LoadMode::Server).unwrap();
        assert_eq!(config.caps.cache_size, expected_bytes, "{text}");
    }
}

#[test]
fn data_commands_skip_unused_settings_but_reject_unknown_fields() {
    let text = "[bans]\nafter = 'invalid'\n[upstreams.b]\nurl = 'invalid'\n[[routes]]\npath = 'invalid'";
    let config = load_config(text, LoadMode::DataCommand).unwrap();
    assert!(config.routes.is_empty());
    assert!(config.upstreams.iter().all(|upstream| matches!(upstream.origin, Origin::NotLoaded)));
    for text in ["[redsi]", "[server]\ndatadir = 'a'"] {
        assert!(load_config(text, LoadMode::DataCommand).unwrap_err().0.contains("did you mean"), "{text}");
    }
}

#[test]
fn data_commands_derive_same_queue_ids_as_server() {
    let text = "[[routes]]\npath = '/a'\nlimits = ['1/s']\n[[routes]]\npath = '/a'\nmethods = ['POST']\nqueue = true\n\
                [[routes]]\npath = '/b'\nmethods = ['PUT']\nqueue = true\n\
                [[routes]]\npath = '/b'\nmethods = ['POST']\nqueue = true\nlimits = ['1/s']";
    for mode in [LoadMode::Server, LoadMode::DataCommand] {
        let routes = load_config(text, mode).unwrap().routes;
        let ids: Vec<_> = routes.iter().filter(|route| route.queue.is_some()).map(|route| &*route.id).collect();
        assert_eq!(ids, ["/a", "PUT /b$", "/b"], "{mode:?}");
    }
}

#[test]
fn command_loads_airtable_route_without_its_variables() {
    let text = "[upstreams.b]\nurl = '${A}'\npreset = 'airtable'\nheaders = { Authorization = '${B}' }\n\
                [[routes]]\npath = '/a'\nupstream = 'b'\nairtable = { base = '${C}', table = 'T', fields = ['F'] }";
    let route = &load_config(text, LoadMode::Command).unwrap().routes[0];
    assert!(route.upstream.has_credentials());
    assert_eq!(route.table.as_ref().unwrap().base, "${C}");
}

#[test]
fn no_error_prints_a_normalized_part_of_a_variable() {
    let loader = Loader { path: "proxy.toml".into(), overrides: Overrides::default() };
    for secret in ["sk_live_Hunter", "Hunter  Two", "5/Hunter", "Hunter/second", "10Hunter2"] {
        for text in [
            "[server]\ndrain_delay = '${S}'",
            "[server]\nmax_body = '${S}'",
            "[plans.pro]\nlimits = ['${S}']",
            "[plans.pro]\nlimits = [{ rate = '${S}' }]",
            "[[routes]]\npath = '/'\nmethods = ['${S}!?']",
        ] {
            let get_variable = |_: &str| Some(secret.to_owned());
            let result = loader.parse(&format!("{BASE}{text}"), LoadMode::Server, &get_variable, &mut Vec::new());
            let error = result.unwrap_err().0;
            assert!(!error.to_lowercase().contains("hunter"), "{error}");
        }
    }
}

#[test]
fn redis_timeout_defaults_to_250_ms() {
    let config = load_config("[redis]\nurl = 'redis://127.0.0.1'", LoadMode::Server).unwrap();
    let StoreConfig::Redis(redis) = config.store else { panic!("expected a Redis store") };
    assert_eq!(redis.timeout.as_micros(), 250_000);
}
