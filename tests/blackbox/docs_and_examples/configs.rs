//! Every config in the docs and the examples loads, and matches the JSON Schema.
//!
//! A block in a page that has no `[upstreams.…]` table follows a base of `[upstreams.api]` and
//! `[plans.default]`. Variables and files are replaced with a value that is valid for their field.

use toml::Value;

use super::files::{find_fenced_blocks, list_files_with_suffix, read_repository_file};
use crate::support::tools::{build_venv_command, get_repository_path};
use crate::support::{TestEnvironment, run_to_completion};

#[tokio::test]
async fn every_config_in_docs_and_examples_loads() {
    let certified_key = rcgen::generate_simple_self_signed(["localhost".to_owned()]).expect("a certificate");
    let mut environment = TestEnvironment::empty()
        .file("cert.pem", certified_key.cert.pem())
        .file("key.pem", certified_key.signing_key.serialize_pem());
    let mut failures = Vec::new();
    for (location, text) in collect_configs() {
        let mut config = Value::Table(text.parse().unwrap_or_else(|error| panic!("{location}: {error}")));
        let mut variables = Vec::new();
        substitute_variables(&mut config, "", &mut variables);
        environment.write_config(&toml::to_string(&config).expect("a table"));
        let output = run_to_completion(environment.command().arg("check").envs(variables)).await;
        if !output.status.success() {
            failures.push(format!("{location}\n{}", output.stderr));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[tokio::test]
async fn every_config_in_docs_and_examples_matches_schema() {
    let (environment, mut command) = (TestEnvironment::empty(), build_venv_command("check-jsonschema"));
    environment.write_file("schema.json", environment.run_cli(&["schema"]).await.expect_success());
    command.current_dir(environment.path("")).args(["--schemafile", "schema.json"]);
    for (location, text) in collect_configs() {
        let name = format!("{}.toml", location.replace(['/', ':'], "-"));
        environment.write_file(&name, text);
        command.arg(name);
    }
    run_to_completion(&mut command).await.expect_success();
}

#[tokio::test]
async fn schema_finds_misspelled_field_and_wrong_type() {
    let environment = TestEnvironment::new("[plans.default]\nlimts = []\n[[routes]]\npath = \"/\"\ncost = \"5\"\n");
    let mut command = build_venv_command("check-jsonschema");
    command.arg("--schemafile").arg(get_repository_path("proxy.schema.json")).arg(environment.path("proxy.toml"));
    let report = run_to_completion(&mut command).await.stdout;
    assert!(report.contains("limts") && report.contains("routes[0].cost"), "{report}");
}

#[tokio::test]
async fn committed_schema_is_current() {
    let output = TestEnvironment::empty().run_cli(&["schema"]).await.expect_success();
    assert!(output == read_repository_file("proxy.schema.json"), "run `cargo run -- schema > proxy.schema.json`");
}

/// Returns the location (`path:line`) and the complete text of each config.
fn collect_configs() -> Vec<(String, String)> {
    let mut configs = Vec::new();
    for path in list_files_with_suffix(&[".md", ".toml", ".yaml", ".yml"]) {
        let text = read_repository_file(&path);
        let blocks = match path.rsplit('.').next() {
            Some("md") => find_fenced_blocks(&text, "toml")
                .into_iter()
                .map(|(line, block)| (line, prepend_base_config(block)))
                .collect(),
            Some("toml") if path == "proxy.toml" || path.contains('/') => vec![(1, text.clone())],
            _ => Vec::new(),
        };
        configs.extend(
            blocks.into_iter().chain(find_embedded_configs(&text)).map(|(line, text)| (format!("{path}:{line}"), text)),
        );
    }
    for kind in ["README.md", "docs/", "proxy.toml", "examples/compose/", "examples/kubernetes/"] {
        assert!(configs.iter().any(|(location, _)| location.starts_with(kind)), "no config found in {kind}");
    }
    configs
}

fn prepend_base_config(block: String) -> String {
    let has_table = |table| block.lines().any(|line| line.trim().starts_with(table));
    if has_table("[upstreams.") {
        return block;
    }
    let plan = if has_table("[plans.default]") { "" } else { "[plans.default]\n" };
    format!("[upstreams.api]\nurl = \"http://127.0.0.1:3000\"\n{plan}{block}")
}

/// The YAML block scalars named `*.toml`, as in a ConfigMap.
fn find_embedded_configs(yaml: &str) -> Vec<(usize, String)> {
    let get_indent = |line: &str| line.len() - line.trim_start().len();
    let header_lines = yaml.lines().zip(1..).filter(|(line, _)| line.contains(".toml: |"));
    let block = |(header_line, number)| {
        let lines =
            yaml.lines().skip(number).take_while(|line| line.is_empty() || get_indent(line) > get_indent(header_line));
        (number, lines.flat_map(|line| [line, "\n"]).collect())
    };
    header_lines.map(block).collect()
}

/// Replaces certificate paths with the test's files, and each `${…}` with a new entry of `variables`.
fn substitute_variables(value: &mut Value, field: &str, variables: &mut Vec<(String, String)>) {
    match value {
        Value::Table(table) => {
            table.iter_mut().for_each(|(name, item)| substitute_variables(item, &format!("{field}.{name}"), variables));
        }
        Value::Array(items) => items.iter_mut().for_each(|item| substitute_variables(item, field, variables)),
        Value::String(text) if field == ".server.tls.key" => *text = "key.pem".into(),
        Value::String(text) if field == ".server.tls.cert" || field.ends_with(".ca_file") => *text = "cert.pem".into(),
        Value::String(text) => {
            let mut parts = text.split("${");
            let mut substituted = parts.next().unwrap_or_default().to_owned();
            for part in parts {
                let Some((_, rest)) = part.split_once('}').filter(|_| !substituted.ends_with('$')) else {
                    substituted = format!("{substituted}${{{part}");
                    continue;
                };
                let name = format!("VALUE_{}", variables.len());
                let sample = build_sample_value(if substituted.is_empty() { field } else { "" }, variables.len());
                substituted = format!("{substituted}${{{name}}}{rest}");
                variables.push((name, sample));
            }
            *text = substituted;
        }
        _ => {}
    }
}

/// Returns a valid prefix for the value of `field`. `number` makes secrets unique.
fn build_sample_value(field: &str, number: usize) -> String {
    match field.rsplit('.').next().unwrap_or_default() {
        "url" | "urls" | "cluster" if field.starts_with(".redis") => "redis://127.0.0.1:6379".into(),
        "url" | "slack" | "origins" => "http://127.0.0.1:3000".into(),
        "smtp" => "smtp://127.0.0.1:25".into(),
        "from" | "to" => "ops@example.com".into(),
        "listen" => format!("127.0.0.1:{}", 8000 + number),
        "upstream_path" => "/path".into(),
        "sha256" => format!("{number:064x}"),
        _ => format!("appSample{number:08}"),
    }
}
