//! The kubelet's pods, as its cgroups show them.
//!
//! | QoS class | cgroupfs driver | systemd driver |
//! |---|---|---|
//! | Guaranteed | `kubepods/podUID` | `kubepods.slice/kubepods-podUID.slice` |
//! | Burstable | `kubepods/burstable/podUID` | `…/kubepods-burstable.slice/kubepods-burstable-podUID.slice` |
//! | BestEffort | `kubepods/besteffort/podUID` | The same, with `besteffort` |
//!
//! A slice's name repeats its parents' names, and has underscores for the dashes of the UID.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use crate::sysfs::{folders_in, name_of, read_value};

const SHARES_PER_CPU: u64 = 1024;

/// The name that the kubelet gave a group, under either driver.
fn kubelets_name(group: &Path) -> &str {
    let name = name_of(group);
    name.strip_suffix(".slice").and_then(|slice| slice.rsplit('-').next()).unwrap_or(name)
}

pub fn is_top(group: &Path) -> bool {
    kubelets_name(group) == "kubepods"
}

/// Whether this is the group of all BestEffort pods, to which the kubelet gives the least weight.
pub fn is_best_effort_class(group: &Path) -> bool {
    kubelets_name(group) == "besteffort" && group.parent().is_some_and(is_top)
}

/// Each pod's UID and group. `class` is the group of a QoS class; Guaranteed pods have none.
pub fn pods(top: &Path, class: Option<&str>) -> Vec<(String, PathBuf)> {
    let mut groups = folders_in(top);
    if class.is_some() {
        let parent = groups.iter().find(|group| Some(kubelets_name(group)) == class);
        groups = parent.map(|parent| folders_in(parent)).unwrap_or_default();
    }
    let pod = |group: PathBuf| {
        Some((kubelets_name(&group).strip_prefix("pod")?.replace('_', "-"), group))
    };
    groups.into_iter().filter_map(pod).collect()
}

/// Each pod's `NAMESPACE/NAME` by its UID, from the folders `/var/log/pods/NAMESPACE_NAME_UID`.
pub fn names(sysroot: &Path) -> BTreeMap<String, String> {
    let named = |folder: &PathBuf| {
        let (name, uid) = name_of(folder).rsplit_once('_')?;
        Some((uid.to_owned(), name.replace('_', "/")))
    };
    folders_in(&sysroot.join("var/log/pods")).iter().filter_map(named).collect()
}

/// The CPUs that a pod requests, rounded up, or `None` if that is under one. `group` is in the CPU
/// controller's tree.
pub fn requested_cores(group: &Path) -> Option<NonZeroUsize> {
    let number = |file| read_value(group.join(file))?.parse::<u64>().ok();
    // On cgroup v2 the kubelet writes 1 + (shares - 2) * 9999 / 262142, so a weight stands for a
    // range of about 26 shares. A whole number of CPUs is somewhere in that range.
    let least_shares = |weight: u64| (weight.saturating_sub(1) * 262_142).div_ceil(9999) + 2;
    let of_weight = || {
        let weight = number("cpu.weight")?.min(10_000);
        Some((least_shares(weight), least_shares(weight + 1) - 1))
    };
    let (least, most) = number("cpu.shares").map(|shares| (shares, shares)).or_else(of_weight)?;
    let cores = usize::try_from(least.div_ceil(SHARES_PER_CPU)).ok()?;
    NonZeroUsize::new(cores).filter(|_| most >= SHARES_PER_CPU)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_request_is_read_back_from_the_weight_that_the_kubelet_writes() {
        let group = tempfile::tempdir().unwrap();
        for millicores in (100..=224_000_usize).step_by(100) {
            let weight = 1 + (millicores * 1024 / 1000 - 2) * 9999 / 262_142;
            std::fs::write(group.path().join("cpu.weight"), weight.to_string()).unwrap();
            let expected = (millicores >= 1000).then_some(millicores.div_ceil(1000));
            assert_eq!(requested_cores(group.path()).map(usize::from), expected, "{millicores}m");
        }
    }
}
