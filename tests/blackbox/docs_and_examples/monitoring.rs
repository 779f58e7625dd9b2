//! Checks the metrics against `docs/metrics.md`, promtool, a real Prometheus, the Grafana dashboard and the alert rules.

use std::collections::{BTreeMap, BTreeSet};

use axum::http::StatusCode;
use serde_json::Value;

use super::files::read_repository_file;
use crate::support::tools::{build_command, get_repository_path};
use crate::support::{
    ASH, Config, Port, Process, RequestBuilderExt, Store, TestEnvironment, Tollgate, Upstream, build_client,
    on_both_stores, run_to_completion, wait_until,
};

on_both_stores!(docs_list_exactly_the_scraped_metrics);

async fn docs_list_exactly_the_scraped_metrics(store: Store) {
    let (tollgate, _upstream) = start_with_every_metric(&store).await;
    let (metrics, docs) = (tollgate.scrape_metrics().await, read_repository_file("docs/metrics.md"));

    let mut scraped = BTreeMap::new();
    for (name, kind) in metrics.text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' ')) {
        let sample = if kind == "histogram" { format!("{name}_count{{") } else { format!("{name}{{") };
        let series = metrics.samples().filter_map(|(series, _)| series.strip_prefix(&sample));
        let labels = series.flat_map(|labels| labels.split("\",")).filter_map(|label| label.split_once("=\""));
        let labels: Vec<_> = labels.collect();
        for (_, value) in
            labels.iter().filter(|(label, _)| ["cap", "for", "outcome", "result", "state"].contains(label))
        {
            let value = value.trim_end_matches("\"}");
            assert!(docs.contains(&format!("`{value}`")), "docs/metrics.md does not explain {value} in {name}");
        }
        scraped.insert(name, (kind, labels.iter().map(|label| label.0).collect::<BTreeSet<_>>()));
    }
    let rows = docs.lines().filter(|line| line.starts_with("| `tollgate_") || line.starts_with("| `process_"));
    let listed = rows.map(|row| {
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        (cells[1].trim_matches('`'), (cells[2], cells[3].split('`').skip(1).step_by(2).collect()))
    });
    assert_eq!(listed.collect::<BTreeMap<_, _>>(), scraped);
}

#[tokio::test]
async fn promtool_passes_metrics() {
    let (tollgate, _upstream) = start_with_every_metric(&Store::Embedded).await;
    tollgate.write_file("scrape", tollgate.scrape_metrics().await.text);
    run_to_completion(
        build_command("sh").current_dir(tollgate.path("")).args(["-c", "promtool check metrics < scrape"]),
    )
    .await
    .expect_success();
}

#[tokio::test]
async fn each_alert_fires_on_its_condition_and_none_on_healthy_instance() {
    let (rules, cases) = ("examples/monitoring/alerts.yml", "tests/blackbox/docs_and_examples/alerts_test.yml");
    run_to_completion(
        build_command("promtool").args(["check", "rules", "--lint-fatal"]).arg(get_repository_path(rules)),
    )
    .await
    .expect_success();
    run_to_completion(build_command("promtool").args(["test", "rules"]).arg(get_repository_path(cases)))
        .await
        .expect_success();
    for name in read_repository_file(rules).lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(read_repository_file(cases).contains(&format!("\"{name}\"")), "{cases} lacks {name}");
        assert!(read_repository_file("docs/metrics.md").contains(&format!("`{name}`")), "docs/metrics.md lacks {name}");
    }
}

#[tokio::test]
async fn real_prometheus_has_data_for_every_panel_and_rule() {
    let store = Store::redis().await;
    let (tollgate, _upstream) = start_with_every_metric(&store).await;
    let prometheus = Prometheus::start(&tollgate).await;

    let dashboard: Value =
        serde_json::from_str(&read_repository_file("examples/monitoring/dashboard.json")).expect("JSON");
    let targets: Vec<_> =
        iterate_array(&dashboard["panels"]).flat_map(|panel| iterate_array(&panel["targets"])).collect();
    assert!(targets.len() > 20);
    for target in targets {
        let query = expect_string(&target["expr"]).replace("$__rate_interval", "1m");
        let query = query.replace("$job", "tollgate").replace("$instance", ".*");
        wait_until(&query, async || !prometheus.query(&query).await.is_empty()).await;
        let series = prometheus.query(&query).await;
        for label in
            expect_string(&target["legendFormat"]).split("{{").filter_map(|part| Some(part.split_once("}}")?.0))
        {
            assert!(series[0]["metric"][label].is_string(), "{query} has no {label} for its legend");
        }
    }
    for variable in iterate_array(&dashboard["templating"]["list"]).filter(|variable| variable["type"] == "query") {
        let query = expect_string(&variable["query"]).replace("$job", "tollgate");
        let (selector, label) = query["label_values(".len()..query.len() - 1].rsplit_once(", ").expect("a label");
        assert!(prometheus.query(selector).await[0]["metric"][label].is_string(), "{query}");
    }

    let groups = prometheus.get("/api/v1/rules").await;
    let rules: Vec<_> = iterate_array(&groups["groups"]).flat_map(|group| iterate_array(&group["rules"])).collect();
    assert!(rules.len() > 10);
    for rule in rules {
        let query = expect_string(&rule["query"]);
        prometheus.query(query).await;
        let selectors = find_selectors(query);
        assert!(!selectors.is_empty(), "{query}");
        for selector in selectors {
            assert!(!prometheus.query(selector).await.is_empty(), "nothing matches {selector}");
        }
    }
}

