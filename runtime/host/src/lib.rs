//! Thin access to the kernel: procfs, cgroups, resctrl, cpufreq, RAPL and the modules' devices.
//!
//! Whatever reads sysfs takes its root as an argument, so that a folder can stand in for a machine.

pub mod atomic_file;
pub mod batch;
pub mod births;
pub mod busy_time;
pub mod cgroup;
pub mod clock;
pub mod counters;
pub mod cpufreq;
pub mod cpuset;
pub mod disks;
pub mod doctor;
pub mod footprint;
pub mod interrupts;
pub mod inventory;
pub mod kubepods;
pub mod lend_device;
pub mod limit_group;
pub mod memory;
pub mod network;
pub mod open_files;
pub mod power_limit;
pub mod power_meter;
pub mod pressure;
pub mod process;
pub mod rapl;
pub mod resctrl;
pub mod scheduling;
pub mod speed_select;
pub mod switch_events;
pub mod sysfs;
pub mod systemd;
pub mod thread;
pub mod tile_device;
pub mod topology;

/// The structures and constants of kmod/uapi, as build.rs generates them.
#[allow(dead_code, non_camel_case_types, clippy::undocumented_unsafe_blocks)]
mod uapi {
    include!(concat!(env!("OUT_DIR"), "/uapi.rs"));
}
