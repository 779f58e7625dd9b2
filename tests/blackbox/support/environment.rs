//! The directory, config and environment that tollgate's commands run in.

use std::fmt::Display;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::config::Config;
use super::port::Port;
use super::process::{Output, run_to_completion};
use super::store::Store;

/// The token that [`TestEnvironment::admin`] configures.
pub const ADMIN_TOKEN: &str = "test-admin-token-0123456789abcdef";

/// A temporary directory with a `proxy.toml`, and ports that stay the same over restarts.
pub struct TestEnvironment {
    directory: TempDir,
    config: String,
    /// Tables that are appended to `config`, so that its line numbers do not change.
    appended_tables: String,
    variables: Vec<(String, String)>,
    pub(super) proxy_port: Port,
    pub(super) metrics_port: Port,
    pub(super) admin_port: Port,
}

impl TestEnvironment {
    pub fn new(config: &(impl Display + ?Sized)) -> Self {
        let mut environment = Self::empty();
        environment.write_config(config);
        environment
    }

    /// A directory with no config in it.
    pub fn empty() -> Self {
        Self {
            directory: TempDir::new().expect("a temporary directory"),
            config: String::new(),
            appended_tables: String::new(),
            variables: Vec::new(),
            proxy_port: Port::reserve(),
            metrics_port: Port::reserve(),
            admin_port: Port::reserve(),
        }
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn file(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        self.write_file(name, contents);
        self
    }

    /// Adds the `[redis]` section, if the store needs one.
    pub fn store(self, store: &Store) -> Self {
        self.append(&Config::default().store(store).to_string())
    }

    /// Adds an `[admin]` section with a free port and [`ADMIN_TOKEN`].
    pub fn admin(self) -> Self {
        let listen = self.admin_port.address();
        self.append(&format!("[admin]\nlisten = \"{listen}\"\ntoken = \"{ADMIN_TOKEN}\"\n"))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Replaces the config, keeping what [`Self::store`] and [`Self::admin`] added.
    pub fn write_config(&mut self, config: &(impl Display + ?Sized)) {
        self.config = config.to_string();
        self.write_file("proxy.toml", format!("{config}{}", self.appended_tables));
    }

    /// Replaces a file atomically, so that a reload never reads a partial file.
    pub fn write_file(&self, name: &str, contents: impl AsRef<[u8]>) {
        let temporary_path = self.path(".draft");
        fs::write(&temporary_path, contents).expect("a file in the test's directory");
        fs::rename(temporary_path, self.path(name)).expect("a file in the test's directory");
    }

    /// Runs `tollgate ARGUMENTS` in this directory and waits for it to exit.
    pub async fn run_cli(&self, arguments: &[&str]) -> Output {
        run_to_completion(self.command().args(arguments)).await
    }

    /// Runs `tollgate run`, which must fail to start, and returns its standard error.
    pub async fn expect_start_failure(&self) -> String {
        run_to_completion(&mut self.build_run_command()).await.expect_failure()
    }

    /// Builds a command for the binary in this directory, with only the variables set by [`Self::env`].
    pub fn command(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tollgate"));
        command.current_dir(&self.directory).env_clear();
        command.envs(self.variables.iter().cloned());
        command
    }

    /// Builds `tollgate run` with this environment's ports.
    pub fn build_run_command(&self) -> Command {
        let mut command = self.command();
        command.arg("run");
        command.arg("--listen");
        command.arg(self.proxy_port.address().to_string());
        command.arg("--metrics-listen");
        command.arg(self.metrics_port.address().to_string());
        command
    }

    fn append(mut self, section: &str) -> Self {
        self.appended_tables = format!("{}\n{section}", self.appended_tables);
        self.write_config(&self.config.clone());
        self
    }
}
