"""`manx batch` and `manx job`"""

import contextlib
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from support import eventually, is_alive, manx

from manx_tools.cgroups import below
from manx_tools.node import MANX
from manx_tools.processes import cpu_seconds

pytestmark = pytest.mark.alone

SPINNER = [sys.executable, "-S", "-c", "print(flush=True)\nwhile True: pass"]
NOBODY = 65534
TREES = Path("/sys/fs/cgroup")
IS_V2 = (TREES / "cgroup.subtree_control").exists()
# Each controller's tree, where "" stands for the v2 tree.
FOLDERS = (
    {"": TREES}
    if IS_V2
    else {name: TREES / (name or "unified") for name in ("cpu", "memory", "blkio", "")}
)
MIB = 1 << 20
# Prints the id of a process that has left the command's session and lost its parent.
DAEMON = "(setsid sleep 60 >/dev/null 2>&1 & echo $!)"
# Does what a container runtime does: moves to the groups given, and takes the usual class again.
MOVER = """
import os, sys
for group in sys.argv[1:]:
    os.makedirs(group, exist_ok=True)
    with open(group + "/cgroup.procs", "w") as file:
        file.write("0")
os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
if os.geteuid() == 0:
    try:
        with open("/proc/self/oom_score_adj", "w") as file:
            file.write("500")
    except PermissionError:
        pass
print(os.getpid(), flush=True)
sys.stdin.read()
"""

on_hybrid = pytest.mark.skipif(IS_V2, reason="needs cgroup v1")


@pytest.fixture
def privileged():
    if warnings := manx("batch", "--", "true").stderr.splitlines()[:-1]:
        pytest.skip(warnings[0])


@pytest.fixture
def unprivileged():
    """The start of a command line, and the options that run it with no privileges."""
    user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield [shutil.copy(MANX, folder), "batch", "--"], {"cwd": folder, **user}


@pytest.fixture(params=["privileged", "unprivileged"])
def anyone(request):
    return request.getfixturevalue(request.param) or ([MANX, "batch", "--"], {})


@pytest.fixture
def name():
    return f"test-{os.getpid()}"


@pytest.fixture
def spare(privileged):
    """For each tree, the path of a group that does not exist yet, and is removed afterwards."""
    parents = FOLDERS if IS_V2 else {each: group_of(os.getpid(), each) for each in FOLDERS}
    groups = {each: parent / f"spare-{os.getpid()}" for each, parent in parents.items()}
    yield groups
    for group in groups.values():
        eventually(lambda group=group: is_removed(group))


def is_removed(group):
    with contextlib.suppress(OSError):
        group.rmdir()
    return not group.exists()


def group_of(pid, controller):
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if ("" if IS_V2 else controller) in controllers.split(","):
            return FOLDERS["" if IS_V2 else controller] / path.lstrip("/")
    raise LookupError(controller)


def groups_of(pid):
    return [group for group in below(TREES) if group.name == f"manx-batch-{pid}"]


def entering(groups):
    def enter():
        for group in groups:
            (group / "cgroup.procs").write_text("0")

    return {"preexec_fn": enter}


def is_frozen(pid):
    return "frozen 1" in (group_of(pid, "") / "cgroup.events").read_text()


def listed(name):
    jobs = json.loads(manx("job", "list", "--json").stdout)
    return next((job for job in jobs if job["name"] == name), None)


def keeper_of(launcher):
    return int(Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text())


def shell_job(name, script):
    return [MANX, "batch", "--name", name, "--", "sh", "-c", script]


def moving_job(name, groups):
    command = [MANX, "batch", "--name", name, "--", sys.executable, "-S", "-c", MOVER, *groups]
    return started(command, stdin=subprocess.PIPE)


