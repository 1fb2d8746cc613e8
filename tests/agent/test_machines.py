"""Cores for Primary VMs' emulator threads. The VMs are named threads, and the server is files."""

import threading

import pytest
from support import eventually, manx
from support.machines import two_sockets, write_tree

EVERY = range(16)
RULES = 'primary = [{ domain = "vm*" }]\nharvest = [{ cgroup = "jobs" }]\n'


def cores_in(text):
    ranges = [[int(end) for end in part.split("-")] for part in text.split(",") if part]
    return {core for ends in ranges for core in range(ends[0], ends[-1] + 1)}


class Server:
    """Sixteen threads on two nodes, where n and n + 8 share a core."""

    def __init__(self, root):
        self.root, self.stopped, self.count = two_sockets(root, "jobs"), threading.Event(), 0
        # These threads' memory is really on node 0, and would be taken as bound to it.
        (root / "sys/devices/system/node/node0").rename(root / "sys/devices/system/node/node2")
        (root / "masks").mkdir()

    def thread(self, name, cores, period):
        def run():
            while self.stopped.wait(period) is False:
                pass

        thread = threading.Thread(target=run)
        thread.start()
        with open(f"/proc/self/task/{thread.native_id}/comm", "w") as comm:
            comm.write(name)
        self.pin(thread.native_id, cores)
        return thread.native_id

    def pin(self, tid, cores):
        mask = sum(1 << core for core in cores).to_bytes(2, "little")
        (self.root / "masks/new").write_bytes(mask)
        (self.root / "masks/new").rename(self.root / f"masks/{tid}")

    def mask(self, tid):
        bits = int.from_bytes((self.root / f"masks/{tid}").read_bytes(), "little")
        return {core for core in EVERY if bits >> core & 1}

    def machine(self, vcpus, emulator=EVERY, period=None):
        """Takes each vCPU's cores, and returns the emulator's thread."""
        tids = [self.thread(f"CPU {at}/KVM", cores, None) for at, cores in enumerate(vcpus)]
        tids.append(self.thread("IO iothread1", emulator, period))
        self.count += 1
        group = f"sys/fs/cgroup/machine/qemu-{self.count}-vm{self.count}.libvirt-qemu"
        write_tree(self.root, {f"{group}/cgroup.threads": "\n".join(map(str, tids))})
        return tids[-1]


@pytest.fixture
def server(tmp_path, preload, monkeypatch):
    preload("fake_affinity")
    server = Server(tmp_path / "root")
    monkeypatch.chdir(server.root)
    yield server
    server.stopped.set()


def owned(agent, kind="cores"):
    return {each["name"]: cores_in(each[kind]) for each in agent.status()["workloads"]}


def with_role(agent, *roles):
    return {core["core"] for core in agent.status()["cores"] if core["role"] in roles}


def test_cores_that_emulators_are_pinned_to_are_their_machines_alone(server, start_agent):
    pins = {0, 7, 15}
    emulators = [server.machine([[1], [9]], pins), server.machine([EVERY] * 2, pins)]
    server.machine([EVERY] * 7, [0])
    config = RULES + 'agent.housekeeping_cpus = "0"'
    agent = start_agent(config, sysroot=server.root)
    cores, status = owned(agent), agent.status()
    assert [len(cores[name] - pins) for name in ("vm1", "vm2", "vm3")] == [2, 2, 7]
    assert [server.mask(tid) for tid in emulators] == [pins, pins]
    assert [status["cores"][core]["owners"] for core in sorted(pins)] == [[], *[["vm1", "vm2"]] * 2]
    assert (with_role(agent, "harvest") & pins, status["notes"]) == (set(), [])
    assert cores["jobs"] >= {7, 15}
    assert "1,9 (emulator 7,15)" in manx("status", "--socket", agent.socket).stdout


@pytest.mark.parametrize("setting", ["buffer_cores = 2", "latency_target_us = 100"])
def test_an_emulators_cores_are_not_lent_while_its_vcpus_are_not(server, start_agent, setting):
    server.machine([[1], [9]], [7, 15])
    agent = start_agent(RULES.replace('"vm*"', f'"vm1", {setting}'), sysroot=server.root)

    def is_closed():
        manx("report", "--socket", agent.socket, "vm1", 9000, check=False)
        return owned(agent)["jobs"] == set(EVERY) - {1, 9, 7, 15}

    eventually(is_closed)
    assert agent.status()["workloads"][0]["lending"]["buffer"] == "1,7,9,15"


def test_unpinned_emulators_share_a_core_of_their_node_that_no_vcpu_has(server, start_agent):
    emulators = [server.machine([[core], [core + 8]]) for core in (0, 1, 4, 5)]
    agent = start_agent(RULES, sysroot=server.root)
    masks = [server.mask(tid) for tid in emulators]
    assert masks == [{2}, {2}, {6}, {6}] == list(owned(agent, "emulator_cores").values())[:4]
    assert with_role(agent, "harvest", "free") == {3, 7, 10, 11, 14, 15}

    server.pin(emulators[0], [3])
    eventually(lambda: owned(agent, "emulator_cores")["vm1"] == {3})
    assert (server.mask(emulators[1]), agent.status()["notes"], agent.stop()) == ({2}, [], 0)
    assert [server.mask(tid) for tid in emulators] == [{3}, *[set(EVERY)] * 3]


def test_on_a_full_server_an_emulator_has_its_vcpus_and_the_housekeeping_cores(server, start_agent):
    emulator = server.machine([EVERY] * 4)
    server.machine([EVERY] * 10)
    agent = start_agent(RULES + 'agent.housekeeping_cpus = "0,8"', sysroot=server.root)
    cores = owned(agent)
    assert (len(cores["vm1"]), len(cores["vm2"])) == (4, 10)
    assert server.mask(emulator) == cores["vm1"] | {0, 8}


def test_a_range_of_cores_is_not_taken_for_a_pin(server, start_agent):
    node = [4, 5, 6, 7, 12, 13, 14, 15]
    emulators = [server.machine([EVERY], node), server.machine([[1], [2]], range(1, 10))]
    agent = start_agent(RULES, sysroot=server.root)
    assert len(with_role(agent, "primary")) <= 5
    assert server.mask(emulators[0]) <= set(node)
    assert not server.mask(emulators[1]) & {0, 1, 2}


def test_a_rule_that_sizes_a_machine_keeps_its_emulator_within_that(server, start_agent):
    emulator = server.machine([[1], [2]])
    agent = start_agent('primary = [{ domain = "vm1", cpus = "1-3" }]', sysroot=server.root)
    assert (server.mask(emulator), with_role(agent, "primary")) == ({3}, {1, 2, 3})


def test_an_emulator_that_is_pinned_to_another_machines_vcpu_is_named(server, start_agent):
    server.machine([[1], [2]], [5])
    server.machine([[5], [6]])
    notes = start_agent(RULES, sysroot=server.root).status()["notes"]
    assert notes == ["vm1's emulator is pinned to core 5, which vm2 has"]


def test_an_emulators_waits_count_where_it_has_cores_of_its_own(server, start_agent):
    server.machine([[1], [2]], [3], period=0.01)
    server.machine([[5], [6]], [5, 6], period=0.01)
    agent = start_agent(RULES, sysroot=server.root)

    def has_delays():
        return [each["lending"]["delay_us"] is not None for each in agent.status()["workloads"][:2]]

    eventually(lambda: has_delays() == [True, False])
