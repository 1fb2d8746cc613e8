"""Rules for containers, against the real Docker and Podman."""

import pytest
from support import eventually
from support.guest_host import TREE

from manx_tools.guest import kernels
from manx_tools.guest.machine import Guest
from manx_tools.node import ROOT

SCHED_OTHER, SCHED_IDLE = 0, 5
ENGINES = (
    *("podman", "conmon", "crun", "libyajl2", "libgpgme11", "libsubid4"),
    *("golang-github-containers-common", "docker.io", "containerd", "runc"),
)


@pytest.fixture(scope="session")
def booted(request, tmp_path_factory):
    """A guest that no other test shares, since the engines leave mounts and helpers behind."""
    with Guest(kernels.obtain(request.param), tmp_path_factory.mktemp("engines")) as guest:
        guest.run("dmesg -c")
        yield guest


@pytest.fixture
def engines(host, on_host_root):
    """A prefix that runs Debian's Docker and Podman in the guest. Nothing is installed."""
    folder = ROOT / "build/engines"
    if not (folder / "usr/sbin/runc").exists():
        kernels.unpack(list(ENGINES), folder)
    writable = "upperdir=/scratch/etc,workdir=/scratch/work"
    host.run(
        f"mount -t overlay -o lowerdir={folder}/usr:/host/usr none /host/usr\n"
        "mkdir /scratch; mount -t tmpfs none /scratch; mkdir /scratch/etc /scratch/work\n"
        f"mount -t overlay -o lowerdir={folder}/etc:/host/etc,{writable} none /host/etc\n"
        "mkdir -p /var/lib /var/tmp /image/bin; cp /bin/busybox /image/bin/sleep\n"
        "cp -a /lib /lib64 /image; mount --rbind /image /host/mnt\n"
        "mkdir -p /dev/shm; mount --rbind /var /host/var; mount --rbind /run /host/run\n"
        "ln -sfn /run /var/run; printf '[engine]\\nno_pivot_root = true' >/tmp/containers.conf\n"
        f"echo +memory +pids >{TREE}/cgroup.subtree_control"
    )
    yield f"{on_host_root} DOCKER_RAMDISK=1 CONTAINERS_CONF=/tmp/containers.conf"
    print(host.run("tail -n 20 /tmp/dockerd.log"))
    for group in host.run(f"find {TREE} -mindepth 1 -maxdepth 1 -type d").splitlines():
        host.kill_all(group)
    host.rig.clean_up()


@pytest.mark.full
def test_real_docker_and_podman_containers_are_found_by_name_and_label(host, engines):
    host.start_agent(
        'agent.housekeeping_cpus = "0"\n'
        'primary = [{ container = "*-web", cores = 1 }]\nharvest = [{ label = "tier=batch" }]'
    )
    host.rig.background(
        f"exec {engines} dockerd --bridge none --iptables=false -s vfs 2>/tmp/dockerd.log"
    )
    eventually(lambda: host.rig.guest.attempt(f"{engines} docker info")[0] == 0, seconds=100)
    host.run(f"tar -c -C /image . | {engines} docker import - image")
    options = "--cgroup-manager cgroupfs --events-backend none --storage-driver vfs"
    commands = {"docker": ("docker", "image"), "podman": (f"podman {options}", "--rootfs /mnt")}
    for engine, (command, image) in commands.items():
        run = f"{engines} {command} run --detach --network host"
        host.run(f"{run} --name {engine}-web {image} /bin/sleep 600")
        host.run(f"{run} --name {engine}-job --label tier=batch {image} /bin/sleep 600")
        eventually(lambda engine=engine: f"{engine}-job" in host.workloads())
        inspect = f"{engines} {command} inspect --format '{{{{.State.Pid}}}}'"
        pids = host.run(f"{inspect} {engine}-web {engine}-job 2>/dev/null").split()
        web, job = (host.placement(int(pid)) for pid in pids)
        assert web == (host.workloads()[f"{engine}-web"]["cores"], SCHED_OTHER)
        assert (len(web[0]), job[1]) == (1, SCHED_IDLE)
    host.stop_agent()
