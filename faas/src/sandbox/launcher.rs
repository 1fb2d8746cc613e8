//! The one place where function processes come from.
//!
//! A root interpreter is started ahead of time and forks on request. A runtime that must not be
//! forked is executed in such a child, so every process has the root above it, and the root kills
//! them all when its socket to the server closes, however the server ended.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use manx_runtime::cores::{self, CoreId};
use parking_lot::Mutex;
use tokio::process::{Child, Command};

use super::output::Output;
use super::process::{self, Process};
use super::protocol::{CommandLine, Control, Order};
use super::{LaunchError, python};
use crate::config;

/// When memory runs out, the kernel kills function processes before anything else.
const OOM_SCORE: &str = "1000";
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// Where a new process gets its memory from.
#[derive(Clone, Copy, Debug)]
pub(super) enum Origin<'a> {
    /// A fork of the root interpreter.
    Root,
    /// A newly executed runtime.
    Spawn,
    Fork(&'a Process),
}

#[derive(Debug)]
struct Root {
    process: Arc<Process>,
    child: Child,
}

#[derive(Debug)]
pub struct Launcher {
    runtime: CommandLine,
    scratch: PathBuf,
    root: tokio::sync::Mutex<Option<Root>>,
    cores: Mutex<Vec<CoreId>>,
}

impl Launcher {
    pub async fn start(
        settings: &config::Functions,
        scratch: &Path,
        cores: Vec<CoreId>,
    ) -> Result<Self, LaunchError> {
        let runtime =
            python::install(&settings.python, &settings.env, &scratch.join("python")).await?;
        let root = start_root(&runtime).await.map_err(|error| LaunchError::Interpreter {
            path: settings.python.clone(),
            problem: format!(
                "{error}. It must be dynamically linked, and the data folder must allow execution"
            ),
        })?;
        Ok(Self {
            runtime,
            scratch: scratch.to_owned(),
            root: Some(root).into(),
            cores: cores.into(),
        })
    }

    /// The cores that new processes are confined to.
    pub fn cores(&self) -> Vec<CoreId> {
        self.cores.lock().clone()
    }

    pub fn set_cores(&self, cores: Vec<CoreId>) {
        *self.cores.lock() = cores;
    }

    /// Returns once no function process is left.
    pub async fn stop(&self) {
        if let Some(mut root) = self.root.lock().await.take() {
            root.process.control.close();
            let _ = tokio::time::timeout(STOP_TIMEOUT, root.child.wait()).await;
        }
    }

    pub(super) fn scratch(&self) -> &Path {
        &self.scratch
    }

    /// A confined process that waits for its first order.
    pub(super) async fn launch(
        &self,
        origin: Origin<'_>,
    ) -> Result<(Process, Output), LaunchError> {
        let (process, output) = match origin {
            Origin::Fork(parent) => parent.fork().await?,
            Origin::Root | Origin::Spawn => self.root().await?.fork().await?,
        };
        self.confine(&process)?;
        if matches!(origin, Origin::Spawn) {
            process.control.send(Order::Exec(&self.runtime), &[]).await?;
            process::hello(&process.control).await?;
        }
        Ok((process, output))
    }

    /// Everything that restricts a process goes here. A child of the root has no user code yet.
    fn confine(&self, process: &Process) -> Result<(), LaunchError> {
        fs::write(format!("/proc/{}/oom_score_adj", process.pid()), OOM_SCORE)?;
        Ok(cores::confine(process.pid(), &self.cores())?)
    }

    async fn root(&self) -> io::Result<Arc<Process>> {
        let mut root = self.root.lock().await;
        let root = root.as_mut().ok_or_else(|| io::Error::other("the node is stopping"))?;
        if let Some(status) = root.child.try_wait()? {
            tracing::warn!("the root interpreter ended ({status}); starting another");
            *root = start_root(&self.runtime).await?;
        }
        Ok(Arc::clone(&root.process))
    }
}

async fn start_root(runtime: &CommandLine) -> io::Result<Root> {
    let (control, socket) = Control::pair()?;
    let mut command = Command::new(&runtime.argv[0]);
    let ordinary_slices = || {
        cores::restore_slices();
        Ok(())
    };
    // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(ordinary_slices) };
    let mut child = command
        .args(&runtime.argv[1..])
        .env_clear()
        .envs(&runtime.env)
        .current_dir(&runtime.folder)
        .stdin(socket)
        // Python keeps what it learns of its streams at the start, such as whether they can seek,
        // and a function's streams are pipes.
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        // Ctrl-C at a terminal must reach the server alone, which then drains.
        .process_group(0)
        .spawn()?;
    // The command holds the other end of the socket, which must close if the child dies.
    drop(command);
    if let Some(stderr) = child.stderr.take() {
        tokio::spawn(relay(stderr));
    }
    Ok(Root { process: Process::greet(control).await?.into(), child })
}

async fn relay(stderr: tokio::process::ChildStderr) {
    use tokio::io::{AsyncBufReadExt, BufReader};
    let mut lines = BufReader::new(stderr).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        tracing::warn!("root interpreter: {line}");
    }
}
