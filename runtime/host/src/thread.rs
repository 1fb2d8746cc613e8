//! Other processes' threads: what /proc says of them, and how they are scheduled.

use std::io;
use std::path::Path;
use std::time::Duration;

use manx_types::{CoreId, CoreSet};
use nix::errno::Errno;
use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;
use procfs_core::FromRead;
pub use procfs_core::process::Schedstat;
use procfs_core::process::{Stat, StatFlags};
use serde::{Deserialize, Serialize};

use crate::busy_time::TICKS_PER_SECOND;
use crate::sysfs::{read_bytes, read_value};

pub type Tid = libc::pid_t;

/// The largest NR_CPUS that Linux can be built with.
const KERNEL_MAX_CORES: usize = 8192;

#[derive(Clone, Debug)]
pub struct Thread {
    pub tid: Tid,
    /// The id and this start time together identify one thread, even after the id is reused.
    pub start_ticks: u64,
    pub is_vcpu: bool,
    pub is_runnable: bool,
    pub last_core: CoreId,
    pub class: Class,
    pub cores: CoreSet,
}

/// A scheduling policy, with its priority if it is a real-time one.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub struct Class {
    pub policy: i32,
    pub priority: i32,
    /// `None` leaves a thread's nice value as it is.
    pub nice: Option<i32>,
}

impl Class {
    /// A nice value has no effect in the idle class. This one marks Harvest work in the scheduler's
    /// tracepoints, which do not show a thread's policy.
    pub const HARVEST_NICE: i32 = 19;
    pub const IDLE: Self =
        Self { policy: libc::SCHED_IDLE, priority: 0, nice: Some(Self::HARVEST_NICE) };
    pub const LEAST_REAL_TIME: Self = Self { policy: libc::SCHED_FIFO, priority: 1, nice: None };

    /// This class, with `original`'s policy and nice value in place of those of [`Self::IDLE`].
    /// Whichever of the two a thread's owner has set since is kept.
    pub fn restored_to(self, original: Self) -> Self {
        let nice = original.nice.filter(|_| self.nice == Self::IDLE.nice).or(self.nice);
        Self { nice, ..if self.policy == Self::IDLE.policy { original } else { self } }
    }

    /// False for SCHED_DEADLINE, whose parameters are not saved and would be lost.
    pub fn can_be_restored(self) -> bool {
        self.policy != libc::SCHED_DEADLINE
    }
}

/// The names that QEMU, Firecracker, Cloud Hypervisor and crosvm give their vCPU threads.
fn is_vcpu_name(name: &str) -> bool {
    let is_numbered = |prefix| {
        name.strip_prefix(prefix).is_some_and(|rest: &str| rest.trim().parse::<u32>().is_ok())
    };
    name.starts_with("CPU ") && (name.ends_with("/KVM") || name.ends_with("/TCG"))
        || ["fc_vcpu", "vcpu", "crosvm_vcpu"].into_iter().any(is_numbered)
}

/// Reads one of a thread's files in /proc. The text is lossy, since a thread's name may be any
/// bytes.
fn read_own(tid: Tid, file: &str) -> Option<String> {
    let bytes = read_bytes(format!("/proc/{tid}/task/{tid}/{file}")).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

impl Thread {
    /// `None` for a thread that has ended, and for a kernel thread. Before Linux 6.4 a VM's vhost
    /// workers are kernel threads, but they are in its cgroups, and count as its own.
    pub fn read(tid: Tid) -> Option<Self> {
        let stat = Stat::from_read(read_own(tid, "stat")?.as_bytes()).ok()?;
        let is_kernels = stat.flags & StatFlags::PF_KTHREAD.bits() != 0;
        if matches!(stat.state, 'Z' | 'X') || is_kernels && !stat.comm.starts_with("vhost-") {
            return None;
        }
        Some(Self {
            tid,
            start_ticks: stat.starttime,
            is_vcpu: is_vcpu_name(&stat.comm),
            is_runnable: stat.state == 'R',
            last_core: CoreId(stat.processor?.try_into().ok()?),
            class: Class {
                priority: stat.rt_priority?.try_into().ok()?,
                policy: stat.policy?.try_into().ok()?,
                nice: Some(stat.nice.try_into().ok()?),
            },
            cores: affinity(tid).ok()?,
        })
    }

    /// The thread with its present class and affinity, at a twentieth of the cost of [`Self::read`].
    /// This cannot tell that the id has been reused, or that the thread has a new name.
    pub fn with_present_settings(&self) -> Option<Self> {
        let settings = settings(self.tid).ok()?;
        let policy = settings.sched_policy.try_into().ok()?;
        if (Class { policy, priority: 0, nice: Some(settings.sched_nice) }) != self.class {
            return Self::read(self.tid);
        }
        Some(Self { cores: affinity(self.tid).ok()?, ..*self })
    }

    /// When it started, in seconds since boot.
    pub fn start_seconds(&self) -> f64 {
        self.start_ticks as f64 / TICKS_PER_SECOND
    }
}

/// How long a thread has run and waited for a core since it started, and how often it got one.
pub fn usage(tid: Tid) -> Option<Schedstat> {
    Schedstat::from_read(read_own(tid, "schedstat")?.as_bytes()).ok()
}

/// How long all of a process's threads have run. `None` for a thread that is not the first of its
/// process.
pub fn process_cpu_time(pid: Tid) -> Option<Duration> {
    clock_getcpuclockid(Pid::from_raw(pid)).and_then(ClockId::now).ok().map(Duration::from)
}

/// Whether any thread has this id. It reads no file.
pub fn exists(tid: Tid) -> bool {
    affinity(tid).is_ok()
}

fn status_field(tid: Tid, name: &str) -> Option<String> {
    let status = read_own(tid, "status")?;
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().into()))
}

