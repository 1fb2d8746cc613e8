//! Makes processes that hold one action: by forking a single import where that is safe, and by
//! importing in each otherwise.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use faas_store::CodeStore;
use faas_types::action::{Exec, Isolation, Program, Runtime, Sharing};
use faas_types::allocator::Allocator;
use faas_types::deployed::Deployed;
use manx_host::scheduling;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::Pid;
use tokio::sync::{Mutex, OnceCell};
use tokio::time::Instant;

use super::bases::WantedPackages;
use super::cell::{Cell, CellProcess, ScratchFolder, Spec};
use super::error::{Import, LaunchError, memory_message, timeout_message};
use super::launcher::Launcher;
use super::output::{Log, Output};
use super::protocol::{Exit, LoadRequest, Order, Report};
use super::runtimes::SDK_FOLDER;
use super::{allocator, archive, process, procfs};

const MEMORY_CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// An action's files, and the node's packages that it could take from a base.
type Unpacked = (Arc<ScratchFolder>, Option<Arc<WantedPackages>>);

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
    process: CellProcess,
    discarding: tokio::task::AbortHandle,
}

impl Drop for Parent {
    fn drop(&mut self) {
        self.discarding.abort();
    }
}

/// A process that has imported the action.
struct Loaded {
    process: CellProcess,
    output: Output,
    import: Import,
    /// Why it must not be forked.
    obstacle: Option<String>,
}

impl Loaded {
    /// Prepares the process to serve calls itself, and not to be forked.
    async fn into_handler(self) -> Result<(CellProcess, Output, Option<Import>), LaunchError> {
        self.process.cell.release_files().await?;
        Ok((self.process, self.output, Some(self.import)))
    }
}

pub struct Template {
    launcher: Arc<Launcher>,
    store: Arc<dyn CodeStore>,
    deployed: Arc<Deployed>,
    env: BTreeMap<String, String>,
    unpacked: OnceCell<Unpacked>,
    /// The cell that the action's handlers share, if they can share one.
    cell: Mutex<Option<Arc<Cell>>>,
    state: Mutex<State>,
}

impl Template {
    /// Starts nothing until the first handler is asked for.
    pub fn new(
        launcher: Arc<Launcher>,
        store: Arc<dyn CodeStore>,
        deployed: Arc<Deployed>,
        env: BTreeMap<String, String>,
    ) -> Self {
        let (unpacked, cell, state) = Default::default();
        let mut template = Self { launcher, store, deployed, env, unpacked, cell, state };
        if template.is_executed() || template.would_share_files() {
            *template.state.get_mut() = State::Unshared;
        }
        template
    }

    /// The shared process, if there is one.
    pub fn pid(&self) -> Option<Pid> {
        match &*self.state.try_lock().ok()? {
            State::Shared(parent) => Some(parent.process.pid()),
            State::Unloaded | State::Unshared => None,
        }
    }

    /// A process that holds the action and waits for the order to serve.
    pub async fn instantiate(&self) -> Result<(CellProcess, Output, Option<Import>), LaunchError> {
        let mut state = self.state.lock().await;
        let (parent, import) = match &*state {
            State::Shared(parent) if parent.process.is_alive() => (Arc::clone(parent), None),
            State::Unshared => {
                drop(state);
                return self.load(false).await?.into_handler().await;
            }
            _ => {
                let loaded = self.load(self.has_views()).await?;
                if !self.may_share(loaded.obstacle.as_deref()) {
                    *state = State::Unshared;
                    return loaded.into_handler().await;
                }
                let Loaded { mut process, output, import, .. } = loaded;
                // The template needs no share of the limits: each handler's covers what it
                // inherits.
                process.slot = None;
                let discard = async move { output.follow(&mut Log::new(0)).await };
                let parent =
                    Arc::new(Parent { process, discarding: tokio::spawn(discard).abort_handle() });
                *state = State::Shared(Arc::clone(&parent));
                (parent, Some(import))
            }
        };
        drop(state);
        match self.fork(&parent.process).await {
            Ok((process, output)) => {
                self.launcher.handler_started.notify_waiters();
                Ok((process, output, import))
            }
            // An earlier import may have died just now. A new one gets one try.
            Err(_) if import.is_none() && parent.process.is_dying().await => {
                Box::pin(self.instantiate()).await
            }
            Err(error) => Err(error),
        }
    }

