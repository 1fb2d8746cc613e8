//! A cell is one action's sandbox: its namespaces, its files and its cgroup.
//!
//! Its first process, the keeper, holds no user code. Killing that ends everything in the cell.

use std::collections::BTreeMap;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::lchown;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::unistd::Pid;
use tempfile::TempDir;

use super::bases::Base;
use super::empty_cell::{EmptyCell, fork_expendable};
use super::error::{LaunchError, memory_message};
use super::files::Files;
use super::limits::{CellLimits, ProcessSlot};
use super::output::Output;
use super::process::Process;
use super::protocol::{CellFiles, Confinement, Exit, Order, User, socket_pair};
use super::setup::SandboxSetup;

/// Where a cell has the action's files. cell.py puts them there.
const ENCLOSED_ACTION: &str = "/action";

/// A folder in the data folder's scratch space, for an action's code or its temporary files.
#[derive(Debug)]
pub(super) struct ScratchFolder(Option<TempDir>);

impl ScratchFolder {
    /// This may take long, so it belongs on a thread that may block.
    pub(super) fn create(
        setup: &SandboxSetup,
        owner: User,
        fill: impl FnOnce(&Path) -> Result<(), LaunchError>,
    ) -> Result<Self, LaunchError> {
        let folder = TempDir::with_prefix_in("action-", &setup.code)?;
        fill(folder.path())?;
        if owner.user.is_some() {
            for entry in walkdir::WalkDir::new(folder.path()) {
                lchown(entry.map_err(io::Error::from)?.path(), owner.user, owner.group)?;
            }
        }
        Ok(Self(Some(folder)))
    }

    pub(super) fn path(&self) -> &Path {
        self.0.as_ref().expect("it is taken only when dropped").path()
    }
}

