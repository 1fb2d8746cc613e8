"""`manx agent` with real machines and real cgroups, with and without the module."""

import json
import signal
import sys

import pytest
from support import eventually
from support.guest_host import SPIN, TREE

from manx_tools.guest.rig import KEEP, LEND, OPEN
from manx_tools.node import ROOT

SCHED_OTHER, SCHED_IDLE = 0, 5


MACHINES = """
    agent.housekeeping_cpus = "0"
    primary = [{ domain = "web", cpus = "2" }]
    harvest = [{ domain = "batch*" }]
"""


def test_the_agent_follows_machines_as_they_come_and_go(host):
    host.start_agent(MACHINES.replace(', cpus = "2"', ""))
    assert (host.status()["tier"], host.status()["absent"]) == ("software", ["web", "batch*"])
    batch = host.rig.spinner(cgroup=host.domain(1, "batch1"))
    for number in (2, 3):
        group = host.domain(number, "web")
        web = host.rig.server(cgroup=group, rival=batch)
        eventually(lambda web=web: len(host.rig.thread(web.tid).cpus) == 1)
        assert host.workloads()["web"]["vcpus"] == 1
        assert host.placement(batch.tid) == ("1-3", SCHED_IDLE)
        host.rig.cycles(web, batch, 10)
        web.signal(signal.SIGKILL)
        eventually(web.has_ended)
        eventually(lambda group=group: host.rig.guest.attempt(f"rmdir '{group}'")[0] == 0)
        eventually(lambda: "web" not in host.workloads())
    host.stop_agent()
    assert host.placement(batch.tid) == ("0-3", SCHED_OTHER)
    # A machine has every spare core until its vCPU appears, and a slow guest shows that moment.
    warnings = [line for line in host.run("cat /tmp/agent.log").splitlines() if "WARN" in line]
    assert all("batch1 has no core of its own" in line for line in warnings), warnings


def test_the_agent_takes_up_the_module_and_its_death_releases_held_work(host):
    group = host.domain(1, "batch")
    batch = host.rig.spinner(2, cgroup=group)
    web = host.rig.server(cgroup=host.domain(2, "web"), rival=batch)
    host.start_agent(MACHINES)

    def reschedules():
        return "resched-2" in host.run(f"cat /proc/{host.agent}/task/*/comm || true")

    eventually(reschedules)
    host.rig.cycles(web, batch, 10)
    assert reschedules()
    assert not [note for note in host.status()["notes"] if "next tick" in note]
    host.run("insmod /manx_lend.ko")
    eventually(lambda: not reschedules())
    assert json.loads(host.run("manx doctor --json"))["lending"]["tier"] == "hardware"
    eventually(lambda: host.status()["tier"] == "hardware")
    assert [host.rig.stats(cpu).mode for cpu in range(4)] == [OPEN, OPEN, LEND, OPEN]

    host.rig.cycles(web, batch, 100)
    assert web.counters.overlaps == 0
    eventually(lambda: host.status()["cores"][2]["running"] == "batch")
    web.set_busy()
    eventually(lambda: host.status()["cores"][2]["running"] == "web")
    loans = host.status()["cores"][2]["module"]
    assert loans["reclaims"] >= 90
    assert loans["lent_seconds"] > 0
    assert loans["reclaim_p99_us"] >= loans["reclaim_p50_us"] > 0
    assert "RECLAIM P99" in host.run("manx top --count 1")

    web.set_busy(False)
    host.reload(MACHINES + "lending.buffer_cores = 1")
    assert host.rig.stats(2).mode == KEEP
    batch.wait_until_held()
    host.stop_agent("KILL")
    batch.wait_for_progress()
    assert (host.placement(batch.tid), host.is_idle(group)) == (("2", SCHED_IDLE), True)
    host.run("manx restore")
    assert (host.placement(batch.tid), host.is_idle(group)) == (("2", SCHED_OTHER), False)
    assert host.placement(web.tid) == ("0-3", SCHED_OTHER)


