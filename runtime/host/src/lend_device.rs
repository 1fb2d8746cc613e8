//! /dev/manx_lend. kmod/uapi/manx_lend.h documents its structures.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::{Ordering, fence};

use manx_types::CoreId;
use manx_types::lending::{self, CorePolicy, Isolation};
use memmap2::{MmapOptions, MmapRaw};

use crate::clock::monotonic_ns;
use crate::thread::Thread;
use crate::uapi;
pub use crate::uapi::manx_lend_stats as Stats;

const DEVICE: &str = "dev/manx_lend";
const ABI: u32 = uapi::MANX_LEND_ABI;
const BUCKETS: usize = uapi::MANX_LEND_BUCKETS as usize;
const _: () = assert!(lending::MAX_THRESHOLD_US == uapi::MANX_LEND_MAX_THRESHOLD_US);

/// What can be running on a core. These are also the indexes of `Stats::occupied_ns`.
pub const OCCUPANT_PRIMARY: usize = uapi::MANX_LEND_PRIMARY as usize;
pub const OCCUPANT_HARVEST: usize = uapi::MANX_LEND_HARVEST as usize;
pub const OCCUPANT_KERNEL: usize = uapi::MANX_LEND_KERNEL as usize;

mod ioctl {
    use crate::uapi::{self, MANX_LEND_MAGIC};

    nix::ioctl_read!(get_info, MANX_LEND_MAGIC, 0x40, uapi::manx_lend_info);
    nix::ioctl_write_ptr!(set_policies, MANX_LEND_MAGIC, 0x41, uapi::manx_lend_policies);
    nix::ioctl_write_ptr!(set_harvest, MANX_LEND_MAGIC, 0x42, uapi::manx_lend_harvest);
}

fn encode(policy: &CorePolicy) -> uapi::manx_lend_policy {
    let flag = |is_set, flag| if is_set { flag } else { 0 };
    uapi::manx_lend_policy {
        cpu: policy.core.0.try_into().unwrap_or(u32::MAX),
        mode: if policy.is_lent { uapi::MANX_LEND_LEND } else { uapi::MANX_LEND_KEEP },
        flags: flag(policy.isolation.exclusive_siblings, uapi::MANX_LEND_EXCLUSIVE_SIBLINGS)
            | flag(policy.isolation.flush_l1d, uapi::MANX_LEND_FLUSH_L1D)
            | flag(policy.isolation.branch_barrier, uapi::MANX_LEND_BRANCH_BARRIER),
        threshold_us: policy.threshold_us,
    }
}

/// The upper end of the bucket that holds a histogram's percentile, or `None` if it is empty.
pub fn percentile_ns(histogram: &[u64; BUCKETS], percent: u64) -> Option<u64> {
    let rank = (histogram.iter().sum::<u64>() * percent).div_ceil(100).max(1);
    let mut seen = 0;
    let next = 1 + histogram.iter().position(|count| {
        seen += count;
        seen >= rank
    })? as u64;
    Some(256 * if next < 4 { next } else { (4 + next % 4) << (next / 4 - 1) })
}

/// An open device. If it was opened as the controller, dropping it ends lending and releases every
/// thread that the module holds.
#[derive(Debug)]
pub struct LendDevice {
    file: File,
    info: uapi::manx_lend_info,
    stats: MmapRaw,
}

fn is_loaded(sysroot: &Path) -> bool {
    sysroot.join("sys/module/manx_lend").exists()
}

impl LendDevice {
    /// Lending is in the hardware tier if this gives a device. `None` if the module is not loaded.
    pub fn find(sysroot: &Path, as_controller: bool) -> io::Result<Option<Self>> {
        match Self::open(sysroot, as_controller) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => match is_loaded(sysroot) {
                true => Err(io::Error::new(error.kind(), format!("there is no /{DEVICE}"))),
                false => Ok(None),
            },
            opened => opened.map(Some),
        }
    }

    fn open(sysroot: &Path, as_controller: bool) -> io::Result<Self> {
        let file = File::options().read(true).write(as_controller).open(sysroot.join(DEVICE))?;
        let mut info = uapi::manx_lend_info::default();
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

    pub fn supported_isolation(&self) -> Isolation {
        let has = |flag| self.info.supported_flags & flag != 0;
        Isolation {
            exclusive_siblings: has(uapi::MANX_LEND_EXCLUSIVE_SIBLINGS),
            flush_l1d: has(uapi::MANX_LEND_FLUSH_L1D),
            branch_barrier: has(uapi::MANX_LEND_BRANCH_BARRIER),
        }
    }

    pub fn set_policies(&self, policies: &[CorePolicy]) -> io::Result<()> {
        let policies = Vec::from_iter(policies.iter().map(encode));
        let count = policies.len().try_into().map_err(io::Error::other)?;
        let request =
            uapi::manx_lend_policies { abi: ABI, count, policies: policies.as_ptr() as u64 };
        // SAFETY: the request, and the array that it points to, outlive the call.
        unsafe { ioctl::set_policies(self.file.as_raw_fd(), &request) }?;
        Ok(())
    }

    /// Tells the module which threads are Harvest work. Any beyond its capacity are left out.
    pub fn set_harvest<'a>(
        &self,
        threads: impl Iterator<Item = &'a Thread>,
        listed_ns: u64,
    ) -> io::Result<()> {
        let entry = |&Thread { tid, start_ticks, .. }| uapi::manx_lend_thread {
            tid,
            reserved: 0,
            start_ticks,
        };
        let threads = Vec::from_iter(threads.take(uapi::MANX_LEND_MAX_THREADS as usize).map(entry));
        let count = threads.len().try_into().map_err(io::Error::other)?;
        let request = uapi::manx_lend_harvest {
            abi: ABI,
            count,
            threads: threads.as_ptr() as u64,
            listed_ns,
        };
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
            if stats.since_ns == 0 { 0 } else { monotonic_ns().saturating_sub(stats.since_ns) };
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
    fn a_percentile_is_the_end_of_its_bucket() {
        let mut histogram = [0; BUCKETS];
        assert_eq!(percentile_ns(&histogram, 50), None);
        (histogram[2], histogram[13]) = (98, 2);
        assert_eq!(percentile_ns(&histogram, 50), Some(3 * 256));
        assert_eq!(percentile_ns(&histogram, 99), Some(24 * 256));
    }
}
