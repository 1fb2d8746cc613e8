//! Examines the manx_lend module, and the cgroup features that lending uses without it.

use std::io::ErrorKind;
use std::path::Path;

use manx_types::{Tier, Topology};

use super::Finding;
use crate::cgroup::Trees;
use crate::lend_device::LendDevice;
use crate::sysfs::{folders_in, read_value};
use crate::topology;

fn tier(sysroot: &Path, trees: &Trees) -> Finding {
    let loaded = Finding::new(Tier::Hardware, "the manx_lend module is loaded", "");
    let (problem, fix) = match LendDevice::find(sysroot, false) {
        Ok(Some(_)) => return loaded,
        Ok(None) => ("is not loaded".to_owned(), module_fix(sysroot)),
        // A copy of a machine's sysfs is judged by that alone.
        Err(_) if !sysroot.join("dev").exists() => {
            let warning = "this sysroot has no dev folder, so an agent cannot use the module in it";
            return Finding { warnings: vec![warning.into()], ..loaded };
        }
        Err(error) => {
            let fix = match error.kind() {
                ErrorKind::PermissionDenied => "run as root",
                ErrorKind::NotFound => "run on the host, or give this container the device",
                _ => "unload it, and load the one that was built with this program",
            };
            (format!("is loaded but cannot be used ({error})"), fix)
        }
    };
    let version = if trees.is_unified { "v2" } else { "v1" };
    let capabilities = match trees.cpu {
        Some(_) => format!("SCHED_IDLE and cpu.idle on cgroup {version}"),
        None => "SCHED_IDLE alone".to_owned(),
    };
    let reason = format!("the manx_lend module {problem}, so lending uses {capabilities}");
    Finding::new(Tier::Software, reason, fix)
}

pub(super) fn examine(sysroot: &Path) -> Finding {
    let trees = Trees::find(sysroot);
    let mut finding = tier(sysroot, &trees);
    let mut warn = |warning: &str| finding.warnings.push(warning.to_owned());
    match &trees.cpu {
        None => warn(
            "no cgroup tree has the cpu controller, so SCHED_IDLE may yield only within a session; \
             on v2, write +cpu to /sys/fs/cgroup/cgroup.subtree_control",
        ),
        Some(top) if !top.is_top_of_machine() => {
            warn(
                "only a container's part of the cgroup tree is visible; run the agent on the host",
            );
        }
        Some(top) => {
            let groups = folders_in(top.path());
            if !groups.is_empty() && !groups.iter().any(|group| group.join("cpu.idle").exists()) {
                warn(
                    "this kernel has no cpu.idle, which came in Linux 5.15, so Harvest's groups \
                     get the least weight instead",
                );
            }
        }
    }
    match topology::read(sysroot) {
        Ok(Topology { isolated, gaps, .. }) => {
            gaps.iter().for_each(|gap| warn(gap));
            if !isolated.is_empty() {
                warn(&format!(
                    "cores {isolated} are isolated, so only work that is pinned or listed there \
                     gets them"
                ));
            }
        }
        Err(error) => warn(&format!("`manx agent` would not start: {error}")),
    }
    finding
}

fn module_fix(sysroot: &Path) -> &'static str {
    let is_on = |path: &str, value: &str| {
        read_value(sysroot.join(path)).is_some_and(|text| text.contains(value))
    };
    let is_locked_down = read_value(sysroot.join("sys/kernel/security/lockdown"))
        .is_some_and(|modes| !modes.contains("[none]"));
    if is_on("proc/sys/kernel/modules_disabled", "1") || is_on("proc/cmdline", "nomodule") {
        "this kernel refuses all modules; boot one that allows them"
    } else if is_locked_down || is_on("sys/module/module/parameters/sig_enforce", "Y") {
        "run `make kmod`, sign manx_lend.ko with a key that this kernel trusts, and insmod it"
    } else {
        "run `make kmod`, then `sudo insmod build/kmod/host/manx_lend.ko`"
    }
}
