//! A cell before it is given an action.

use std::os::fd::AsFd;
use std::sync::Arc;

use super::error::LaunchError;
use super::limits::CellLimits;
use super::process::Process;
use super::protocol::Order;
use super::setup::SandboxSetup;

/// One is kept ready for each base, because joining a cgroup can take milliseconds.
#[derive(Debug)]
pub(super) struct EmptyCell {
    pub(super) keeper: Process,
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
        Ok(Self { keeper, limits })
    }

    pub(super) fn is_alive(&self) -> bool {
        self.keeper.is_alive()
    }
}
