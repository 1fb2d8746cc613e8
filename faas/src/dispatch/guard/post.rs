//! Sets a guard over a new handler, for as long as that lives.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::io::unix::AsyncFd;
use tokio::task::AbortHandle;

use super::{Guard, Guarding, Judge, children};
use crate::dispatch::handler::Setup;
use crate::dispatch::ring::Ring;
use crate::sandbox::output::Output;
use crate::sandbox::{LaunchError, Process, take_descriptor};
use crate::turn::Seat;

/// A handler has nothing else to do meanwhile.
const INSTALLING_TIME: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(in crate::dispatch) struct Post {
    pub(in crate::dispatch) seat: Arc<Seat>,
    guard: Option<Guard>,
    task: Option<AbortHandle>,
}

async fn listener_number(ring: &Ring, bell: &AsyncFd<OwnedFd>) -> io::Result<io::Result<i32>> {
    loop {
        bell.readable().await?.clear_ready();
        if let Some(number) = ring.listener() {
            return Ok(number);
        }
    }
}

impl Post {
    pub(in crate::dispatch) async fn take_up(
        guarding: Arc<Guarding>,
        setup: Setup,
        process: &Process,
        ring: &Ring,
        bell: &AsyncFd<OwnedFd>,
        output: &Output,
    ) -> Result<Self, LaunchError> {
        let number = tokio::select! {
            number = tokio::time::timeout(INSTALLING_TIME, listener_number(ring, bell)) => number.map_err(io::Error::from)??,
            exit = std::future::poll_fn(|context| process.poll_exit(context)) => return Err(io::Error::other(exit.to_string()).into()),
        };
        let pidfd = process.pidfd()?;
        let listener = number.and_then(|number| take_descriptor(&pidfd, number)).inspect_err(|error| {
            let is_lasting = matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOSYS | libc::EINVAL | libc::EBUSY));
            if is_lasting && !guarding.is_impossible.swap(true, Ordering::Relaxed) {
                tracing::warn!(
                    "workflows will not speculate, as handlers cannot be guarded here: {error}; \
                     it needs Linux 5.7, seccomp notification and pidfd_getfd"
                );
            }
        })?;
        let seat = Arc::new(Seat::new(children::has_children(process.pid())));
        if children::is_concurrent(process.pid()) {
            seat.note_concurrency();
        }
        ring.confirm_guard();
        let (log_pipes, storage_sockets) = (output.inodes()?, Default::default());
        let judge = Judge {
            guarding,
            seat: Arc::clone(&seat),
            pid: process.pid(),
            pidfd,
            number: setup.number,
            api_address: setup.api_address,
            log_pipes,
            storage_sockets,
        };
        Ok(Self { seat, guard: Some(Guard::new(listener, judge)?), task: None })
    }

    pub(in crate::dispatch) fn start(&mut self, tell: impl Fn() + Send + Sync + 'static) {
        self.task = self.guard.take().map(|guard| tokio::spawn(guard.watch(tell)).abort_handle());
    }
}

impl Drop for Post {
    fn drop(&mut self) {
        self.task.iter().for_each(AbortHandle::abort);
    }
}
