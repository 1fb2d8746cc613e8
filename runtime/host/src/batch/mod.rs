//! Runs one command on harvested cycles, with no daemon.

mod idle_group;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use self::idle_group::IdleGroup;
pub use self::idle_group::{GROUP_PREFIX, Limitation};
use crate::thread::{Class, set_class};

const FORWARDED: [Signal; 6] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];

#[derive(Debug, thiserror::Error)]
pub enum BatchError {
    #[error("cannot run {program:?}: {cause}")]
    Start { program: OsString, cause: io::Error },
    #[error("cannot wait for the job: {0}")]
    Wait(io::Error),
}

/// A job that is ready to start. It takes over signals, so the process must have one thread.
#[derive(Debug)]
pub struct BatchJob {
    group: Option<IdleGroup>,
    limitation: Option<Limitation>,
}

impl BatchJob {
    pub fn prepare(sysroot: &Path) -> Self {
        match IdleGroup::create(sysroot) {
            Ok((group, limitation)) => Self { group: Some(group), limitation },
            Err(error) => Self { group: None, limitation: Some(Limitation::NoGroup(error)) },
        }
    }

    pub fn limitation(&self) -> Option<&Limitation> {
        self.limitation.as_ref()
    }

    /// Runs `command` to its end, passing signals on to it.
    pub fn run(self, mut command: Command) -> Result<ExitStatus, BatchError> {
        let awaited: SigSet = FORWARDED.into_iter().chain([Signal::SIGCHLD]).collect();
        let signals = awaited
            .thread_block()
            .and_then(|()| SignalFd::with_flags(&awaited, SfdFlags::SFD_CLOEXEC))
            .map_err(|errno| BatchError::Wait(errno.into()))?;
        let child = self.start(&mut command, awaited).map_err(|cause| BatchError::Start {
            program: command.get_program().to_owned(),
            cause,
        })?;
        supervise(child, &signals).map_err(BatchError::Wait)
    }

    fn start(&self, command: &mut Command, blocked: SigSet) -> io::Result<Child> {
        let entrance = self.group.as_ref().map(|group| group.entrance.try_clone()).transpose()?;
        let enter = move || {
            blocked.thread_unblock()?;
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if let Some(mut entrance) = entrance.as_ref() {
                entrance.write_all(b"0")?;
            }
            set_class(0, Class::IDLE)
        };
        // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
        unsafe { command.pre_exec(enter) }.spawn()
    }
}

fn supervise(mut child: Child, signals: &SignalFd) -> io::Result<ExitStatus> {
    let pid = Pid::from_raw(i32::try_from(child.id()).map_err(io::Error::other)?);
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let Some(received) = signals.read_signal()? else { continue };
        let signal = FORWARDED.into_iter().find(|&signal| signal as u32 == received.ssi_signo);
        // A terminal signals the whole foreground group, so the job has those already.
        if signal.is_some() && received.ssi_code != libc::SI_KERNEL {
            kill(pid, signal)?;
        }
    }
}