@contextlib.contextmanager
def started(command, **options):
    """Yields the process and its first line."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process, process.stdout.readline()
        finally:
            process.terminate()


def test_streams_arguments_and_status_pass_through():
    script = 'cat; echo "$1" >&2; exit 7'
    done = manx("batch", "-q", "--", "sh", "-c", script, "sh", "$HOME --x", input="in", check=False)
    assert (done.returncode, done.stdout, done.stderr) == (7, "in", "$HOME --x\n")


@pytest.mark.parametrize(
    ("command", "status"),
    [(["no-such-command"], 127), ([__file__], 126), (["sh", "-c", "kill -9 $$"], 137)],
)
def test_failures_have_a_shells_statuses(command, status):
    assert manx("batch", "--", *command, check=False).returncode == status


def test_signals_reach_the_job():
    script = "trap 'exit 9' TERM; echo; while :; do sleep 0.05; done"
    with started([MANX, "batch", "--", "sh", "-c", script]) as (process, _):
        process.terminate()
        assert process.wait(10) == 9


def test_the_job_takes_an_idle_core_and_yields_it_to_another_session(privileged):
    one_core = {"preexec_fn": lambda: os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})}

    def cpu_in_a_second(*processes):
        before = [cpu_seconds(process.pid) for process in processes]
        time.sleep(1)
        return [
            cpu_seconds(process.pid) - start
            for process, start in zip(processes, before, strict=True)
        ]

    with started([MANX, "batch", "--", *SPINNER], start_new_session=True, **one_core) as (job, _):
        (alone,) = cpu_in_a_second(job)
        with started(SPINNER, start_new_session=True, **one_core) as (service, _):
            beside, served = cpu_in_a_second(job, service)
    assert beside < 0.05 * served
    assert alone > 10 * beside


def test_without_privileges_the_job_is_still_idle_and_the_weakness_is_named(unprivileged):
    batch, options = unprivileged
    command = [*batch, "cat", "/proc/self/stat", "/proc/self/oom_score_adj"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, **options)
    assert int(done.stdout.split()[40]) == os.SCHED_IDLE
    assert done.stdout.split()[-1] == "1000"
    assert "yields only to work in its own session or cgroup" in done.stderr


def test_what_outlives_the_command_stays_harvest_work_and_holds_no_stream(privileged, name):
    with started(shell_job(name, DAEMON), stderr=subprocess.PIPE) as (launcher, left):
        launcher.communicate(timeout=10)
    try:
        assert launcher.returncode == 0
        assert (group_of(int(left), "cpu") / "cpu.idle").read_text() == "1\n"
        assert listed(name)["processes"] == 1
    finally:
        os.kill(int(left), signal.SIGKILL)
    eventually(lambda: not groups_of(launcher.pid))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_killed_launcher_takes_every_process_along(anyone, send, number):
    batch, options = anyone
    command = [*batch, "sh", "-c", f"{DAEMON}; sleep 60 | cat"]
    with started(command, start_new_session=True, **options) as (launcher, daemon):
        send(launcher.pid, number)
        launcher.communicate(timeout=10)
    eventually(lambda: not is_alive(int(daemon)) and not groups_of(launcher.pid))


def test_a_hang_up_under_nohup_does_not_doom_what_the_command_leaves():
    command = ["nohup", MANX, "batch", "-q", "--", "sh", "-c", f"{DAEMON}; read line"]
    with started(command, stdin=subprocess.PIPE) as (launcher, daemon):
        launcher.send_signal(signal.SIGHUP)
        launcher.communicate("\n", timeout=10)
    assert is_alive(int(daemon))
    os.kill(int(daemon), signal.SIGKILL)
    eventually(lambda: not groups_of(launcher.pid))


def test_a_killed_keeper_ends_the_job(privileged, name):
    with started(shell_job(name, f"{DAEMON}; sleep 60")) as (launcher, daemon):
        os.kill(keeper_of(launcher), signal.SIGKILL)
        assert launcher.wait(10) == 125
    assert not is_alive(int(daemon))
    assert not groups_of(launcher.pid)


@pytest.mark.parametrize("following", [("batch", "--", "true"), ("job", "list")])
def test_the_next_command_ends_an_abandoned_job_but_no_live_one(privileged, name, following):
    with started(shell_job(name, f"{DAEMON}; exec sleep 60")) as (launcher, daemon):
        manx(*following)
        assert is_alive(int(daemon))
        keeper = keeper_of(launcher)
        launcher.send_signal(signal.SIGSTOP)
        os.kill(keeper, signal.SIGKILL)
        launcher.kill()
    eventually(lambda: not is_alive(keeper))
    assert is_alive(int(daemon))
    manx(*following)
    assert not is_alive(int(daemon))
    assert not groups_of(launcher.pid)


@on_hybrid
def test_the_job_keeps_its_callers_limits(spare, name):
    disk = next(Path("/sys/block").glob("*/dev")).read_text().strip()
    for group in spare.values():
        group.mkdir()
    (spare["cpu"] / "cpu.cfs_quota_us").write_text("70000")
    (spare["blkio"] / "blkio.throttle.write_bps_device").write_text(f"{disk} {50 * MIB}")
    command = shell_job(name, "echo $$; exec sleep 60")
    with started(command, **entering(spare.values())) as (launcher, pid):
        groups = {each: group_of(int(pid), each) for each in FOLDERS}
        parents = spare | {"cpu": FOLDERS["cpu"]}
        assert groups == {each: parents[each] / f"manx-batch-{launcher.pid}" for each in FOLDERS}
        assert (groups["cpu"] / "cpu.cfs_quota_us").read_text() == "70000\n"
        throttle = groups["blkio"] / "blkio.throttle.write_bps_device"
        assert throttle.read_text() == f"{disk} {50 * MIB}\n"


@on_hybrid
@pytest.mark.parametrize("then", ["sleep 60", "true"])
def test_a_job_that_runs_out_of_memory_is_killed_whole_and_first(spare, name, then):
    spare["memory"].mkdir()
    (spare["memory"] / "memory.limit_in_bytes").write_text(str(200 * MIB))
    (spare["memory"] / "memory.swappiness").write_text("0")
    inside = entering([spare["memory"]])
    holder = f"held = b'x' * {120 * MIB}; print(flush=True); input()"
    script = f"{DAEMON}; {sys.executable} -S -c \"b'x' * {100 * MIB}\"; {then}"
    with (
        started([sys.executable, "-S", "-c", holder], stdin=subprocess.PIPE, **inside) as (web, _),
        started(shell_job(name, script), stderr=subprocess.PIPE, **inside) as (launcher, daemon),
    ):
        _, errors = launcher.communicate(timeout=20)
        assert web.poll() is None
    assert launcher.returncode == 137
    assert errors.endswith("It was killed because the kernel found no memory for it.\n")
    assert not is_alive(int(daemon))


def test_the_last_line_says_what_the_job_used(anyone):
    batch, options = anyone
    code = f"""
