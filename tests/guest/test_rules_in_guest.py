"""Unlisted work, interrupts, SMT siblings, and pods in real cgroups."""

import re

from support import eventually
from support.guest_host import SPIN, TREE

SCHED_OTHER, SCHED_IDLE = 0, 5
RULES = """
    agent.housekeeping_cpus = "0"
    primary = [{ domain = "web", cpus = "2" }]
    harvest = [{ domain = "batch" }]
"""
CONFINED = """
    agent = { housekeeping_cpus = "0", confine_unlisted = true }
    primary = [{ cgroup = "web", cores = 2 }]
"""
SLEEP = "exec sleep 600"


def test_unlisted_work_is_confined_and_a_primary_that_it_starts_is_not(host):
    def cpus(*tids):
        return [host.rig.thread(tid).cpus for tid in tids]

    free = host.rig.background(SLEEP)
    pinned = [host.rig.background(f"exec taskset -c {cores} sleep 600") for cores in ("0", "2-3")]
    eventually(lambda: cpus(*pinned) == ["0", "2-3"])
    kernel_thread = 2
    host.configure(CONFINED)
    planned = host.run("manx agent --config /tmp/manx.toml --dry-run")
    assert f"unlisted work: confine thread {free} to cores 0" in planned
    assert cpus(free) == ["0-3"]

    host.start_agent(CONFINED)
    assert cpus(free, *pinned, 1, kernel_thread) == ["0", "0", "2-3", "0-3", "0-3"]
    assert host.rig.thread(free).policy == SCHED_OTHER
    group = host.group("web")
    web = host.rig.background(f"echo $$ >{group}/cgroup.procs; taskset -pc 0 $$; {SLEEP}")
    eventually(lambda: cpus(web) == [host.workloads().get("web", {}).get("cores")] == ["2-3"])
    late = host.rig.background(f"taskset -pc 0-3 $$; touch /tmp/widened; {SLEEP}")
    eventually(lambda: host.rig.guest.attempt("rm /tmp/widened")[0] == 0)
    eventually(lambda: cpus(late) == ["0"])

    host.reload(CONFINED.replace('"0"', '"1"'))
    assert cpus(free, late, web, *pinned) == ["1", "1", "2-3", "0", "2-3"]
    host.reload(CONFINED.replace("true", "false"))
    assert cpus(free, late, web, *pinned) == ["0-3", "0-3", "2-3", "0", "2-3"]
    host.reload(CONFINED)
    host.stop_agent("KILL")
    orphan = host.rig.background(SLEEP)
    assert cpus(free, orphan) == ["0", "0"]
    host.run("manx restore")
    assert cpus(free, orphan, web, *pinned) == ["0-3", "0-3", "0-3", "0", "2-3"]

    host.start_agent(CONFINED)
    host.stop_agent()
    assert cpus(free, web, *pinned) == ["0-3", "0-3", "0", "2-3"]
    assert "journal" not in host.run("ls /var/lib/manx")


def test_a_busy_primarys_sibling_runs_no_harvest_work_by_default(host):
    batch = host.rig.spinner(3, cgroup=host.domain(1, "batch"))
    web = host.rig.server(cgroup=host.domain(2, "web"), rival=batch)
    has_core_scheduling = host.rig.ask("cookie", batch.tid) == 0
    host.start_agent(RULES)
    assert (host.rig.ask("cookie", batch.tid) > 0) == has_core_scheduling
    web.set_busy()
    batch.wait_for_progress()

    host.run("insmod /manx_lend.ko")
    batch.wait_until_held()
    assert batch.progress_in(0.5) == 0
    assert "batch has no core of its own" in host.status()["notes"][0]
    web.set_busy(False)
    batch.wait_for_progress()

    web.set_busy()
    batch.wait_until_held()
    host.reload(RULES + "lending.exclusive_siblings = false")
    batch.wait_for_progress()
    assert host.status()["notes"] == []


def test_a_best_effort_pod_is_lent_a_guaranteed_pods_cores_and_the_kubelet_can_still_write(host):
    groups = [host.group(f"kubepods/{pod}/app") for pod in ("pod1-a", "besteffort/pod2-b")]
    weigh = f"cd {TREE}/kubepods; echo 79 >pod1-a/cpu.weight; echo 1 >besteffort/cpu.weight"
    host.run(weigh)
    web, job = (host.rig.background(f"echo $$ >{it}/cgroup.procs; {SPIN}") for it in groups)
    host.start_agent(
        'agent.housekeeping_cpus = "0"\n'
        'primary = [{ qos = "Guaranteed" }]\nharvest = [{ qos = "BestEffort" }]'
    )
    expected = [("2-3", SCHED_OTHER), ("1-3", SCHED_IDLE)]
    eventually(lambda: [host.placement(web), host.placement(job)] == expected)
    assert host.status()["notes"] == []
    host.run(weigh)


def test_interrupts_and_unbound_kernel_work_leave_a_primarys_cores_and_come_back(host):
    def masks():
        files = "/proc/irq/*/smp_affinity_list /proc/irq/default_smp_affinity"
        lines = host.run(f"grep . {files} /sys/devices/virtual/workqueue/cpumask").splitlines()
        return dict(line.split(":") for line in lines)

    def interrupt(pattern):
        return "/proc/irq/" + host.run(f"grep -m1 '{pattern}' /proc/interrupts").split(":")[0]

    serial, shell = interrupt("ttyS0"), interrupt("virtio.*virtqueues")
    host.run(f"echo 3 >{serial}/smp_affinity_list; echo 2 >{shell}/smp_affinity_list")
    # This widens the mask, and leaves the interrupt where it is.
    host.run(f"echo 0-3 >{shell}/smp_affinity_list")
    found = masks()
    assert host.read(f"{shell}/effective_affinity_list") == ["2"]
    host.rig.server(cgroup=host.domain(2, "web"))
    host.start_agent('primary = [{ domain = "web", cpus = "2-3" }]')
    # The timer's and the cascade's are fixed, and refuse a mask as a managed interrupt does.
    kept = {f"{it}/smp_affinity_list" for it in ("/proc/irq/0", "/proc/irq/2", serial)}
    moved = {file: "0-1" if file.endswith("list") else "3" for file in found.keys() - kept}
    assert masks() == found | moved
    assert host.read(f"{shell}/effective_affinity_list")[0] in ("0", "1")
    assert host.status()["notes"] == []

    stop_tracing = host.rig.trace("workqueue:workqueue_execute_start")
    # The kernel looks for the missing driver from an unbound workqueue.
    host.run("for _ in $(seq 10); do taskset 4 mount -t absent none /tmp || true; done")
    workers = re.findall(r"\[(\d+)\].*call_usermodehelper_exec_work", stop_tracing())
    assert workers
    assert set(map(int, workers)) <= {0, 1}

    host.stop_agent("KILL")
    host.run("manx restore")
    assert masks() == found
    host.run(f"echo 0-3 >{serial}/smp_affinity_list")
