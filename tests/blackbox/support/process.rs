//! Child processes whose output is captured, and which are killed when their test ends.

use std::fs;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::NamedTempFile;

use super::wait::wait_until_with_timeout;

/// Covers a full drain, a large import or a browser on a loaded machine.
const EXIT_TIMEOUT: Duration = Duration::from_secs(120);
const LINES_SHOWN_ON_FAILURE: usize = 40;

/// Runs `command` and waits for it to exit.
pub async fn run_to_completion(command: &mut Command) -> Output {
    Process::spawn(command).wait_for_exit().await
}

/// A running child. Dropping it kills it, and shows its last output if the test is failing.
pub struct Process {
    name: String,
    child: Child,
    // Files rather than pipes, which would block a child that nobody is reading.
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

/// The exit status and output of a finished command.
#[derive(Debug)]
pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let name = command.get_program().display().to_string();
        let stdout = NamedTempFile::new().expect("a temporary file");
        let stderr = NamedTempFile::new().expect("a temporary file");
        let child = command
            .stdin(Stdio::null())
            .stdout(stdout.reopen().expect("the temporary file"))
            .stderr(stderr.reopen().expect("the temporary file"))
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {name}: {error}; scripts/test installs what the tests need"));
        Self { name, child, stdout, stderr }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        read_file(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        read_file(&self.stderr)
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().expect("a child's status").is_none()
    }

    pub fn signal(&mut self, signal: Signal) {
        // After a child is reaped, its PID may be reused by another process.
        assert!(self.is_running(), "{} has already exited", self.name);
        kill(Pid::from_raw(self.id().cast_signed()), signal).expect("a signal to a child");
    }

    /// Sends SIGKILL and returns once the child is gone.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// Waits for the child to exit by itself.
    pub async fn wait_for_exit(&mut self) -> Output {
        let description = format!("{} exits", self.name);
        wait_until_with_timeout(EXIT_TIMEOUT, &description, async || !self.is_running()).await;
        Output { status: self.child.wait().expect("a child's status"), stdout: self.stdout(), stderr: self.stderr() }
    }

    /// Resident memory in bytes.
    pub fn get_rss(&self) -> u64 {
        self.read_memory_size("VmRSS:")
    }

    /// Peak resident memory in bytes.
    pub fn get_peak_rss(&self) -> u64 {
        self.read_memory_size("VmHWM:")
    }

    fn read_memory_size(&self, label: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).expect("/proc");
        let kibibytes = (status.lines())
            .find_map(|line| line.strip_prefix(label)?.split_whitespace().next())
            .expect("a running process");
        kibibytes.parse::<u64>().expect("a number") * 1024
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            for (stream, text) in [("stdout", self.stdout()), ("stderr", self.stderr())] {
                let lines: Vec<_> = text.lines().collect();
                let last = &lines[lines.len().saturating_sub(LINES_SHOWN_ON_FAILURE)..];
                if !last.is_empty() {
                    eprintln!("--- {stream} of {} ---\n{}", self.name, last.join("\n"));
                }
            }
        }
    }
}

impl Output {
    /// Standard output of a command that must have succeeded.
    #[track_caller]
    pub fn expect_success(self) -> String {
        let Self { status, stdout, stderr } = self;
        assert!(status.success(), "{status}\n{stdout}\n{stderr}");
        stdout
    }

    /// Standard error of a command that must have failed.
    #[track_caller]
    pub fn expect_failure(self) -> String {
        assert!(!self.status.success(), "expected the command to fail, but it succeeded:\n{}", self.stdout);
        self.stderr
    }

    /// Like [`Self::expect_success`], parsed.
    #[track_caller]
    pub fn json(self) -> Value {
        let stdout = self.expect_success();
        serde_json::from_str(&stdout).unwrap_or_else(|error| panic!("{error}:\n{stdout}"))
    }
}

fn read_file(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned()
}
