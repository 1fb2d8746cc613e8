import contextlib
import http.server
import json
import sys
import threading
from types import SimpleNamespace

from manx_tools.clocks import HIGHEST_KHZ, LOWEST_KHZ, with_clocks, write_tree
from support import eventually, manx
from support.power import limits

METER = "sys/class/hwmon/hwmon3/device"
SUSTAINED_KHZ = 2_000_000
RESTING, BOOSTED = (LOWEST_KHZ, SUSTAINED_KHZ), (HIGHEST_KHZ, HIGHEST_KHZ)
ON = "boost.sustained_mhz = 2000\nboost.share_watts = 500\n"
IDLE = "import sys; sys.stdin.read()"
# A fake intel-speed-select. It keeps each core's class in a file, and reports as the real one.
SPEED_SELECT = """
import json, pathlib, sys
file = pathlib.Path(sys.argv[0]).with_name("classes")
classes = json.loads(file.read_text())
if sys.argv[-1] == "info":
    print(" package-0\\n  core-power\\n   clos-enable-status:enabled", file=sys.stderr)
elif sys.argv[-1] == "get-assoc":
    cpu = sys.argv[2]
    print(f"  cpu-{cpu}\\n   get-assoc\\n    clos:{classes.get(cpu, 3)}", file=sys.stderr)
else:
    file.write_text(json.dumps(classes | {sys.argv[2]: int(sys.argv[-1])}))
"""


def with_meter(root, watts=300, **policy):
    """A sysroot with cpufreq, and a BMC that shows this draw."""
    write_tree(with_clocks(root, **policy), {f"{METER}/name": "power_meter"})
    return draw(root, watts)


def draw(root, watts):
    write_tree(root, {f"{METER}/next": round(watts * 1_000_000)})
    (root / METER / "next").replace(root / METER / "power1_average")
    return root


def speed_select(folder, monkeypatch):
    """Puts the fake tool on the PATH, and returns a function that lists the cores' classes."""
    tool = {"intel-speed-select": f"#!{sys.executable} -S\n{SPEED_SELECT}", "classes": "{}"}
    (write_tree(folder, tool) / "intel-speed-select").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    return lambda: list(json.loads((folder / "classes").read_text()).values())


def primary(name, process, cores=1):
    return f"\n[[primary]]\nname = '{name}'\npid = {process.pid}\ncores = {cores}\n"


class Booster:
    """An agent, as `manx boost` shows it."""

    def __init__(self, agent, root):
        self.agent, self.root = agent, root

    def run(self, *arguments, check=True):
        return manx("boost", *arguments, "--socket", self.agent.socket, check=check)

    def refusal_of(self, *arguments):
        done = self.run(*arguments, check=False)
        assert done.returncode != 0
        return done.stderr

    def status(self):
        return SimpleNamespace(**json.loads(self.run("--json").stdout))

    def granted(self):
        return {it["workload"]: it["khz"] // 1000 for it in self.status().grants}

    def refused(self):
        standing = [it for it in self.status().refusals if it["ended_seconds_ago"] is None]
        return {it["workload"]: it["reason"] for it in standing}

    def least_left(self):
        return self.status().lifetime["budgets"][0]["left_seconds"]

    def await_rest(self):
        eventually(lambda: limits(self.root) == {RESTING})


@contextlib.contextmanager
def webhook(failures=0):
    """Gives its address, and the list of what it is sent."""
    notices = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            notices.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(503 if len(notices) <= failures else 204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/secret-path", notices
        server.shutdown()
