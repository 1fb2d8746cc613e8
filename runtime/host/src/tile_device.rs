//! /dev/manx_tile. kmod/uapi/manx_tile.h documents its structures.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::{Ordering, fence};

use manx_types::CoreId;
use manx_types::caches::TileState;
use memmap2::{MmapOptions, MmapRaw};

use crate::uapi::{self, manx_tile_core as Core, manx_tile_info as Info, manx_tile_list as List};
pub use crate::uapi::{
    MANX_TILE_SWITCH_MASKS as SWITCH_MASKS, manx_tile_event as Event, manx_tile_policy as Policy,
    manx_tile_thread as TileThread,
};

const DEVICE: &str = "dev/manx_tile";
pub const MAX_THREADS: usize = uapi::MANX_TILE_MAX_THREADS as usize;
const EVENTS: u64 = uapi::MANX_TILE_EVENTS as u64;

mod ioctl {
    use crate::uapi::MANX_TILE_MAGIC;

    nix::ioctl_read!(get_info, MANX_TILE_MAGIC, 0x50, super::Info);
    nix::ioctl_write_ptr!(set_policies, MANX_TILE_MAGIC, 0x51, super::List);
    nix::ioctl_write_ptr!(set_threads, MANX_TILE_MAGIC, 0x52, super::List);
}

impl Event {
    /// True if the thread blocked, and false if it woke.
    pub fn is_block(self) -> bool {
        self.kind == uapi::MANX_TILE_BLOCK
    }
}

/// An open device. If it was opened as the controller, dropping it restores every mask.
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
    pub fn open(sysroot: &Path, as_controller: bool) -> io::Result<File> {
        File::options().read(true).write(as_controller).open(sysroot.join(DEVICE))
    }

    pub fn map(file: File) -> io::Result<Self> {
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

    /// Whether masks go to the module's recording back end, and not to the CPU.
    pub fn is_recording(&self) -> bool {
        self.info.registers == uapi::MANX_TILE_RECORDED
    }

    fn list<T>(entries: &[T], listed_ns: u64) -> List {
        let count = entries.len().try_into().unwrap_or(u32::MAX);
        List { abi: uapi::MANX_TILE_ABI, count, entries: entries.as_ptr() as u64, listed_ns }
    }

    pub fn set_policies(&self, policies: &[Policy]) -> nix::Result<()> {
        // SAFETY: the list, and the array that it points to, outlive the call.
        unsafe { ioctl::set_policies(self.file.as_raw_fd(), &Self::list(policies, 0)) }.map(drop)
    }

    pub fn set_threads(&self, threads: &[TileThread], listed_ns: u64) -> nix::Result<()> {
        let list = Self::list(threads, listed_ns);
        // SAFETY: the list, and the array that it points to, outlive the call.
        unsafe { ioctl::set_threads(self.file.as_raw_fd(), &list) }.map(drop)
    }

    fn entry(&self, core: usize) -> Option<*const Core> {
        let offset = core * self.info.core_stride as usize;
        (core < self.info.cores as usize).then(|| self.cores.as_ptr().wrapping_add(offset).cast())
    }

    pub fn is_switching(&self, core: CoreId) -> bool {
        self.entry(core.0).is_some_and(|entry| fetch!(entry, class_id) != 0)
    }

    /// Over all cores: how often a function was switched to, and how often a mask was written.
    pub fn totals(&self) -> [u64; 2] {
        let entries = (0..).map_while(|core| self.entry(core));
        entries.fold([0; 2], |[switches, writes], entry| {
            [switches + fetch!(entry, switches), writes + fetch!(entry, mask_writes)]
        })
    }

    /// The ways and the entries in the table of a core's L2. `None` if the table is still at the
    /// version in `seen`, or the module is writing it.
    pub fn table(&self, core: CoreId, seen: &mut u32) -> Option<(u32, Vec<TileState>)> {
        let entry = self.entry(fetch!(self.entry(core.0)?, leader) as usize)?;
        let version = Some(fetch!(entry, sequence)).filter(|now| now % 2 == 0 && now != seen)?;
        let (ways, count, states) =
            (fetch!(entry, ways), fetch!(entry, count), fetch!(entry, states));
        let states = states.get(..count as usize).filter(|_| fetch!(entry, sequence) == version)?;
        *seen = version;
        let decode =
            |&uapi::manx_tile_state { function, tile, held }| TileState { function, tile, held };
        (ways != 0).then(|| (ways, states.iter().map(decode).collect()))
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
