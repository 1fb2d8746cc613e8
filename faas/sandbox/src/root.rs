//! The root interpreter. It is started ahead of time, and every other function process descends
//! from it. It ends them all when its socket to the server closes, however the server ended.

use std::io;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use manx_host::scheduling;
use tokio::process::{Child, Command};

use super::error::LaunchError;
use super::process::Process;
use super::protocol::{CommandLine, Control, Order};
use super::setup::SandboxSetup;

const STOP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Root {
    pub(super) process: Arc<Process>,
    /// In namespaces, this is the root's parent, which only waits for it.
    child: Child,
}

impl Root {
    pub(super) async fn start(setup: &SandboxSetup) -> Result<Self, LaunchError> {
        let unusable = |error: io::Error| LaunchError::Interpreter {
            path: setup.functions.python.clone(),
            problem: format!(
                "{error}. It must be dynamically linked, and the data folder must allow execution"
            ),
        };
        let (control, child) =
            execute(&setup.runtimes.python(&setup.runtimes.folder)).map_err(unusable)?;
        if let Some(enclosure) = setup.enclosure() {
            super::process::hello(&control).await.map_err(unusable)?;
            control.send(Order::Enclose(enclosure), &[]).await?;
            let refused = |error: io::Error| LaunchError::Refused(error.to_string());
            let process = Process::greet(control).await.map_err(refused)?;
            return Ok(Self { process: process.into(), child });
        }
        Ok(Self { process: Process::greet(control).await.map_err(unusable)?.into(), child })
    }

    /// Returns once no function process is left.
    pub(super) async fn stop(&mut self) {
        self.process.control.close();
        let _ = tokio::time::timeout(STOP_TIMEOUT, self.child.wait()).await;
    }
}

fn execute(runtime: &CommandLine) -> io::Result<(Control, Child)> {
    let (control, socket) = Control::pair()?;
    let mut command = Command::new(&runtime.argv[0]);
    let ordinary_slices = || {
        scheduling::restore_slices();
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
    if let Some(stderr) = child.stderr.take() {
        tokio::spawn(relay(stderr));
    }
    Ok((control, child))
}

async fn relay(stderr: tokio::process::ChildStderr) {
    use tokio::io::{AsyncBufReadExt, BufReader};
    let mut lines = BufReader::new(stderr).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        tracing::warn!("root interpreter: {line}");
    }
}
