//! Wakes a thread when one core makes a chosen kind of context switch.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use manx_types::CoreId;
use memmap2::{Mmap, MmapOptions};
use nix::errno::Errno;
use perf_event_open_sys::{bindings as perf, ioctls};
use rustix::fs::{Mode, OFlags, openat};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use crate::counters::open_event;

const TRACEFS: &str = "/sys/kernel/tracing";
const ID_FILE: &str = "events/sched/sched_switch/id";
/// A page of header and one of samples, which is the least.
const RING_BYTES: usize = 2 * 4096;

/// The kernel's `sched_switch` tracepoint on one core. Each switch makes its file readable once.
#[derive(Debug)]
pub struct SwitchEvents {
    file: File,
    /// Only a mapped event can be polled. A read-only ring overwrites itself, so it is never read.
    _ring: Mmap,
}

/// Where tracefs is not mounted, as in a container, this makes a mount that only it can see.
fn tracepoint_id() -> io::Result<u64> {
    let text = fs::read_to_string(format!("{TRACEFS}/{ID_FILE}")).or_else(|_| {
        let context = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_create(&context)?;
        let mount = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
        io::read_to_string(File::from(openat(mount, ID_FILE, OFlags::CLOEXEC, Mode::empty())?))
    })?;
    text.trim().parse().map_err(io::Error::other)
}

impl SwitchEvents {
    /// `filter` is in the kernel's language for trace events. The events start disabled.
    pub fn open(core: CoreId, filter: &str) -> io::Result<Self> {
        let mut settings = perf::perf_event_attr {
            type_: perf::PERF_TYPE_TRACEPOINT,
            config: tracepoint_id()?,
            ..Default::default()
        };
        settings.sample_period = 1;
        settings.wakeup_events = 1;
        settings.set_disabled(1);
        let file = open_event(settings, -1, core.0.try_into().map_err(io::Error::other)?, None)?;
        let filter = CString::new(filter)?;
        // SAFETY: the kernel only reads the filter, which is a live C string.
        Errno::result(unsafe { ioctls::SET_FILTER(file.as_raw_fd(), filter.as_ptr().cast_mut()) })?;
        // SAFETY: nothing reads the mapping.
        let ring = unsafe { MmapOptions::new().len(RING_BYTES).map(&file) }?;
        Ok(Self { file, _ring: ring })
    }

    pub fn set_enabled(&self, is_enabled: bool) -> io::Result<()> {
        let request = if is_enabled { ioctls::ENABLE } else { ioctls::DISABLE };
        // SAFETY: the request takes no pointer.
        Errno::result(unsafe { request(self.file.as_raw_fd(), 0) })?;
        Ok(())
    }
}

impl AsFd for SwitchEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
