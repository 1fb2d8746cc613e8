import json
import os

from support import eventually, manx, pairs
from support.fake_resctrl import Bandwidth, Cache, Resctrl

CPUS = sorted(os.sched_getaffinity(0))
# Starts a child for each line of input.
PARENT = "import subprocess, sys\nfor _ in sys.stdin: subprocess.Popen(['sleep', '60'])"
# Names its process, by which a test finds it.
NAMED = """
    import ctypes
    def main(args):
        ctypes.CDLL(None).prctl(15, args["name"].encode())
        return {}
"""


def xeon(classes=8, cdp=False, **more):
    """An L2 of 16 ways for each core, one L3 of 12, and bandwidth limits."""
    caches = {"L2": Cache(CPUS, 16), "L3": Cache([0], 12, shareable=0xC00)}
    if cdp:
        caches = {name + part: it for name, it in caches.items() for part in ("DATA", "CODE")}
    return Resctrl(CPUS, **caches | {"MB": Bandwidth([0], classes)} | more)


def epyc(l3s=16, unlimited=2048):
    """Masks may be empty or have gaps. Bandwidth is in eighths of a GB/s, and may be 0."""
    domains = [*range(l3s)]
    limits = Bandwidth(domains, 16, least=0, granularity=1, whole=unlimited, is_linear=False)
    return Resctrl(CPUS, SMBA=limits, MB=limits, L3=Cache(domains, 16, least=0, is_sparse=True))


def region(primary, harvest, terms="", settings=""):
    return f"""
        cache = {{ regions = true {settings} }}
        primary = [{{ name = "web", pid = {primary.pid}, cpus = "{CPUS[-1]}" {terms} }}]
        harvest = [{{ name = "job", pid = {harvest.pid} }}]
    """


def group_of(machine, tid):
    """The group other than the root that has this thread."""
    with machine.served.mutex:
        groups = [group for name, group in machine.resctrl.groups.items() if name]
        return next((it for it in groups if tid in machine.resctrl.threads(it)), None)


def name_of(machine, group):
    return next(name for name, each in machine.resctrl.groups.items() if each is group)


def notes_with(agent, text):
    return [note for note in agent.status()["notes"] if text in note]


def tiles(agent):
    cache = json.loads(manx("tiles", "--json", "--socket", agent.socket).stdout)
    return {each["name"].split("/")[-1]: each for each in cache["functions"]}


def deploy_tiled(node, name, tile):
    """Returns the id of its handler."""
    code = NAMED + f"    NAME = {name!r}\n"
    node.deploy(name, code, annotations=pairs(cache_tile=tile) if tile else [])
    node.result(name, {"name": name})
    return eventually(lambda: node.processes(name))[0]


def assert_left_as_found(machine, agent, before):
    assert agent.stop() == 0
    assert machine.resctrl.snapshot() == before
    assert machine.served.unlocked == []
    assert not (agent.state_dir / "cache-journal.json").exists()
