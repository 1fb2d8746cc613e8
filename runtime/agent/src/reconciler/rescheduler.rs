//! Without the module, ends the turns that the kernel gives Harvest work while a Primary waits.
//!
//! Idle-class work is owed 0.3% of a busy core. So after any interruption the scheduler may pick it
//! ahead of a runnable Primary, and it then keeps the core until the next tick, for up to 4 ms. A
//! real-time thread on each lent core wakes whenever Harvest work is switched in, and sleeps again
//! at once. That makes the scheduler pick again. The few microseconds that Harvest work has had by
//! then are all that it was owed, so a waiting Primary is picked.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use manx_host::clock::thread_cpu_time;
use manx_host::switch_events::SwitchEvents;
use manx_host::thread::{self, Class};
use manx_types::{CoreId, CoreSet};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sched::sched_getcpu;
use nix::unistd::{gettid, pipe2};

const STACK_BYTES: usize = 64 << 10;
/// The tracepoint shows a thread's nice value, added to this, and not its class.
const PRIORITY_OF_NICE_ZERO: i32 = 120;
/// A thread that has used more than this part of its core pauses until it has not.
const MAX_SHARE: f64 = 0.05;
/// It checks its share after this many wakes, since the check is a system call.
const WAKES_BETWEEN_CHECKS: usize = 256;

#[derive(Debug, Default)]
pub(crate) struct Rescheduler {
    threads: BTreeMap<CoreId, CoreThread>,
}

/// The thread ends when this is dropped.
#[derive(Debug)]
struct CoreThread {
    _lifeline: Option<OwnedFd>,
    failure: Arc<OnceLock<io::Error>>,
}

impl Rescheduler {
    /// Keeps a thread on each of these cores, and no other. Returns a note if one has failed.
    pub fn cover(&mut self, cores: CoreSet) -> Option<String> {
        self.threads.retain(|&core, _| cores.contains(core));
        for core in cores.iter() {
            self.threads.entry(core).or_insert_with(|| CoreThread::start(core));
        }
        let error = self.threads.values().find_map(|thread| thread.failure.get())?;
        Some(format!(
            "Harvest work can keep a Primary waiting until the next tick, since {error}; \
             load the manx_lend module, or set `lending.reschedule = false`"
        ))
    }
}

impl CoreThread {
    fn start(core: CoreId) -> Self {
        let failure = Arc::new(OnceLock::new());
        let spawn = || {
            let (watched, lifeline) = pipe2(OFlag::O_CLOEXEC)?;
            let failure = Arc::clone(&failure);
            let builder = std::thread::Builder::new().name(format!("resched-{core}"));
            builder
                .stack_size(STACK_BYTES)
                .spawn(move || run(core, &watched).map_err(|error| failure.set(error)))?;
            Ok(lifeline)
        };
        let lifeline = spawn().map_err(|error| failure.set(cannot("start a thread", &error)));
        Self { _lifeline: lifeline.ok(), failure }
    }
}

fn cannot(action: &str, error: &io::Error) -> io::Error {
    io::Error::other(format!("the agent cannot {action}: {error}"))
}

/// Returns when the other end of `lifeline` is closed.
fn run(core: CoreId, lifeline: &OwnedFd) -> io::Result<()> {
    // No Primary is waiting if the core was idle. Nor after this thread, which would wake itself.
    let (harvest, own) = (PRIORITY_OF_NICE_ZERO + Class::HARVEST_NICE, gettid());
    let filter = format!(
        "next_prio == {harvest} && prev_prio != {harvest} && prev_pid != 0 && prev_pid != {own}"
    );
    let events = SwitchEvents::open(core, &filter)
        .map_err(|error| cannot("watch the scheduler's tracepoint", &error))?;
    thread::set_class(0, Class::LEAST_REAL_TIME)
        .map_err(|error| cannot("make a real-time thread", &error))?;
    let mut files = [lifeline.as_fd(), events.as_fd()].map(|it| PollFd::new(it, PollFlags::POLLIN));
    events.set_enabled(true)?;
    loop {
        let (began, used_before) = (Instant::now(), thread_cpu_time());
        for _ in 0..WAKES_BETWEEN_CHECKS {
            // The agent moves all of its threads when the Primaries' cores change.
            if sched_getcpu()? != core.0 {
                thread::set_affinity(0, CoreSet::of(core))
                    .map_err(|error| cannot(&format!("run on core {core}"), &error))?;
            }
            if wait(&mut files, None)? {
                return Ok(());
            }
        }
        let earned_after = (thread_cpu_time() - used_before).div_f64(MAX_SHARE);
        if let Some(pause) = earned_after.checked_sub(began.elapsed()) {
            events.set_enabled(false)?;
            wait(&mut files[..1], Some(pause))?;
            events.set_enabled(true)?;
        }
    }
}

/// True if the first of the files is ready.
fn wait(files: &mut [PollFd], timeout: Option<Duration>) -> io::Result<bool> {
    match ppoll(files, timeout.map(Into::into), None) {
        Ok(_) => Ok(files[0].any() == Some(true)),
        Err(Errno::EINTR) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}
