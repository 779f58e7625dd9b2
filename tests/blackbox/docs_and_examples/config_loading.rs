//! The loading rules in the "Value syntax" section of `docs/configuration.md`.

use crate::support::TestEnvironment;

#[tokio::test]
async fn data_commands_skip_settings_that_they_do_not_use() {
    let environment = TestEnvironment::new(
        "[upstreams.api]\nurl = '${URL}'\nheaders = { Authorization = '${TOKEN}' }\ntimeout = 'invalid'\n\
         [plans.default]\n[[keys]]\nid = 'acme'\nsecret = '${SECRET}'\n\
         [[routes]]\npath = '/orders'\nupstream_path = '/${BASE}'\nqueue = true\n[[routes]]\npath = '${PATH_PREFIX}'",
    );
    for arguments in [&["keys", "list"][..], &["usage"], &["bans", "list"], &["jobs", "list"]] {
        let output = environment.run_cli(arguments).await;
        assert!(!output.stderr.contains("not set"), "{output:?}");
        output.expect_success();
    }
    assert!(environment.run_cli(&["keys", "list"]).await.expect_success().contains("acme"));
    assert!(environment.run_cli(&["check"]).await.expect_failure().contains("URL is not set"));
}

#[tokio::test]
async fn error_names_key_and_value_and_shows_booleans() {
    let environment = TestEnvironment::new(
        "[upstreams.api]\nurl = 'http://127.0.0.1:1'\n[[routes]]\npath = '/'\nqueue = { wrap = true, batch = 11 }",
    );
    let error = environment.run_cli(&["check"]).await.expect_failure();
    assert!(error.contains("routes[0].queue.batch: 11 is out of range: must be from 1 to 10"), "{error}");
    assert!(error.contains("wrap = true"), "{error}");
}
