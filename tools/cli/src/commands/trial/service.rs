//! The operator's own service, and their load on it.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use manx_host::thread::set_affinity;
use manx_types::CoreSet;

use super::groups::{Groups, LOAD, SERVICE};
use crate::commands::subject::Tool;
use crate::interruption;

const START_PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(50);
/// The shell's exit status for a command that does not exist.
const NOT_FOUND: i32 = 127;
/// A line of the load's output that starts with this gives one request's latency.
const LATENCY_PREFIX: &str = "latency_us ";

/// Dropping it sends SIGTERM to all of its processes, and waits for them.
pub(super) struct Service<'a> {
    groups: &'a Groups,
    tool: Tool,
}

/// The shell waits for the end of its input, so that all that it starts is in the group.
fn start(name: &str, script: &str, place: impl FnOnce(i32) -> Result<()>) -> Result<Tool> {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", &format!("read -r _; {script}")]).stdin(Stdio::piped());
    let mut tool = Tool::spawn(name, shell, |_| ()).context("cannot run /bin/sh")?;
    place(tool.child.id().try_into()?).inspect_err(|_| _ = tool.child.kill())?;
    drop(tool.child.stdin.take());
    Ok(tool)
}

impl<'a> Service<'a> {
    /// Returns once the load has succeeded.
    pub(super) fn start(
        groups: &'a Groups,
        cores: CoreSet,
        script: &str,
        load: &str,
    ) -> Result<Self> {
        let place = |pid| groups.add(SERVICE, pid).and_then(|()| Ok(set_affinity(pid, cores)?));
        let mut service = Self { groups, tool: start("the service", script, place)? };
        let ready = service.await_success_of(load);
        groups.terminate(LOAD);
        ready.map(|()| service)
    }

    fn await_success_of(&mut self, load: &str) -> Result<()> {
        let (deadline, groups) = (Instant::now() + START_PATIENCE, self.groups);
        let attempt = || start("the load", load, |pid| groups.add(LOAD, pid));
        let mut tool = attempt()?;
        let mut failure = "the load must end by itself".to_owned();
        while Instant::now() < deadline && interruption::status().is_none() {
            std::thread::sleep(POLL);
            // Otherwise the load might be reaching another copy of the service.
            self.check()?;
            match tool.child.try_wait()? {
                Some(status) if status.success() => return Ok(()),
                Some(status) if status.code() == Some(NOT_FOUND) => bail!(tool.complaint()),
                Some(_) => failure = std::mem::replace(&mut tool, attempt()?).complaint(),
                None => {}
            }
        }
        groups.terminate(LOAD);
        ensure!(interruption::status().is_none(), "it was interrupted");
        bail!("the load did not succeed within {} s: {failure}", START_PATIENCE.as_secs())
    }

    /// Fails if it has ended.
    pub(super) fn check(&mut self) -> Result<()> {
        match self.tool.child.try_wait()? {
            None => Ok(()),
            Some(status) if status.success() => {
                bail!("the service ended; keep it in the foreground")
            }
            Some(_) => bail!(self.tool.complaint()),
        }
    }
}

impl Drop for Service<'_> {
    fn drop(&mut self) {
        self.groups.terminate(SERVICE);
    }
}

/// Runs the load once. Returns the latencies that it printed, if any.
pub(super) fn apply_load(script: &str) -> Result<Vec<Duration>> {
    let done =
        Command::new("/bin/sh").args(["-c", script]).output().context("cannot run /bin/sh")?;
    let [printed, said] = [&done.stdout, &done.stderr].map(|it| String::from_utf8_lossy(it));
    let last_words = said.lines().chain(printed.lines().filter(|_| said.is_empty())).next_back();
    ensure!(
        done.status.success(),
        "the load failed: {}",
        last_words.unwrap_or("it gave no reason")
    );
    let latency = |text: &str| {
        let us = text.trim().parse::<f64>().ok();
        us.and_then(|us| Duration::try_from_secs_f64(us / 1e6).ok())
            .with_context(|| format!("the load printed {text:?} as a latency in microseconds"))
    };
    printed.lines().filter_map(|line| line.strip_prefix(LATENCY_PREFIX)).map(latency).collect()
}
