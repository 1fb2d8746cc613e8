//! The keeper: the command's parent, which lives as long as any process of the job.
//!
//! It is a subreaper, so every process of the job stays its descendant, even without a cgroup. It
//! is outside the job's groups, so it is never frozen or starved with them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::signalfd::SignalFd;
use nix::time::ClockId;
use nix::unistd::{self, Pid};

use super::channel::{self, Channel, ToKeeper, ToLauncher};
use super::escapes::EscapeWatch;
use super::group::Group;
use super::job::{Job, KERNEL_PATIENCE, retry};
use super::usage::Usage;
use super::{processes, signals};
use crate::thread::{Class, set_class};

/// How often the keeper looks for a kill by the kernel or the guard.
const TICK_MS: u8 = 100;
/// The time between two looks for escapes is this many times the CPU time of one look, within the
/// bounds below.
const SCAN_COST_RATIO: u32 = 200;
const MIN_SCAN_INTERVAL: Duration = Duration::from_millis(200);
const MAX_SCAN_INTERVAL: Duration = Duration::from_secs(5);
/// How long a frozen job is thawed for, to act on a terminating signal, before it is killed.
const THAW_GRACE: Duration = Duration::from_secs(5);

struct Keeper<'a> {
    command: Pid,
    started: Instant,
    /// The command's, once it has ended.
    wait_status: Option<i32>,
    /// `None` once the launcher has its report, or has died.
    launcher: Option<Channel>,
    /// `None` for a job with no groups.
    watch: Option<EscapeWatch<'a>>,
    usage: Usage,
    is_stopping: bool,
    /// From this time on, every process of the job is killed.
    kill_at: Option<Instant>,
}

/// Runs the job to its end, in a process that was forked for it.
pub(super) fn run(mut command: Command, job: Option<&Job>, launcher: Channel, signals: &SignalFd) {
    let started = Instant::now();
    let command = match start(&mut command, job) {
        Ok(pid) => pid,
        Err(error) => {
            job.inspect(|job| job.remove());
            let errno = error.raw_os_error().unwrap_or(libc::EINVAL);
            return launcher.send(&ToLauncher::CannotStart { errno });
        }
    };
    detach();
    let mut keeper = Keeper {
        command,
        started,
        wait_status: None,
        launcher: Some(launcher),
        watch: job.map(EscapeWatch::new),
        usage: Usage::default(),
        is_stopping: false,
        kill_at: None,
    };
    keeper.supervise(signals);
}

fn start(command: &mut Command, job: Option<&Job>) -> io::Result<Pid> {
    prctl::set_child_subreaper(true)?;
    let groups = job.iter().flat_map(|job| &job.groups);
    let entrances = groups.map(Group::entrance).collect::<io::Result<Vec<_>>>()?;
    let enter = move || {
        signals::awaited().thread_unblock()?;
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        entrances.iter().try_for_each(|mut entrance| entrance.write_all(b"0"))?;
        processes::set_job_score(Pid::this().as_raw());
        set_class(0, Class::IDLE)
    };
    // SAFETY: the keeper has one thread, so its child may allocate between fork and exec.
    let child = unsafe { command.pre_exec(enter) }.spawn()?;
    Ok(Pid::from_raw(i32::try_from(child.id()).map_err(io::Error::other)?))
}

/// Leaves the launcher's process group, so as to survive a SIGKILL to all of it, and lets go of the
/// caller's files, so that a reader of the job's output does not wait for the keeper.
fn detach() {
    let _ = prctl::set_name(c"manx-keeper");
    let _ = unistd::setsid();
    let _ = unistd::chdir("/");
    if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
        let _ = (unistd::dup2_stdin(&null), unistd::dup2_stdout(&null), unistd::dup2_stderr(&null));
    }
    let open = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<i32> = open.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    for file in open.into_iter().filter(|&file| file > libc::STDERR_FILENO) {
        // SAFETY: this program opens every file with FD_CLOEXEC, so nothing owns one without it.
        unsafe {
            if libc::fcntl(file, libc::F_GETFD) == 0 {
                libc::close(file);
            }
        }
    }
}