@pytest.mark.full
def test_the_configured_controls_reach_the_module_which_can_be_let_go(host):
    batch = host.rig.spinner(3, cgroup=host.domain(1, "batch"))
    web = host.rig.server(cgroup=host.domain(2, "web"), rival=batch)
    host.run("insmod /manx_lend.ko")
    controls = "exclusive_siblings = true, flush_l1d = true, branch_barrier = true"
    host.start_agent(MACHINES + f"lending = {{ {controls}, idle_threshold_us = 300000 }}")
    assert host.rig.cycles(web, batch, 3) >= 0.3
    host.reload(MACHINES + f"lending = {{ {controls} }}")
    host.run(f"taskset -pc 2 {batch.tid}")
    eventually(lambda: host.workloads()["batch"]["cores"] == "2")
    host.rig.cycles(web, batch, 5)
    assert min(host.rig.stats(2).flushes, host.rig.stats(2).barriers) >= 9

    host.reload(MACHINES + "lending.module = false")
    host.run("rmmod manx_lend")
    assert host.status()["tier"] == "software"
    host.rig.cycles(web, batch, 5)


@pytest.mark.full
def test_the_guard_climbs_from_threshold_to_pause_while_harvest_goes_on_at_home(host):
    batch = host.rig.spinner(cgroup=host.domain(1, "batch"))
    host.rig.server(cgroup=host.domain(2, "web"))
    host.run("insmod /manx_lend.ko")
    terms = 'cpus = "2-3", latency_target_us = 1000'
    host.start_agent("guard.relax_seconds = 1\n" + MACHINES.replace('cpus = "2"', terms))

    def after_reporting(latency_us):
        host.run(f"manx report web {latency_us}")
        return [host.rig.stats(cpu).mode for cpu in (2, 3)]

    eventually(lambda: after_reporting(1500) == [KEEP, KEEP], seconds=120)
    steps = host.run("grep -o 'lends.*' /tmp/agent.log | tr -dc '0-9 \n'").splitlines()
    assert [step.split()[::2] for step in steps[:4]] == [
        ["2", "200"],
        ["2", "2000"],
        ["1", "2000"],
        ["0", "2000"],
    ]
    batch.wait_for_progress()
    eventually(lambda: after_reporting(100) == [LEND, LEND], seconds=120)


def test_on_v2_cpusets_and_weights_are_set_and_put_back_around_pinned_threads(host):
    web, jobs = host.group("system.slice/web.service"), host.group("jobs.slice")
    host.run(f"echo 37 >{jobs}/cpu.weight; echo 1-3 >{jobs}/cpuset.cpus")
    host.run(f"echo 0-3 >{web}/cpuset.cpus")
    floating, pinned, job = host.spin_in(web), host.spin_in(web), host.spin_in(jobs)
    eventually(lambda: len(host.run(f"cat {web}/cgroup.procs {jobs}/cgroup.procs").split()) == 3)
    host.run(f"taskset -pc 3 {pinned}")

    def settings():
        return [*host.read(f"{web}/cpuset.cpus", f"{jobs}/cpuset.cpus"), host.is_idle(jobs)]

    host.start_agent(
        'primary = [{ unit = "web", cores = 2, buffer_cores = 1 }]\n'
        'harvest = [{ unit = "jobs.slice" }]'
    )
    assert settings() == ["2-3", "1,3", True]
    assert [host.rig.thread(tid).cpus for tid in (floating, pinned, job)] == ["2-3", "3", "1,3"]

    # systemd writes its own values again when it reloads.
    host.run(f"cd {jobs}; echo 0 >cpu.idle || echo 37 >cpu.weight; echo 1-3 >cpuset.cpus")
    eventually(lambda: settings() == ["2-3", "1,3", True])
    host.stop_agent()
    assert settings() + host.read(f"{jobs}/cpu.weight") == ["0-3", "1-3", False, "37"]
    assert [host.rig.thread(tid).cpus for tid in (floating, pinned, job)] == ["0-3", "3", "1-3"]


def test_a_group_that_fills_after_the_agent_starts_stays_in_its_cpuset_and_is_freed(host):
    web = host.group("web")
    host.run(f"echo 1-3 >{web}/cpuset.cpus")
    host.start_agent('primary = [{ cgroup = "web", cores = 2 }]')
    assert host.read(f"{web}/cpuset.cpus") == ["2-3"]
    service = host.spin_in(web)
    eventually(lambda: host.workloads()["web"]["threads"] == 1)
    host.stop_agent()
    assert (host.read(f"{web}/cpuset.cpus"), host.rig.thread(service).cpus) == (["1-3"], "1-3")


