//! A cell is one action's sandbox: its namespaces, its files and its cgroup.
//!
//! Its first process, the keeper, holds no user code. Killing that ends everything in the cell.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use nix::unistd::Pid;
use parking_lot::Mutex;
use tempfile::TempDir;

use super::allowance::{Allowance, Seat};
use super::bases::Base;
use super::files::Files;
use super::output::Output;
use super::protocol::{Furnishing, Order, Terms};
use super::site::{Site, User};
use super::{LaunchError, Process};

/// Where a cell has the action's files. cell.py puts them there.
const ENCLOSED_ACTION: &str = "/action";

/// A folder of the data folder's scratch space.
#[derive(Debug)]
pub(super) struct Code(Option<TempDir>);

impl Code {
    /// This may take long, so it belongs on a thread that may block.
    pub(super) fn create(
        site: &Site,
        owner: User,
        fill: impl FnOnce(&Path) -> Result<(), LaunchError>,
    ) -> Result<Self, LaunchError> {
        let folder = TempDir::with_prefix_in("action-", &site.code)?;
        fill(folder.path())?;
        if owner.user.is_some() {
            for entry in walkdir::WalkDir::new(folder.path()) {
                std::os::unix::fs::lchown(
                    entry.map_err(io::Error::from)?.path(),
                    owner.user,
                    owner.group,
                )?;
            }
        }
        Ok(Self(Some(folder)))
    }

    pub(super) fn path(&self) -> &Path {
        self.0.as_ref().expect("it is taken only when dropped").path()
    }
}

impl Drop for Code {
    fn drop(&mut self) {
        // A virtualenv has thousands of files, and this runs on the dispatcher's thread.
        let folder = self.0.take();
        tokio::task::spawn_blocking(|| drop(folder));
    }
}

/// A cell that has no action yet. Joining a cgroup and forking can take milliseconds, so one is
/// kept ready.
#[derive(Debug)]
pub(super) struct Blank {
    keeper: Process,
    /// The keeper's first child, until it is needed. It sees what the keeper mounts meanwhile.
    first: Mutex<Option<(Process, Output)>>,
    allowance: Option<Arc<Allowance>>,
    /// The keeper dies with the interpreter that it was forked from.
    pub(super) base: Option<Arc<Base>>,
}

impl Blank {
    pub(super) async fn prepare(site: &Site, parent: &Process) -> Result<Self, LaunchError> {
        let tree = site.cgroups.as_ref().filter(|_| site.protection.cgroups.is_ok());
        let allowance = tree.map(|tree| Allowance::create(tree, &site.settings)).transpose()?;
        let entrances =
            allowance.as_ref().map(|allowance| allowance.group().entrances()).transpose()?;
        let fds: Vec<_> = entrances.iter().flatten().map(AsFd::as_fd).collect();
        let has_namespaces = site.has_namespaces();
        let (keeper, _output) = parent.fork(has_namespaces).await?;
        keeper.ask(Order::Prepare { has_namespaces }, &fds).await?;
        let first = Mutex::new(Some(fork_expendable(&keeper).await?));
        Ok(Self { keeper, first, allowance, base: None })
    }

    pub(super) fn is_alive(&self) -> bool {
        self.keeper.is_alive()
    }
}

/// When memory runs out, the kernel kills this fork before anything that is not a function.
async fn fork_expendable(parent: &Process) -> io::Result<(Process, Output)> {
    let (process, output) = parent.fork(false).await?;
    fs::write(format!("/proc/{}/oom_score_adj", process.pid()), "1000")?;
    Ok((process, output))
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Spec {
    pub(super) user: User,
    pub(super) memory_bytes: usize,
    pub(super) is_fresh: bool,
}

/// A view that a keeper is making.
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
    blank: Blank,
    site: Arc<Site>,
    code: Arc<Code>,
    /// Stands for /tmp where there are no namespaces.
    temporary: Option<Code>,
    spec: Spec,
}

