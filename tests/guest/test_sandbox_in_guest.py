"""The sandbox on cgroup v2 and on Debian's kernels, with and without root."""

import json
import re

import pytest
from support import EVALUATE, eventually
from support.guest_host import TREE

from manx_tools.node import MANX

pytestmark = pytest.mark.full

NOBODY = 65534
SERVICE = f"{TREE}/manx.service"
CLIENT = "MANX_DATA_DIR=/tmp/node/data manx action"
THREADS = """
import _thread, threading
def main(args):
    threading.stack_size(1 << 16)
    count, lock = 0, threading.Lock()
    lock.acquire()
    try:
        while count < 200:
            _thread.start_new_thread(lock.acquire, ())
            count += 1
    except RuntimeError:
        pass
    return [count]
"""


@pytest.fixture(params=[0, NOBODY], ids=["root", "nobody"])
def user(request, host):
    if host.rig.guest.kernel.name == "debug":
        pytest.skip("under KASAN a call takes longer than its time limit, and it uses no module")
    if host.rig.guest.attempt("grep -q sys_mount_setattr /proc/kallsyms")[0] != 0:
        pytest.skip("the sandbox's namespaces need mount_setattr, which came in Linux 5.12")
    return request.param


@pytest.fixture
def server(host, on_host_root, user):
    """As systemd starts a service with Delegate=yes."""
    host.run(
        f"echo +memory +pids >{TREE}/cgroup.subtree_control; mkdir {SERVICE} /tmp/node\n"
        f"cp /host{MANX} /tmp/node; echo sandbox.max_processes = 40 >/tmp/node/manx.toml\n"
        f"chmod 666 /dev/null; chown -R {user} {SERVICE} /tmp/node"
    )
    # The kernel refuses user namespaces in a mere chroot.
    pid = host.start_daemon(
        f"echo $$ >{SERVICE}/cgroup.procs\n"
        "exec unshare -m sh -c 'cd /host; mount --move . /; exec chroot . /usr/bin/setpriv "
        f"--reuid={user} --regid={user} --clear-groups /tmp/node/manx serve "
        "--python /usr/bin/python3 --config /tmp/node/manx.toml --data-dir /tmp/node/data'"
    )
    yield pid
    print(host.run("cat /tmp/server.log"))
    host.rig.guest.attempt(f"kill -9 {pid}")
    eventually(lambda: "populated 0" in host.run(f"cat {SERVICE}/cgroup.events"), seconds=60)
    host.run(
        f"find {SERVICE} -depth -type d -exec rmdir {{}} +; rm -r /tmp/node /tmp/server.log\n"
        f"echo -memory -pids >{TREE}/cgroup.subtree_control"
    )


def test_the_whole_sandbox_works_and_leaves_the_cgroup_as_it_was(host, user, server):
    def deploy(name, code, flags=""):
        host.run(f"cat >/tmp/node/code.py <<'END'\n{code}\nEND")
        host.run(f"{CLIENT} create {name} /tmp/node/code.py -t 300000 {flags}")

    def evaluate(name, expression):
        host.run(f"cat >/tmp/node/call.json <<'END'\n{json.dumps({'do': expression})}\nEND")
        return host.rig.guest.attempt(f"{CLIENT} invoke {name} --result -P /tmp/node/call.json")[1]

    metrics = host.run("wget -qO- http://127.0.0.1:3233/metrics | grep '^manx_sandbox.* 0$'")
    missing = {line.split('"')[1] for line in metrics.splitlines()}
    assert missing == ({"landlock", "users"} if user else {"landlock"})

    deploy("try", EVALUATE.replace("import urllib.request", ""), "-m 128 -a isolation fresh")
    assert "FileNotFoundError" in evaluate("try", "open('/tmp/node/data/auth')")
    mark = "[os.path.exists('mark'), open('mark', 'w').write('x')]"
    assert [json.loads(evaluate("try", mark)) for _ in "ab"] == [[[False, 1]]] * 2
    hoard = "[os.write(fd, bytes(2**20)) for fd in [os.memfd_create('m')] for _ in range(1000)]"
    assert "limit is 128 MB" in evaluate("try", hoard)
    deploy("threads", THREADS)
    assert 40 < json.loads(evaluate("threads", ""))[0] < 100

    host.run(f"kill {server}; while [ -e /proc/{server} ]; do sleep 0.1; done")
    assert (
        host.run(f"find {SERVICE} -mindepth 1 -type d; cat {SERVICE}/cgroup.subtree_control") == ""
    )
    # The kernel reports the kill, and again if the cell's limit falls before its memory is freed.
    # Before 6.6 it also remarks that an unprivileged overlay on tmpfs has no attributes.
    log = host.run("dmesg -c")
    assert "Memory cgroup out of memory" in log
    assert not re.search("WARNING:|BUG:|Oops", log), log
