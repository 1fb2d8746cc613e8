//! Performance counters on other processes' threads.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};

use nix::errno::Errno;
use perf_event_open_sys::bindings as perf;

use crate::thread::Tid;

/// Cycles and instructions are required. On Intel, a last-level reference is a miss in the L2.
const EVENTS: [u32; 4] = [
    perf::PERF_COUNT_HW_CPU_CYCLES,
    perf::PERF_COUNT_HW_INSTRUCTIONS,
    perf::PERF_COUNT_HW_CACHE_REFERENCES,
    perf::PERF_COUNT_HW_CACHE_MISSES,
];

/// Cycles, instructions, and misses in the L2 and the L3, in user mode.
pub type Counts = [Option<u64>; EVENTS.len()];

/// One thread's counters. They form a group, so their ratios hold when the kernel multiplexes them.
#[derive(Debug)]
pub struct Counters(Vec<File>);

/// Opens an event on one thread or on one core. The other of the two is -1.
pub(crate) fn open_event(
    mut settings: perf::perf_event_attr,
    tid: Tid,
    core: i32,
    leader: Option<&File>,
) -> io::Result<File> {
    settings.size = perf::PERF_ATTR_SIZE_VER1;
    let (leader, flags) = (leader.map_or(-1, File::as_raw_fd), perf::PERF_FLAG_FD_CLOEXEC.into());
    // SAFETY: the settings are live and no smaller than they say, and a result is a new descriptor.
    unsafe {
        let result =
            perf_event_open_sys::perf_event_open(&raw mut settings, tid, core, leader, flags);
        Ok(File::from_raw_fd(Errno::result(result)?))
    }
}

fn open(event: u32, tid: Tid, leader: Option<&File>) -> io::Result<File> {
    let mut settings = perf::perf_event_attr {
        type_: perf::PERF_TYPE_HARDWARE,
        config: event.into(),
        read_format: perf::PERF_FORMAT_GROUP.into(),
        ..Default::default()
    };
    settings.set_exclude_kernel(1);
    settings.set_exclude_hv(1);
    open_event(settings, tid, -1, leader)
}

impl Counters {
    pub fn start(tid: Tid) -> io::Result<Self> {
        let mut files = Vec::new();
        for event in EVENTS {
            match open(event, tid, files.first()) {
                Ok(file) => files.push(file),
                Err(error) if files.len() < 2 => return Err(error),
                Err(_) => break,
            }
        }
        Ok(Self(files))
    }

    /// Since the start.
    pub fn read(&self) -> io::Result<Counts> {
        let mut words = [[0; 8]; 1 + EVENTS.len()];
        let length = (&self.0[0]).read(words.as_flattened_mut())? / 8;
        // The first word is how many follow.
        Ok(std::array::from_fn(|at| (at + 1 < length).then(|| u64::from_ne_bytes(words[at + 1]))))
    }
}