@pytest.mark.full
def test_a_primary_inside_a_harvest_group_is_not_made_idle_with_it(host):
    groups = [host.group(path) for path in ("jobs", "jobs/job")]
    host.run(f"echo 0-3 >{groups[0]}/cpuset.cpus")
    job = host.spin_in(groups[1])
    host.start_agent(
        'primary = [{ cgroup = "jobs/db", cpus = 2 }]\nharvest = [{ cgroup = "jobs" }]'
    )
    assert list(map(host.is_idle, groups)) == [True, False]
    groups.append(host.group("jobs/db"))
    database = host.spin_in(groups[2])
    eventually(lambda: list(map(host.is_idle, groups)) == [False, True, False])
    eventually(lambda: host.placement(database) == ("2", SCHED_OTHER))
    assert (host.placement(job), host.status()["notes"]) == (("0-3", SCHED_IDLE), [])


def test_a_process_keeps_its_pinning_in_a_shelter_and_its_child_in_a_named_group_is_not_taken(host):
    home, web = host.group("session"), host.group("web")
    parent = host.rig.background(
        f"echo $$ >{home}/cgroup.procs; taskset -pc 1,2 $$\n"
        f"sh -c 'echo $$ >{web}/cgroup.procs; exec sleep 600' & wait"
    )
    child = int(eventually(lambda: host.read(f"{web}/cgroup.procs")[0]))
    host.start_agent(
        f'primary = [{{ cgroup = "web", cpus = 2 }}]\nharvest = [{{ pid = {parent} }}]'
    )
    host.run("sleep 3")
    assert host.read(f"/proc/{parent}/cgroup")[0].endswith(f"0::/manx-harvest-{parent}")
    assert host.is_idle(f"{TREE}/manx-harvest-{parent}")
    assert [host.placement(parent), host.placement(child)] == [
        ("1-2", SCHED_IDLE),
        ("2", SCHED_OTHER),
    ]
    host.stop_agent()
    assert host.read(f"/proc/{parent}/cgroup")[0].endswith("0::/session")
    assert host.placement(parent) == ("1-2", SCHED_OTHER)


def test_work_that_would_not_yield_is_not_lent_a_primarys_cores_even_with_the_module(host):
    job = host.spin_in(host.group("system.slice/job.service"))
    host.rig.server(cgroup=host.domain(2, "web"))
    host.start_agent(MACHINES.replace('domain = "batch*"', 'unit = "job"'))
    eventually(lambda: host.placement(job) == ("1,3", SCHED_IDLE))
    # The kernel would refuse to make this empty again while it has members.
    assert host.read(f"{TREE}/system.slice/job.service/cpuset.cpus") == [""]
    assert "job.service is not lent web's cores" in host.status()["notes"][0]
    host.run("insmod /manx_lend.ko")
    eventually(lambda: host.status()["tier"] == "hardware")
    assert "job.service is not lent web's cores" in host.status()["notes"][0]
    assert host.placement(job) == ("1,3", SCHED_IDLE)
    host.run(f"cd {TREE}/system.slice; echo 1 >cpu.idle || echo 1 >cpu.weight")
    eventually(lambda: host.placement(job) == ("1-3", SCHED_IDLE) and not host.status()["notes"])


