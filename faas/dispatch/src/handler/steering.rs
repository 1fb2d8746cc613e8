//! Where a handler's process may run.

use manx_host::scheduling;
use manx_types::CoreId;
use nix::unistd::Pid;

#[derive(Debug)]
pub(crate) struct Steering {
    pid: Pid,
    pinned_to: Option<CoreId>,
    /// Unless it is empty, the handler never leaves these cores.
    allowed_cores: Vec<CoreId>,
    /// The core on which the handler went to sleep when it asked to run.
    pub(super) waiting_on: Option<CoreId>,
}

impl Steering {
    pub(super) fn new(pid: Pid) -> Self {
        Self { pid, pinned_to: None, allowed_cores: Vec::new(), waiting_on: None }
    }

    pub(crate) fn allow(&mut self, cores: Vec<CoreId>) {
        self.allowed_cores = cores;
    }

    /// Pins the handler to `core` for its wake, unless it would wake there anyway.
    pub(crate) fn steer(&mut self, core: CoreId) {
        if self.waiting_on.take() != Some(core) {
            self.pin(core);
        }
    }

    pub(crate) fn pin(&mut self, core: CoreId) {
        if self.pinned_to.replace(core) != Some(core) {
            self.confine(&[core]);
        }
    }

    pub(crate) fn is_pinned(&self) -> bool {
        self.pinned_to.is_some()
    }

    pub(crate) fn unpin(&mut self, cores: &[CoreId]) {
        self.pinned_to = None;
        self.confine(cores);
    }

    fn confine(&self, cores: &[CoreId]) {
        let is_inside =
            self.allowed_cores.is_empty() || cores.iter().all(|it| self.allowed_cores.contains(it));
        let cores = if is_inside { cores } else { &self.allowed_cores };
        // It fails for a process that has just died, which is about to be reported.
        let _ = scheduling::confine(self.pid, cores);
    }
}
