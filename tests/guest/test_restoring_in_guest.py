"""Whatever the agent has confined follows its cpuset again afterwards.

Linux remembers a thread's own mask across changes of its cpuset only since 6.2.
"""

import pytest
from support import eventually
from support.guest_host import TREE

from manx_tools.node import MANX

SLEEP = "exec sleep 600"
# The cpuset is the slice's, so the agent has to confine the service by its affinity.
WEB = 'primary = [{ unit = "web", cores = 1 }]'


@pytest.fixture
def host(host):
    release = host.run("uname -r").split(".")
    if (int(release[0]), int(release[1])) < (6, 2):
        pytest.skip("a change of cpuset resets every mask")
    return host


def start_in(host, group, script=SLEEP):
    pid = host.rig.background(f"echo $$ >{group}/cgroup.procs\n{script}")
    eventually(lambda: str(pid) in host.run(f"cat {group}/cgroup.procs").split())
    return pid


def service(host, cores):
    group = host.group("system.slice/web.service")
    allow(host, cores)
    return group


def allow(host, cores):
    host.run(f"echo {cores} >{TREE}/system.slice/cpuset.cpus")


def cpus(host, *tids):
    return [host.rig.thread(tid).cpus for tid in tids]


def forker(host, group):
    """A shell, and a function that has it start a command and returns the child's id."""
    host.run("rm -f /tmp/orders; mkfifo /tmp/orders")
    script = 'while read -r line; do eval "exec $line" & echo $! >/tmp/child; done <>/tmp/orders'

    def fork(command="sleep 600"):
        host.run(f": >/tmp/child; echo '{command}' >/tmp/orders")
        return int(eventually(lambda: host.read("/tmp/child")[0]))

    return start_in(host, group, script), fork


@pytest.mark.parametrize(
    "ending", ["crash", *(pytest.param(it, marks=pytest.mark.full) for it in ("stop", "reload"))]
)
def test_a_wider_cpuset_reaches_every_thread_that_its_owner_had_not_pinned(host, ending):
    group = service(host, "1-3")
    (parent, fork), pinned, job = forker(host, group), start_in(host, group), start_in(host, group)
    host.run(f"taskset -pc 2-3 {pinned}")
    host.start_agent(WEB.replace("cores = 1", 'cpus = "2"') + f"\nharvest = [{{ pid = {job} }}]")
    children = [fork()]
    assert cpus(host, parent, *children, pinned, job) == ["2-3", "2-3", "2-3", "1-3"]
    if ending == "reload":
        host.reload("")
    else:
        host.stop_agent("KILL" if ending == "crash" else "TERM")
        children.append(fork())
        host.run("manx restore")
    free = (parent, job, *children)
    assert cpus(host, pinned, *free) == ["2-3"] + ["1-3"] * len(free)
    allow(host, "0-3")
    assert cpus(host, pinned, *free) == ["2-3"] + ["0-3"] * len(free)


def test_the_agent_follows_a_cpuset_that_changes_and_takes_it_for_no_pinning(host):
    web = start_in(host, service(host, "1-2"))
    host.start_agent(WEB.replace("1", "3"))
    for allowed, given in (("2", "2"), ("1-3", "1-3"), ("0", "0")):
        allow(host, allowed)
        eventually(lambda it=given: [host.workloads()["web.service"]["cores"]] == [it])
        eventually(lambda it=given: cpus(host, web) == [it])
    allow(host, "0-3")
    eventually(lambda: cpus(host, web) not in (["0"], ["0-3"]))
    host.reload(WEB)
    host.stop_agent("KILL")
    # This cpuset has none of the agent's cores, and so hides its mask.
    allow(host, min({"1", "2"} - set(cpus(host, web))))
    host.run("manx restore")
    allow(host, "0-3")
    assert cpus(host, web) == ["0-3"]


@pytest.mark.full
def test_a_thread_that_the_agent_never_moved_stays_pinned_to_its_whole_cpuset(host):
    web = start_in(host, service(host, "2"))
    host.run(f"taskset -pc 2 {web}")
    host.start_agent(WEB)
    host.stop_agent()
    allow(host, "0-3")
    assert cpus(host, web) == ["2"]


@pytest.mark.full
def test_a_core_that_was_offline_at_the_start_is_given_back_too(host):
    host.run(f"echo -cpuset >{TREE}/cgroup.subtree_control")
    web, job = host.rig.background(SLEEP), host.rig.background(SLEEP)
    host.run(f"taskset -pc 1-3 {job}; echo 0 >/sys/devices/system/cpu/cpu3/online")
    host.start_agent(f"primary = [{{ pid = {web}, cpus = 0 }}, {{ pid = {job}, cores = 1 }}]")
    assert [len(each) for each in cpus(host, web, job)] == [1, 1]
    host.run("echo 1 >/sys/devices/system/cpu/cpu3/online")
    eventually(lambda: len(host.status()["cores"]) == 4)
    host.stop_agent()
    assert cpus(host, web, job) == ["0-3", "1-3"]


@pytest.mark.full
def test_a_job_that_a_primary_starts_is_not_pinned_to_that_primarys_cores(host):
    _, fork = forker(host, host.group("system.slice/web.service"))
    host.start_agent(WEB.replace("cores = 1", 'cpus = "2"'))
    group = f"{TREE}/manx-batch-{fork('manx batch -- sleep 600')}"
    members = f"cat {group}/cgroup.procs 2>/dev/null"
    job = int(eventually(lambda: host.rig.guest.attempt(members)[1]))
    eventually(lambda: cpus(host, job) == ["0-3"])
    host.stop_agent()
    assert cpus(host, job) == ["0-3"]


@pytest.mark.full
def test_unlisted_work_that_has_moved_into_a_cpuset_is_released(host):
    overlapping, apart = host.group("overlapping"), host.group("apart")
    host.run(f"echo 1-2 >{overlapping}/cpuset.cpus; echo 3 >{apart}/cpuset.cpus")
    host.start_agent('agent = { housekeeping_cpus = "0-1", confine_unlisted = true }')
    containers = [start_in(host, overlapping), start_in(host, apart)]
    assert cpus(host, *containers) == ["1", "3"]
    host.stop_agent()
    host.run(f"echo 0-3 >{overlapping}/cpuset.cpus; echo 0-3 >{apart}/cpuset.cpus")
    assert cpus(host, *containers) == ["0-3", "0-3"]


@pytest.mark.full
def test_a_function_server_follows_its_cpuset_again_once_its_agent_has_gone(host, on_host_root):
    group = service(host, "1-3")
    host.group("db")
    host.start_agent('primary = [{ cgroup = "db", cpus = 3 }]')
    host.run("mount --bind /run /host/run")
    serve = f"{MANX} serve --listen 127.0.0.1:0 --data-dir /tmp/data"
    # Its child has inherited its mask, as the private Redis does.
    server = start_in(host, group, f"sleep 600 & exec {on_host_root} {serve} 2>/tmp/server.log")
    child = int(
        eventually(lambda: host.read(f"/proc/{server}/task/{server}/children")[0]).split()[0]
    )
    eventually(lambda: cpus(host, server, child) == ["1-2", "1-2"], seconds=120)
    host.stop_agent()
    eventually(lambda: cpus(host, server, child) == ["1-3", "1-3"])
    allow(host, "0-3")
    assert cpus(host, server, child) == ["0-3", "0-3"]
    host.run(f"kill -9 -{server}; rm -r /tmp/data")
