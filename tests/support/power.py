import json
from pathlib import Path

from manx_tools.clocks import CPUS, HIGHEST_KHZ, LOWEST_KHZ, write_tree
from support import eventually, pairs

ON = "power.frequency = true\n"
AS_FOUND = {(LOWEST_KHZ, HIGHEST_KHZ)}
SLOWEST = {(LOWEST_KHZ, LOWEST_KHZ)}
RANGE_UJ = 262_143_328_850

# Works for `ms` at the top frequency, and slows down as its core's file says. It sleeps halfway.
WORKER = """
import ctypes, time
core = ctypes.CDLL(None).sched_getcpu
def khz():
    while not (text := open(f"{FOLDER}/policy{core()}/scaling_max_freq").read()):
        pass
    return int(text)
def main(args):
    seen = []
    for half in range(2):
        left = args.get("ms", 10) / 2000
        while left > 0:
            began = time.thread_time()
            seen.append(khz())
            while time.thread_time() < began + 0.0002:
                pass
            left -= (time.thread_time() - began) * seen[-1] / 3e6
        if half == 0 and "sleep_ms" in args:
            time.sleep(args["sleep_ms"] / 1000)
    return args | {"khz": sorted(seen)[len(seen) // 2], "last_khz": seen[-1]}
"""


def deploy_worker(node, root, name, **annotations):
    code = f"FOLDER = {str(root / CPUS / 'cpufreq')!r}\n{WORKER}"
    node.deploy(name, code, annotations=pairs(**annotations))


def teach(node, name, payload=None, calls=12):
    return [node.result(name, payload) for _ in range(calls)]


def policies(root):
    return sorted((root / CPUS / "cpufreq").iterdir())


def limits(root):
    """Each distinct pair of lower and upper limit. A file is empty while it is being written."""

    def read(path):
        return int(eventually(Path(path).read_text))

    return {(read(it / "scaling_min_freq"), read(it / "scaling_max_freq")) for it in policies(root)}


def zone(root, number, name, uj=0, **files):
    files = {"name": name, "energy_uj": uj, "max_energy_range_uj": RANGE_UJ} | files
    write_tree(root / f"sys/class/powercap/intel-rapl{number}", files)


def count(root, number, uj):
    counter = root / f"sys/class/powercap/intel-rapl{number}/energy_uj"
    counter.with_name("next").write_text(f"{uj}\n")
    counter.with_name("next").replace(counter)


def power(node):
    return json.loads(node.cli("power", "--json").stdout)


def action(node, name):
    return next(each for each in power(node)["actions"] if each["name"] == name)
