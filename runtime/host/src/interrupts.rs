//! The masks that say where device interrupts and unbound kernel work run.

use std::path::{Path, PathBuf};
use std::{fs, io};

use manx_types::{CoreId, CoreSet};
use serde::{Deserialize, Serialize};

use crate::sysfs::{folders_in, name_of, read_cores, read_value, write_value};

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MaskFile {
    /// This limits every unbound workqueue, writeback's included.
    Workqueues,
    /// The mask that a new interrupt starts with.
    Default,
    Interrupt(u32),
}

impl MaskFile {
    /// The machine's interrupts, in order.
    pub fn interrupts(sysroot: &Path) -> Vec<Self> {
        let folders = folders_in(&sysroot.join("proc/irq"));
        let numbers = folders.iter().filter_map(|folder| name_of(folder).parse().ok());
        let mut interrupts = Vec::from_iter(numbers.map(Self::Interrupt));
        interrupts.sort();
        interrupts
    }

    pub fn path(self, sysroot: &Path) -> PathBuf {
        sysroot.join(match self {
            Self::Workqueues => "sys/devices/virtual/workqueue/cpumask".into(),
            Self::Default => "proc/irq/default_smp_affinity".into(),
            Self::Interrupt(number) => format!("proc/irq/{number}/smp_affinity_list"),
        })
    }

    pub fn read(self, sysroot: &Path) -> Option<CoreSet> {
        let path = self.path(sysroot);
        match self {
            // Where both exist, `cpumask` leaves out whichever cpuset partitions are now isolated.
            Self::Workqueues => read_bitmap(&path.with_file_name("cpumask_requested"))
                .or_else(|| read_bitmap(&path)),
            Self::Default => read_bitmap(&path),
            Self::Interrupt(_) => read_cores(path),
        }
    }

    pub fn write(self, sysroot: &Path, cores: CoreSet) -> io::Result<()> {
        let is_list = matches!(self, Self::Interrupt(_));
        write_value(&self.path(sysroot), &if is_list { cores.to_string() } else { bitmap(cores) })
    }

    /// The mask that an interrupt's driver has suggested, and has probably set.
    pub fn hint(self, sysroot: &Path) -> Option<CoreSet> {
        read_bitmap(&self.path(sysroot).with_file_name("affinity_hint"))
    }

    /// Whether the error says that the kernel alone places this interrupt. Older kernels give EIO.
    pub fn is_managed(self, error: &io::Error) -> bool {
        matches!((self, error.raw_os_error()), (Self::Interrupt(_), Some(libc::EIO | libc::EPERM)))
    }
}

/// Reads words of 32 bits in hexadecimal, the highest first, as `ff,00000000`.
fn read_bitmap(path: &Path) -> Option<CoreSet> {
    let mut cores = CoreSet::default();
    for (index, word) in read_value(path)?.rsplit(',').enumerate() {
        let word = u32::from_str_radix(word, 16).ok()?;
        let bits = (0..32).filter(|bit| word & (1 << bit) != 0);
        cores |= bits.map(|bit| CoreId(32 * index + bit)).collect();
    }
    Some(cores)
}

fn bitmap(cores: CoreSet) -> String {
    let mut words = vec![0_u32; cores.iter().next_back().map_or(0, |last| last.0 / 32) + 1];
    cores.iter().for_each(|core| words[core.0 / 32] |= 1 << (core.0 % 32));
    Vec::from_iter(words.iter().rev().map(|word| format!("{word:08x}"))).join(",")
}

/// A running irqbalance, as its folder in /proc.
#[derive(Debug)]
pub struct Irqbalance(PathBuf);

impl Irqbalance {
    /// This reads a file for every process.
    pub fn find(sysroot: &Path) -> Option<Self> {
        let mut processes = folders_in(&sysroot.join("proc")).into_iter().map(Self);
        processes.find(Self::is_running)
    }

    pub fn is_running(&self) -> bool {
        read_value(self.0.join("comm")).is_some_and(|name| name == "irqbalance")
    }

    /// The cores that it has been told to keep interrupts off.
    pub fn banned(&self) -> CoreSet {
        let variables = fs::read(self.0.join("environ")).unwrap_or_default();
        let variables = String::from_utf8_lossy(&variables);
        let mut lists =
            variables.split('\0').filter_map(|it| it.strip_prefix("IRQBALANCE_BANNED_CPULIST="));
        lists.next().and_then(|list| list.parse().ok()).unwrap_or_default()
    }
}
