"""Plain files in the shape of cpufreq's, for a machine that has none."""

import os
from collections.abc import Mapping
from pathlib import Path

CPUS = "sys/devices/system/cpu"
LOWEST_KHZ, HIGHEST_KHZ = 1_000_000, 3_000_000


def write_tree(root: Path, files: Mapping[str, object]) -> Path:
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def with_clocks(root: Path, **changes: object) -> Path:
    """A sysroot with this process's cores, each under intel_pstate in its active mode."""
    cpus = sorted(os.sched_getaffinity(0))
    files: dict[str, object] = {f"{CPUS}/online": ",".join(map(str, cpus))}
    for cpu in cpus:
        policy = {
            "affected_cpus": cpu,
            "cpuinfo_min_freq": LOWEST_KHZ,
            "cpuinfo_max_freq": HIGHEST_KHZ,
            "scaling_driver": "intel_pstate",
            "scaling_governor": "powersave",
            "scaling_min_freq": LOWEST_KHZ,
            "scaling_max_freq": HIGHEST_KHZ,
            "scaling_setspeed": "<unsupported>",
        } | changes
        files |= {f"{CPUS}/cpufreq/policy{cpu}/{name}": policy[name] for name in policy}
    return write_tree(root, files)
