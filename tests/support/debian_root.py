"""A small Debian in a folder, entered in namespaces of its own."""

import shutil
import subprocess

from manx_tools.guest import debian
from manx_tools.guest.kernels import run

ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "DEBIAN_FRONTEND": "noninteractive"}
# Whatever a script leaves running ends with its pid namespace.
ENTER = """
mount --rbind "$0" "$0"; cd "$0"; mount -t proc proc proc; mount --rbind /dev dev
mount -t sysfs -o ro sysfs sys; mount --move . /; exec chroot . sh -ec "$1"
"""
# `serve` starts the server as its unit does, and `wait_for` repeats a command until it succeeds.
FUNCTIONS = """
wait_for() { for _ in $(seq 600); do "$@" >/dev/null 2>&1 && return; sleep 0.1; done; "$@"; }
serve() {
    install -d -o manx -m 700 /var/lib/manx-server
    setpriv --reuid manx --regid manx --clear-groups \\
        manx serve --config /etc/manx/manx.toml --data-dir /var/lib/manx-server &
    server=$!
    wait_for test -e /var/lib/manx-server/url
}
stop() { kill $server; wait $server; }
"""


class DebianRoot:
    def __init__(self, path):
        self.path = path

    @classmethod
    def bootstrap(cls, path):
        """From the machine's own mirrors."""
        mirrors = debian.mirrors()
        options = ("--variant=minbase", "--include=systemd-sysv,busybox")
        run("debootstrap", *options, "bookworm", path, mirrors["bookworm"])
        sources = "".join(f"deb {address} {suite} main\n" for suite, address in mirrors.items())
        (path / "etc/apt/sources.list").write_text(sources)
        (path / "etc/dpkg/dpkg.cfg.d/quick").write_text("force-unsafe-io\n")
        root = cls(path)
        root.run("apt-get update -qq", online=True)
        return root

    def copy(self, path):
        run("cp", "--archive", "--reflink=auto", self.path, path)
        return DebianRoot(path)

    def run(self, script, online=False):
        """Unless it is online, it has a network of its own, with only loopback."""
        network = () if online else ("--net",)
        script = FUNCTIONS + ("" if online else "busybox ip link set lo up\n") + script
        unshare = ("unshare", "--mount", "--pid", "--fork", "--kill-child", *network)
        command = [*unshare, "sh", "-ec", ENTER, self.path, script]
        done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        self.errors = done.stderr
        return done.stdout.strip()

    def install(self, *packages):
        """Takes names and files."""
        files = [shutil.copy(each, self.path / "tmp") for each in packages if "/" in str(each)]
        names = [each for each in packages if "/" not in str(each)]
        names += [str(file).removeprefix(str(self.path)) for file in files]
        return self.run(f"apt-get install -y -q --no-install-recommends {' '.join(names)}", True)
