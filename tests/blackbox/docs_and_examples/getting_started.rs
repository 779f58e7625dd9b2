//! The README's config, `--help` and shell completions.

use super::files::{find_fenced_blocks, read_repository_file};
use crate::support::tools::build_command;
use crate::support::{RequestBuilderExt, TestEnvironment, Upstream, run_to_completion};

#[tokio::test]
async fn readme_config_returns_documented_429() {
    let (readme, upstream, secret) =
        (read_repository_file("README.md"), Upstream::start(), "a-secret-of-the-readers-choice");
    let config = find_fenced_blocks(&readme, "toml").remove(0).1;
    assert!(config.lines().count() <= 10 && config.contains("http://127.0.0.1:3000"), "{config}");
    let config = config.replace("http://127.0.0.1:3000", &upstream.url());
    let tollgate = TestEnvironment::new(&config).env("ASH_KEY", secret).start().await;

    assert_eq!(tollgate.get_statuses("/", secret, 10).await, [200; 10]);
    let rejection = tollgate.get("/").key(secret).fetch().await;
    assert_eq!(rejection.status, 429);

    let documented_response = find_fenced_blocks(&readme, "http").remove(0).1;
    let (head, body) = documented_response.split_once("\n\n").expect("headers and a body");
    let remove_digits = |text: &str| text.replace(|character: char| character.is_ascii_digit(), "");
    for (name, value) in head.lines().filter_map(|line| line.split_once(": ")) {
        assert_eq!(rejection.header(name).map(remove_digits), Some(remove_digits(value)), "{name}");
    }
    for (name, value) in serde_json::from_str::<serde_json::Map<_, _>>(&body.replace(", …", "")).expect("JSON") {
        assert_eq!(rejection.json()[&name], value, "{name}");
    }
}

#[tokio::test]
async fn every_example_in_help_is_valid_command() {
    let (environment, mut example_count) = (TestEnvironment::empty(), 0);
    for (_, help) in collect_help_pages(&environment).await {
        for line in help.lines().filter_map(|line| line.strip_prefix("  tollgate ")) {
            let command = line.split("  ").flat_map(|command| command.split(['>', '|', '#'])).next().unwrap_or(line);
            // The config's directory is missing, so a command that parses goes no further.
            let script = format!("\"$0\" {command} --config missing/proxy.toml");
            let mut shell = build_command("sh");
            shell.current_dir(environment.path("")).env_clear().args(["-c", &script, env!("CARGO_BIN_EXE_tollgate")]);
            let output = run_to_completion(&mut shell).await;
            assert!(matches!(output.status.code(), Some(0 | 1)), "{command}: {}", output.stderr);
            example_count += 1;
        }
    }
    assert!(example_count >= 10, "{example_count}");
}

#[tokio::test]
async fn help_describes_every_argument() {
    for (command, help) in collect_help_pages(&TestEnvironment::empty()).await {
        let lines: Vec<_> = help.lines().chain([""]).collect();
        for pair in lines.windows(2).filter(|pair| pair[0].trim().starts_with(['<', '[', '-'])) {
            // A description follows its argument after a gap, or on the next line if that is indented further.
            let is_described = pair[0].trim().contains("  ") || pair[1].starts_with("          ");
            assert!(is_described || pair[0].starts_with("          "), "tollgate{command}: {}", pair[0]);
        }
    }
}

#[tokio::test]
async fn bash_completes_commands_and_flags() {
    let environment = TestEnvironment::empty();
    environment.write_file("completions", environment.run_cli(&["completions", "bash"]).await.expect_success());
    let script = r#"source completions; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _tollgate "$1" "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[*]}""#;
    for (input, expected) in [("ex", "explain"), ("keys ro", "rotate"), ("keys rotate acme --gr", "--grace")] {
        let mut bash = build_command("bash");
        bash.current_dir(environment.path("")).args(["-c", script, "bash", "tollgate"]).args(input.split(' '));
        assert_eq!(run_to_completion(&mut bash).await.expect_success().trim(), expected);
    }
}

/// Returns each subcommand with its `--help` output.
async fn collect_help_pages(environment: &TestEnvironment) -> Vec<(String, String)> {
    let (mut pending, mut pages) = (vec![String::new()], Vec::new());
    while let Some(command) = pending.pop() {
        let help = run_to_completion(environment.command().args(command.split_whitespace()).arg("--help"))
            .await
            .expect_success();
        let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
        let names = listed.filter(|line| !line.starts_with("   ")).filter_map(|line| line.split_whitespace().next());
        pending.extend(names.filter(|name| *name != "help").map(|name| format!("{command} {name}")));
        pages.push((command, help));
    }
    pages
}
