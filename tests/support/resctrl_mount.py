"""Serves a fake resctrl through FUSE, in a mount namespace of the test's own."""

import contextlib
import ctypes
import errno
import os
import stat
import subprocess
import threading
from pathlib import Path

import pytest

from support import eventually
from support.fake_resctrl import Group, RefusalError

CLONE_FS, CLONE_NEWNS = 0x200, 0x20000
EVENTS = ("llc_occupancy", "mbm_total_bytes", "mbm_local_bytes")
libc = ctypes.CDLL(None, use_errno=True)


def mount(*arguments):
    subprocess.run(["mount", "--no-mtab", *arguments], check=True)


@contextlib.contextmanager
def own_mounts():
    """The calling thread, and what it starts, see mounts that nothing else does."""
    with open("/proc/thread-self/ns/mnt") as outer:
        folder = os.getcwd()
        if not os.access("/dev/fuse", os.W_OK) or libc.unshare(CLONE_NEWNS) != 0:
            pytest.skip("needs root and FUSE")
        try:
            mount("--make-rprivate", "/")
            yield
        finally:
            assert libc.unshare(CLONE_FS) == libc.setns(outer.fileno(), CLONE_NEWNS) == 0
            os.chdir(folder)


class Served:
    """`refusals` has each command that was refused, and `unlocked` each given without the lock."""

    use_ns = True

    def __init__(self, resctrl, caller):
        self.resctrl, self.refusals, self.unlocked, self.commands = resctrl, [], [], 0
        # A test holds this to look at the threads.
        self.mutex = threading.RLock()
        self._caller, self._opened, self.device = caller, {}, None

    def _monitored(self, group, monitor=None):
        """The files of a control group, or of one of its monitoring groups."""
        kernel, own = self.resctrl, monitor or group
        caches = [it for name, it in kernel.resources.items() if name.startswith("L3")]
        domains = [domain for cache in caches for domain in cache.domains]

        def counters(domain):
            """A test gives a counter for every L3 by its event, or for one by (event, id)."""
            usual = {it: own.counters.get(it, "Unavailable") for it in EVENTS}
            return {it: own.counters.get((it, domain), usual[it]) for it in EVENTS}

        return {
            "tasks": lambda: "\n".join(map(str, sorted(kernel.threads(group, monitor)))),
            "cpus_list": lambda: ",".join(map(str, sorted(own.cpus))),
            "cpus": lambda: f"{sum(1 << cpu for cpu in own.cpus):x}",
            "mon_data": {f"mon_L3_{domain:02}": counters(domain) for domain in domains},
        }

    def _group(self, group):
        return self._monitored(group) | {
            "schemata": lambda: self.resctrl.schemata_text(group),
            "mode": "exclusive" if group.is_exclusive else "shareable",
            "mon_groups": {name: self._monitored(group, it) for name, it in group.monitors.items()},
        }

    def _find(self, path):
        kernel, names = self.resctrl, Path(path).parts[1:]
        info = {name: resource.info() for name, resource in kernel.resources.items()}
        info["L3_MON"] = {"num_rmids": 64, "mon_features": "\n".join(EVENTS)}
        found = self._group(kernel.root) | {"info": info | {"last_cmd_status": kernel.status}}
        groups = {name: it for name, it in kernel.groups.items() if name}
        found |= {name: self._group(it) if name in names else {} for name, it in groups.items()}
        for name in names:
            if not isinstance(found, dict) or name not in found:
                raise OSError(errno.ENOENT, "")
            found = found[name]
        return found

    def _place(self, path):
        """A path's control group, and the rest of it."""
        names = Path(path).parts[1:]
        if names and names[0] in self.resctrl.groups:
            return self.resctrl.groups[names[0]], names[1:]
        return self.resctrl.root, names

    @contextlib.contextmanager
    def _command(self, text):
        status = Path(f"/proc/{self._caller()[2]}/status").read_text()
        pid = status.split("Tgid:")[1].split()[0]
        holders = Path("/proc/locks").read_text()
        if f"WRITE {pid} {self.device}:" not in holders:
            self.unlocked.append(text)
        with self.mutex:
            self.commands += 1
            self.resctrl.status = "ok"
            try:
                yield
            except RefusalError as refusal:
                self.resctrl.status = refusal.strerror or "ok"
                # A thread can always end before it is moved.
                if refusal.errno != errno.ESRCH:
                    self.refusals.append((text, refusal.strerror))
                raise

    def getattr(self, path, _=None):
        with self.mutex:
            is_folder = isinstance(self._find(path), dict)
            group, rest = self._place(path)
        mode = stat.S_IFDIR | 0o755 if is_folder else stat.S_IFREG | 0o644
        inode = 2**32 + hash(path) % 2**32 if rest else group.inode
        return {"st_mode": mode, "st_nlink": 1, "st_ino": inode}

    def readdir(self, path, _):
        with self.mutex:
            return [
                (name, self.getattr(f"{path.rstrip('/')}/{name}"), 0) for name in self._find(path)
            ]

    def read(self, path, size, offset, _):
        with self.mutex:
            key = (path, self._caller()[2])
            if offset == 0:
                found = self._find(path)
                self._opened[key] = f"{found() if callable(found) else found}\n".lstrip("\n")
            return self._opened[key].encode()[offset : offset + size]

    def truncate(self, *_):
        return 0

    def write(self, path, data, *_):
        with self._command(f"{path} <- {data!r}"):
            self._find(path)
            (group, names), text = self._place(path), data.decode()
            if names[-1] == "tasks":
                monitor = group.monitors[names[1]] if names[0] == "mon_groups" else None
                self.resctrl.admit(group, int(text), monitor)
            elif names == ("schemata",):
                self.resctrl.write_schemata(group, text)
            elif names == ("cpus_list",):
                self.resctrl.write_cpus(group, text)
            else:
                raise RefusalError(errno.EPERM, "")
        return len(data)

    def mkdir(self, path, _):
        with self._command(f"mkdir {path}"):
            group, names = self._place(path)
            if names[0] == "mon_groups":
                group.monitors[names[1]] = Group({}, counters=group.counters)
            else:
                self.resctrl.create(names[0])

    def rmdir(self, path):
        with self._command(f"rmdir {path}"):
            group, names = self._place(path)
            if names:
                del group.monitors[names[1]]
            else:
                self.resctrl.remove(Path(path).name)


@contextlib.contextmanager
def serving(resctrl, folder):
    """Call it within `own_mounts`."""
    import mfusepy

    folder.mkdir(parents=True, exist_ok=True)
    served = Served(resctrl, mfusepy.fuse_get_context)
    uncached = dict.fromkeys(("attr_timeout", "entry_timeout", "negative_timeout"), 0)
    options = {"foreground": True, "nothreads": True, "use_ino": True, "direct_io": True}
    arguments = (served, str(folder))
    server = threading.Thread(target=mfusepy.FUSE, args=arguments, kwargs=options | uncached)
    server.start()
    try:
        eventually(folder.is_mount)
        top = folder.stat()
        # As /proc/locks names it.
        served.device = f"{os.major(top.st_dev):02x}:{os.minor(top.st_dev):02x}"
        yield served
    finally:
        subprocess.run(["umount", "--no-mtab", "--force", "--lazy", folder])
        server.join()
