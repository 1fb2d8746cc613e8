"""`manx batch`"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from support import eventually, is_alive, manx

from manx_tools.node import MANX
from manx_tools.processes import cpu_seconds

pytestmark = pytest.mark.alone

SPINNER = [sys.executable, "-S", "-c", "print(flush=True)\nwhile True: pass"]
NOBODY = 65534


@pytest.fixture
def privileged():
    if warning := manx("batch", "--", "true").stderr:
        pytest.skip(warning)


def groups_of(pid):
    root = Path("/sys/fs/cgroup")
    return [*root.glob(f"manx-batch-{pid}"), *root.glob(f"*/manx-batch-{pid}")]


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


def test_the_group_goes_even_if_the_job_leaves_a_process(privileged):
    script = "sleep 30 >/dev/null & echo $!; read line"
    with started([MANX, "batch", "--", "sh", "-c", script], stdin=subprocess.PIPE) as (
        process,
        left,
    ):
        assert (groups_of(process.pid)[0] / "cpu.idle").read_text() == "1\n"
        process.communicate("\n")
    try:
        assert not groups_of(process.pid)
        assert is_alive(int(left))
    finally:
        os.kill(int(left), signal.SIGKILL)


def test_a_killed_launcher_takes_its_job_along_and_the_next_removes_its_group(privileged):
    with started([MANX, "batch", "--", "sh", "-c", "echo $$; exec sleep 30"]) as (process, job):
        process.kill()
    eventually(lambda: not is_alive(int(job)))
    assert groups_of(process.pid)
    manx("batch", "--", "true")
    assert not groups_of(process.pid)


def test_without_privileges_the_job_is_still_idle_and_the_weakness_is_named():
    user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        command = [shutil.copy(MANX, folder), "batch", "--", "cat", "/proc/self/stat"]
        done = subprocess.run(
            command, capture_output=True, text=True, check=True, cwd=folder, **user
        )
    assert int(done.stdout.split()[40]) == os.SCHED_IDLE
    assert "yields only to work in its own session or cgroup" in done.stderr
