"""What the tests share. This file has what most of them use, and each module serves one area."""

import base64
import io
import os
import subprocess
import textwrap
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from manx_tools.node import MANX, OWN, ROOT, Node
from manx_tools.processes import descendants

SUPPORT = ROOT / "tests/support"
# Files that a released Manx wrote. They never change.
STORED = ROOT / "tests/data"

# What `manx` takes from the test's environment. All but the first are for the preloaded fakes.
INHERITED = ("PATH", "LD_PRELOAD", "FAKE_CPUFREQ_REFUSALS")

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

ECHO = "def main(args):\n    return args\n"

# Returns the value of the expression in its payload, or the name of the OSError that it raises.
EVALUATE = """
import ctypes, errno, getpass, glob, os, resource, socket, subprocess, tempfile, time
import urllib.request
libc = ctypes.CDLL(None, use_errno=True)
def main(args):
    try:
        return [eval(args["do"], dict(globals()))]
    except OSError as error:
        return [type(error).__name__]
"""

# Marks its start with a file, and runs until another file appears.
GATED = """
    import os, time
    def main(args):
        with open(args["started"], "a") as started:
            started.write("x")
        while not os.path.exists(args["gate"]):
            time.sleep(0.01)
        return {"passed": True}
"""


class TestNode(Node):
    __test__ = False
    shards = None

    def start(self):
        folder = self.data_dir.parent
        if self.shards and "server.threads" not in (folder / "manx.toml").read_text("utf-8-sig"):
            (folder / "conf.d").mkdir(exist_ok=True)
            (folder / "conf.d/shards.toml").write_text(f"server.threads = {self.shards}")
        super().start()

    def deploy(self, name, code, main="main", **fields):
        super().deploy(name, textwrap.dedent(code), main, **fields)

    def evaluate(self, name, expression):
        return self.result(name, {"do": expression})[0]

    def sequence(self, name, *components):
        return self.put(name, {"exec": {"kind": "sequence", "components": components}})

    def get(self, path):
        return self.request("GET", f"{OWN}/{path}")

    def write(self, path, body=None, key=None):
        return self.request("PUT", f"{OWN}/{path}?overwrite=true", body or {}, key)

    def delete(self, path):
        return self.request("DELETE", f"{OWN}/{path}")

    def new_namespace(self, name):
        """Returns its key."""
        return self.cli("namespace", "create", name).stdout.strip()

    def invoke(self, name, payload=None, query="blocking=true"):
        return self.request("POST", f"{OWN}/actions/{name}?{query}", payload)

    def invoke_later(self, name, payload=None):
        return self.invoke(name, payload, "").expect(202).json["activationId"]

    def record(self, activation_id):
        path = f"activations/{activation_id}"
        eventually(lambda: self.get(path).status == 200)
        return self.get(path).json

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.request("GET", "/metrics").body.decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def cli(self, *arguments, check=True):
        return manx(*arguments, check=check, env={"MANX_DATA_DIR": str(self.data_dir)})

    def processes(self, program=None):
        """Its descendants that are in a cell, and have been confined, by the host's ids."""
        found = [pid for pid in descendants(self.process.pid) if is_alive(pid)]
        confined = [pid for pid in found if "NoNewPrivs:\t1" in read_proc(pid, "status")]
        inside = [pid for pid in confined if len(ids := nested_ids(pid)) > 2 and ids[-1] != 1]
        return [pid for pid in inside if program is None or read_proc(pid, "comm") == program]

    def crash(self):
        self.process.kill()
        self.process.wait()


def manx(*arguments, check=True, env=None, timeout=120, **options):
    command = [MANX, *map(str, arguments)]
    env = {name: os.environ[name] for name in INHERITED if name in os.environ} | (env or {})
    done = subprocess.run(
        command, capture_output=True, text=True, env=env, timeout=timeout, **options
    )
    assert done.returncode == 0 or not check, done.stderr
    return done


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def at_once(function, arguments, threads=None):
    arguments = list(arguments)
    with ThreadPoolExecutor(threads or len(arguments)) as pool:
        return list(pool.map(function, arguments))


def pairs(**values):
    return [{"key": key.replace("_", "-"), "value": value} for key, value in values.items()]


def annotation(record, key):
    return next((pair["value"] for pair in record["annotations"] if pair["key"] == key), None)


def texts(record):
    """Log lines without their time stamps."""
    return [line.split(" ", 1)[1] for line in record["logs"]]


def error_of(record):
    return record["response"]["status"], record["response"]["result"]["error"]


def zip_bytes(files, links=None):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, target in (links or {}).items():
            link = zipfile.ZipInfo(name)
            link.external_attr = 0o120777 << 16
            archive.writestr(link, target)
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def zipped(files, links=None):
    return base64.b64encode(zip_bytes(files, links)).decode()


def read_proc(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text().strip()
    except OSError:
        return ""


def is_alive(pid):
    return read_proc(pid, "stat").rpartition(") ")[2][:1] not in ("", "Z")


def nested_ids(pid):
    """A process's id in each pid namespace, from this one inwards."""
    lines = read_proc(pid, "status").splitlines()
    return [int(each) for line in lines if line.startswith("NSpid:") for each in line.split()[1:]]
