//! The signals that a job's launcher and keeper take over.

use std::io;

use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use nix::unistd::{Pid, getsid};

const TERMINATING: [Signal; 4] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];
const ALSO_PASSED_ON: [Signal; 2] = [Signal::SIGUSR1, Signal::SIGUSR2];

pub(super) fn awaited() -> SigSet {
    TERMINATING.into_iter().chain(ALSO_PASSED_ON).chain([Signal::SIGCHLD]).collect()
}

/// After a fork, each process reads its own signals from the returned file.
pub(super) fn take_over() -> io::Result<SignalFd> {
    // SAFETY: this installs no handler. If SIGCHLD stayed ignored, exit statuses would be lost.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    awaited().thread_block()?;
    Ok(SignalFd::with_flags(&awaited(), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?)
}

fn signal_of(received: &siginfo) -> Option<Signal> {
    awaited().iter().find(|&signal| signal as u32 == received.ssi_signo)
}

/// False for a signal that the caller ignores, as `nohup` does SIGHUP.
pub(super) fn is_terminating(received: &siginfo) -> bool {
    signal_of(received).is_some_and(|signal| TERMINATING.contains(&signal) && !is_ignored(signal))
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: zeros are a valid sigaction, and with a null action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// The signal to pass on, unless the command has it already. A terminal signals the whole
/// foreground group, except that a hang-up goes to the session's leader alone.
pub(super) fn to_pass_on(received: &siginfo) -> Option<Signal> {
    signal_of(received).filter(|&signal| match signal {
        Signal::SIGCHLD => false,
        Signal::SIGHUP if getsid(None) == Ok(Pid::this()) => true,
        _ => received.ssi_code != libc::SI_KERNEL,
    })
}
