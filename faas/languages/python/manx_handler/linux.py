"""The system calls that the sandbox needs and Python lacks. The numbers are x86-64's."""

from __future__ import annotations

import ctypes
import os
import struct

CLONE_NEWNS, CLONE_NEWUTS, CLONE_NEWIPC = 0x20000, 0x4000000, 0x8000000
CLONE_NEWUSER, CLONE_NEWPID = 0x10000000, 0x20000000

MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC = 1, 2, 4, 8
MS_BIND, MS_REC, MS_SLAVE = 0x1000, 0x4000, 0x80000
ATTR_RDONLY, ATTR_NOSUID, ATTR_IDMAP = 1, 2, 0x100000

PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_KEEPCAPS = 1, 4, 8
PR_CAPBSET_DROP, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 24, 36, 38
CAP_SYS_CHROOT = 18

_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_NUMBERS = {
    "capset": 126,
    "pivot_root": 155,
    "prctl": 157,
    "setrlimit": 160,
    "mount": 165,
    "umount2": 166,
    "unshare": 272,
    "setns": 308,
    "seccomp": 317,
    "open_tree": 428,
    "move_mount": 429,
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
}

_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.restype = ctypes.c_long


def call(name: str, *arguments: int | bytes | str | None, about: str = "") -> int:
    converted = [
        ctypes.c_long(value)
        if isinstance(value, int)
        else (os.fsencode(value) if isinstance(value, str) else value)
        for value in (_NUMBERS[name], *arguments)
    ]
    result: int = _syscall(*converted)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name} {about}".strip() + f": {os.strerror(number)}")
    return result


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)


def write_file(path: str, text: str) -> None:
    with open(path, "wb", 0) as file:
        file.write(text.encode())


def mount(kind: str, target: str, options: str = "", flags: int = MS_NOSUID | MS_NODEV) -> None:
    call("mount", kind, target, kind, flags, options, about=f"{kind} on {target}")


def bind(source: str, target: str) -> None:
    call("mount", source, target, None, MS_BIND | MS_REC, None, about=target)


def restrict_mount(target: str, attributes: int, with_submounts: bool = True) -> None:
    settings = struct.pack("4Q", attributes, 0, 0, 0)
    flags = _AT_RECURSIVE if with_submounts else 0
    call("mount_setattr", _AT_FDCWD, target, flags, settings, len(settings), about=target)


def map_owner(path: str, user_namespace: int) -> None:
    """Covers a folder with itself, as it looks through the namespace's mapping of ids."""
    clone, from_descriptor = 1 | os.O_CLOEXEC, 4
    tree = call("open_tree", _AT_FDCWD, path, clone | _AT_RECURSIVE, about=path)
    try:
        settings = struct.pack("4Q", ATTR_IDMAP, 0, 0, user_namespace)
        flags = _AT_EMPTY_PATH | _AT_RECURSIVE
        call("mount_setattr", tree, "", flags, settings, len(settings), about=path)
        call("move_mount", tree, "", _AT_FDCWD, path, from_descriptor, about=path)
    finally:
        os.close(tree)


def enter_user_namespace() -> None:
    """The process keeps its ids, and has every capability over what it creates from now on."""
    user, group = os.geteuid(), os.getegid()
    call("unshare", CLONE_NEWUSER, about="a user namespace")
    # Changing user gave /proc/self to root.
    prctl(PR_SET_DUMPABLE, 1)
    write_file("/proc/self/setgroups", "deny")
    write_file("/proc/self/uid_map", f"{user} {user} 1")
    write_file("/proc/self/gid_map", f"{group} {group} 1")


def set_capabilities(mask: int) -> None:
    """Sets the effective, permitted and inheritable ones."""
    version_3 = 0x20080522
    call("capset", struct.pack("Ii", version_3, 0), struct.pack("6I", mask, mask, mask, 0, 0, 0))


def make_ambient(capability: int) -> None:
    """Programs that the process executes will have it too."""
    pr_cap_ambient, pr_cap_ambient_raise = 47, 2
    call("prctl", pr_cap_ambient, pr_cap_ambient_raise, capability, 0, 0)


def limit_processes(count: int) -> None:
    rlimit_nproc = 6
    call("setrlimit", rlimit_nproc, struct.pack("2Q", count, count))


def filter_system_calls(program: bytes) -> None:
    instructions = ctypes.create_string_buffer(program, len(program))
    set_mode_filter, instruction_bytes = 1, 8
    header = struct.pack("HP", len(program) // instruction_bytes, ctypes.addressof(instructions))
    call("seccomp", set_mode_filter, 0, header)