    async fn fork(&self, parent: &CellProcess) -> Result<(CellProcess, Output), LaunchError> {
        let cell = &parent.cell;
        let view = if self.has_views() { Some(cell.order_view().await?) } else { None };
        let (process, output) = cell.fork(parent).await?;
        scheduling::confine(process.pid(), &self.launcher.cores())?;
        if let Some(view) = view {
            view.give_to(&process).await?;
        }
        Ok((process, output))
    }

    fn has_views(&self) -> bool {
        self.launcher.setup.protection.has_views()
    }

    /// `share-import: always` is ignored for a `fresh` action, whose calls must share no state.
    fn must_share(&self) -> bool {
        self.deployed.sharing == Sharing::Always && !self.is_fresh()
    }

    /// Whether forks would have files in common that nobody has asked them to share.
    fn would_share_files(&self) -> bool {
        let is_asked =
            self.must_share() || !(self.launcher.setup.protection.is_enabled || self.is_fresh());
        !(self.has_views() || is_asked)
    }

    /// Without an overlay, a cell writes to the unpacked files themselves.
    fn needs_own_code(&self) -> bool {
        self.launcher.setup.protection.overlays.is_err() && self.would_share_files()
    }

    fn may_share(&self, obstacle: Option<&str>) -> bool {
        let Some(obstacle) = obstacle.filter(|_| !self.must_share()) else { return true };
        let name = self.deployed.action.full_name();
        let why = obstacle.escape_debug();
        tracing::info!("each handler of {name} will import it anew, because {why}");
        false
    }

    fn program(&self) -> &Program {
        match &self.deployed.action.exec {
            Exec::Program(program) => program,
            Exec::Sequence(_) => unreachable!("only a sequence's steps are dispatched"),
        }
    }

    fn is_fresh(&self) -> bool {
        self.deployed.isolation == Isolation::Fresh
    }

    /// Each handler is a newly executed interpreter.
    fn is_executed(&self) -> bool {
        self.deployed.sharing == Sharing::Never || self.program().runtime() == Runtime::Node
    }

    /// Whether the action wants another allocator than glibc's, and so needs a new interpreter.
    fn has_allocator(&self) -> bool {
        self.deployed.allocator != Allocator::Glibc
    }

    fn spec(&self) -> Spec {
        let Deployed { action, source, .. } = &*self.deployed;
        let user = self.launcher.setup.user_of(&format!("/{}/{}", source.namespace, source.name));
        Spec { user, memory_bytes: action.limits.memory_bytes(), is_fresh: self.is_fresh() }
    }

    async fn unpack(&self) -> Result<Unpacked, LaunchError> {
        let (program, setup) = (self.program(), Arc::clone(&self.launcher.setup));
        let bytes = self.store.code(&program.code).await?;
        let (runtime, owner, is_zip) =
            (program.runtime(), self.spec().user, program.is_zip(&bytes));
        // A package may read an `init` parameter as it is imported.
        let may_use_base = runtime == Runtime::Python
            && !self.is_executed()
            && !self.has_allocator()
            && self.deployed.action.parameters.init_variables().is_empty();
        let namespace = self.deployed.source.namespace.to_string();
        let unpack = move || {
            let entry_point = runtime.entry_points()[0];
            let code = ScratchFolder::create(&setup, owner, |folder| match is_zip {
                true => Ok(archive::unpack(&bytes, runtime, folder)?),
                false => Ok(fs::write(folder.join(entry_point), &bytes)?),
            })?;
            let wanted = may_use_base.then(|| {
                let folders = setup.runtimes.package_folders();
                WantedPackages::of(namespace, code.path(), entry_point, &folders)
            });
            Ok((code.into(), wanted.flatten().map(Arc::new)))
        };
        tokio::task::spawn_blocking(unpack).await.map_err(io::Error::other)?
    }

    /// Also returns how long it waited for packages that actions share.
    async fn cell(&self) -> Result<(Arc<Cell>, Duration), LaunchError> {
        if self.is_fresh() || self.needs_own_code() {
            return self.make_cell().await;
        }
        let mut shared = self.cell.lock().await;
        if let Some(cell) = shared.clone().filter(|cell| cell.is_alive()) {
            return Ok((cell, Duration::ZERO));
        }
        self.make_cell().await.inspect(|(cell, _)| *shared = Some(Arc::clone(cell)))
    }

