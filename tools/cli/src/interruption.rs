//! Lets a command outlive a signal, so that it can put things back.

use std::sync::atomic::{AtomicI32, Ordering};

use nix::sys::signal::{self, SaFlags, SigAction, SigHandler, SigSet, Signal, kill};
use nix::unistd::Pid;

pub const SIGNALLED: i32 = 128;

/// The process that signals are passed on to, if any.
pub static RUNNING: AtomicI32 = AtomicI32::new(0);
static RECEIVED: AtomicI32 = AtomicI32::new(0);

extern "C" fn on_signal(number: i32) {
    RECEIVED.store(number, Ordering::SeqCst);
    if let (pid @ 1.., Ok(signal)) = (RUNNING.load(Ordering::SeqCst), Signal::try_from(number)) {
        let _ = kill(Pid::from_raw(pid), signal);
    }
}

pub fn catch() -> nix::Result<()> {
    let action =
        SigAction::new(SigHandler::Handler(on_signal), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler touches only atomics, and calls kill.
    let install = |which| unsafe { signal::sigaction(which, &action) }.map(drop);
    [Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM].into_iter().try_for_each(install)
}

/// The exit status, if a signal has come.
pub fn status() -> Option<u8> {
    let received = Some(RECEIVED.load(Ordering::SeqCst)).filter(|&number| number != 0);
    (received? + SIGNALLED).try_into().ok()
}
