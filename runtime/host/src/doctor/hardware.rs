//! What sysfs shows of cache allocation, frequency control, energy counters and accelerators.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use manx_types::Tier;

use super::Finding;
use crate::sysfs::{folders_in, name_of, read_value};

fn named(parent: PathBuf, prefix: &str) -> Vec<PathBuf> {
    folders_in(&parent).into_iter().filter(|folder| name_of(folder).starts_with(prefix)).collect()
}

pub fn cache(sysroot: &Path) -> Finding {
    let resctrl = sysroot.join("sys/fs/resctrl");
    let mut resources = named(resctrl.join("info"), "L");
    resources.retain(|resource| resource.join("cbm_mask").exists());
    let names: Vec<_> = resources.iter().map(|resource| name_of(resource)).collect();
    let boot_option =
        "use a CPU with cache allocation; on Skylake and Cascade Lake, boot with rdt=l3cat";
    if !names.is_empty() {
        Finding::new(Tier::Hardware, format!("resctrl offers {}", names.join(", ")), "")
    } else if resctrl.join("info").exists() {
        Finding::new(Tier::Model, "resctrl is mounted, but offers no cache allocation", boot_option)
    } else if resctrl.exists() {
        Finding::new(
            Tier::Model,
            "resctrl is not mounted",
            "mount -t resctrl resctrl /sys/fs/resctrl",
        )
    } else {
        Finding::new(
            Tier::Model,
            "the kernel found no cache allocation (there is no resctrl)",
            boot_option,
        )
    }
}

pub(super) fn frequency(sysroot: &Path) -> Finding {
    let cpus = sysroot.join("sys/devices/system/cpu");
    let per_cpu = named(cpus.clone(), "cpu").into_iter().map(|cpu| cpu.join("cpufreq"));
    let mut policies = named(cpus.join("cpufreq"), "policy").into_iter().chain(per_cpu);
    match policies.find(|policy| policy.join("scaling_max_freq").exists()) {
        Some(policy) => {
            let driver = read_value(policy.join("scaling_driver")).unwrap_or("a driver".into());
            Finding::new(Tier::Hardware, format!("cpufreq runs {driver}"), "")
        }
        None => Finding::new(
            Tier::Model,
            "there is no cpufreq driver",
            "on bare metal, let the operating system control P-states in the BIOS",
        ),
    }
}

pub(super) fn energy(sysroot: &Path) -> Finding {
    let mut zones = named(sysroot.join("sys/class/powercap"), "intel-rapl:");
    zones.retain(|zone| zone.join("energy_uj").exists());
    let Some(first) = zones.first() else {
        return Finding::new(
            Tier::Model,
            "there are no RAPL counters",
            "on bare metal, run `modprobe intel_rapl_msr`",
        );
    };
    match std::fs::read(first.join("energy_uj")) {
        Ok(_) => {
            let names: Vec<_> =
                zones.iter().filter_map(|zone| read_value(zone.join("name"))).collect();
            Finding::new(Tier::Hardware, format!("RAPL counts {}", names.join(", ")), "")
        }
        Err(error) => {
            let fix = if error.kind() == ErrorKind::PermissionDenied {
                "run as root"
            } else {
                "see the kernel's log"
            };
            Finding::new(Tier::Model, format!("the RAPL counters cannot be read: {error}"), fix)
        }
    }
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
    match queues
        .filter(|queue| has(queue, "state", "enabled") && has(queue, "type", "user"))
        .count()
    {
        0 if devices.is_empty() => Finding::new(
            Tier::Software,
            format!("there is no {name} device"),
            "use a 4th-generation Xeon or later, and boot with intel_iommu=on,sm_on",
        ),
        0 => Finding::new(
            Tier::Software,
            format!("no {name} user queue is enabled"),
            "run `manx flow setup -o FILE`, and `accel-config load-config --enable -c FILE`",
        ),
        count => Finding::new(Tier::Hardware, format!("{name} user queues enabled: {count}"), ""),
    }
}
