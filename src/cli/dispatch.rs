//! Parses the arguments, runs the command, and sets the exit code.

use std::cell::OnceCell;
use std::io::ErrorKind;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use super::args::{Cli, Command};
use super::context::CommandContext;
use super::output::Output;
use super::{bans, check, explain, init, jobs, keys, usage};
use crate::config::{self, LoadMode, Loader};
use crate::server;
use crate::telemetry::log;

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let result = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let result = runtime.block_on(run_command(cli));
        // Dropping the runtime would wait for a DNS lookup that is still blocking a thread.
        runtime.shutdown_background();
        result
    });
    log::flush();
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // The reader of stdout, such as `head`, has closed the pipe.
        Err(error)
            if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run_command(Cli { command, config, json, overrides }: Cli) -> Result<()> {
    let (mut loader, mut out) = (Loader { path: config, overrides }, Output::new(json));
    if let Command::Run(ports) | Command::Check { ports, .. } = &command {
        (loader.overrides.listen, loader.overrides.metrics_listen) =
            (ports.listen.clone(), ports.metrics_listen.clone());
    }
    let opened_store = OnceCell::new();
    let open_context = async || {
        let context = CommandContext::open(&loader, loader.load(LoadMode::DataCommand)?).await?;
        opened_store.get_or_init(|| context.store.clone());
        anyhow::Ok(context)
    };
    let result = match command {
        Command::Run(_) => server::run(loader.clone()).await,
        Command::Init { upstream } => init::write_initial_config(&loader, &upstream, &mut out),
        Command::Check { connect, .. } => check::check_config(loader.load(LoadMode::Server)?, connect, &mut out).await,
        Command::Explain { method, path, key } => {
            explain::explain(&loader, loader.load(LoadMode::Command)?, &method, &path, key.as_deref(), &mut out).await
        }
        Command::Keys(command) => keys::run_command(&open_context().await?, command, &mut out).await,
        Command::Usage { filter, csv } => usage::print_usage(&open_context().await?, filter, csv, &mut out).await,
        Command::Breaches { key } => usage::print_breaches(&open_context().await?, key.as_deref(), &mut out).await,
        Command::Bans(command) => bans::run_command(&open_context().await?, command, &mut out).await,
        Command::Jobs(command) => jobs::run_command(&open_context().await?, command, &mut out).await,
        Command::Schema => out.print_json(&config::build_schema()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tollgate", &mut script);
            out.write_bytes(&script)
        }
    };
    // The checkpoint fails if a server is using the database. That server runs one when it stops.
    if let Some(store) = opened_store.get() {
        let _ = store.checkpoint().await;
    }
    result.and(out.flush())
}