pub fn process_of(tid: Tid) -> Option<Tid> {
    status_field(tid, "Tgid")?.parse().ok()
}

pub fn parent_of(tid: Tid) -> Option<Tid> {
    status_field(tid, "PPid")?.parse().ok()
}

/// The numbers of the NUMA nodes whose memory the thread may use.
pub fn memory_nodes(tid: Tid) -> Option<CoreSet> {
    status_field(tid, "Mems_allowed_list")?.parse().ok()
}

/// The text of /proc/TID/cgroup.
pub fn membership(tid: Tid) -> String {
    read_own(tid, "cgroup").unwrap_or_default()
}

pub fn arguments(pid: Tid) -> Vec<String> {
    read_own(pid, "cmdline").unwrap_or_default().split('\0').map(str::to_owned).collect()
}

/// The ids in a file such as `cgroup.procs`.
pub fn ids_in(path: impl AsRef<Path>) -> Vec<Tid> {
    let text = read_value(path).unwrap_or_default();
    text.split_whitespace().filter_map(|id| id.parse().ok()).filter(|&id| id > 0).collect()
}

pub fn affinity(tid: Tid) -> io::Result<CoreSet> {
    // The kernel refuses a mask that lacks a bit for any core that could be plugged in.
    let mut mask = [0_u64; KERNEL_MAX_CORES / 64];
    // SAFETY: the pointer is to a live mask of the size given.
    Errno::result(unsafe {
        libc::sched_getaffinity(tid, size_of_val(&mask), mask.as_mut_ptr().cast())
    })?;
    let mut cores = CoreSet::default();
    cores.words_mut().iter_mut().zip(mask).for_each(|(word, read)| *word = read);
    Ok(cores)
}

/// Unlike [`affinity`], this has the offline cores that the thread would use.
pub fn affinity_with_offline(tid: Tid) -> Option<CoreSet> {
    CoreSet::parse_clipped(&status_field(tid, "Cpus_allowed_list")?).ok()
}

pub fn set_affinity(tid: Tid, mut cores: CoreSet) -> io::Result<()> {
    let mask = cores.words_mut();
    // SAFETY: the pointer is to a live mask of the size given.
    Errno::result(unsafe {
        libc::sched_setaffinity(tid, size_of_val(mask), mask.as_ptr().cast())
    })?;
    Ok(())
}

/// It can run between fork and exec.
pub(crate) fn settings(tid: Tid) -> io::Result<libc::sched_attr> {
    // SAFETY: sched_attr is plain integers, and the call gets a live one with its true size.
    unsafe {
        let mut settings: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&settings);
        Errno::result(libc::syscall(libc::SYS_sched_getattr, tid, &raw mut settings, size, 0))?;
        Ok(settings)
    }
}

/// Keeps the reset-on-fork flag. It can run between fork and exec.
pub fn set_class(tid: Tid, class: Class) -> io::Result<()> {
    let parameters = libc::sched_param { sched_priority: class.priority };
    // SAFETY: the pointer is to a live sched_param.
    unsafe {
        let flag = Errno::result(libc::sched_getscheduler(tid))? & libc::SCHED_RESET_ON_FORK;
        Errno::result(libc::sched_setscheduler(tid, class.policy | flag, &parameters))?;
    }
    if let Some(nice) = class.nice {
        // On Linux, this sets one thread's.
        rustix::process::setpriority_process(rustix::process::Pid::from_raw(tid), nice)?;
    }
    Ok(())
}

fn core_scheduling(command: libc::c_int, tid: Tid, cookie: Option<&mut u64>) -> io::Result<()> {
    let cookie = cookie.map_or(std::ptr::null_mut(), std::ptr::from_mut);
    let (command, tid) = (libc::c_long::from(command), libc::c_long::from(tid));
    let scope = libc::c_long::from(libc::PR_SCHED_CORE_SCOPE_THREAD);
    // SAFETY: the pointer is null, or to a live and aligned u64.
    Errno::result(unsafe { libc::prctl(libc::PR_SCHED_CORE, command, tid, scope, cookie) })?;
    Ok(())
}

/// Threads share a physical core only if their cookies are equal. This fails if the kernel has no
/// core scheduling, or the machine no SMT.
pub fn cookie(tid: Tid) -> io::Result<u64> {
    let mut cookie = 0;
    core_scheduling(libc::PR_SCHED_CORE_GET, tid, Some(&mut cookie)).map(|()| cookie)
}

/// Gives `tid` the cookie of `peer`, or a new one.
pub fn set_cookie(tid: Tid, peer: Option<Tid>) -> io::Result<()> {
    let Some(peer) = peer else { return core_scheduling(libc::PR_SCHED_CORE_CREATE, tid, None) };
    // The kernel copies a cookie only to or from the caller, so a temporary thread carries it
    // across.
    let carry = move || {
        core_scheduling(libc::PR_SCHED_CORE_SHARE_FROM, peer, None)?;
        core_scheduling(libc::PR_SCHED_CORE_SHARE_TO, tid, None)
    };
    let carrier = std::thread::Builder::new().spawn(carry)?;
    carrier.join().unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))
}

/// Gives `tid` the caller's cookie, which is normally none.
pub fn clear_cookie(tid: Tid) -> io::Result<()> {
    core_scheduling(libc::PR_SCHED_CORE_SHARE_TO, tid, None)
}