impl Cell {
    pub(super) async fn furnish(
        site: &Arc<Site>,
        blank: Blank,
        code: Arc<Code>,
        spec: Spec,
    ) -> Result<Arc<Self>, LaunchError> {
        blank.allowance.iter().for_each(|allowance| allowance.set_share(spec.memory_bytes));
        let mut temporary = None;
        if site.has_namespaces() {
            let (beneath, links) = site.layout.beneath_temporary();
            let furnishing = Furnishing {
                code: code.path().strip_prefix(&site.code).map_err(io::Error::other)?,
                size_bytes: spec.memory_bytes,
                user: spec.user,
                uses_overlay: site.protection.overlays.is_ok(),
                beneath,
                links,
                private: &site.layout.private,
            };
            blank.keeper.ask(Order::Furnish(furnishing), &[]).await?;
        } else if site.protection.is_enabled || spec.is_fresh {
            temporary = Some(Code::create(site, spec.user, |_| Ok(()))?);
        }
        Ok(Arc::new(Self { blank, site: Arc::clone(site), code, temporary, spec }))
    }

    /// A process with no privileges left, which waits for its first order. Where the cell has
    /// namespaces, it gets writable folders that no other process has used.
    pub(super) async fn spawn(
        self: &Arc<Self>,
        has_views: bool,
    ) -> Result<(Process, Output), LaunchError> {
        let first = self.blank.first.lock().take().filter(|(process, _)| process.is_alive());
        let (process, output) = match first {
            Some((process, output)) => (self.adopt(process, self.seat()?), output),
            None => self.fork(&self.blank.keeper).await?,
        };
        let (site, protection) = (&self.site, &self.site.protection);
        if protection.is_enabled {
            let own: Vec<_> =
                [&*self.code].into_iter().chain(&self.temporary).map(Code::path).collect();
            let most_tasks =
                || site.settings.tasks_for(site.functions.max_handlers_per_action.get());
            let terms = Terms {
                user: self.spec.user,
                has_namespaces: site.has_namespaces(),
                keeps_chroot: has_views,
                max_processes: protection.cgroups.is_err().then(most_tasks),
                landlock: (protection.landlock_version > 0)
                    .then(|| site.layout.for_landlock(&own, site.runtime_folder())),
                filter: site.filter(self.spec.is_fresh),
            };
            process.ask(Order::Confine(terms), &[]).await?;
        }
        Ok((process, output))
    }

    /// A fork of one of the cell's processes, with its own share of the cell's limits.
    pub(super) async fn fork(
        self: &Arc<Self>,
        parent: &Process,
    ) -> Result<(Process, Output), LaunchError> {
        let seat = self.seat()?;
        let (process, output) = fork_expendable(parent).await?;
        Ok((self.adopt(process, seat), output))
    }

    fn seat(&self) -> Result<Option<Seat>, LaunchError> {
        Ok(self.blank.allowance.as_ref().map(Allowance::seat).transpose()?)
    }

    fn adopt(self: &Arc<Self>, mut process: Process, seat: Option<Seat>) -> Process {
        (process.cell, process.seat) = (Some(Arc::clone(self)), seat);
        process
    }

    /// Has the keeper make a copy-on-write view of the files of the process that it last spawned.
    /// Another process can be forked meanwhile.
    pub(super) async fn order_view(&self) -> io::Result<View> {
        let (giver, taker) =
            socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        self.blank.keeper.control.send(Order::View, &[giver.as_fd()]).await?;
        Ok(View { socket: taker, is_fresh: self.spec.is_fresh })
    }

    /// Says that no view will be ordered, so that a spawned process's files can end with it.
    pub(super) async fn release_files(&self) -> io::Result<()> {
        self.blank.keeper.control.send(Order::Release, &[]).await
    }

    pub(super) fn files_of(&self, pid: Pid) -> Files {
        let mut files =
            if self.site.has_namespaces() { Files::in_memory_of(pid) } else { Files::default() };
        if self.site.protection.is_enabled && self.site.protection.overlays.is_err() {
            files.add(self.code.path().into());
        }
        self.temporary.iter().for_each(|folder| files.add(folder.path().into()));
        files
    }

    pub(super) fn is_alive(&self) -> bool {
        self.blank.is_alive()
    }

    /// The action's folder, as its processes see it.
    pub(super) fn folder(&self) -> PathBuf {
        if self.site.has_namespaces() { ENCLOSED_ACTION.into() } else { self.code.path().into() }
    }

    pub(super) fn home_variables(&self) -> io::Result<BTreeMap<String, String>> {
        match &self.temporary {
            Some(folder) => self.site.home_variables(folder.path()),
            None if self.site.has_namespaces() => self.site.home_variables(Path::new("/tmp")),
            None => Ok(BTreeMap::new()),
        }
    }
}
