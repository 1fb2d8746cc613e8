//! /dev/manx_tile. The types mirror kmod/uapi/manx_tile.h, and a test holds them to it.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::{Ordering, fence};

use manx_policy::tiles::states::{self, StatesTable};
use manx_types::CoreId;
use manx_types::caches::TileState;
use memmap2::{MmapOptions, MmapRaw};



pub(crate) const DEVICE: &str = "dev/manx_tile";
const ABI: u32 = 1;
pub(crate) const MAX_THREADS: usize = 65536;
pub(crate) const SWITCH_MASKS: u32 = 1;
pub(crate) const RECORDED: u32 = 2;
const EVENTS: u64 = 256;
const BLOCK: u32 = 1;

#[derive(Debug, Default)]
#[repr(C)]
struct Info {
    abi: u32,
    registers: u32,
    cores: u32,
    core_stride: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub(crate) struct Policy {
    pub cpu: u32,
    pub leader: u32,
    pub ways: u32,
    pub flags: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub(crate) struct TileThread {
    pub tid: i32,
    pub ways: u8,
    pub code_ways: u8,
    pub reserved: u16,
    pub start_ticks: u64,
    pub function: u64,
}

#[repr(C)]
struct List {
    abi: u32,
    count: u32,
    entries: u64,
    listed_ns: u64,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Event {
    pub time_ns: u64,
    pub function: u64,
    pub tid: i32,
    kind: u32,
}

#[repr(C)]
struct Core {
    sequence: u32,
    ways: u32,
    count: u32,
    reserved: [u32; 13],
    states: [TileState; states::ENTRIES],
    leader: u32,
    class_id: u32,
    switches: u64,
    mask_writes: u64,
    lost_classes: u64,
    events_written: u64,
    reserved_too: [u64; 3],
    events: [Event; 256],
}

mod ioctl {
    nix::ioctl_read!(get_info, 0xBD, 0x50, crate::Info);
    nix::ioctl_write_ptr!(set_policies, 0xBD, 0x51, crate::List);
    nix::ioctl_write_ptr!(set_threads, 0xBD, 0x52, crate::List);
}

impl Event {
    /// Otherwise it is a wake.
    pub fn is_block(self) -> bool {
        self.kind == BLOCK
    }
}

/// Dropping a controller puts every mask back.
#[derive(Debug)]
pub struct TileDevice {
    file: File,
    info: Info,
    cores: MmapRaw,
}

/// Reads a field of the mapping, which the kernel may be writing.
macro_rules! fetch {
    ($core:expr, $($field:tt)*) => {{
        let core: *const Core = $core;
        // SAFETY: the entry is aligned and inside the mapping, and holds only integers.
        let value = unsafe { (&raw const (*core).$($field)*).read_volatile() };
        fence(Ordering::Acquire);
        value
    }};
}

impl TileDevice {
    pub(crate) fn open(sysroot: &Path, as_controller: bool) -> io::Result<File> {
        File::options().read(true).write(as_controller).open(sysroot.join(DEVICE))
    }

    pub(crate) fn map(file: File) -> io::Result<Self> {
        let mut info = Info::default();
        // SAFETY: the pointer is to a live structure of the ioctl's type.
        unsafe { ioctl::get_info(file.as_raw_fd(), &raw mut info) }?;
        let stride = info.core_stride as usize;
        if stride < size_of::<Core>() || stride % align_of::<Core>() != 0 {
            return Err(io::Error::other("its tables have an unknown layout"));
        }
        let length = info.cores as usize * stride;
        Ok(Self { cores: MmapOptions::new().len(length).map_raw_read_only(&file)?, file, info })
    }

    pub(crate) fn registers(&self) -> u32 {
        self.info.registers
    }

    fn list<T>(entries: &[T], listed_ns: u64) -> List {
        let count = entries.len().try_into().unwrap_or(u32::MAX);
        List { abi: ABI, count, entries: entries.as_ptr() as u64, listed_ns }
    }

    pub(crate) fn set_policies(&self, policies: &[Policy]) -> nix::Result<()> {
        // SAFETY: the list, and the array that it points to, outlive the call.
        unsafe { ioctl::set_policies(self.file.as_raw_fd(), &Self::list(policies, 0)) }.map(drop)
    }

    pub(crate) fn set_threads(&self, threads: &[TileThread], listed_ns: u64) -> nix::Result<()> {
        let list = Self::list(threads, listed_ns);
        // SAFETY: the list, and the array that it points to, outlive the call.
        unsafe { ioctl::set_threads(self.file.as_raw_fd(), &list) }.map(drop)
    }

    fn entry(&self, core: usize) -> Option<*const Core> {
        let offset = core * self.info.core_stride as usize;
        (core < self.info.cores as usize).then(|| self.cores.as_ptr().wrapping_add(offset).cast())
    }

    pub(crate) fn is_switching(&self, core: CoreId) -> bool {
        self.entry(core.0).is_some_and(|entry| fetch!(entry, class_id) != 0)
    }

    /// Switches to a function, and writes of a mask.
    pub(crate) fn totals(&self) -> [u64; 2] {
        let entries = (0..).map_while(|core| self.entry(core));
        entries.fold([0; 2], |[switches, writes], entry| {
            [switches + fetch!(entry, switches), writes + fetch!(entry, mask_writes)]
        })
    }

    /// The table of a core's L2, if it has changed since the version in `seen` and is whole now.
    pub fn table(&self, core: CoreId, seen: &mut u32) -> Option<StatesTable> {
        let entry = self.entry(fetch!(self.entry(core.0)?, leader) as usize)?;
        let version = Some(fetch!(entry, sequence)).filter(|now| now % 2 == 0 && now != seen)?;
        let (ways, count, states) =
            (fetch!(entry, ways), fetch!(entry, count), fetch!(entry, states));
        let states = states.get(..count as usize).filter(|_| fetch!(entry, sequence) == version)?;
        *seen = version;
        (ways != 0).then(|| StatesTable::with_entries(ways, states))
    }

    /// A core's events from number `next` on, without those that have been overwritten.
    pub fn events(&self, core: CoreId, next: &mut u64, out: &mut Vec<Event>) {
        let Some(entry) = self.entry(core.0) else { return };
        let written = fetch!(entry, events_written);
        for number in std::mem::replace(next, written).max(written.saturating_sub(EVENTS))..written
        {
            let event = fetch!(entry, events[usize::from(number.to_le_bytes()[0])]);
            out.extend((fetch!(entry, events_written) < number + EVENTS).then_some(event));
        }
    }
}


