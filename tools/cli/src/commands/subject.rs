//! The command that is measured, and the tools that watch it.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::interruption::{self, RUNNING, SIGNALLED};

/// It stops before it begins, so that the tools can attach.
const GATE: &str = r#"kill -STOP $$; exec "$@""#;
const TOOL_PATIENCE: Duration = Duration::from_secs(10);

fn spawn_tied(command: &mut Command, signal: Signal) -> io::Result<Child> {
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(move || Ok(prctl::set_pdeathsig(signal)?)) }.spawn()
}

/// Dropping it before it has finished kills it.
pub(super) struct Subject(Option<Pid>);

impl Subject {
    pub(super) fn start(words: &[OsString]) -> anyhow::Result<Self> {
        ensure!(interruption::status().is_none(), "it was interrupted");
        let mut command = Command::new("/bin/sh");
        command.args(["-c", GATE, "manx measure"]).args(words).stdout(io::stderr());
        let child = spawn_tied(&mut command, Signal::SIGKILL).context("cannot run /bin/sh")?;
        let pid = Pid::from_raw(child.id().try_into()?);
        let status = waitpid(pid, Some(WaitPidFlag::WUNTRACED))?;
        ensure!(matches!(status, WaitStatus::Stopped(..)), "it ended before it began");
        RUNNING.store(pid.as_raw(), Ordering::SeqCst);
        Ok(Self(Some(pid)))
    }

    pub(super) fn pid(&self) -> i32 {
        self.0.map_or(0, Pid::as_raw)
    }

    /// Lets it run. Returns its status as a shell would give it, and how long it took.
    pub(super) fn finish(mut self) -> nix::Result<(u8, Duration)> {
        let (pid, began) = (self.0.ok_or(Errno::ESRCH)?, Instant::now());
        kill(pid, Signal::SIGCONT)?;
        let code = match waitpid(pid, None)? {
            WaitStatus::Exited(_, code) => code,
            WaitStatus::Signaled(_, signal, _) => SIGNALLED + signal as i32,
            _ => return Err(Errno::ECHILD),
        };
        self.0 = None;
        Ok((code.try_into().unwrap_or(u8::MAX), began.elapsed()))
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        RUNNING.store(0, Ordering::SeqCst);
        if let Some(pid) = self.0 {
            let _ = kill(pid, Signal::SIGKILL).and_then(|()| waitpid(pid, None));
        }
    }
}

/// perf, pqos, or another `manx`. Each cleans up on SIGINT, which dropping it sends.
pub(super) struct Tool {
    pub(super) child: Child,
    name: String,
    messages: tempfile::NamedTempFile,
}

impl Tool {
    /// `prepare` gets the command with its output already going to the messages.
    pub(super) fn start(
        name: &str,
        package: &str,
        prepare: impl FnOnce(&mut Command),
    ) -> Result<Self, String> {
        Self::spawn(name, Command::new(name), prepare).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => format!("{name} is not on the PATH; install {package}"),
            _ => format!("cannot run {name}: {error}"),
        })
    }

    pub(super) fn of_our_own(name: &str, prepare: impl FnOnce(&mut Command)) -> io::Result<Self> {
        Self::spawn(name, Command::new(std::env::current_exe()?), prepare)
    }

    pub(super) fn spawn(
        name: &str,
        mut command: Command,
        prepare: impl FnOnce(&mut Command),
    ) -> io::Result<Self> {
        let messages = tempfile::NamedTempFile::new()?;
        let file = || messages.as_file().try_clone();
        command.env("LC_ALL", "C").process_group(0).stdout(file()?).stderr(file()?);
        prepare(&mut command);
        Ok(Self { child: spawn_tied(&mut command, Signal::SIGINT)?, name: name.into(), messages })
    }

    /// Polls until `is_done`, and fails if the tool ends first.
    pub(super) fn wait_until(&mut self, is_done: impl FnMut() -> bool) -> Result<(), String> {
        self.wait_for(TOOL_PATIENCE, is_done)
    }

    pub(super) fn wait_for(
        &mut self,
        patience: Duration,
        mut is_done: impl FnMut() -> bool,
    ) -> Result<(), String> {
        let began = Instant::now();
        while !is_done() {
            if !matches!(self.child.try_wait(), Ok(None)) {
                return Err(self.complaint());
            }
            if began.elapsed() > patience {
                return Err(format!("{} did not begin its work", self.name));
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    /// The first thing that it said from its first error on, or else the last.
    pub(super) fn complaint(&self) -> String {
        let said = std::fs::read_to_string(self.messages.path()).unwrap_or_default();
        let lines = || said.lines().map(str::trim).filter(|line| !line.is_empty());
        let errors = lines().skip_while(|line| !line.to_lowercase().starts_with("error"));
        let line = errors.into_iter().find(|line| *line != "Error:").or(lines().next_back());
        format!("{} failed: {}", self.name, line.unwrap_or("it gave no reason"))
    }

    pub(super) fn stop(&mut self) {
        if let (Ok(None), Ok(pid)) = (self.child.try_wait(), self.child.id().try_into()) {
            let _ = kill(Pid::from_raw(pid), Signal::SIGINT);
            let _ = self.wait_until(|| false);
            let _ = self.child.kill().and_then(|()| self.child.wait());
        }
    }
}

impl Drop for Tool {
    fn drop(&mut self) {
        self.stop();
    }
}
