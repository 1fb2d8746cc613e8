"""What a function can and cannot reach, with every privilege and with none."""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import (
    ECHO,
    EVALUATE,
    TestNode,
    at_once,
    error_of,
    eventually,
    manx,
    needs_root,
    pairs,
    zipped,
)
from support.workflow import fates, traced, trained

from manx_tools.node import MANX
from manx_tools.processes import descendants

NOBODY = 65534
REFUSALS = ("FileNotFoundError", "PermissionError", "ProcessLookupError")

AS_NOBODY = ("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups")
# In a user namespace of its own, which forbids any further one, and with no capability left.
WITHOUT_NAMESPACES = (
    *("unshare", "--user", "--map-current-user", "--keep-caps", "sh", "-c"),
    'echo 0 >/proc/sys/user/max_user_namespaces; exec setpriv --inh-caps=-all "$@"',
    "sh",
)


@pytest.fixture(scope="module", params=["root", "user namespace", "landlock"])
def tier(request):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    if request.param == "landlock" and ctypes.CDLL(None).syscall(444, None, 0, 1) < 6:
        pytest.skip("needs Landlock with signal scopes")
    return request.param


@pytest.fixture(scope="module")
def open_folder():
    """A folder that another user can run the server from."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        os.chmod(name, 0o777)
        shutil.copy(MANX, name)
        yield Path(name)


def unprivileged(folder, tier):
    (folder / tier).mkdir()
    os.chown(folder / tier, NOBODY, NOBODY)
    wrapper = AS_NOBODY + (WITHOUT_NAMESPACES if tier == "landlock" else ())
    return TestNode(folder / tier, python="/usr/bin/python3", command=(*wrapper, folder / "manx"))


@pytest.fixture(scope="module")
def boxed(tier, open_folder, tmp_path_factory):
    is_root = tier == "root"
    node = TestNode(tmp_path_factory.mktemp("node")) if is_root else unprivileged(open_folder, tier)
    with node:
        node.deploy("try", EVALUATE)
        node.deploy("other", f"SECRET = 'rosebud'\n{ECHO}")
        node.result("other")
        yield node


def test_the_log_and_the_metrics_say_what_is_missing(boxed, tier):
    parts = ("namespaces", "users", "seccomp", "views", "landlock")
    in_force = {part for part in parts if boxed.metric("manx_sandbox", part=part)}
    expected, words = {
        "root": ({"namespaces", "users", "seccomp", "views"}, None),
        "user namespace": ({"namespaces", "seccomp", "views"}, "no user for each action (the"),
        "landlock": ({"seccomp", "landlock"}, "no namespaces (unshare"),
    }[tier]
    assert in_force == expected
    assert words in boxed.log.read_text() if words else "WARN" not in boxed.log.read_text()


def test_the_data_folder_the_configuration_and_other_code_cannot_be_read(boxed):
    (other,) = (it for it in boxed.data_dir.rglob("__main__.py") if "rosebud" in it.read_text())
    auth, server = boxed.data_dir / "auth", f"/proc/{boxed.process.pid}"
    files = [auth, boxed.data_dir / "entities.db", boxed.log.with_name("manx.toml"), other]
    for path in [*files, f"{server}/environ", f"{server}/root{auth}", f"/proc/1/root{auth}"]:
        assert boxed.evaluate("try", f"open({str(path)!r}, 'rb').read(1) and 1") in REFUSALS, path
    search = "grep -rls rose[b]ud /manx /action /proc/[0-9]/cwd/ /proc/*/root/action"
    assert boxed.evaluate("try", f"subprocess.getoutput({search!r})") == ""


def test_no_other_process_can_be_signalled_or_traced(boxed):
    assert boxed.evaluate("try", f"os.kill({boxed.process.pid}, 0)") in REFUSALS
    own = boxed.evaluate("try", "[os.getpid(), os.getppid()]")
    for pid in set(descendants(boxed.process.pid)) - set(own):
        assert boxed.evaluate("try", f"os.kill({pid}, 0)") in REFUSALS
        assert boxed.evaluate("try", f"open('/proc/{pid}/mem') and 1") in REFUSALS
    assert boxed.evaluate("try", "open('/proc/1/mem') and 1") in REFUSALS


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("101, 0, 0, 0, 0", "EPERM"),
        ("272, 0x10000000", "EPERM"),
        ("56, 0x10000011, 0, 0, 0, 0", "EPERM"),
        ("250, 0, -3, 0", "EPERM"),
        ("41, 38, 5, 0", "EPERM"),
        ("425, 1, 0", "ENOSYS"),
        ("435, 0, 0", "ENOSYS"),
        ("0x40000000 + 39", "ENOSYS"),
    ],
    ids=["ptrace", "unshare", "clone", "keyctl", "AF_ALG", "io_uring", "clone3", "x32"],
)
def test_risky_system_calls_are_refused(boxed, call, error):
    attempt = f"[libc.syscall({call}), errno.errorcode[ctypes.get_errno()]]"
    assert boxed.evaluate("try", attempt) == [-1, error]


def test_the_hosts_files_cannot_be_changed_and_no_privilege_is_left(boxed):
    for folder in ("/", "/usr", "/etc", "/var", "/dev", "/manx/runtime", str(boxed.log.parent)):
        assert boxed.evaluate("try", f"open({folder!r} + '/made', 'w') and 1") != 1
    status = boxed.evaluate("try", "subprocess.getoutput('cat /proc/self/status')")
    assert "CapPrm:\t0000000000000000" in status
    assert "NoNewPrivs:\t1" in status


def test_the_agent_does_not_answer_a_function(boxed):
    ask = (
        f"(s := socket.socket(socket.AF_UNIX)).connect({str(boxed.data_dir / 'agent.sock')!r}) or "
        """s.send(b'{"version": 1, "request": "status"}\\n') and s.recv(200).decode()"""
    )
    answer = boxed.evaluate("try", ask)
    assert answer in REFUSALS or "may not use the agent" in answer


def test_the_hosts_programs_read_metrics_without_a_key_and_functions_cannot(boxed, tier):
    script = f"""if True:
        import http.client
        for source in (None, ("127.0.0.1", 0)):
            link = http.client.HTTPConnection("127.0.0.1", {boxed.port}, source_address=source)
            link.request("GET", "/metrics")
            print(link.getresponse().status)
    """
    command = ["/usr/bin/python3", "-c", script]
    # That tier's server has a user namespace, which stands for its container. To it, every user
    # outside looks like nobody, which is its own user too.
    inside = ("nsenter", f"--target={boxed.process.pid}", "--user", "--preserve-credentials")
    for user in [AS_NOBODY + inside] if tier == "landlock" else [(), AS_NOBODY]:
        assert subprocess.check_output([*user, *command], cwd="/").split() == [b"200"] * 2
    own = f"urllib.request.urlopen('{boxed.url}/metrics').status"
    assert boxed.evaluate("try", own) == "HTTPError"
    # The second has left its parent and its session.
    for wrapper in ([], ["setsid", "--fork"]):
        child = f"subprocess.check_output({wrapper + command!r}, env={{}}, text=True).split()"
        assert boxed.evaluate("try", child) == ["401"] * 2


def test_ordinary_work_goes_on(boxed):
    work = """[
        open(os.path.expanduser('~/file'), 'w').write('x'), open('beside', 'w').write('x'),
        tempfile.TemporaryFile().write(b'x'), socket.gethostbyname('localhost'),
        len(urllib.request.urlopen(os.environ['__OW_API_HOST'] + '/healthz').read()) > 0,
        open('/dev/stdout', 'w').write('x'), getpass.getuser() != '',
    ]"""
    assert boxed.evaluate("try", work) == [1, 1, 1, "127.0.0.1", True, 1, True]


def test_a_fresh_stage_is_guarded_where_it_can_be_and_never_stops_other_speculation(boxed, tier):
    can_be = tier != "user namespace"
    boxed.deploy("nap", "import time\ndef main(args):\n    time.sleep(0.1)\n    return {}")
    boxed.deploy("once", ECHO, annotations=pairs(isolation="fresh"))
    trained(boxed, ["nap", "once", "other"])

    def later_fates():
        stages = traced(boxed, "flow")[1]
        return fates(stages, "once") + fates(stages, "other")

    eventually(lambda: later_fates() == ["early" if can_be else "committed", "early"])
    boxed.deploy("whole", ECHO, annotations=pairs(isolation="fresh", transaction=True))
    response = boxed.invoke("whole").json["response"]
    assert response["success"] if can_be else "server is root" in response["result"]["error"]


def test_a_fresh_call_leaves_nothing_in_any_tier(boxed):
    code = """
        import os, tempfile
        paths = [os.path.join(os.path.dirname(__file__), "mark"), tempfile.gettempdir() + "/mark"]
        def main(args):
            found = [os.path.exists(path) for path in paths]
            for path in paths:
                open(path, "w").close()
            return found
    """
    boxed.deploy("fresh", code, annotations=pairs(isolation="fresh"))
    assert [boxed.result("fresh") for _ in range(4)] == [[False, False]] * 4


def test_overlapping_calls_share_no_files_in_any_tier(boxed, tier):
    code = """
        import os, tempfile, time
        def main(args):
            paths = [f"{folder}/work" for folder in (tempfile.gettempdir(), os.getcwd())]
            for path in paths:
                with open(path, "w") as file:
                    file.write(str(args["n"]))
            time.sleep(1)
            return [int(open(path).read()) for path in paths]
    """
    boxed.deploy("scribbles", code)
    seen = at_once(lambda n: boxed.result("scribbles", {"n": n}), range(4))
    assert seen == [[n, n] for n in range(4)]
    # Without namespaces, these would be the host's.
    for folder in ("/tmp", "/dev/shm"):
        made = boxed.evaluate("try", f"tempfile.NamedTemporaryFile(dir={folder!r}) and 1")
        assert made == ("PermissionError" if tier == "landlock" else 1)


def test_a_fork_bomb_stops_at_the_limit(boxed, tier):
    if tier == "landlock":
        pytest.skip("nothing counts processes there")
    code = """
        import _thread, threading, time
        def main(args):
            threading.stack_size(1 << 16)
            count, lock = 0, threading.Lock()
            lock.acquire()
            try:
                while count < 20_000:
                    _thread.start_new_thread(lock.acquire, ())
                    count += 1
            except RuntimeError:
                return [count]
    """
    boxed.deploy("bomb", code, annotations=pairs(isolation="fresh"), limits={"memory": 1024})
    assert 512 < boxed.result("bomb")[0] < (600 if tier == "root" else 9000)


@needs_root
def test_each_action_has_its_own_user_namespaces_and_temporary_files(node):
    kinds = ("user", "mnt", "pid", "ipc")
    look = f"[os.getuid(), *(os.readlink('/proc/self/ns/' + kind) for kind in {kinds})]"
    for name in ("one", "two"):
        node.deploy(name, EVALUATE)
    host = eval(look)
    for values in zip(host, node.evaluate("one", look), node.evaluate("two", look), strict=True):
        assert len(set(values)) == 3
    node.evaluate("one", "[open(path + '/mine', 'w').close() for path in ('/tmp', '/dev/shm')]")
    assert node.evaluate("two", "glob.glob('/tmp/mine') + glob.glob('/dev/shm/*')") == []
    assert len(node.evaluate("one", "glob.glob('/proc/[0-9]*')")) == 3


@needs_root
def test_the_kernel_stops_memory_that_polling_cannot_see(node):
    node.deploy("hoard", EVALUATE, limits={"memory": 128})
    hoard = "[os.write(fd, bytes(2**20)) for fd in [os.memfd_create('m')] for _ in range(1000)]"
    assert "limit is 128 MB" in error_of(node.invoke("hoard", {"do": hoard}).expect(502).json)[1]
    fill = "[f.write(bytes(2**20)) for f in [tempfile.TemporaryFile(dir='.')] for _ in range(200)]"
    assert node.evaluate("hoard", fill) == "OSError"
    assert node.evaluate("hoard", "1") == 1


@needs_root
def test_every_handler_of_an_action_may_use_its_whole_limit(node):
    node.deploy("large", EVALUATE, limits={"memory": 128})
    hold = "len([b'x' * 90 * 2**20, time.sleep(1)])"
    assert at_once(lambda _: node.evaluate("large", hold), range(5)) == [2] * 5


def test_a_function_cannot_make_the_servers_reads_block(node):
    node.deploy("stalls", EVALUATE)
    block = "[libc.fcntl(fd, 4, 0) for fd in range(3, 64)]"
    node.evaluate("stalls", block)
    assert [node.evaluate("stalls", "print('line')") for _ in range(3)] == [None] * 3


@needs_root
@pytest.mark.parametrize("umask", [0o022, 0o077], ids=["open files", "private files"])
def test_an_interpreter_under_a_private_home_serves(tmp_path_factory, umask):
    home = tmp_path_factory.mktemp("home")
    (home / "diary").write_text("private")
    venv = [sys.executable, "-m", "venv", "--without-pip", home / "env"]
    subprocess.run(venv, check=True, umask=umask)
    (packages,) = home.glob("env/lib/*/site-packages")
    install = ["sh", "-c", "echo 'VALUE = 7' >installed.py"]
    subprocess.run(install, cwd=packages, umask=umask, check=True)
    with TestNode(home / "node", python=str(home / "env/bin/python")) as node:
        assert "WARN" not in node.log.read_text()
        for annotations in ({}, {"share_import": "never"}, {"isolation": "fresh"}):
            node.deploy("try", f"import installed\n{EVALUATE}", annotations=pairs(**annotations))
            assert node.evaluate("try", "installed.VALUE") == 7
            assert node.evaluate("try", f"open({str(home / 'diary')!r})") == "FileNotFoundError"


def test_the_operator_can_show_and_hide_the_hosts_folders(tmp_path):
    for name in ("models/public", "models/secret", "spool/old"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    (tmp_path / "spool/fixed").mkdir()
    for name in ("spool", "spool/fixed"):
        (tmp_path / name).chmod(0o777)
    config = f"""
        sandbox.readable = ["{tmp_path}/spool/fixed", "{tmp_path}/models"]
        sandbox.hidden = ["{tmp_path}/models/secret"]
        sandbox.writable = ["{tmp_path}/spool"]
    """
    with TestNode(tmp_path / "node", config) as node:
        node.deploy("try", zipped({"__main__.py": f"BASE = {str(tmp_path)!r}\n{EVALUATE}"}))
        reads = "[open(f'{BASE}/models/{name}').read() for name in ('public', 'secret')]"
        assert node.evaluate("try", reads) == ["text", ""]
        assert node.evaluate("try", "open(BASE + '/models/new', 'w')") == "OSError"
        assert node.evaluate("try", "open(BASE + '/spool/new', 'w').write('x')") == 1
        assert (tmp_path / "spool/new").exists()
        assert node.evaluate("try", "open(BASE + '/spool/fixed/new', 'w')") == "OSError"


@needs_root
def test_a_configuration_that_an_edit_would_reveal_is_warned_of(start_node):
    assert "if it were replaced" in start_node("# redis://:password@host").log.read_text()


@needs_root
def test_secrets_that_an_edit_would_reveal_without_being_asked_to_are_refused(tmp_path):
    # Functions are shown their interpreter's packages.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    python = str(tmp_path / "env/bin/python")
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    TestNode(packages / "plain", python=python).stop()
    with pytest.raises(RuntimeError, match=r"could read .* if it were replaced"):
        TestNode(packages / "secret", "# redis://:password@host", python).stop()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ('readable = ["models"]', "is not an absolute path"),
        ('writable = ["/no/such/folder"]', "cannot be found"),
        ('readable = ["/"]', "makes for itself"),
        ("first_user = 4294967290", "add up to more"),
    ],
)
def test_a_bad_setting_is_refused(tmp_path, config, words):
    (tmp_path / "manx.toml").write_text(f"[sandbox]\n{config}")
    flags = ("--config", tmp_path / "manx.toml", "--data-dir", tmp_path / "data")
    assert words in manx("serve", *flags, check=False).stderr
    assert not (tmp_path / "data").exists()


@needs_root
def test_an_unsandboxed_server_stays_on_loopback_unless_told(tmp_path):
    (tmp_path / "manx.toml").write_text("sandbox.enabled = false")

    def first_words(*flags):
        # In a network namespace of its own, where nothing can reach it.
        command = ["unshare", "--net", MANX, "serve", "--listen", "0.0.0.0:0", *flags]
        command += ["--data-dir", tmp_path / "data"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            line = next(line for line in server.stderr if "serving at" in line or "error" in line)
            server.terminate()
        return line

    off = ("--config", tmp_path / "manx.toml")
    assert "not sandboxed: they have no namespaces" in first_words(*off)
    assert "serving at" in first_words(*off, "--allow-unsandboxed")
    assert "serving at" in first_words()


def test_without_the_sandbox_a_function_has_the_servers_files(start_node):
    node = start_node("sandbox.enabled = false")
    node.deploy("try", EVALUATE)
    assert node.evaluate("try", f"open({str(node.data_dir / 'auth')!r}).read().strip()") == node.key
    assert "the sandbox is off" in node.log.read_text()


@needs_root
@pytest.mark.parametrize("ending", ["stop", "crash"])
def test_no_cgroup_is_left(start_node, ending):
    def groups():
        listing = ["find", "/sys/fs/cgroup", "-name", f"manx-cell-{node.process.pid}-*"]
        return subprocess.run(listing, capture_output=True).stdout.split()

    node = start_node()
    node.deploy("echo", ECHO)
    node.result("echo")
    assert groups()
    getattr(node, ending)()
    eventually(lambda: not groups(), seconds=5)
