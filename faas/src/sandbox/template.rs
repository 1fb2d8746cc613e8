//! Makes processes that hold one action: by forking a single import where that is safe, and by
//! importing in each otherwise.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::Pid;
use tempfile::TempDir;
use tokio::sync::{Mutex, OnceCell};
use tokio::time::Instant;

use super::launcher::{Launcher, Origin};
use super::output::{Log, Output};
use super::protocol::{Exit, LoadRequest, Order, Report};
use super::{LaunchError, Process, archive, memory_message, procfs, timeout_message};
use crate::entity::action::{Deployed, Exec, Program, Sharing};
use crate::store::CodeStore;

const MEMORY_CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// What importing an action printed and took. It goes into the record of the call that waited.
#[derive(Clone, Debug, Default)]
pub struct Import {
    pub logs: Vec<String>,
    pub duration: Duration,
}

#[derive(Debug, Default)]
enum State {
    #[default]
    Unloaded,
    Shared(Arc<Parent>),
    Unshared,
}

/// The process that handlers fork from. They die with it.
#[derive(Debug)]
struct Parent {
    process: Process,
    discarding: tokio::task::AbortHandle,
}

impl Drop for Parent {
    fn drop(&mut self) {
        self.discarding.abort();
    }
}

pub struct Template {
    launcher: Arc<Launcher>,
    code: Arc<dyn CodeStore>,
    deployed: Arc<Deployed>,
    env: BTreeMap<String, String>,
    folder: OnceCell<TempDir>,
    state: Mutex<State>,
}

impl Template {
    /// Starts nothing until the first handler is asked for.
    pub fn new(
        launcher: Arc<Launcher>,
        code: Arc<dyn CodeStore>,
        deployed: Arc<Deployed>,
        env: BTreeMap<String, String>,
    ) -> Self {
        Self { launcher, code, deployed, env, folder: OnceCell::new(), state: Mutex::default() }
    }

    /// The shared process, if there is one.
    pub fn pid(&self) -> Option<Pid> {
        match &*self.state.try_lock().ok()? {
            State::Shared(parent) => Some(parent.process.pid()),
            State::Unloaded | State::Unshared => None,
        }
    }

    /// A process that holds the action and waits for the order to serve.
    pub async fn instantiate(&self) -> Result<(Process, Output, Option<Import>), LaunchError> {
        let mut state = self.state.lock().await;
        let (parent, import) = match &*state {
            State::Shared(parent) if parent.process.is_alive() => (Arc::clone(parent), None),
            State::Unshared => {
                drop(state);
                let (process, output, import, _) = self.load().await?;
                return Ok((process, output, Some(import)));
            }
            _ => {
                let (process, output, import, obstacle) = self.load().await?;
                if !self.may_share(obstacle) {
                    *state = State::Unshared;
                    return Ok((process, output, Some(import)));
                }
                let discard = async move { output.follow(&mut Log::new(0)).await };
                let parent =
                    Arc::new(Parent { process, discarding: tokio::spawn(discard).abort_handle() });
                *state = State::Shared(Arc::clone(&parent));
                (parent, Some(import))
            }
        };
        drop(state);
        match self.launcher.launch(Origin::Fork(&parent.process)).await {
            Ok((process, output)) => Ok((process, output, import)),
            // An earlier import may have died just now. A new one gets one try.
            Err(_) if import.is_none() && parent.process.is_dying().await => {
                Box::pin(self.instantiate()).await
            }
            Err(error) => Err(error),
        }
    }

    fn may_share(&self, obstacle: Option<String>) -> bool {
        match (self.deployed.sharing, obstacle) {
            (Sharing::Auto, Some(obstacle)) => {
                let name = self.deployed.action.full_name();
                tracing::info!(
                    "each handler of {name} will import it anew, because {}",
                    obstacle.escape_debug()
                );
                false
            }
            (sharing, _) => sharing != Sharing::Never,
        }
    }

    fn program(&self) -> &Program {
        match &self.deployed.action.exec {
            Exec::Program(program) => program,
            Exec::Sequence(_) => unreachable!("only a sequence's steps are dispatched"),
        }
    }

    async fn unpack(&self) -> Result<TempDir, LaunchError> {
        let code = self.code.code(&self.program().code).await?;
        let (scratch, is_zip) = (self.launcher.scratch().to_owned(), self.program().binary);
        let unpack = move || {
            let folder = TempDir::with_prefix_in("action-", scratch)?;
            if is_zip {
                archive::unpack(&code, folder.path())?;
            } else {
                std::fs::write(folder.path().join(archive::ENTRY_POINT), code)?;
            }
            Ok(folder)
        };
        tokio::task::spawn_blocking(unpack).await.map_err(io::Error::other)?
    }

    /// Imports the action in a new process. Also returns why that process must not be forked.
    async fn load(&self) -> Result<(Process, Output, Import, Option<String>), LaunchError> {
        let origin =
            if self.deployed.sharing == Sharing::Never { Origin::Spawn } else { Origin::Root };
        let (folder, (process, output)) = tokio::try_join!(
            self.folder.get_or_try_init(|| self.unpack()),
            self.launcher.launch(origin)
        )?;
        let main = self.program().main.as_deref().unwrap_or("main");
        let request = request_file(&LoadRequest { folder: folder.path(), main, env: &self.env })?;
        process.control.send(Order::Load, &[request.as_fd()]).await?;

        let limits = self.deployed.action.limits;
        let max_bytes = limits.memory_bytes();
        let started = Instant::now();
        let mut log = Log::new(limits.log_bytes());
        let mut timed_out = false;
        let loaded = tokio::select! {
            report = process.control.report() => interpret(report.map(|(report, _)| report)),
            () = outgrows(process.pid(), max_bytes) => Err(memory_message(max_bytes)),
            () = tokio::time::sleep(limits.timeout()) => {
                timed_out = true;
                Err(format!("{} during initialization.", timeout_message(&limits)))
            }
            never = output.follow(&mut log) => match never {},
        };
        output.drain(&mut log);
        let import = Import { logs: log.finish(), duration: started.elapsed() };
        match loaded {
            Ok(obstacle) => Ok((process, output, import, obstacle)),
            Err(message) => Err(LaunchError::Import { message, import, timed_out }),
        }
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        // A virtualenv has thousands of files, and this runs on the dispatcher's thread.
        if let Some(folder) = self.folder.take() {
            tokio::task::spawn_blocking(|| drop(folder));
        }
    }
}

fn request_file(request: &LoadRequest<'_>) -> io::Result<File> {
    let mut file = File::from(memfd_create("manx-load", MFdFlags::MFD_CLOEXEC)?);
    io::Write::write_all(&mut file, &serde_json::to_vec(request)?)?;
    file.rewind()?;
    Ok(file)
}

fn interpret(report: Option<Report>) -> Result<Option<String>, String> {
    let exit = match report {
        Some(Report::Loaded { obstacle }) => return Ok(obstacle),
        Some(Report::Failed { error }) => {
            return Err(format!("The action failed during initialization: {error}"));
        }
        Some(Report::Exited { status }) => Exit(Some(status)),
        Some(Report::Hello) | None => Exit(None),
    };
    Err(format!("The action did not initialize and exited unexpectedly: {exit}."))
}

async fn outgrows(pid: Pid, limit_bytes: usize) {
    loop {
        tokio::time::sleep(MEMORY_CHECK_INTERVAL).await;
        if procfs::vitals(pid).memory_bytes > limit_bytes {
            return;
        }
    }
}
