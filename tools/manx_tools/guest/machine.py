"""A QEMU guest with a shell. It is emulated and has no network, and sees the host read-only."""

import re
import shlex
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..node import stop_with_parent
from . import image
from .kernels import Kernel, run

QEMU = "qemu-system-x86_64"
TIMEOUT_SECONDS = 600
END = "--end-of-output--"
# The emulator lacks IBPB and AMD's topology leaf, and is made to claim them: it then describes the
# threads, and ignores the barrier.
CPU = "max,+ibpb,+topoext,xlevel=0x8000001e,x-force-features=on"
# On a busy machine the emulator's timer may miss the kernel's check at boot, which then panics.
# And khugepaged, at its low priority, may wait so long for a CPU that RCU reports a stall.
KERNEL_OPTIONS = (
    "no_timer_check transparent_hugepage=never "
    "console=ttyS0 quiet panic=-1 oops=panic log_buf_len=4M mitigations=off tsc=reliable"
)


class GuestError(RuntimeError):
    pass


@dataclass(frozen=True)
class Shape:
    """A guest's CPUs. The threads of a core have consecutive numbers."""

    sockets: int = 1
    cores: int = 2
    """In each socket."""
    threads: int = 2
    """In each core."""
    counts_instructions: bool = False
    """Each instruction, on any CPU, is then a nanosecond of the guest's time."""

    def options(self) -> list[str]:
        # Before 8.1, QEMU's threads race with a kernel that patches its own code.
        version = list(map(int, re.findall(r"\d+", run(QEMU, "--version"))[:2]))
        is_parallel = version >= [8, 1] and not self.counts_instructions
        return [
            *("-accel", "tcg,thread=multi" if is_parallel else "tcg,thread=single", "-cpu", CPU),
            *("-smp", f"sockets={self.sockets},cores={self.cores},threads={self.threads}"),
            *(("-icount", "shift=0,sleep=off") if self.counts_instructions else ()),
        ]


USUAL_SHAPE = Shape()


class Port:
    """Lines to and from a program in the guest."""

    def __init__(self, name: str, console: Path) -> None:
        self._name, self._console = name, console
        self._socket, self.far_end = socket.socketpair()
        self._socket.settimeout(TIMEOUT_SECONDS)
        self._lines = self._socket.makefile(errors="replace")

    def options(self) -> list[str]:
        return [
            *("-chardev", f"socket,id={self._name},fd={self.far_end.fileno()}"),
            *("-device", f"virtserialport,chardev={self._name},name={self._name}"),
        ]

    def send(self, line: str) -> None:
        self._socket.sendall(f"{line}\n".encode())

    def receive(self) -> str:
        try:
            if line := self._lines.readline():
                return line
            problem = "the guest stopped"
        except OSError as error:
            problem = f"the guest does not answer ({error})"
        raise GuestError(f"{problem}:\n{self._console.read_text(errors='replace')[-6000:]}")

    def close(self) -> None:
        self._lines.close()
        self._socket.close()


class Guest:
    def __init__(
        self, kernel: Kernel, folder: Path, disk: Path | None = None, shape: Shape = USUAL_SHAPE
    ) -> None:
        self.kernel = kernel
        self.console = folder / "console.log"
        self._shell, self.rig = ports = Port("shell", self.console), Port("rig", self.console)
        command = [
            *(QEMU, "-nodefaults", "-display", "none", "-no-reboot", "-nic", "none"),
            *("-machine", "q35", *shape.options(), "-m", "1536", "-serial", "stdio"),
            *("-kernel", str(kernel.image), "-initrd", str(image.build(kernel, folder))),
            *("-append", KERNEL_OPTIONS, "-device", "virtio-serial-pci"),
            "-virtfs",
            "local,path=/,mount_tag=host,readonly=on,security_model=none,multidevs=remap",
            *(option for port in ports for option in port.options()),
            *(("-drive", f"file={disk},format=raw,if=virtio,cache=unsafe") if disk else ()),
        ]
        with self.console.open("w") as console:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                pass_fds=[port.far_end.fileno() for port in ports],
                preexec_fn=stop_with_parent,
            )
        for port in ports:
            port.far_end.close()

    def attempt(self, script: str) -> tuple[int, str]:
        """Runs a script, which stops at its first failure. Returns its status and output."""
        self._shell.send(
            f"(set -e; eval {shlex.quote(script)}) </dev/null >/tmp/output 2>&1; "
            f'status=$?; cat /tmp/output; echo "{END}$status"'
        )
        output = ""
        while END not in output:
            output += self._shell.receive()
        text, status = output.split(END)
        return int(status), text

    def run(self, script: str) -> str:
        status, output = self.attempt(script)
        if status != 0:
            raise GuestError(f"`{script}` ended with status {status}:\n{output}")
        return output.strip()

    def boot_disk(self) -> None:
        """Makes the disk the root, and its init the first process. The shell moves there too."""
        script = (
            "#!/bin/sh\nmount --bind /dev /disk/dev\nexport PATH=/usr/sbin:/usr/bin:/bin\n"
            "chroot /disk /bin/sh <&3 >&3 3>&- 4>&- &\n"
            "exec switch_root /disk /sbin/init 3>&- 4>&-\n"
        )
        self.run(
            "mkdir /disk; mount -t ext4 /dev/vda /disk\n"
            f"printf %s {shlex.quote(script)} >/next-init; chmod +x /next-init"
        )
        self._shell.send("echo leaving; exit")
        self._shell.receive()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self._shell.close()
        self.rig.close()
