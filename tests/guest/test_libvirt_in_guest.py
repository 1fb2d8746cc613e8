"""A Primary VM's emulator, I/O and vhost threads, with the real libvirt and QEMU."""

import re

import pytest
from support import eventually
from support.guest_host import TREE

from manx_tools.guest import kernels
from manx_tools.guest.machine import Guest
from manx_tools.node import ROOT

pytestmark = pytest.mark.full

PACKAGES = ("libvirt-daemon", "libvirt-daemon-driver-qemu", "libvirt-clients")
# The VM's firmware halts, and does nothing else.
DOMAIN = """
<domain type="kvm">
  <name>web</name> <memory unit="MiB">16</memory> <vcpu>1</vcpu> <iothreads>1</iothreads>
  <os> <type machine="pc">hvm</type> <loader type="rom">/tmp/firmware</loader> </os>
  <cputune>{}</cputune>
  <devices>
    <controller type="usb" model="none"/> <memballoon model="none"/>
    <interface type="ethernet"> <model type="virtio"/> <driver name="vhost"/> <rom enabled="no"/>
    </interface>
  </devices>
</domain>
"""
DAEMON_CONF = """
auth_unix_ro = "none"
auth_unix_rw = "none"
"""
QEMU_CONF = """
user = "+0"
group = "+0"
security_driver = "none"
remember_owner = 0
namespaces = []
stdio_handler = "file"
seccomp_sandbox = 0
cgroup_controllers = ["cpu", "cpuset"]
"""
RULES = 'primary = [{ domain = "web" }]\nharvest = [{ cgroup = "jobs" }]\n'


@pytest.fixture(scope="session")
def booted(request, tmp_path_factory):
    """A guest that no other test shares, since libvirt leaves mounts and cgroups behind."""
    kernel = kernels.obtain(request.param, ("tun", "vhost_net"))
    with Guest(kernel, tmp_path_factory.mktemp("libvirt")) as guest:
        guest.run("dmesg -c")
        yield guest


def unpacked():
    """Debian's libvirt, with whatever it needs that this machine lacks. Nothing is installed."""
    folder = ROOT / "build/libvirt"
    if not (folder / "usr/sbin/libvirtd").exists():
        plan = kernels.run("apt-get", "install", "--simulate", "--no-install-recommends", *PACKAGES)
        kernels.unpack(sorted({*PACKAGES, *re.findall(r"^Inst (\S+)", plan, re.M)}), folder)
    return folder


@pytest.fixture
def virsh(host, on_host_root):
    folder, writable = unpacked(), "upperdir=/scratch/etc,workdir=/scratch/work"
    host.run(
        f"mount -t overlay -o lowerdir={folder}/usr:/host/usr none /host/usr\n"
        "mkdir -p /scratch /var/lib /var/log /var/cache; mount -t tmpfs none /scratch\n"
        "mkdir -p /scratch/etc/libvirt /scratch/work; cd /scratch/etc/libvirt\n"
        f"cat >qemu.conf <<'END'{QEMU_CONF}END\ncat >libvirtd.conf <<'END'{DAEMON_CONF}END\n"
        f"mount -t overlay -o lowerdir=/host/etc,{writable} none /host/etc\n"
        "echo libvirt-qemu:x:64055:64055::/:/bin/false >>/host/etc/passwd\n"
        "echo libvirt-qemu:x:64055: >>/host/etc/group\n"
        "mount --rbind /var /host/var; mount --rbind /run /host/run; ln -sfn /run /var/run\n"
        "head -c 65536 /dev/zero >/tmp/firmware\n"
        "printf '\\364\\353\\375' | dd of=/tmp/firmware bs=1 seek=65520 conv=notrunc"
    )
    host.rig.background(f"exec {on_host_root} libvirtd 2>/tmp/libvirtd.log")
    eventually(lambda: host.rig.guest.attempt("test -e /run/libvirt/libvirt-sock")[0] == 0, 200)
    yield lambda command: host.run(f"{on_host_root} virsh -c qemu:///system '{command}'")
    print(host.run("tail -n 20 /tmp/*.log /var/log/libvirt/qemu/* || true"))
    host.run(f"for kill in $(find {TREE} -name cgroup.kill); do echo 1 >$kill || true; done")
    host.rig.clean_up()


def test_a_vms_other_threads_have_cores_that_are_neither_its_vcpus_nor_harvests(host, virsh):
    def masks():
        """Of the vCPU, the main thread, the I/O thread and the vhost worker."""
        script = f"for tid in $(cat $(find {TREE}/machine -name cgroup.threads)); do\n"
        script += "echo $(cat /proc/$tid/comm) $(grep allowed_list /proc/$tid/status); done"
        found = re.findall(r"^(.*) Cpus_allowed_list: (\S+)", host.run(script), re.M)
        names = ("CPU 0/KVM", "qemu-system", "IO iothread1", "vhost-")
        return [" ".join({cpus for it, cpus in found if it.startswith(name)}) for name in names]

    def roles():
        return [core["role"] for core in host.status()["cores"]]

    def create(tuning):
        host.run(f"cat >/tmp/web.xml <<'END'{DOMAIN.format(tuning)}END")
        virsh("create /tmp/web.xml")

    if host.rig.guest.kernel.name == "5.10":
        pytest.skip("on cgroup v2, this kernel leaves a vhost worker outside its VM's group")
    job = host.spin_in(host.group("jobs"))
    host.run(f"kill -STOP {job}")
    create('<vcpupin vcpu="0" cpuset="0"/>')
    assert masks() == ["0", "0-3", "0-3", "0-3"]
    host.start_agent(RULES + "lending.harvest_cores = 0")
    eventually(lambda: masks() == ["0", "2", "2", "2"], seconds=120)
    assert roles() == ["primary", "free", "primary", "free"]

    virsh("emulatorpin web 3; iothreadpin web 1 1")
    eventually(lambda: host.workloads()["web"]["emulator_cores"] == "1,3")
    host.reload(RULES + "lending.buffer_cores = 1")
    assert (masks(), host.placement(job)[0]) == (["0", "3", "1", "3"], "2")
    assert roles() == ["buffer", "buffer", "harvest", "buffer"]

    # The next machine starts under the agent, and only its emulator is pinned.
    virsh("destroy web")
    host.reload(RULES)
    create('<emulatorpin cpuset="3"/> <iothreadpin iothread="1" cpuset="3"/>')
    eventually(lambda: masks()[0] in ("0", "1", "2"), seconds=60)
    assert (masks()[1:], roles()[3], host.placement(job)[0]) == (["3"] * 3, "primary", "0-3")
    host.stop_agent()
    assert masks() == ["0-3", "3", "3", "3"]
