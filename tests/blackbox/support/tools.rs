//! Finds the external programs that tests run. A missing program fails the test; nothing is skipped.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

const INSTALL_HINT: &str = "is missing; `scripts/test --install` installs what the tests need";

/// A path in the repository.
pub fn get_repository_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A program on `PATH`, such as `curl` or `promtool`.
pub fn build_command(name: &str) -> Command {
    build_proxyless_command(find_program(name))
}

/// A program of the tests' Python environment, such as `schemathesis`.
pub fn build_venv_command(name: &str) -> Command {
    let mut command = build_proxyless_command(require_installed(&format!("target/venv/bin/{name}")));
    command.env("PYTHONDONTWRITEBYTECODE", "1");
    command
}

/// Runs a script in `tests/clients/` with pyairtable and urllib3 installed.
pub fn build_python_command(script: &str) -> Command {
    let mut command = build_venv_command("python");
    command.arg(get_repository_path("tests/clients").join(script));
    command
}

/// Runs a script in `tests/clients/` with airtable.js and playwright-core installed.
pub fn build_node_command(script: &str) -> Command {
    require_installed("tests/clients/node_modules");
    let mut command = build_command("node");
    command.arg(get_repository_path("tests/clients").join(script));
    command
}

/// Like [`build_node_command`], with the browser's path in `CHROMIUM` for `tests/clients/browser.js`.
pub fn build_browser_command(script: &str) -> Command {
    let mut command = build_node_command(script);
    command.env("CHROMIUM", find_program("chromium"));
    command
}

fn find_program(name: &str) -> PathBuf {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .map(|directory| directory.join(name))
        .find(|path| path.is_file())
        .unwrap_or_else(|| panic!("{name} {INSTALL_HINT}"))
}

fn require_installed(path: &str) -> PathBuf {
    let actual = get_repository_path(path);
    assert!(actual.exists(), "{path} {INSTALL_HINT}");
    actual
}

/// Keeps loopback traffic away from any proxy in the developer's environment.
fn build_proxyless_command(program: PathBuf) -> Command {
    let mut command = Command::new(program);
    command.env("no_proxy", "*").env("NO_PROXY", "*");
    command
}