impl Keeper<'_> {
    fn supervise(&mut self, signals: &SignalFd) {
        let mut next_scan = Instant::now() + MIN_SCAN_INTERVAL;
        loop {
            let has_message = channel::wait(signals, self.launcher.as_ref(), TICK_MS.into());
            while let Ok(Some(received)) = signals.read_signal() {
                // While there is a launcher, it is the one to signal.
                if self.launcher.is_none() && signals::is_terminating(&received) {
                    self.kill_within(Duration::ZERO);
                }
            }
            self.look_for_kills();
            if has_message {
                match self.launcher.as_ref().and_then(Channel::receive) {
                    Some(ToKeeper::Finish) if self.finish() => return,
                    Some(ToKeeper::Finish) => {}
                    Some(ToKeeper::Signal(number)) => self.pass_on(number),
                    Some(ToKeeper::Stopping { was_frozen }) => {
                        self.is_stopping = true;
                        if was_frozen {
                            self.kill_within(THAW_GRACE);
                        }
                    }
                    None => {
                        self.launcher = None;
                        self.kill_within(Duration::ZERO);
                    }
                }
            }
            if self.is_killing() {
                self.kill_all();
            } else if Instant::now() >= next_scan {
                next_scan = Instant::now() + self.scan();
            }
            let has_children = self.reap();
            if self.launcher.is_none() && !has_children && self.remove_groups_if_empty() {
                return;
            }
        }
    }

    fn pass_on(&self, number: i32) {
        // Once the command is reaped, its id may be another process's.
        if self.wait_status.is_none() {
            let _ = Signal::try_from(number).and_then(|signal| kill(self.command, signal));
        }
    }

    /// Collects the children that have ended, and returns whether any is left.
    fn reap(&mut self) -> bool {
        loop {
            let mut status = 0;
            // SAFETY: the pointer is to a live int. Unlike nix's, this call takes any fatal signal.
            match unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
                0 => return true,
                -1 => return Errno::last() != Errno::ECHILD,
                pid if pid == self.command.as_raw() && self.wait_status.is_none() => {
                    self.wait_status = Some(status);
                    self.usage.wall = self.started.elapsed();
                    self.launcher.iter().for_each(|it| it.send(&ToLauncher::CommandEnded));
                }
                _ => {}
            }
        }
    }

    /// A job that has lost one process to the kernel or the guard is killed whole.
    fn look_for_kills(&mut self) {
        for group in self.watch.iter().flat_map(EscapeWatch::groups) {
            self.usage.read_losses(group);
        }
        if self.usage.losses.killed_because.is_some() {
            self.kill_within(Duration::ZERO);
        }
    }

    /// Looks for escapes, and returns how long to wait before the next look.
    fn scan(&mut self) -> Duration {
        let cpu_time = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Into::into);
        let before = cpu_time();
        let all: Vec<_> = processes::descendants().collect();
        if let Some(watch) = &mut self.watch {
            self.usage.read_groups(watch.groups());
            watch.follow(&all);
        }
        all.iter().for_each(processes::demote);
        let cost = cpu_time().saturating_sub(before);
        (cost * SCAN_COST_RATIO).clamp(MIN_SCAN_INTERVAL, MAX_SCAN_INTERVAL)
    }

    fn kill_within(&mut self, delay: Duration) {
        let at = Instant::now() + delay;
        self.kill_at = Some(self.kill_at.map_or(at, |earlier| earlier.min(at)));
    }

    fn is_killing(&self) -> bool {
        self.kill_at.is_some_and(|at| Instant::now() >= at)
    }

    /// A process that forks meanwhile may leave a child, so callers repeat this.
    fn kill_all(&self) {
        self.watch.iter().for_each(|watch| watch.job.kill());
        processes::descendants().for_each(|process| processes::kill(process.pid));
    }

    fn remove_groups_if_empty(&self) -> bool {
        let Some(watch) = &self.watch else { return true };
        let is_empty = watch.job.is_empty();
        if is_empty {
            watch.finish(self.is_killing());
        }
        is_empty
    }

    /// Reports to the launcher, and returns whether nothing of the job is left.
    fn finish(&mut self) -> bool {
        if self.is_stopping || self.is_killing() {
            self.kill_within(Duration::ZERO);
            retry(KERNEL_PATIENCE, || {
                self.kill_all();
                !self.reap()
            });
        }
        let has_children = self.reap();
        self.usage.read_groups(self.watch.iter().flat_map(EscapeWatch::groups));
        self.usage.read_children();
        let is_over = !has_children && self.remove_groups_if_empty();
        // A shell may outlive its killed child for long enough to exit with 0.
        let was_killed = self.usage.losses.killed_because.is_some();
        let wait_status = self.wait_status.filter(|_| !was_killed).unwrap_or(libc::SIGKILL);
        if let Some(launcher) = self.launcher.take() {
            let usage = self.usage.clone();
            launcher.send(&ToLauncher::Finished { wait_status, usage, keeper_stays: !is_over });
        }
        is_over
    }
}