def test_on_hybrid_v1_a_unit_is_sheltered_and_a_container_is_set_in_place(host):
    host.mount("v1")
    has_cpusets = host.rig.guest.attempt(f"test -d {TREE}/cpuset")[0] == 0
    unit, container = f"{TREE}/systemd/system.slice/job.service", [f"{TREE}/cpu/docker/a"]
    host.run(f"mkdir -p {unit} {container[0]}; echo 300 >{container[0]}/cpu.shares")
    if has_cpusets:
        container.append(f"{TREE}/cpuset/docker/a")
        host.run(f"echo 1 >{TREE}/cpuset/cgroup.clone_children; mkdir -p {container[1]}")
    job, contained, web = host.spin_in(unit), host.spin_in(*container), host.spin_in()
    eventually(lambda: len(host.run(f"cat {unit}/tasks {container[-1]}/tasks").split()) == 2)
    before = host.read(f"/proc/{job}/cgroup")
    host.start_agent(
        f'primary = [{{ pid = {web}, cpus = "2" }}]\n'
        'harvest = [{ unit = "job" }, { cgroup = "docker/*" }]'
    )
    assert ":cpu:/manx-harvest-" in host.read(f"/proc/{job}/cgroup")[0]
    assert host.placement(job) == ("0-3", SCHED_IDLE)
    assert host.placement(contained) == ("0-1,3", SCHED_IDLE)
    assert not has_cpusets or host.read(f"{container[1]}/cpuset.cpus") == ["0-1,3"]
    assert host.is_idle(container[0])
    assert host.is_idle(host.run(f"dirname $(grep -lx {job} {TREE}/cpu/*/tasks)"))
    host.stop_agent()
    assert host.read(f"/proc/{job}/cgroup", f"{container[0]}/cpu.shares") == [*before, "300"]
    assert host.placement(job) == host.placement(contained) == ("0-3", SCHED_OTHER)


@pytest.mark.full
def test_a_batch_job_is_idle_on_v2_and_the_agent_adopts_it(host):
    host.rig.server(cgroup=host.domain(2, "web"))
    launcher = host.rig.background(f"exec manx batch -- sh -c '{SPIN}' 2>/tmp/batch.log")
    group = f"{TREE}/manx-batch-{launcher}"
    job = int(
        eventually(lambda: host.rig.guest.attempt(f"cat {group}/cgroup.procs 2>/dev/null")[1])
    )
    assert host.is_idle(group)
    [warning] = host.read("/tmp/batch.log")
    has_idle_setting = "cpu.idle" in host.run(f"ls {group}")
    assert warning == "" if has_idle_setting else "has the least weight instead" in warning
    host.start_agent(MACHINES + "lending.buffer_cores = 1")
    assert host.workloads()[f"batch-{launcher}"]["cores"] == host.rig.thread(job).cpus == "1,3"
    host.run(f"kill {launcher}")
    eventually(lambda: list(host.workloads()) == ["web"])
    assert host.rig.guest.attempt(f"test -e {group}")[0] == 1


def test_a_batch_job_keeps_its_units_limits_on_v2_and_is_killed_whole(host):
    unit = f"{TREE}/limited"
    host.run(f"echo +cpu +memory +pids >{TREE}/cgroup.subtree_control; mkdir {unit}")
    limits = {"cpu.max": "90000 100000", "memory.max": str(32 << 20), "pids.max": "50"}
    for file, value in limits.items():
        host.run(f"echo {value} >{unit}/{file}")
    script = "sleep 600 & until [ -e /tmp/grow ]; do sleep 0.1; done; tail /dev/zero; wait"
    launcher = host.rig.background(
        f"echo 0 >{unit}/cgroup.procs; exec manx batch --name hog -- sh -c '{script}' 2>/tmp/hog"
    )
    group = f"{TREE}/manx-batch-{launcher}"
    eventually(lambda: host.rig.guest.attempt(f"cat {group}/cgroup.procs 2>/dev/null")[1])
    for file, value in (limits | {"memory.oom.group": "1"}).items():
        assert host.read(f"{group}/{file}") == [value]
    host.run("manx job pause hog")
    eventually(lambda: "frozen 1" in host.run(f"cat {group}/cgroup.events"))
    host.run("manx job resume hog; touch /tmp/grow")
    eventually(lambda: "killed because the kernel found no memory" in host.run("cat /tmp/hog"))
    assert host.rig.guest.attempt(f"test -e {group}")[0] == 1
    eventually(lambda: host.rig.guest.attempt(f"rm -f /tmp/grow; rmdir {unit}")[0] == 0)
    host.run(f"echo -memory -pids >{TREE}/cgroup.subtree_control")
    assert "Memory cgroup out of memory" in host.run("dmesg -c")


