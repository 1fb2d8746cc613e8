"""The guard on cgroup v2, with a small memory and a slow disk."""

import json

import pytest
from support import eventually
from support.guest_host import TREE

RULES = """
    guard.enabled = true
    primary = [{ cgroup = "shared/web", name = "web", max_delay_us = 1000000 }]
"""
JOB = 'harvest = [{ cgroup = "shared/job", name = "job" }]'
WEB, JOBS = f"{TREE}/shared/web", f"{TREE}/shared/job"
DISK = "/sys/kernel/config/nullb/slow"


@pytest.fixture
def shared(host):
    for name in ("web", "job"):
        host.group(f"shared/{name}")
    yield host
    host.rig.clean_up()
    eventually(lambda: host.rig.guest.attempt("pidof manx")[0] != 0, seconds=60)
    host.run("manx restore; rm -f /var/lib/manx/episodes.json")
    for group in (f"{TREE}/shared", TREE):
        host.run(f"echo -memory -io >{group}/cgroup.subtree_control")


@pytest.fixture
def disk(shared):
    """It takes 20 ms over each request, and serves two at a time."""
    shared.run(f"""
        mount -t configfs none /sys/kernel/config; mkdir {DISK}; cd {DISK}
        echo 2 >irqmode; echo 20000000 >completion_nsec; echo 2 >hw_queue_depth; echo 1 >power""")
    device = shared.run(f"ls /dev/slow 2>/dev/null || echo /dev/nullb$(cat {DISK}/index)")
    # The kernel's writeback throttle can hold a flood to one request, which delays no reader.
    shared.rig.guest.attempt(f"echo 0 >/sys/block/$(basename {device})/queue/wbt_lat_usec")
    yield device
    shared.kill_all(f"{TREE}/shared")
    shared.rig.clean_up()
    shared.run(f"rmdir {DISK}; umount /sys/kernel/config")


def inside(host, group, script):
    return host.rig.background(f"echo 0 >{group}/cgroup.procs\n{script}")


def hold(mib):
    """dd fills its buffer, and then waits for a reader that never reads."""
    return f"dd if=/dev/zero bs={mib}M count=1 | sleep 600"


def used_mib(host, group):
    return int(host.run(f"cat {group}/memory.current")) >> 20


def why(host, resource):
    episodes = json.loads(host.run("manx why --json"))
    return [(it["culprit"], it["action"]) for it in episodes if it["resource"] == resource]


def test_on_v2_a_growing_primary_takes_memory_from_a_job_which_dies_whole(shared):
    host = shared
    if host.rig.guest.kernel.name == "debug":
        pytest.skip("KASAN frees a killed job's memory no faster than the Primary takes it")
    host.run(f"echo +memory >{TREE}/cgroup.subtree_control; echo 200M >{TREE}/shared/memory.max")
    inside(host, WEB, hold(60))
    job = inside(host, JOBS, hold(80))
    eventually(lambda: used_mib(host, f"{TREE}/shared") >= 140, seconds=60)
    # The agent must enable the controller, so what was there before it is charged to the parent.
    host.start_agent(RULES + JOB)
    limit = eventually(lambda: host.workloads()["job"]["restraint"]["memory_limit"])
    assert limit < 120 << 20
    assert host.read(f"{JOBS}/memory.oom.group", f"/proc/{job}/oom_score_adj") == ["1", "1000"]
    host.stop_agent("KILL")
    host.run("manx restore")
    assert host.read(f"{TREE}/shared/cgroup.subtree_control") == ["cpuset cpu"]
    assert host.read(f"/proc/{job}/oom_score_adj") == ["0"]

    host.kill_all(JOBS)
    host.start_agent(RULES + JOB)
    inside(host, JOBS, f"until [ -e {JOBS}/memory.max ]; do sleep 0.1; done; sleep 2; {hold(80)}")
    eventually(lambda: host.rig.guest.attempt(f"cat {JOBS}/memory.current")[0] == 0)
    eventually(lambda: used_mib(host, JOBS) >= 80, seconds=60)
    inside(host, WEB, hold(90))
    eventually(lambda: host.read(f"{JOBS}/cgroup.procs") == [""], seconds=60)
    eventually(lambda: used_mib(host, WEB) >= 90, seconds=60)
    assert "oom_kill 0" in host.read(f"{WEB}/memory.events")[0]
    eventually(lambda: why(host, "memory")[-1:] == [("job", "killed it")])
    # The kernel says so if it was the first to act.
    host.run("dmesg -c")


@pytest.mark.parametrize(
    "flood",
    [
        "of={} if=/dev/zero oflag=direct",
        "if={} of=/dev/null iflag=direct",
        pytest.param("of={} if=/dev/zero", marks=pytest.mark.full),
    ],
)
def test_on_v2_a_flood_gets_io_max_until_the_primary_leaves_the_disk(shared, disk, flood):
    host = shared
    host.run(f"echo 1 >{WEB}/cgroup.freeze")
    inside(host, WEB, f"exec dd if={disk} of=/dev/null bs=4k skip=9999999 iflag=direct")
    host.run(f"echo 0 >{WEB}/cgroup.freeze")
    host.run(f"echo +memory >{TREE}/cgroup.subtree_control; echo 200M >{TREE}/shared/memory.max")
    host.start_agent("guard.min_disk_mib = 1\n" + RULES + JOB)
    copy = f"dd {flood.format(disk)} bs=64k seek=${{n}}0000 skip=0"
    inside(host, JOBS, f"sleep 3; for n in 1 2 3 4 5 6 7 8; do {copy} & done; wait")
    eventually(lambda: "wbps=" in host.rig.guest.attempt(f"cat {JOBS}/io.max")[1], seconds=60)
    assert why(host, "disk")[0][0] == "job"
    host.run(f"echo 1 >{WEB}/cgroup.freeze")
    eventually(lambda: host.read(f"{JOBS}/io.max") == [""], seconds=60)
    host.run(f"echo 0 >{WEB}/cgroup.freeze")
    host.stop_agent()
    assert "io" not in host.read(f"{TREE}/cgroup.subtree_control")[0].split()