import tempfile, time
with tempfile.TemporaryFile(dir="/var/tmp") as file:
    file.write(b"x" * {32 * MIB})
while time.process_time() < 0.3: pass
"""
    command = [*batch, "/usr/bin/python3", "-S", "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, check=True, **options)
    line = (
        r"manx batch: batch-\d+ ran for (\S+) s, used (\S+) s of CPU and (\S+) MiB of memory, "
        r"read .* and wrote (\S+) MiB. It lost no time to the guard."
    )
    wall, cpu, memory, written = map(
        float, re.fullmatch(line, done.stderr.splitlines()[-1]).groups()
    )
    assert 0.3 <= cpu <= wall + 0.1
    assert 32 <= memory < 128
    assert 32 <= written < 40


def test_the_last_line_says_what_the_guard_did(privileged, name):
    losses = {"slowed_seconds": 1.5, "frozen_seconds": 2, "killed_because": "web needed memory"}
    with started(shell_job(name, "echo; sleep 60"), stderr=subprocess.PIPE) as (launcher, _):
        os.setxattr(listed(name)["group"], "trusted.manx.losses", json.dumps(losses).encode())
        _, errors = launcher.communicate(timeout=10)
    assert errors.endswith(
        "The guard slowed it for 1.5 s and froze it for 2.0 s. "
        "It was killed because web needed memory.\n"
    )


@pytest.mark.parametrize("bad", ["", "a/b", "a b", ".a", "a" * 65, "batch-12"])
def test_a_bad_name_is_refused(bad):
    done = manx("batch", "--name", bad, "--", "echo", "ran", check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert "--name" in done.stderr


def test_a_name_is_taken_only_while_its_job_runs(privileged, name):
    with started(shell_job(name, "echo; sleep 60")):
        done = manx("batch", "--name", name, "--", "echo", "ran", check=False)
        assert (done.returncode, done.stdout) == (125, "")
        assert "is running already" in done.stderr
        assert name in manx("job", "pause", "no-such-job", check=False).stderr
    manx("batch", "--name", name, "--", "true")


def test_a_job_is_paused_and_resumed(privileged, name):
    with started([MANX, "batch", "--name", name, "--", *SPINNER]) as (launcher, _):
        manx("job", "pause", name)
        before = listed(name)
        time.sleep(0.3)
        assert listed(name) == before
        assert re.search(rf"{name} +paused +1 ", manx("job", "list").stdout)
        manx("job", "resume", name)
        eventually(lambda: listed(name)["cpu_seconds"] > before["cpu_seconds"])
        assert listed(name)["state"] == "running"
    assert not groups_of(launcher.pid)


@pytest.mark.parametrize(
    ("trap", "number", "status"),
    [("exit 9", signal.SIGTERM, 9), ("", signal.SIGTERM, 137), ("", signal.SIGKILL, -9)],
)
def test_a_frozen_job_can_be_stopped(privileged, name, trap, number, status):
    script = f"trap '{trap}' TERM; {DAEMON}; sleep 60 & wait"
    with started(shell_job(name, script)) as (launcher, daemon):
        (group_of(int(daemon), "") / "cgroup.freeze").write_text("1")
        eventually(lambda: is_frozen(int(daemon)))
        assert listed(name)["state"] == "frozen"
        launcher.send_signal(number)
        assert launcher.wait(15) == status
    eventually(lambda: not is_alive(int(daemon)) and not groups_of(launcher.pid))


def test_ctrl_c_ends_all_of_a_paused_job(privileged, name):
    script = f"trap 'exit 9' INT; {DAEMON}; sleep 60 & wait"
    terminal, device = pty.openpty()
    with started(["setsid", "--ctty", *shell_job(name, script)], stdin=device) as (job, daemon):
        manx("job", "pause", name)
        os.write(terminal, b"\x03")
        assert job.wait(10) == 9
    os.close(terminal)
    os.close(device)
    assert not is_alive(int(daemon))


def test_a_new_group_is_adopted_and_shares_the_jobs_fate(spare, name, tmp_path):
    with moving_job(name, spare.values()) as (launcher, line):
        pid = int(line)
        eventually(lambda: set(listed(name)["adopted"]) == set(map(str, spare.values())))
        eventually(lambda: os.sched_getscheduler(pid) == os.SCHED_IDLE)
        assert {each: group_of(pid, each) for each in FOLDERS} == spare
        assert (group_of(pid, "cpu") / "cpu.idle").read_text() == "1\n"
        assert Path(f"/proc/{pid}/oom_score_adj").read_text() == "1000\n"

        (tmp_path / "manx.toml").write_text("lending.module = false")
        flags = ("--config", tmp_path / "manx.toml", "--state-dir", tmp_path, "--dry-run")
        assert f"{name}/{spare[''].name}" in manx("agent", *flags).stdout

        manx("job", "pause", name)
        assert is_frozen(pid)
        assert os.getxattr(spare[""], "trusted.manx.paused") == b"true"
        launcher.kill()
        eventually(lambda: not is_alive(pid))
    eventually(lambda: not any(group.exists() for group in spare.values()))


def test_a_process_that_moves_to_an_older_group_is_moved_back(spare, name):
    for group in spare.values():
        group.mkdir()
    with moving_job(name, spare.values()) as (launcher, pid):
        own = f"manx-batch-{launcher.pid}"
        eventually(lambda: all(group_of(int(pid), each).name == own for each in FOLDERS))
        eventually(lambda: os.sched_getscheduler(int(pid)) == os.SCHED_IDLE)
        assert listed(name)["adopted"] == []


def test_an_adopted_group_is_given_back_when_other_work_joins_it(spare, name):
    with moving_job(name, spare.values()) as (launcher, pid):
        eventually(lambda: len(listed(name)["adopted"]) == len(spare))
        with started(["sh", "-c", "echo; exec sleep 60"], **entering(spare.values())) as (other, _):
            eventually(lambda: all(group_of(int(pid), each) != spare[each] for each in FOLDERS))
            assert (group_of(other.pid, "cpu") / "cpu.idle").read_text() == "0\n"
            launcher.terminate()
            launcher.wait(10)
            assert other.poll() is None


def test_a_job_inside_a_job_goes_with_it(privileged, name):
    inner = shell_job(f"{name}-inner", f"{DAEMON}; sleep 60")
    with started([MANX, "batch", "--name", name, "--", *inner]) as (launcher, daemon):
        group = listed(f"{name}-inner")["group"]
        eventually(lambda: listed(name)["adopted"] == [group])
        launcher.kill()
    eventually(lambda: not is_alive(int(daemon)) and not groups_of(launcher.pid))
    assert not Path(group).exists()