#[tokio::test]
async fn counters_of_rare_events_start_at_zero() {
    let closed_port = Port::reserve();
    let tollgate = Tollgate::start(&build_monitored_config(&closed_port.url(), &closed_port.url())).await;
    let metrics = tollgate.scrape_metrics().await;
    for (name, label) in [
        ("tollgate_upstream_pauses_total", ("upstream", "api")),
        ("tollgate_upstream_retries_total", ("upstream", "api")),
        ("tollgate_jobs_finished_total", ("state", "failed")),
        ("tollgate_cap_hits_total", ("cap", "waiters")),
        ("tollgate_alerts_total", ("result", "failed")),
    ] {
        assert_eq!(metrics.get(name, &[label]), Some(0.0), "{name}");
    }
}

#[tokio::test]
async fn budgets_with_equal_concatenated_names_have_separate_series() {
    let closed_port = Port::reserve();
    let config = Config::public(&closed_port.url())
        .route("upstream = 'api'")
        .upstream("limits = ['7/110s']")
        .tables(&format!("[upstreams.api1]\nurl = '{}'\nlimits = ['9/10s']", closed_port.url()));
    let tollgate = Tollgate::start(&config).await;
    let metrics = tollgate.scrape_metrics().await;
    for name in ["tollgate_upstream_budget_quota", "tollgate_upstream_budget_remaining"] {
        assert_eq!(metrics.get(name, &[("upstream", "api"), ("limit", "110s")]), Some(7.0));
        assert_eq!(metrics.get(name, &[("upstream", "api1"), ("limit", "10s")]), Some(9.0));
    }
}

fn build_monitored_config(api: &str, closed_port: &str) -> Config {
    Config::new(api)
        .upstream("limits = ['1000/month']")
        .tables(&format!("[upstreams.broken]\nurl = '{closed_port}'"))
        .plan("limits = ['100/minute', { rate = '1/hour', shadow = true }]")
        .key("ash", "")
        .tables("[[routes]]\npath = '/'\nupstream = 'api'")
        .tables("[[routes]]\npath = '/cached'\nupstream = 'api'\ncache = true")
        .tables("[[routes]]\npath = '/orders'\nupstream = 'api'\nmethods = ['POST']\nqueue = true")
        .tables("[[routes]]\npath = '/broken'\nupstream = 'broken'")
}

/// Starts an instance and sends the traffic that makes every metric appear.
async fn start_with_every_metric(store: &Store) -> (Tollgate, Upstream) {
    let (upstream, closed_port) = (Upstream::with_handler(async |_| StatusCode::OK), Port::reserve());
    let tollgate =
        TestEnvironment::new(&build_monitored_config(&upstream.url(), &closed_port.url())).store(store).start().await;
    assert_eq!(tollgate.get_statuses("/cached", ASH, 2).await, [200, 200]);
    assert_eq!(tollgate.get_statuses("/broken", ASH, 1).await, [502]);
    assert_eq!(tollgate.post("/orders").key(ASH).body("{}").fetch().await.status, 202);
    // These are read from the store during a scrape, and are omitted if the store is slow.
    wait_until("the store's gauges are present", async || {
        let metrics = tollgate.scrape_metrics().await;
        ["tollgate_queue_depth", "tollgate_upstream_budget_quota"].iter().all(|name| metrics.get(name, &[]).is_some())
    })
    .await;
    (tollgate, upstream)
}

/// A Prometheus server with the Compose example's config, a shorter scrape interval and the test's target.
struct Prometheus {
    _process: Process,
    _directory: TestEnvironment,
    port: Port,
}

impl Prometheus {
    async fn start(tollgate: &Tollgate) -> Self {
        let config = read_repository_file("examples/compose/prometheus.yml");
        assert!(config.contains("tollgate:9880"));
        let config = config.replace("tollgate:9880", &tollgate.metrics_url("")["http://".len()..]).replace("15s", "1s");
        let directory = TestEnvironment::empty()
            .file("prometheus.yml", config)
            .file("alerts.yml", read_repository_file("examples/monitoring/alerts.yml"));
        let (port, mut command) = (Port::reserve(), build_command("prometheus"));
        command.current_dir(directory.path("")).args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        let process = Process::spawn(command.arg(format!("--web.listen-address={}", port.address())));
        wait_until("Prometheus is ready", async || {
            build_client().get(port.url() + "/-/ready").send().await.is_ok_and(|response| response.status() == 200)
        })
        .await;
        Self { _process: process, _directory: directory, port }
    }

    async fn get(&self, path: &str) -> Value {
        let response = build_client().get(self.port.url() + path).fetch().await;
        assert_eq!(response.status, 200, "{path}: {}", response.text());
        response.json()["data"].take()
    }

    async fn query(&self, query: &str) -> Vec<Value> {
        let encoded: String = url::form_urlencoded::byte_serialize(query.as_bytes()).collect();
        iterate_array(&self.get(&format!("/api/v1/query?query={encoded}")).await["result"]).cloned().collect()
    }
}

/// Each metric that a query names, with its label matchers.
fn find_selectors(query: &str) -> Vec<&str> {
    let starts = ["tollgate_", "process_", "up{"].into_iter().flat_map(|prefix| query.match_indices(prefix));
    let selector = |(start, _)| {
        let rest: &str = &query[start..];
        let name = rest.find(|character: char| !character.is_alphanumeric() && character != '_').unwrap_or(rest.len());
        &rest[..if rest[name..].starts_with('{') { rest.find('}').expect("a closing brace") + 1 } else { name }]
    };
    starts.map(selector).collect()
}

fn iterate_array(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn expect_string(value: &Value) -> &str {
    value.as_str().expect("a string")
}
