import json

from support import eventually

TREE = "/sys/fs/cgroup"
SPIN = "while :; do :; done"
MOUNTS = {
    "v2": f"mount -t cgroup2 none {TREE}; echo +cpu +cpuset >{TREE}/cgroup.subtree_control",
    # Debian's 6.12 has no cpusets on v1.
    "v1": f"""
        mount -t tmpfs none {TREE}; cd {TREE}; mkdir cpu cpuset systemd
        mount -t cgroup -o cpu none cpu; mount -t cgroup -o none,name=systemd none systemd
        mount -t cgroup -o cpuset none cpuset || rmdir cpuset""",
}


class Host:
    """The guest, as an operator sees it."""

    def __init__(self, rig):
        self.rig, self.run = rig, rig.guest.run

    def mount(self, version):
        # A controller leaves its last tree a moment after that is unmounted.
        eventually(lambda: self.unmount() and self.rig.guest.attempt(MOUNTS[version])[0] == 0)

    def unmount(self):
        script = f"""
            find {TREE} -depth -type d -exec rmdir {{}} + 2>/dev/null || true; sleep 0.2
            echo -cpu -cpuset 2>/dev/null >{TREE}/cgroup.subtree_control || true
            for tree in $(grep -o ' {TREE}[^ ]*' /proc/mounts | sort -r); do umount $tree; done"""
        return self.rig.guest.attempt(script)[0] == 0

    def group(self, path):
        """Makes a cgroup v2 group that has both controllers."""
        parent = TREE
        for name in path.split("/"):
            self.run(
                f"echo +cpu +cpuset >'{parent}/cgroup.subtree_control'; mkdir -p '{parent}/{name}'"
            )
            parent += f"/{name}"
        return parent

    def domain(self, number, name):
        return self.group(rf"machine.slice/machine-qemu\x2d{number}\x2d{name}.scope")

    def spin_in(self, *groups):
        joins = "".join(f"echo $$ >{group}/cgroup.procs\n" for group in groups)
        return self.rig.background(joins + SPIN)

    def configure(self, config):
        self.run(f"cat >/tmp/manx.toml <<'END'\n{config}\nEND")

    def start_agent(self, config):
        self.configure(f"guard.enabled = false\n{config}" if "guard" not in config else config)
        self.agent = self.rig.background("exec manx agent --config /tmp/manx.toml 2>/tmp/agent.log")
        eventually(lambda: self.rig.guest.attempt("manx status")[0] == 0, seconds=60)

    def start_daemon(self, script, log="/tmp/server.log", ready="serving at"):
        """An earlier test's log would say at once that it is ready."""
        self.run(f": >{log}")
        pid = self.rig.background(f"{script} 2>{log}")
        eventually(lambda: ready in self.run(f"cat {log}"), seconds=300)
        return pid

    def reload(self, config):
        self.configure(f"guard.enabled = false\n{config}")
        self.run("manx reload")

    def stop_agent(self, name="TERM"):
        self.run(f"kill -{name} {self.agent}; while [ -e /proc/{self.agent} ]; do sleep 0.1; done")

    def status(self):
        return json.loads(self.run("manx status --json"))

    def workloads(self):
        return {each["name"]: each for each in self.status()["workloads"]}

    def placement(self, tid):
        thread = self.rig.thread(tid)
        return thread.cpus, thread.policy

    def is_idle(self, group):
        """Before Linux 5.15, the least weight stands in for cpu.idle."""
        for file, value in (("cpu.idle", "1"), ("cpu.weight", "1"), ("cpu.shares", "2")):
            status, text = self.rig.guest.attempt(f"cat '{group}/{file}'")
            if status == 0:
                return text.strip() == value
        raise AssertionError(f"the CPU controller does not see {group}")

    def kill_all(self, group):
        """Linux has cgroup.kill only from 5.14."""
        members = f"$(find '{group}' -name cgroup.procs -exec cat {{}} +)"
        self.run(
            f"echo 1 2>/dev/null >'{group}/cgroup.kill' || "
            f"while kill -9 {members} 2>/dev/null; do sleep 0.1; done"
        )

    def read(self, *paths):
        return [self.run(f"cat '{path}'") for path in paths]
