"""The packaged units under a real systemd, which is the first process of a guest."""

import json
import shutil

import pytest
from support import eventually

from manx_tools.guest.kernels import run
from manx_tools.guest.machine import Guest

# Without udev, the console's login would wait for its device.
UNWANTED = "serial-getty@ttyS0.service getty@tty1.service redis-server.service"
SLEEPER = "[Service]\nExecStart=/bin/sleep infinity\nUser=nobody\n"
PRIMARY = '[[primary]]\nunit = "sleeper.service"\ncpus = "1,3"\n'
COUNT = """
import os, redis
def main(args):
    hidden = not os.path.exists("/var/lib/manx-server/auth")
    return [redis.from_url(os.environ["REDIS_URL"]).incr("count"), hidden]
"""
HOARD = """
import os
def main(args):
    memory = os.memfd_create("hoard")
    while True:
        os.write(memory, bytes(2**20))
"""


class System:
    def __init__(self, guest):
        self.guest, self.run = guest, guest.run

    def show(self, unit, name):
        return self.run(f"systemctl show --value --property {name} {unit}")

    def await_active(self, unit):
        eventually(lambda: self.guest.attempt(f"systemctl is-active {unit}")[0] == 0, seconds=400)

    def await_restart(self, unit, cause):
        before = self.show(unit, "InvocationID")
        self.run(cause)
        eventually(lambda: self.show(unit, "InvocationID") != before, seconds=200)
        self.await_active(unit)

    def invoke(self, name):
        return json.loads(self.run(f"manx action invoke {name} --result -p name Ada"))

    def cores_of(self, unit):
        pid = self.show(unit, "MainPID")
        return self.run(f"grep Cpus_allowed_list /proc/{pid}/status").split()[1]

    def status(self):
        return json.loads(self.run("manx status --json --socket /run/manx/agent.sock"))


@pytest.fixture(scope="module")
def booted(whole, packages, kernel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guest")
    root, disk = whole.copy(folder / "root"), folder / "disk"
    files = {"etc/systemd/system/sleeper.service": SLEEPER, "count.py": COUNT, "hoard.py": HOARD}
    files["hello.js"] = "function main({ name }) { return { hello: name } }"
    for name, text in files.items():
        (root.path / name).write_text(text)
    shutil.copy(packages / "manx-1.1.deb", root.path)
    root.run(
        f"systemctl mask {UNWANTED}; depmod {kernel.headers.name.removeprefix('linux-headers-')}"
    )
    run("mke2fs", "-q", "-t", "ext4", "-d", root.path, disk, "3G")
    shutil.rmtree(root.path)
    with Guest(kernel, folder, disk) as guest:
        guest.boot_disk()
        system = System(guest)
        system.await_active("manx-server")
        for name in ("hello.py", "count.py", "hoard.py"):
            system.run(f"manx action create {name[:-3]} /{name} -t 300000 -m 128")
        yield system
    disk.unlink()


@pytest.fixture
def system(booted):
    yield booted
    print(booted.run("journalctl --no-pager --lines 60 --unit 'manx-*'"))


def test_both_start_at_boot_with_the_module_and_the_sandbox(system):
    assert system.run("cat /proc/1/comm") == "systemd"
    status = system.status()
    assert (status["tier"], status["workloads"][0]["name"]) == ("hardware", "functions")
    pid = system.show("manx-server", "MainPID")
    assert system.run(f"stat -c %U /proc/{pid}") == "manx"
    assert system.run(f"grep CapBnd /proc/{pid}/status").split()[1] == "0" * 16
    metrics = system.run(
        "busybox wget -qO- http://127.0.0.1:3233/metrics | grep '^manx_sandbox.* 0$'"
    )
    assert {line.split('"')[1] for line in metrics.splitlines()} == {"landlock", "users"}

    system.run("manx action create script /hello.js; manx action update hello -a isolation fresh")
    assert system.invoke("hello") == system.invoke("script") == {"hello": "Ada"}
    assert system.invoke("count") == [1, True]
    assert "limit is 128 MB" in system.guest.attempt("manx action invoke hoard --result")[1]
    assert system.show("manx-server", "MainPID") == pid


def test_a_reload_applies_a_good_file_and_a_stop_or_a_crash_restores(system):
    system.run("cp /etc/manx/manx.toml /saved; echo 'oops' >>/etc/manx/manx.toml")
    for unit in ("manx-agent", "manx-server"):
        assert system.guest.attempt(f"systemctl reload {unit}")[0] != 0
    system.run(f"systemctl start sleeper; (cat /saved; echo '{PRIMARY}') >/etc/manx/manx.toml")
    system.run("systemctl reload manx-agent manx-server")
    eventually(lambda: system.cores_of("sleeper") == "1,3", seconds=60)
    assert "reloaded the configuration" in system.run("journalctl --unit manx-server")

    masks = "cat /proc/irq/default_smp_affinity /sys/devices/virtual/workqueue/cpumask"
    system.run("systemctl stop manx-server")
    eventually(lambda: system.run(masks).split() == ["5", "5"], seconds=60)
    system.run("systemctl start manx-server; systemctl stop manx-agent")
    assert system.run(masks).split() == ["f", "f"]
    assert system.cores_of("sleeper") == "0-3"
    system.run("systemctl start manx-agent")
    eventually(lambda: system.cores_of("sleeper") == "1,3", seconds=60)
    system.run("mv /etc/manx/manx.toml /hidden; systemctl kill --signal KILL manx-agent")
    eventually(lambda: system.cores_of("sleeper") == "0-3", seconds=60)
    system.run(
        "cp /saved /etc/manx/manx.toml; systemctl reset-failed; systemctl restart manx-agent"
    )


def test_the_server_comes_back_from_a_crash_a_hang_and_an_upgrade(system):
    count = system.invoke("count")[0]
    kill = "systemctl kill --kill-who main manx-server --signal"
    for cause in (f"{kill} KILL", f"{kill} STOP", "dpkg --install /manx-1.1.deb"):
        system.await_restart("manx-server", cause)
        count += 1
        assert system.invoke("count") == [count, True]
    assert "Watchdog timeout" in system.run("journalctl --unit manx-server")
    assert "Watchdog timeout" not in system.run("journalctl --unit manx-agent")
    assert "limit is 128 MB" in system.guest.attempt("manx action invoke hoard --result")[1]

    system.run("dpkg --purge manx manx-dkms")
    assert system.guest.attempt("pidof manx")[0] != 0
    assert system.run("find /sys/fs/cgroup /run /var/lib -maxdepth 2 -name 'manx*'") == ""
