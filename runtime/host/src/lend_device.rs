//! /dev/manx_lend. The types mirror kmod/uapi/manx_lend.h, and a test holds them to it.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use manx_types::CoreId;
use memmap2::{MmapOptions, MmapRaw};
use nix::time::{ClockId, clock_gettime};



pub const DEVICE: &str = "dev/manx_lend";
const ABI: u32 = 1;
pub const MAX_THREADS: usize = 65536;
pub const MAX_THRESHOLD_US: u32 = 1_000_000;
const BUCKETS: usize = 96;

pub const MODE_LEND: u32 = 1;
pub const MODE_KEEP: u32 = 2;
pub const EXCLUSIVE_SIBLINGS: u32 = 1;
pub const FLUSH_L1D: u32 = 2;
pub const BRANCH_BARRIER: u32 = 4;
pub const OCCUPANT_PRIMARY: usize = 1;
pub const OCCUPANT_HARVEST: usize = 2;
pub const OCCUPANT_KERNEL: usize = 3;

#[derive(Debug, Default)]
#[repr(C)]
struct Info {
    abi: u32,
    supported_flags: u32,
    cores: u32,
    stats_stride: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Policy {
    pub cpu: u32,
    pub mode: u32,
    pub flags: u32,
    pub threshold_us: u32,
}

#[repr(C)]
struct Policies {
    abi: u32,
    count: u32,
    policies: u64,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct HarvestThread {
    pub tid: i32,
    pub reserved: u32,
    pub start_ticks: u64,
}

#[repr(C)]
struct Harvest {
    abi: u32,
    count: u32,
    threads: u64,
    listed_ns: u64,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Stats {
    sequence: u32,
    pub occupant: u32,
    pub tid: i32,
    is_lent: u32,
    since_ns: u64,
    pub occupied_ns: [u64; 4],
    pub lent_ns: u64,
    mode: u32,
    reserved: u32,
    pub loans: u64,
    pub reclaims: u64,
    pub holds: u64,
    pub moves: u64,
    graces: u64,
    pub flushes: u64,
    pub barriers: u64,
    pub idle_histogram: [u64; BUCKETS],
    pub reclaim_histogram: [u64; BUCKETS],
}

mod ioctl {
    nix::ioctl_read!(get_info, 0xBD, 0x40, crate::Info);
    nix::ioctl_write_ptr!(set_policies, 0xBD, 0x41, crate::Policies);
    nix::ioctl_write_ptr!(set_harvest, 0xBD, 0x42, crate::Harvest);
}

/// The module's clock.
pub fn now_ns() -> u64 {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default();
    now.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// The end of the bucket that holds a histogram's percentile, or `None` if it is empty.
pub fn percentile_ns(histogram: &[u64; BUCKETS], percent: u64) -> Option<u64> {
    let rank = (histogram.iter().sum::<u64>() * percent).div_ceil(100).max(1);
    let mut seen = 0;
    let next = 1 + histogram.iter().position(|count| {
        seen += count;
        seen >= rank
    })? as u64;
    Some(256 * if next < 4 { next } else { (4 + next % 4) << (next / 4 - 1) })
}

/// Dropping a controller ends lending and releases every held thread.
#[derive(Debug)]
pub struct LendDevice {
    file: File,
    info: Info,
    stats: MmapRaw,
}

impl LendDevice {
    pub fn open(sysroot: &Path, as_controller: bool) -> io::Result<Self> {
        let file = File::options().read(true).write(as_controller).open(sysroot.join(DEVICE))?;
        let mut info = Info::default();
        // SAFETY: the pointer is to a live structure of the ioctl's type.
        unsafe { ioctl::get_info(file.as_raw_fd(), &raw mut info) }?;
        let stride = info.stats_stride as usize;
        if info.abi < ABI || stride < size_of::<Stats>() || stride % align_of::<Stats>() != 0 {
            return Err(io::Error::other("the module is older than this program"));
        }
        let stats =
            MmapOptions::new().len(info.cores as usize * stride).map_raw_read_only(&file)?;
        Ok(Self { file, info, stats })
    }

    pub fn supported_flags(&self) -> u32 {
        self.info.supported_flags
    }

    pub fn set_policies(&self, policies: &[Policy]) -> io::Result<()> {
        let count = policies.len().try_into().map_err(io::Error::other)?;
        let request = Policies { abi: ABI, count, policies: policies.as_ptr() as u64 };
        // SAFETY: the request, and the array that it points to, outlive the call.
        unsafe { ioctl::set_policies(self.file.as_raw_fd(), &request) }?;
        Ok(())
    }

    pub fn set_harvest(&self, threads: &[HarvestThread], listed_ns: u64) -> io::Result<()> {
        let count = threads.len().try_into().map_err(io::Error::other)?;
        let request = Harvest { abi: ABI, count, threads: threads.as_ptr() as u64, listed_ns };
        // SAFETY: the request, and the array that it points to, outlive the call.
        unsafe { ioctl::set_harvest(self.file.as_raw_fd(), &request) }?;
        Ok(())
    }

    /// A core's statistics, with its present occupant's time counted up to now.
    pub fn stats(&self, core: CoreId) -> Option<Stats> {
        if core.0 >= self.info.cores as usize {
            return None;
        }
        let offset = core.0 * self.info.stats_stride as usize;
        let entry = self.stats.as_ptr().wrapping_add(offset).cast::<Stats>();
        let read = || {
            // SAFETY: the entry is aligned and inside the mapping, and holds only integers.
            unsafe {
                let before = (&raw const (*entry).sequence).read_volatile();
                fence(Ordering::Acquire);
                let stats = entry.read_volatile();
                fence(Ordering::Acquire);
                let after = (&raw const (*entry).sequence).read_volatile();
                (before % 2 == 0 && before == after).then_some(stats)
            }
        };
        let mut stats = std::iter::repeat_with(read).take(100).flatten().next()?;
        let elapsed_ns =
            if stats.since_ns == 0 { 0 } else { now_ns().saturating_sub(stats.since_ns) };
        *stats.occupied_ns.get_mut(stats.occupant as usize)? += elapsed_ns;
        if stats.is_lent != 0 && stats.occupant as usize == OCCUPANT_HARVEST {
            stats.lent_ns += elapsed_ns;
        }
        Some(stats)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    

    #[test]
    fn the_types_and_constants_are_the_headers() {
        let facts = [
            layout!("manx_lend_info", Info, abi, supported_flags, cores, stats_stride),
            layout!("manx_lend_policy", Policy, cpu, mode, flags, threshold_us),
            layout!("manx_lend_policies", Policies, abi, count, policies),
            layout!("manx_lend_thread", HarvestThread, tid, reserved, start_ticks),
            layout!("manx_lend_harvest", Harvest, abi, count, threads, listed_ns),
            layout!("manx_lend_stats", Stats, sequence, occupant, tid, is_lent, since_ns, lent_ns),
            layout!("manx_lend_stats", Stats, occupied_ns, loans, reclaims, holds, moves, flushes),
            layout!("manx_lend_stats", Stats, barriers, idle_histogram, reclaim_histogram),
            constants!("ABI" = ABI, "MAX_THREADS" = MAX_THREADS, "BUCKETS" = BUCKETS),
            constants!("MAX_THRESHOLD_US" = MAX_THRESHOLD_US, "LEND" = MODE_LEND),
            constants!("KEEP" = MODE_KEEP, "EXCLUSIVE_SIBLINGS" = EXCLUSIVE_SIBLINGS),
            constants!("FLUSH_L1D" = FLUSH_L1D, "BRANCH_BARRIER" = BRANCH_BARRIER),
            constants!("PRIMARY" = OCCUPANT_PRIMARY, "HARVEST" = OCCUPANT_HARVEST),
            constants!("KERNEL" = OCCUPANT_KERNEL),
        ];
        assert_true_of("manx_lend", &facts);
    }

    #[test]
    fn a_percentile_is_the_end_of_its_bucket() {
        let mut histogram = [0; BUCKETS];
        assert_eq!(percentile_ns(&histogram, 50), None);
        (histogram[2], histogram[13]) = (98, 2);
        assert_eq!(percentile_ns(&histogram, 50), Some(3 * 256));
        assert_eq!(percentile_ns(&histogram, 99), Some(24 * 256));
    }
}