def test_a_primary_is_given_another_core_when_its_own_goes_offline(host):
    web = host.rig.server(cgroup=host.domain(2, "web"))
    host.run("insmod /manx_lend.ko")
    host.start_agent(MACHINES.replace(', cpus = "2"', ""))
    first = host.workloads()["web"]["cores"]
    host.run(f"echo 0 >/sys/devices/system/cpu/cpu{first}/online")
    eventually(lambda: host.rig.thread(web.tid).cpus == host.workloads()["web"]["cores"] != first)
    web.set_busy()
    host.run(f"echo 1 >/sys/devices/system/cpu/cpu{first}/online")
    eventually(lambda: len(host.status()["cores"]) == 4)
    host.stop_agent()
    assert host.rig.thread(web.tid).cpus == "0-3"


def test_without_the_module_siblings_are_kept_apart_by_core_scheduling_or_not_lent(host):
    batch = host.rig.spinner(cgroup=host.domain(1, "batch"))
    host.rig.server(cgroup=host.domain(2, "web"))
    has_core_scheduling = host.rig.ask("cookie", batch.tid) == 0
    host.start_agent(MACHINES + "lending.exclusive_siblings = true")
    assert batch.thread.cpus == ("1-3" if has_core_scheduling else "1")
    if has_core_scheduling:
        assert host.rig.ask("cookie", batch.tid) == host.rig.ask("cookie", batch.pid) > 0
        host.stop_agent()
        assert host.rig.ask("cookie", batch.tid) == 0


@pytest.mark.full
def test_an_unmodified_qemu_is_found_by_its_full_name_held_and_paused(host, on_host_root):
    def monitor(command):
        host.run(f"echo '{command}' >/tmp/monitor")

    # Its firmware is one jump to itself, at the reset vector.
    host.run(
        "head -c 65536 /dev/zero >/tmp/firmware; rm -f /tmp/monitor; mkfifo /tmp/monitor\n"
        "printf '\\353\\376' | dd of=/tmp/firmware bs=1 seek=65520 conv=notrunc\n"
        # The grace is in real time, and an emulated QEMU takes thousands of times longer to pause.
        "insmod /manx_lend.ko; echo 1000000 >/sys/module/manx_lend/parameters/signal_grace_us"
    )
    qemu = host.rig.background(
        f"echo $$ >'{host.domain(1, 'batch1')}/cgroup.procs'\n"
        f"exec {on_host_root} qemu-system-x86_64 -accel kvm -nodefaults -display none -m 16 "
        "-name guest=batch_1,debug-threads=on -smp 2 -bios /tmp/firmware -monitor stdio "
        "<>/tmp/monitor >/tmp/qemu.log 2>&1"
    )
    web = host.rig.server(cgroup=host.domain(2, "web"))
    host.start_agent(MACHINES.replace("batch*", "batch_1"))
    eventually(lambda: host.workloads().get("batch_1", {}).get("vcpus") == 2, seconds=200)
    # Until the machine runs, its vCPUs take the lock that the monitor needs.
    monitor("info status")
    eventually(lambda: "VM status: running" in host.run("cat /tmp/qemu.log"), seconds=300)
    vcpu = int(host.run(f"grep -l 'CPU 0/KVM' /proc/{qemu}/task/*/comm").split("/")[4])
    host.run(f"taskset -pc 2 {vcpu}")
    eventually(lambda: host.rig.stats(2).tid == vcpu, seconds=60)
    web.set_busy()
    eventually(lambda: host.rig.thread(vcpu).state == "I", seconds=60)
    monitor("stop\ninfo status")
    eventually(lambda: "VM status: paused" in host.run("cat /tmp/qemu.log"), seconds=200)
    web.set_busy(False)
    monitor("cont")
    eventually(lambda: host.rig.stats(2).tid == vcpu, seconds=60)


@pytest.mark.full
def test_the_bare_metal_comparison_runs_and_unloads_the_module(host, on_host_root):
    module = host.rig.guest.kernel.build_modules() / "manx_lend.ko"
    # Linux 5.10 is too slow to page the program in from the host while its cores are busy.
    output = host.run(
        f"cp $(which manx) /tmp/manx; MANX_PROGRAM=/tmp/manx PYTHONPATH={ROOT}/tools "
        f"{on_host_root} {sys.executable} -B -m manx_tools.bench.lending "
        f"{module} --rounds 1 --seconds 0.2; rm /tmp/manx; test ! -e /dev/manx_lend"
    )
    assert output.count("Manx (hardware tier)") == 2
