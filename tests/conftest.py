import contextlib
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import SUPPORT, TestNode, manx
from support.boost import IDLE, ON, Booster, primary, with_meter
from support.machines import NO_DATA, with_caches
from support.resctrl_mount import own_mounts, serving

from manx_tools.agent import Agent


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the long forms")
    parser.addoption(
        "--kernel",
        action="append",
        default=[],
        help="run tests/guest on a series such as 5.10 or 6.12, or on newest or debug",
    )
    parser.addoption("--shards", type=int, help="give every node this many shards")


def pytest_configure(config):
    TestNode.shards = config.getoption("--shards")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def pytest_terminal_summary(terminalreporter):
    skipped = [it for it in terminalreporter.stats.get("skipped", ()) if NO_DATA in it.longrepr[2]]
    if skipped:
        terminalreporter.section(f"{len(skipped)} tests on real data did not run", yellow=True)
        terminalreporter.line(NO_DATA)


@pytest.fixture(scope="session")
def sharing(tmp_path_factory):
    """The setting that lets functions see the tests' temporary folders."""
    tmp_path_factory.getbasetemp().chmod(0o755)
    return f"sandbox.writable = [{json.dumps(str(tmp_path_factory.getbasetemp()))}]\n"


@pytest.fixture
def tmp_path(tmp_path):
    """Functions, which are other users, can write here."""
    tmp_path.chmod(0o777)
    return tmp_path


@pytest.fixture(scope="module")
def node(tmp_path_factory, sharing):
    """A node with default settings, shared by a module's tests."""
    with TestNode(tmp_path_factory.mktemp("node"), sharing) as started:
        yield started


@pytest.fixture
def start_node(tmp_path, sharing):
    """Starts nodes of a test's own."""
    nodes = []

    def start(config="", python=sys.executable, flags=()):
        bom = "\ufeff" * config.startswith("\ufeff")
        config = bom + sharing + config.removeprefix(bom)
        # The space and the colon would split a path in LD_PRELOAD.
        nodes.append(TestNode(tmp_path / f"node: {len(nodes)}", config, python, flags=flags))
        return nodes[-1]

    yield start
    for started in nodes:
        started.stop()


@pytest.fixture
def preload(tmp_path_factory, monkeypatch):
    """Preloads one of the C files in support/ into every program that the test then starts."""

    def preload(name):
        library = tmp_path_factory.getbasetemp() / f"{name}.so"
        if not library.exists():
            flags = ("-D_GNU_SOURCE", "-shared", "-fPIC")
            subprocess.run(["cc", *flags, "-o", library, SUPPORT / f"{name}.c"], check=True)
        monkeypatch.setenv("LD_PRELOAD", str(library), prepend=":")

    return preload


@pytest.fixture
def strict_cpufreq(preload, tmp_path_factory, monkeypatch):
    """Makes a sysroot's cpufreq files refuse bad writes, and fails the test if there was one."""
    refusals = tmp_path_factory.mktemp("cpufreq") / "refusals"
    refusals.touch()
    monkeypatch.setenv("FAKE_CPUFREQ_REFUSALS", str(refusals))
    preload("fake_cpufreq")
    yield refusals
    assert refusals.read_text() == ""


@pytest.fixture
def one_core(start_node):
    return start_node("[dispatch]\ncores = 1")


@pytest.fixture
def two_cores(start_node):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    return start_node("[dispatch]\ncores = 2")


@pytest.fixture
def start():
    """Starts Python code in a session of its own."""
    processes = []

    def start(code):
        command = [sys.executable, "-S", "-c", code]
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
        return processes[-1]

    yield start
    for process in processes:
        os.killpg(process.pid, 9)
        process.communicate()


@pytest.fixture
def start_agent(tmp_path):
    agents = []

    def start(config="", lending="", sysroot="/"):
        # Nothing on this machine but the test's own processes may be adopted.
        own = f"\n[lending]\nmodule = false\nadopt_batch_jobs = false\n{lending}"
        agents.append(Agent(tmp_path / "agent", config + own, "--sysroot", str(sysroot)))
        return agents[-1]

    yield start
    for agent in agents:
        agent.stop()
        manx("restore", "--state-dir", agent.state_dir)


@pytest.fixture
def start_booster(tmp_path, start, start_agent):
    """An agent that may boost a Primary named db, on plain files in the shape of sysfs."""

    def start_booster(config="", root=None, code=IDLE, cores=1):
        root = root or with_meter(tmp_path / "sysroot")
        agent = start_agent(ON + config + primary("db", start(code), cores), sysroot=root)
        return Booster(agent, root)

    return start_booster


@pytest.fixture
def server(tmp_path):
    """Makes a sysroot with this machine's cores and cgroups, and mounts a fake resctrl in it."""
    with own_mounts(), contextlib.ExitStack() as mounted:

        def make(resctrl, **shape):
            root = with_caches(tmp_path / "sysroot", **shape)
            served = mounted.enter_context(serving(resctrl, root / "sys/fs/resctrl"))
            (root / "sys/fs/cgroup").symlink_to("/sys/fs/cgroup")
            return SimpleNamespace(root=root, resctrl=resctrl, served=served)

        yield make


@pytest.fixture
def tiled_node(server, start_agent, start_node, monkeypatch):
    """Starts an agent that gives tiles on one of `server`'s machines, and a node under it."""

    def start(machine, config=""):
        agent = start_agent(f"cache.tiles = true\n{config}", sysroot=machine.root)
        monkeypatch.setenv("MANX_AGENT_SOCKET", str(agent.socket))
        return agent, start_node()

    return start
