//! The commands and their flags. The doc comments in this file are the `--help` text.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

use crate::config::Overrides;
use crate::management::{ImportOptions, JobFilter, KeyFilter, KeyUpdate, NewBan, UsageFilter};

const EXAMPLES: &str = "\
Examples:
  tollgate init --upstream http://127.0.0.1:3000   Write proxy.toml and a first key
  tollgate run                                     Listen on 127.0.0.1:8080
  tollgate keys create acme                        Issue a key
  tollgate explain GET /search --key acme          Show the limits and cost of a request
  tollgate usage --by month --csv                  Export usage for billing";

const KEYS_EXAMPLES: &str = "\
Examples:
  tollgate keys create acme --plan pro --expires 90d
  tollgate keys update acme --limit 5000/hour --note \"trial until May\"
  tollgate keys rotate acme --grace 24h
  tollgate keys import customers.csv";

/// A rate-limiting reverse proxy with API keys, exact limits and upstream request pacing
#[derive(Parser)]
#[command(name = "tollgate", version, after_help = EXAMPLES, max_term_width = 120)]
pub(super) struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// The config file
    #[arg(
        long,
        short,
        env = "TOLLGATE_CONFIG",
        value_name = "FILE",
        default_value = "proxy.toml",
        global = true,
        help_heading = "Common options"
    )]
    pub config: PathBuf,
    /// Print data as JSON
    #[arg(long, global = true, help_heading = "Common options")]
    pub json: bool,
    #[command(flatten, next_help_heading = "Common options")]
    pub overrides: Overrides,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Serve requests until SIGTERM, reloading the config when it changes
    #[command(after_help = "Example:\n  tollgate run --listen 0.0.0.0:8080 --redis-url redis://127.0.0.1:6379")]
    Run(Ports),
    /// Write a minimal config with one random key, and print that key's secret
    #[command(after_help = "Example:\n  tollgate init --upstream http://127.0.0.1:3000")]
    Init {
        /// The URL of the API to proxy
        #[arg(long, value_name = "URL")]
        upstream: String,
    },
    /// Load the config as `run` does, and print its routes and limits
    #[command(after_help = "Example:\n  tollgate check --connect")]
    Check {
        /// Also test the connections to the store and to each upstream
        #[arg(long)]
        connect: bool,
        #[command(flatten)]
        ports: Ports,
    },
    /// Show which route, limits, cost and cache apply to a request
    #[command(after_help = "Example:\n  tollgate explain POST /v1/reports --key acme")]
    Explain {
        /// The request method, such as GET
        method: String,
        /// The path and query, such as /search?q=eevee
        path: String,
        /// Also show this key's remaining quota
        #[arg(long, value_name = "ID")]
        key: Option<String>,
    },
    /// Issue, change and revoke API keys
    #[command(subcommand, after_help = KEYS_EXAMPLES)]
    Keys(KeyCommand),
    /// Show each key's usage, by default for all retained periods
    #[command(after_help = "Example:\n  tollgate usage --from 2030-01 --to 2030-03 --by month --csv")]
    Usage {
        #[command(flatten)]
        filter: UsageFilter,
        /// Print CSV
        #[arg(long, conflicts_with = "json")]
        csv: bool,
    },
    /// Show which client exceeded which limit, newest first
    #[command(after_help = "Example:\n  tollgate breaches --key acme")]
    Breaches {
        /// Only the key with this id
        #[arg(long, value_name = "ID")]
        key: Option<String>,
    },
    /// Ban keys and addresses
    #[command(
        subcommand,
        after_help = "Examples:\n  tollgate bans add acme --duration 1h\n  tollgate bans remove 203.0.113.0/24"
    )]
    Bans(BanCommand),
    /// List, retry and drop queued jobs
    #[command(
        subcommand,
        after_help = "Examples:\n  tollgate jobs list --state failed\n  tollgate jobs retry --failed"
    )]
    Jobs(JobCommand),
    /// Print the JSON Schema of proxy.toml, for editors
    #[command(after_help = "Example:\n  tollgate schema > proxy.schema.json")]
    Schema,
    /// Print a shell's completion script
    #[command(
        after_help = "Example:\n  tollgate completions bash > ~/.local/share/bash-completion/completions/tollgate"
    )]
    Completions {
        /// The shell to generate the script for
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub(super) struct Ports {
    /// The address and port that clients connect to
    #[arg(long, env = "TOLLGATE_LISTEN", value_name = "ADDRESS")]
    pub listen: Option<String>,
    /// The address and port for /metrics, /live and /ready
    #[arg(long, env = "TOLLGATE_METRICS_LISTEN", value_name = "ADDRESS")]
    pub metrics_listen: Option<String>,
}

#[derive(Subcommand)]
pub(super) enum KeyCommand {
    /// Issue a key, and print its secret once
    #[command(after_help = "Example:\n  tollgate keys create acme --plan pro --expires 90d")]
    Create {
        /// A public id, which appears in logs and usage reports
        id: String,
        #[command(flatten)]
        settings: KeyUpdate,
    },
    /// Generate a new secret for a key, and print it once. Its counters are preserved
    #[command(after_help = "Example:\n  tollgate keys rotate acme --grace 24h")]
    Rotate {
        /// The key's id
        id: String,
        /// How long the previous secret stays valid. Defaults to 0
        #[arg(long, value_name = "DURATION")]
        grace: Option<String>,
    },
    /// List the keys, including those in the config file
    List(KeyFilter),
    /// Show a key and its remaining quota
    Show {
        /// The key's id
        id: String,
    },
    /// Change a key's plan, account, expiry, note or limits
    Update {
        /// The key's id
        id: String,
        #[command(flatten)]
        update: KeyUpdate,
    },
    /// Revoke a key permanently
    Revoke {
        /// The key's id
        id: String,
    },
    /// Clear the counters of a key and of its account
    Reset {
        /// The key's id
        id: String,
    },
    /// Import an existing API's keys from CSV, atomically
    #[command(after_help = "Example:\n  tollgate keys import customers.csv")]
    Import {
        /// A CSV file with the columns id, and secret or sha256; and optionally plan, account, expires, note and status
        #[arg(value_name = "FILE.csv")]
        file: PathBuf,
        #[command(flatten)]
        options: ImportOptions,
    },
}

#[derive(Subcommand)]
pub(super) enum BanCommand {
    /// List the active bans
    List,
    /// Ban a key, an IP address or a CIDR range
    Add(NewBan),
    /// Remove a ban
    Remove {
        /// A key id, an IP address or a CIDR range
        target: String,
    },
}

#[derive(Subcommand)]
pub(super) enum JobCommand {
    /// List jobs in order of arrival
    List(JobFilter),
    /// Show a job with its body and the upstream's response
    Show {
        /// The job's id
        id: String,
    },
    /// Requeue failed or unknown jobs
    Retry {
        #[command(flatten)]
        selection: JobSelection,
        /// Retry a job even if it overwrites a newer job's write to the same target or record
        #[arg(long)]
        force: bool,
    },
    /// Remove jobs
    Drop(JobSelection),
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub(super) struct JobSelection {
    /// The jobs' ids
    #[arg(value_name = "ID")]
    pub ids: Vec<String>,
    /// Every failed job
    #[arg(long)]
    pub failed: bool,
}
