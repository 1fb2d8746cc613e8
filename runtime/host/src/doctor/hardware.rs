//! What sysfs shows of cache allocation, frequency control, energy counters and accelerators.
//!
//! Each is judged by the reader that the agent itself uses, so that the two cannot disagree.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use manx_types::Tier;
use nix::sys::statfs::{SYSFS_MAGIC, statfs};

use super::Finding;
use crate::cpufreq::Policy;
use crate::rapl::{self, Zone};
use crate::resctrl::{MOUNT, Resources};
use crate::sysfs::{folders_in, name_of, read_value};

/// RAPL's counters move about every millisecond.
const COUNTING_TIME: Duration = Duration::from_millis(20);
/// `manx flow` leaves a dedicated DSA queue to its owner, unless its name begins with this.
const OWN_QUEUE_PREFIX: &str = "manx";

fn named(parent: PathBuf, prefix: &str) -> Vec<PathBuf> {
    folders_in(&parent).into_iter().filter(|folder| name_of(folder).starts_with(prefix)).collect()
}

pub fn cache(sysroot: &Path) -> Finding {
    let top = sysroot.join(MOUNT);
    let boot_option =
        "use a CPU with cache allocation; on Skylake and Cascade Lake, boot with rdt=l3cat";
    let lacks_allocation = "resctrl is mounted, but offers no cache allocation";
    let model = |reason: &str, fix| Finding::new(Tier::Model, reason, fix);
    match Resources::read(&top) {
        Ok(resources) if !resources.caches.is_empty() => {
            let mut names = Vec::from_iter(resources.caches.iter().flat_map(|cache| cache.names));
            names.dedup();
            Finding::new(Tier::Hardware, format!("resctrl offers {}", names.join(", ")), "")
        }
        Ok(resources) if resources.bandwidths.is_empty() => model(lacks_allocation, boot_option),
        Ok(_) => {
            model(&format!("{lacks_allocation}, so a region limits only bandwidth"), boot_option)
        }
        Err(error) if error.kind() != ErrorKind::NotFound => {
            model(&format!("resctrl cannot be read: {error}"), "see the kernel's log")
        }
        // A resctrl that can only monitor has no schemata.
        Err(_) if top.join("info").exists() => model(lacks_allocation, boot_option),
        Err(_) if top.exists() => {
            model("resctrl is not mounted", "mount -t resctrl resctrl /sys/fs/resctrl")
        }
        Err(_) => model("the kernel found no cache allocation (there is no resctrl)", boot_option),
    }
}

pub(super) fn frequency(sysroot: &Path) -> Finding {
    let has_driver = || !named(sysroot.join("sys/devices/system/cpu/cpufreq"), "policy").is_empty();
    match Policy::read_all(sysroot).first() {
        Some(Policy { driver, .. }) => {
            let driver = if driver.is_empty() { "a driver" } else { driver };
            Finding::new(Tier::Hardware, format!("cpufreq runs {driver}"), "")
        }
        None if has_driver() => Finding::new(
            Tier::Model,
            "no cpufreq policy shows online cores and their limits",
            "see the kernel's log",
        ),
        None => Finding::new(
            Tier::Model,
            "there is no cpufreq driver",
            "on bare metal, let the operating system control P-states in the BIOS",
        ),
    }
}

pub fn energy(sysroot: &Path) -> Finding {
    let mut zones = Zone::find_all(sysroot);
    let mut sample = || zones.iter_mut().for_each(|zone| zone.sample(Instant::now()));
    sample();
    // A hypervisor may show counters that never move. Those in a copy of sysfs cannot.
    let is_live = statfs(&sysroot.join("sys")).is_ok_and(|it| it.filesystem_type() == SYSFS_MAGIC);
    if is_live {
        std::thread::sleep(COUNTING_TIME);
        sample();
    }
    let figure = |zone: &Zone| if is_live { zone.watts } else { zone.joules().ok() };
    if rapl::total(&zones, &Vec::from_iter(zones.iter().map(figure))).is_some() {
        let counting = zones.iter().filter(|zone| figure(zone).is_some());
        let names = Vec::from_iter(counting.map(|zone| zone.name.as_str()));
        let mut finding =
            Finding::new(Tier::Hardware, format!("RAPL counts {}", names.join(", ")), "");
        let problem = |zone: &Zone| Some(format!("{}: {}", zone.name, zone.joules().err()?));
        finding.warnings.extend(zones.iter().filter_map(problem));
        return finding;
    }
    let (reason, fix) = match zones.iter().find_map(|zone| zone.joules().err()) {
        Some(problem) => (
            format!("the RAPL counters cannot be read: {problem}"),
            if nix::unistd::geteuid().is_root() { "see the kernel's log" } else { "run as root" },
        ),
        None if zones.is_empty() => {
            ("there are no RAPL counters".into(), "on bare metal, run `modprobe intel_rapl_msr`")
        }
        None => ("RAPL counts no package's energy".into(), "run on bare metal"),
    };
    Finding::new(Tier::Model, reason, fix)
}

/// A device is `dsa0` or `iax1`, and its queues are `wq0.0` or `wq1.0`.
pub(super) fn accelerator(sysroot: &Path, prefix: &str, name: &str) -> Finding {
    let bus = sysroot.join("sys/bus/dsa/devices");
    let devices = named(bus.clone(), prefix);
    let has = |queue: &Path, file, value: &str| {
        read_value(queue.join(file)).is_some_and(|text| text == value)
    };
    let queues = devices
        .iter()
        .flat_map(|device| named(bus.clone(), &format!("wq{}.", &name_of(device)[prefix.len()..])));
    let is_anothers = |queue: &Path| {
        let is_own =
            read_value(queue.join("name")).is_some_and(|it| it.starts_with(OWN_QUEUE_PREFIX));
        prefix == "dsa" && has(queue, "mode", "dedicated") && !is_own
    };
    let enabled =
        queues.filter(|queue| has(queue, "state", "enabled") && has(queue, "type", "user"));
    match enabled.filter(|queue| !is_anothers(queue)).count() {
        0 if devices.is_empty() => Finding::new(
            Tier::Software,
            format!("there is no {name} device"),
            "use a 4th-generation Xeon or later, and boot with intel_iommu=on,sm_on",
        ),
        0 => Finding::new(
            Tier::Software,
            format!("no {name} user queue that Manx may use is enabled"),
            "run `manx flow setup -o FILE`, and `accel-config load-config --enable -c FILE`",
        ),
        count => Finding::new(Tier::Hardware, format!("{name} user queues enabled: {count}"), ""),
    }
}
