//! A timer for waits of less than a millisecond, which is the resolution of Tokio's timers.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::task::{Context, Poll};
use std::time::Duration;

use faas_io::readiness;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub(super) struct Timer {
    timer: TimerFd,
    expiry: AsyncFd<OwnedFd>,
    set_for: Duration,
}

impl Timer {
    pub(super) fn new() -> io::Result<Self> {
        let flags = TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?;
        let expiry = readiness::watch(timer.as_fd().try_clone_to_owned()?, Interest::READABLE)?;
        Ok(Self { timer, expiry, set_for: Duration::ZERO })
    }

    /// Wakes the task at a time on the monotonic clock.
    pub(super) fn wake_at(&mut self, time: Duration, context: &mut Context<'_>) -> io::Result<()> {
        // Setting the timer makes its next expiry a new edge, so it is never read.
        while let Poll::Ready(ready) = self.expiry.poll_read_ready(context) {
            ready?.clear_ready();
            self.set_for = Duration::ZERO;
        }
        if std::mem::replace(&mut self.set_for, time) != time {
            let expiry = Expiration::OneShot(time.into());
            self.timer.set(expiry, TimerSetTimeFlags::TFD_TIMER_ABSTIME)?;
        }
        Ok(())
    }
}
