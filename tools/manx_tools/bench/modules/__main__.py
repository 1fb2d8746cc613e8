"""Times the modules by instruction count. A missed target is reported, and is not a failure."""

import argparse
import tempfile
from pathlib import Path

from ...guest import kernels
from ...guest.machine import Guest
from ...guest.rig import RigClient
from . import costs, vcpus, waits
from .counted import CountedGuest, boot

KERNELS = ("6.1", "6.12", "newest")
PARTS = ("switches", "waits", "rescue", "vcpus")
# Linux 6.1 can hang in a guest that counts the instructions of several CPUs.
RESCUE_KERNEL = "6.12"
RESCUE_CPUS, RESCUE_HELD = (2, 8, 32), (10, 100, 1000)


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def show_switches(guest: CountedGuest) -> None:
    print("\nInstructions for a wake and a switch")
    for name, cost in costs.switches(guest).items():
        target = verdict(cost <= costs.MAX_ADDED_TO_SWITCH) if "manx_lend" in name else ""
        print(f"  {name:<28}{cost:>7,.0f}  {target}")


def show_waits(guest: CountedGuest, layouts: list[str], kinds: list[str]) -> None:
    def row(layout: str, kind: str, sharing: str, found: waits.Waits, remark: str = "") -> None:
        print(
            f"  {layout:<11}{kind:<15}{sharing:<10}{found.share_percent:>7.2f}%"
            f"{found.reclaim_median_us:>13.2f}{found.reclaim_p99_us:>13.1f}"
            f"{found.worker_us:>11.1f}  {remark}"
        )

    title = "Waits, in thousands of instructions"
    print(f"\n{title:<38} waiting  reclaim p50  reclaim p99     worker")
    alone = waits.LAYOUTS["top-level"]
    row("", "none", "alone", waits.measure(guest, alone))
    with guest.lending([]):
        row("", "none", "module", waits.measure(guest, alone))
    for name in layouts:
        layout = waits.LAYOUTS[name]
        for kind in kinds:
            with waits.harvesting(guest, layout, kind) as threads:
                row(name, kind, "cpu.idle", waits.measure(guest, layout))
                with guest.lending(threads):
                    found = waits.measure(guest, layout)
            remark = verdict(found.meets_targets(kind)) if layout.is_lent else "never lent"
            row(name, kind, "module", found, remark)


def show_rescue(kernel: kernels.Kernel) -> None:
    print("\nInstructions for a pass of the rescue, by held threads")
    print(" " * 10 + "".join(f"{held:>10,}" for held in RESCUE_HELD))
    for cpus in RESCUE_CPUS:
        with boot(kernel, cpus) as guest:
            passes = (costs.rescue(guest, cpus, held) for held in RESCUE_HELD)
            print(f"{cpus:>5} CPUs" + "".join(f"{cost:>10,.0f}" for cost in passes))


def show_vcpus(kernel: kernels.Kernel) -> None:
    print("\nA Harvest vCPU, by the emulator's own clock")
    with tempfile.TemporaryDirectory() as folder, Guest(kernel, Path(folder)) as guest:
        guest.run("insmod /manx_lend.ko")
        rig = RigClient(guest)
        for name, has_module in (("idle class", False), ("module", True)):
            shares = vcpus.harvested_beside_polling(rig, has_module)
            print(
                f"  {name:<12}gets {min(shares):.0f} to {max(shares):.0f}% beside halt polling;"
                f" {vcpus.stops_unmarked(rig, has_module):.0f}% of its stopped time is unmarked"
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="make bench-guest", usage="%(prog)s BENCH_FLAGS='[options]'", description=__doc__
    )
    parser.add_argument("--kernel", action="append", choices=KERNELS)
    parser.add_argument("--only", action="append", choices=PARTS, help="run just this part")
    parser.add_argument("--layout", action="append", choices=waits.LAYOUTS)
    parser.add_argument("--kind", action="append", choices=waits.KINDS, help="of Harvest work")
    options = parser.parse_args()
    parts = options.only or PARTS
    for name in options.kernel or KERNELS:
        kernel = kernels.obtain(name)
        print(f"\nLinux {name}, emulated. These are instruction counts, and not times on hardware.")
        if "switches" in parts or "waits" in parts:
            with boot(kernel) as guest:
                if "switches" in parts:
                    show_switches(guest)
                if "waits" in parts:
                    layouts = options.layout or list(waits.LAYOUTS)
                    show_waits(guest, layouts, options.kind or list(waits.KINDS))
        if "vcpus" in parts:
            show_vcpus(kernel)
        if "rescue" in parts and name == RESCUE_KERNEL:
            show_rescue(kernel)


if __name__ == "__main__":
    main()
