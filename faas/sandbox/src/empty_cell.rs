//! A cell before it is given an action.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::{fs, io};

use parking_lot::Mutex;

use super::error::LaunchError;
use super::limits::CellLimits;
use super::output::Output;
use super::process::Process;
use super::protocol::Order;
use super::setup::SandboxSetup;

/// One is kept ready for each base, because joining a cgroup and forking can take milliseconds.
#[derive(Debug)]
pub(super) struct EmptyCell {
    pub(super) keeper: Process,
    /// The keeper's first child, until it is needed. It sees what the keeper mounts meanwhile.
    first: Mutex<Option<(Process, Output)>>,
    pub(super) limits: Option<Arc<CellLimits>>,
}

impl EmptyCell {
    pub(super) async fn prepare(
        setup: &SandboxSetup,
        parent: &Process,
    ) -> Result<Self, LaunchError> {
        let tree = setup.cgroups.as_ref().filter(|_| setup.protection.cgroups.is_ok());
        let limits = tree.map(|tree| CellLimits::create(tree, &setup.settings)).transpose()?;
        let procs_files = limits.as_ref().map(|limits| limits.group().procs_files()).transpose()?;
        let fds: Vec<_> = procs_files.iter().flatten().map(AsFd::as_fd).collect();
        let has_namespaces = setup.has_namespaces();
        let (keeper, _output) = parent.fork(has_namespaces).await?;
        keeper.ask(Order::Prepare { has_namespaces }, &fds).await?;
        let first = Mutex::new(Some(fork_expendable(&keeper).await?));
        Ok(Self { keeper, first, limits })
    }

    /// A new child of the keeper.
    pub(super) async fn child(&self) -> io::Result<(Process, Output)> {
        let first = self.first.lock().take().filter(|(process, _)| process.is_alive());
        match first {
            Some(first) => Ok(first),
            None => fork_expendable(&self.keeper).await,
        }
    }

    pub(super) fn is_alive(&self) -> bool {
        self.keeper.is_alive()
    }
}

/// When memory runs out, the kernel kills this fork before anything that is not a function.
pub(super) async fn fork_expendable(parent: &Process) -> io::Result<(Process, Output)> {
    let (process, output) = parent.fork(false).await?;
    fs::write(format!("/proc/{}/oom_score_adj", process.pid()), "1000")?;
    Ok((process, output))
}
