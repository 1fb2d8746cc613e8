//! The resources, and what is particular to each: its measure, its limit and its ladder.

use std::time::Duration;

use super::Limits;
use super::episode::{Action, Measure};
use super::ladder::Shape;
use super::window::WindowSize;

const KIB: u64 = 1 << 10;
const MIB: f64 = 1_048_576.0;
/// The step at which a disk's cap is the configured minimum. Each earlier step has twice the cap of
/// the next, and the two later ones have a quarter and a sixteenth of the minimum.
const DISK_MINIMUM_STEP: usize = 9;
/// The step with the lowest cap on the network. Each earlier step has twice the cap of the next.
const NETWORK_MINIMUM_STEP: usize = 19;
const NETWORK_MINIMUM: u64 = 64 * KIB;
const MAX_MEMORY_STALL_PERCENT: f64 = 2.0;

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Resource {
    Cpu,
    /// The caches, memory bandwidth and SMT siblings: whatever slows a core that is running.
    Cache,
    Memory,
    /// By the kernel's name for it, such as `nvme0n1`.
    Disk(String),
    Network,
}

/// How much of a measure is too much.
#[derive(Clone, Copy, Debug)]
pub(super) enum Limit {
    Fixed(f64),
    /// This factor times the Primary's value while Harvest work is quiet, plus this slack.
    Learned {
        factor: f64,
        slack: f64,
    },
}

impl Resource {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cache => "cache",
            Self::Memory => "memory",
            Self::Disk(_) => "disk",
            Self::Network => "network",
        }
    }

    pub fn disk(&self) -> Option<&str> {
        if let Self::Disk(name) = self { Some(name) } else { None }
    }

    /// Harvest work that uses less than this, in the units of [`super::Usage`], does no harm.
    pub fn harmless_use(&self) -> f64 {
        match self {
            Self::Cpu => 0.0,
            Self::Cache | Self::Memory => 32.0 * MIB,
            Self::Disk(_) => 0.5 * MIB,
            Self::Network => 0.03 * MIB,
        }
    }

    pub(super) fn measure(&self, limits: &Limits) -> (Measure, Limit) {
        let learned = |factor, slack| Limit::Learned { factor, slack };
        match self {
            Self::Cpu => (Measure::CoreWaitUs, Limit::Fixed(limits.max_delay.as_secs_f64() * 1e6)),
            Self::Cache => (Measure::CyclesPerInstruction, learned(1.15, 0.0)),
            Self::Memory => (Measure::MemoryStallPercent, Limit::Fixed(MAX_MEMORY_STALL_PERCENT)),
            Self::Disk(_) => (Measure::DiskWaitUs, learned(1.1, 5.0)),
            Self::Network => (Measure::NetworkDelayUs, learned(1.25, 500.0)),
        }
    }

    pub(super) fn window_size(&self) -> WindowSize {
        let (events, seconds) = match self {
            Self::Cpu => (50.0, 2),
            Self::Cache => (2e7, 2),
            Self::Memory => (0.5, 1),
            Self::Disk(_) => (20.0, 1),
            Self::Network => (1.0, 1),
        };
        WindowSize { events, longest: Duration::from_secs(seconds) }
    }

    /// `harvest_use` is how much of it Harvest work has lately used.
    pub(super) fn shape(&self, limits: &Limits, harvest_use: f64) -> Shape {
        let binds = |step: &usize| match self.action(limits, *step) {
            Action::Cap { bytes_per_second } => (bytes_per_second as f64) < harvest_use * 0.9,
            _ => true,
        };
        let first = (1..).find(binds).unwrap_or(1);
        let (stops, mild_end, last) = match self {
            Self::Cpu | Self::Cache => {
                let last = limits.cores.steps().len();
                ([limits.cores.region_steps(), last - 1], last, last)
            }
            Self::Memory => ([2; 2], 3, 3),
            Self::Disk(_) => ([DISK_MINIMUM_STEP; 2], DISK_MINIMUM_STEP, DISK_MINIMUM_STEP + 3),
            Self::Network => ([first; 2], NETWORK_MINIMUM_STEP, NETWORK_MINIMUM_STEP + 1),
        };
        let is_steep = matches!(self, Self::Disk(_) | Self::Network);
        // A link's rate seldom changes, and each try above it fills the queue for about a second.
        let backoff = if *self == Self::Network { 3 } else { 2 };
        let do_mild_steps_bind = first <= mild_end;
        Shape {
            first: first.min(mild_end),
            stops,
            mild_end,
            do_mild_steps_bind,
            last,
            is_steep,
            backoff,
        }
    }

    pub(super) fn action(&self, limits: &Limits, step: usize) -> Action {
        let cap = |bytes_per_second| Action::Cap { bytes_per_second };
        let least = limits.min_disk_bytes_per_second;
        match self {
            _ if step == 0 => Action::None,
            Self::Cpu | Self::Cache if step < limits.cores.steps().len() => {
                Action::Lend { throttle: limits.cores.throttle(step), cores: limits.cores.cores }
            }
            Self::Memory if step < 3 => Action::ReclaimCache { active_too: step == 2 },
            Self::Disk(_) if step <= DISK_MINIMUM_STEP => cap(least << (DISK_MINIMUM_STEP - step)),
            Self::Disk(_) if step <= DISK_MINIMUM_STEP + 2 => {
                cap(least >> (2 * (step - DISK_MINIMUM_STEP)))
            }
            Self::Network if step <= NETWORK_MINIMUM_STEP => {
                cap(NETWORK_MINIMUM << (NETWORK_MINIMUM_STEP - step))
            }
            _ => Action::Freeze,
        }
    }
}
