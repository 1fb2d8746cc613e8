//! Holds back a speculative stage's side effects, by seccomp notification.
//!
//! The handler installs a filter (native/effect_filter.c) that allows the system calls that concern
//! only its own process, and stops it at every other. A supervisor task lets such a call go on at
//! once if it is harmless too, and otherwise when the stage's turn has come. This keeps a function
//! from acting early by mistake; the sandbox is what confines it.

mod children;
mod classifier;
mod supervisor;

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use faas_sandbox::output::Output;
use faas_sandbox::{LaunchError, Process, take_descriptor};
use faas_speculation::{CurrentStage, StorageConnections};
use faas_types::action::Isolation;
use faas_types::deployed::Deployed;
use manx_host::process::has_children;
use tokio::io::unix::AsyncFd;
use tokio::task::AbortHandle;

use self::classifier::Classifier;
use self::supervisor::Supervisor;
use super::ring::Ring;
use super::setup::Setup;

/// How long a new handler may take to install its filter.
const INSTALLING_TIME: Duration = Duration::from_secs(30);

/// What all of a node's effect filters share.
#[derive(Debug)]
pub struct FilterContext {
    pub connections: Arc<StorageConnections>,
    /// Where one stage could leave a file for another. None if that is anywhere.
    pub shared_folders: Option<Vec<PathBuf>>,
    /// Whether the handlers of `fresh` actions can be filtered.
    pub reaches_fresh: bool,
    /// Set once the kernel has refused to set up a filter.
    pub is_impossible: AtomicBool,
}

impl FilterContext {
    /// Whether the action's handlers can be filtered.
    pub fn reaches(&self, action: &Deployed) -> bool {
        self.reaches_fresh || action.isolation != Isolation::Fresh
    }

    /// Whether opening a file to read it must be checked too.
    pub(super) fn watches_reads(&self) -> bool {
        self.shared_folders.as_ref().is_none_or(|folders| !folders.is_empty())
    }

    fn note_failure(&self, error: &io::Error) {
        let is_lasting = matches!(
            error.raw_os_error(),
            Some(libc::EPERM | libc::ENOSYS | libc::EINVAL | libc::EBUSY)
        );
        if is_lasting && !self.is_impossible.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                "workflows will not speculate, as handlers cannot be guarded here: {error}; \
                 it needs Linux 5.7, seccomp notification and pidfd_getfd"
            );
        }
    }
}

/// One handler's filter. Dropping it ends the supervisor.
#[derive(Debug)]
pub(super) struct EffectFilter {
    pub(super) stage: Arc<CurrentStage>,
    /// Until [`Self::start`] moves it to its task.
    supervisor: Option<Supervisor>,
    task: Option<AbortHandle>,
}

/// The inner error is the handler's, from installing its filter.
async fn listener_number(ring: &Ring, bell: &AsyncFd<OwnedFd>) -> io::Result<io::Result<i32>> {
    loop {
        bell.readable().await?.clear_ready();
        if let Some(number) = ring.listener() {
            return Ok(number);
        }
    }
}

impl EffectFilter {
    /// Waits for a new handler to install its filter, and takes the filter's listener from it.
    pub(super) async fn attach(
        context: Arc<FilterContext>,
        setup: Setup,
        process: &Process,
        ring: &Ring,
        bell: &AsyncFd<OwnedFd>,
        output: &Output,
    ) -> Result<Self, LaunchError> {
        let installed = tokio::time::timeout(INSTALLING_TIME, listener_number(ring, bell));
        let exited = std::future::poll_fn(|task| process.poll_exit(task));
        let number = tokio::select! {
            number = installed => number.map_err(io::Error::from)??,
            exit = exited => return Err(io::Error::other(exit.to_string()).into()),
        };
        let pidfd = process.pidfd()?;
        let listener = number
            .and_then(|number| take_descriptor(&pidfd, number))
            .inspect_err(|error| context.note_failure(error))?;
        // A process that the import left running has no filter.
        let stage = Arc::new(CurrentStage::new(has_children(process.pid().as_raw())));
        if children::is_concurrent(process.pid()) {
            stage.note_concurrency();
        }
        ring.confirm_filter();
        let classifier = Classifier {
            context,
            stage: Arc::clone(&stage),
            pid: process.pid(),
            pidfd,
            number: setup.number,
            api_address: setup.api_address,
            log_pipes: output.inodes()?,
            storage_sockets: Default::default(),
        };
        Ok(Self { stage, supervisor: Some(Supervisor::new(listener, classifier)?), task: None })
    }

    /// `notify` is called when the handler has been stopped, and when it goes on.
    pub(super) fn start(&mut self, notify: impl Fn() + Send + Sync + 'static) {
        self.task = self.supervisor.take().map(|it| tokio::spawn(it.run(notify)).abort_handle());
    }
}

impl Drop for EffectFilter {
    fn drop(&mut self) {
        self.task.iter().for_each(AbortHandle::abort);
    }
}