impl Drop for ScratchFolder {
    fn drop(&mut self) {
        // A virtualenv has thousands of files, and this runs on the dispatcher's thread.
        let folder = self.0.take();
        tokio::task::spawn_blocking(|| drop(folder));
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Spec {
    pub(super) user: User,
    pub(super) memory_bytes: usize,
    pub(super) is_fresh: bool,
}

/// A copy-on-write view of a process's files, which the cell's keeper is making.
#[derive(Debug)]
pub(super) struct View {
    socket: OwnedFd,
    is_fresh: bool,
}

impl View {
    /// From now on, what the process writes to its files is its alone.
    pub(super) async fn give_to(self, process: &Process) -> io::Result<()> {
        let order = Order::Enter { is_fresh: self.is_fresh };
        process.ask(order, &[self.socket.as_fd()]).await.map(drop)
    }
}

#[derive(Debug)]
pub(super) struct Cell {
    empty: EmptyCell,
    /// The keeper dies with the interpreter that it was forked from, so this keeps that alive.
    _base: Option<Arc<Base>>,
    setup: Arc<SandboxSetup>,
    code: Arc<ScratchFolder>,
    /// Stands for /tmp where there are no namespaces.
    temporary: Option<ScratchFolder>,
    spec: Spec,
}

impl Cell {
    pub(super) async fn create(
        setup: &Arc<SandboxSetup>,
        empty: EmptyCell,
        base: Option<Arc<Base>>,
        code: Arc<ScratchFolder>,
        spec: Spec,
    ) -> Result<Arc<Self>, LaunchError> {
        empty.limits.iter().for_each(|limits| limits.set_share(spec.memory_bytes));
        let mut temporary = None;
        if setup.has_namespaces() {
            let (beneath, links) = setup.layout.beneath_temporary();
            let cell_files = CellFiles {
                code: code.path().strip_prefix(&setup.code).map_err(io::Error::other)?,
                size_bytes: spec.memory_bytes,
                user: spec.user,
                uses_overlay: setup.protection.overlays.is_ok(),
                beneath,
                links,
                private: &setup.layout.private,
            };
            empty.keeper.ask(Order::Mount(cell_files), &[]).await?;
        } else if setup.protection.is_enabled || spec.is_fresh {
            temporary = Some(ScratchFolder::create(setup, spec.user, |_| Ok(()))?);
        }
        Ok(Arc::new(Self { empty, _base: base, setup: Arc::clone(setup), code, temporary, spec }))
    }

    /// A process with no privileges left, which waits for its first order. Where the cell has
    /// namespaces, it gets writable folders that no other process has used.
    pub(super) async fn spawn(
        self: &Arc<Self>,
        has_views: bool,
    ) -> Result<(CellProcess, Output), LaunchError> {
        let (process, output) = self.adopt(self.empty.child()).await?;
        let (setup, protection) = (&self.setup, &self.setup.protection);
        if protection.is_enabled {
            let own: Vec<_> =
                [&*self.code].into_iter().chain(&self.temporary).map(ScratchFolder::path).collect();
            let most_tasks =
                || setup.settings.tasks_for(setup.functions.max_handlers_per_action.get());
            let confinement = Confinement {
                user: self.spec.user,
                has_namespaces: setup.has_namespaces(),
                keeps_chroot: has_views,
                max_processes: protection.cgroups.is_err().then(most_tasks),
                landlock: (protection.landlock_version > 0)
                    .then(|| setup.layout.for_landlock(&own, setup.runtime_folder())),
                filter: setup.filter(self.spec.is_fresh),
            };
            process.ask(Order::Confine(confinement), &[]).await?;
        }
        Ok((process, output))
    }

    /// A fork of one of the cell's processes, with its own share of the cell's limits.
    pub(super) async fn fork(
        self: &Arc<Self>,
        parent: &Process,
    ) -> Result<(CellProcess, Output), LaunchError> {
        self.adopt(fork_expendable(parent)).await
    }

    /// Raises the cell's limits by one process, and then waits for that process.
    async fn adopt(
        self: &Arc<Self>,
        forked: impl Future<Output = io::Result<(Process, Output)>>,
    ) -> Result<(CellProcess, Output), LaunchError> {
        let slot = self.empty.limits.as_ref().map(CellLimits::slot).transpose()?;
        let (process, output) = forked.await?;
        Ok((CellProcess { process, slot, cell: Arc::clone(self) }, output))
    }

    /// Has the keeper make a copy-on-write view of the files of the process that it last spawned.
    /// Another process can be forked meanwhile.
    pub(super) async fn order_view(&self) -> io::Result<View> {
        let (giver, taker) = socket_pair()?;
        self.empty.keeper.control.send(Order::View, &[giver.as_fd()]).await?;
        Ok(View { socket: taker, is_fresh: self.spec.is_fresh })
    }

    /// Says that no view will be ordered, so that a spawned process's files can end with it.
    pub(super) async fn release_files(&self) -> io::Result<()> {
        self.empty.keeper.control.send(Order::Release, &[]).await
    }

    fn files_of(&self, pid: Pid) -> Files {
        let mut files =
            if self.setup.has_namespaces() { Files::in_memory_of(pid) } else { Files::default() };
        if self.setup.protection.is_enabled && self.setup.protection.overlays.is_err() {
            files.add(self.code.path().into());
        }
        self.temporary.iter().for_each(|folder| files.add(folder.path().into()));
        files
    }

    pub(super) fn is_alive(&self) -> bool {
        self.empty.is_alive()
    }

    /// The action's folder, as its processes see it.
    pub(super) fn folder(&self) -> PathBuf {
        if self.setup.has_namespaces() { ENCLOSED_ACTION.into() } else { self.code.path().into() }
    }

    pub(super) fn home_variables(&self) -> io::Result<BTreeMap<String, String>> {
        match &self.temporary {
            Some(folder) => self.setup.home_variables(folder.path()),
            None if self.setup.has_namespaces() => self.setup.home_variables(Path::new("/tmp")),
            None => Ok(BTreeMap::new()),
        }
    }
}

/// A process in a cell. The cell lasts as long as any of its processes.
#[derive(Debug)]
pub struct CellProcess {
    process: Process,
    pub(super) slot: Option<ProcessSlot>,
    pub(super) cell: Arc<Cell>,
}

impl CellProcess {
    /// What to tell the user, if the kernel killed it for passing its cell's limit.
    pub fn memory_kill(&self, exit: Exit) -> Option<String> {
        let slot = self.slot.as_ref().filter(|_| exit.may_be_by_the_kernel())?;
        slot.take_memory_kill().map(memory_message)
    }

    pub fn files(&self) -> Files {
        self.cell.files_of(self.pid())
    }
}

impl Deref for CellProcess {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