    async fn make_cell(&self) -> Result<(Arc<Cell>, Duration), LaunchError> {
        let setup = &self.launcher.setup;
        let (code, wanted) = match self.needs_own_code() {
            true => self.unpack().await?,
            false => self.unpacked.get_or_try_init(|| self.unpack()).await?.clone(),
        };
        let started = Instant::now();
        let base = self.launcher.base_for(wanted.as_deref()).await?;
        let waited = started.elapsed();
        let empty = self.launcher.empty_cell(&base).await?;
        Ok((Cell::create(setup, empty, Some(base), code, self.spec()).await?, waited))
    }

    /// A confined process of the action's runtime.
    async fn start(
        &self,
        cell: &Arc<Cell>,
        has_views: bool,
    ) -> Result<(CellProcess, Output), LaunchError> {
        let runtimes = &self.launcher.setup.runtimes;
        let folder = self.launcher.setup.runtime_folder();
        let mut command = match self.program().runtime() {
            Runtime::Node => Some(runtimes.node(folder, self.deployed.action.limits.memory_mib)?),
            _ => (self.is_executed() || self.has_allocator()).then(|| runtimes.python(folder)),
        };
        if let Some(command) = command.as_mut().filter(|_| self.has_allocator()) {
            runtimes.preload(self.deployed.allocator, command)?;
            if self.program().runtime() != Runtime::Node {
                command.env.insert(allocator::DEFER_VARIABLE.into(), "1".into());
            }
        }
        let (process, output) = cell.spawn(has_views).await?;
        scheduling::confine(process.pid(), &self.launcher.cores())?;
        if let Some(command) = command {
            process.control.send(Order::Exec(&command), &[]).await?;
            process::hello(&process.control).await?;
        }
        Ok((process, output))
    }

    /// Imports the action in a new process.
    async fn load(&self, has_views: bool) -> Result<Loaded, LaunchError> {
        let (cell, shared_import) = self.cell().await?;
        let (process, output) = self.start(&cell, has_views).await?;
        let (program, mut env) = (self.program(), cell.home_variables()?);
        env.extend(self.env.clone());
        let request = request_file(&LoadRequest {
            folder: cell.folder(),
            main: program.main.as_deref().unwrap_or(program.runtime().default_main()),
            env,
            is_native: program.runtime() == Runtime::Native,
            sdk: self.launcher.setup.runtime_folder().join(SDK_FOLDER),
            has_views,
        })?;
        process.control.send(Order::Load, &[request.as_fd()]).await?;

        let limits = self.deployed.action.limits;
        let max_bytes = limits.memory_bytes();
        let started = Instant::now();
        let mut log = Log::new(limits.log_bytes());
        let mut timed_out = false;
        let loaded = tokio::select! {
            report = process.control.report() => interpret(&process, report.map(|(report, _)| report)),
            () = outgrows(process.pid(), max_bytes) => Err(memory_message(max_bytes)),
            () = tokio::time::sleep(limits.timeout()) => {
                timed_out = true;
                Err(format!("{} during initialization.", timeout_message(&limits)))
            }
            never = output.follow(&mut log) => match never {},
        };
        output.drain(&mut log);
        let import = Import { logs: log.finish(), duration: shared_import + started.elapsed() };
        match loaded {
            Ok(obstacle) => Ok(Loaded { process, output, import, obstacle }),
            Err(message) => Err(LaunchError::Import { message, import, timed_out }),
        }
    }
}

fn request_file(request: &LoadRequest<'_>) -> io::Result<File> {
    let mut file = File::from(memfd_create("manx-load", MFdFlags::MFD_CLOEXEC)?);
    io::Write::write_all(&mut file, &serde_json::to_vec(request)?)?;
    file.rewind()?;
    Ok(file)
}

fn interpret(process: &CellProcess, report: Option<Report>) -> Result<Option<String>, String> {
    let exit = match report {
        Some(Report::Loaded { obstacle, .. }) => return Ok(obstacle),
        Some(Report::Failed { error }) => {
            return Err(format!("The action failed during initialization: {error}"));
        }
        Some(Report::Exited { status }) => Exit(Some(status)),
        _ => Exit(None),
    };
    let unexplained = || format!("The action did not initialize and exited unexpectedly: {exit}.");
    Err(process.memory_kill(exit).unwrap_or_else(unexplained))
}

async fn outgrows(pid: Pid, limit_bytes: usize) {
    loop {
        tokio::time::sleep(MEMORY_CHECK_INTERVAL).await;
        if procfs::vitals(pid).memory_bytes > limit_bytes {
            return;
        }
    }
}
