"""Handlers share an import, and only an action's oldest ready calls run."""

import os
import socket
import threading
import time

import pytest
from support import ECHO, annotation, at_once, eventually

from manx_tools import burst
from manx_tools.node import result_path
from manx_tools.processes import cpu_seconds, descendants

pytestmark = pytest.mark.alone

# Reports when it was really on a core, as the times at which a loop went round.
WORKER = """
    import os, time
    def main(args):
        time.sleep(args.get("sleep", 0))
        end, seen = time.thread_time() + args.get("spin", 0), set()
        while time.thread_time() < end:
            seen.add(int(time.monotonic() * 1000))
        return {"pid": os.getpid(), "ms": sorted(seen), "cores": len(os.sched_getaffinity(0))}
"""


def run_in_order(node, name, payloads):
    ids = [node.invoke_later(name, payload) for payload in payloads]
    return [node.record(activation)["response"]["result"] for activation in ids]


def test_globals_stay_warm_between_calls(node):
    code = "calls = []\ndef main(args):\n calls.append(1)\n return {'n': len(calls)}"
    node.deploy("counter", code)
    assert [node.result("counter")["n"] for _ in range(20)] == list(range(1, 21))


def test_handlers_grow_from_one_import_and_shrink_after_the_burst(start_node, tmp_path):
    node = start_node("[functions]\nspare_handler_seconds = 1")
    imports = tmp_path / "imports"
    code = f"\n    with open({str(imports)!r}, 'a') as file: file.write('x'){WORKER}"
    node.deploy("sleeper", code)
    pids = set(at_once(lambda _: node.result("sleeper", {"sleep": 1})["pid"], range(40)))
    assert len(pids) == 40
    assert imports.read_text() == "x"
    eventually(lambda: len(node.processes()) == 2)
    assert node.result("sleeper")["pid"] in pids


def test_only_the_oldest_calls_run(two_cores):
    two_cores.deploy("worker", WORKER)
    spans = [result["ms"] for result in run_in_order(two_cores, "worker", [{"spin": 0.15}] * 6)]
    for index, span in enumerate(spans):
        assert sum(other[0] <= span[0] < other[-1] for other in spans) <= 2
        assert all(older[0] <= span[0] for older in spans[: max(index - 1, 0)])
    assert spans[1][0] < spans[0][-1]


def test_an_older_call_that_wakes_takes_the_core_from_a_younger(one_core):
    one_core.deploy("worker", WORKER)
    older, younger = run_in_order(one_core, "worker", [{"sleep": 0.2, "spin": 0.2}, {"spin": 0.6}])
    assert younger["ms"][0] < older["ms"][0] < older["ms"][-1] < younger["ms"][-1]
    # Shared fairly, the younger would be seen in about half of these 400 ms.
    assert sum(older["ms"][0] < ms < older["ms"][-1] for ms in younger["ms"]) < 40


def test_older_calls_do_not_hold_one_until_its_lock_lapses(two_cores):
    code = """
        import os, time, redis
        store = redis.Redis.from_url(os.environ["REDIS_URL"])
        def spin(seconds):
            end = time.thread_time() + seconds
            while time.thread_time() < end:
                pass
        def main(args):
            if "older" in args:
                while not store.exists("lock"):
                    time.sleep(0.01)
                return spin(3)
            store.set("lock", 1, px=2000)
            spin(0.5)
            return [store.delete("lock")]
    """
    two_cores.deploy("locks", code)
    for _ in range(2):
        two_cores.invoke_later("locks", {"older": True})
    eventually(lambda: two_cores.metric("manx_handlers", state="blocked") == 2)
    assert two_cores.result("locks") == [1]


@pytest.fixture(scope="module")
def silent_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


@pytest.mark.parametrize(
    "wait",
    [
        "time.sleep(9)",
        "socket.create_connection(('127.0.0.1', args['port'])).recv(1)",
        "urllib.request.urlopen(f'http://127.0.0.1:{args[\"port\"]}', timeout=9)",
        "subprocess.run(['sleep', '9'])",
        "subprocess.check_output(['sleep', '9'])",
        "lock = threading.Lock(); lock.acquire(); lock.acquire()",
        "threading.Event().wait(9)",
        "asyncio.run(asyncio.sleep(9))",
        "ctypes.CDLL(None).syscall(7, 0, 0, 9000)",
    ],
)
def test_a_call_that_waits_gives_its_place_up(start_node, silent_port, wait):
    node = start_node("[dispatch]\ncores = 1\n[server]\ndrain_seconds = 0")
    imports = "import asyncio, ctypes, socket, subprocess, threading, time, urllib.request"
    node.deploy("waits", f"{imports}\ndef main(args):\n if args:\n  {wait}")
    waiting = [node.invoke_later("waits", {"port": silent_port}) for _ in range(3)]
    assert node.result("waits") == {}
    assert [node.get(f"activations/{activation}").status for activation in waiting] == [404] * 3
    eventually(lambda: node.metric("manx_handlers", state="blocked") == 3, seconds=3)


def test_a_history_of_computing_does_not_idle_cores_once_calls_wait(one_core):
    one_core.deploy("worker", WORKER)
    for _ in range(5):
        one_core.result("worker", {"spin": 0.01})
    results = at_once(lambda _: one_core.result("worker", {"sleep": 1}), range(20))
    assert len({result["pid"] for result in results}) == 20


def test_a_backlog_of_computing_does_not_become_a_crowd_of_handlers(two_cores):
    two_cores.deploy("worker", WORKER)
    for _ in range(5):
        two_cores.result("worker", {"sleep": 0.002, "spin": 0.01})
    request = burst.post(result_path("worker"), two_cores.key, {"sleep": 0.002, "spin": 0.01})
    burst.fire(two_cores.port, [request] * 100)
    assert two_cores.metric("manx_handlers") <= 25


@pytest.mark.parametrize(
    "stall", ["time.sleep(2)", "while time.monotonic() < end: pass", "os._exit(1)"]
)
def test_brief_calls_queued_behind_one_that_stalls_are_run_elsewhere(two_cores, stall):
    code = f"import os, time\ndef main(args):\n end = time.monotonic() + 2\n if args:\n  {stall}"
    two_cores.deploy("brief", code)
    quick = burst.post(result_path("brief"), two_cores.key, {})
    for _ in range(3):
        burst.fire(two_cores.port, [quick] * 50)
    slow = burst.post(result_path("brief"), two_cores.key, {"stall": True})
    with socket.create_connection(("127.0.0.1", two_cores.port)) as connection:
        threading.Timer(burst.SETTLE_SECONDS, connection.sendall, [slow]).start()
        assert burst.fire(two_cores.port, [quick] * 200).slowest_ms < 1500
        assert connection.recv(12) in (b"HTTP/1.1 200", b"HTTP/1.1 502")


def test_more_actions_than_cores_all_make_progress(one_core):
    names = [f"worker{number}" for number in range(6)]
    for name in names:
        one_core.deploy(name, WORKER)
    spans = at_once(lambda name: one_core.result(name, {"spin": 0.2})["ms"], names)
    assert max(span[0] for span in spans) < min(span[-1] for span in spans)


def test_cores_follow_the_load_and_a_loan_is_taken_back(two_cores):
    for name in ("first", "second"):
        two_cores.deploy(name, WORKER)
    backlog = [two_cores.invoke_later("first", {"spin": 0.5}) for _ in range(4)]
    eventually(lambda: two_cores.metric("manx_owned_cores", action="first") == 1)
    assert two_cores.metric("manx_handlers", action="first", state="running") == 2
    two_cores.invoke_later("second", {"spin": 3})
    eventually(lambda: two_cores.metric("manx_handlers", action="first", state="held") == 1)
    for activation in backlog:
        two_cores.record(activation)
    eventually(lambda: two_cores.metric("manx_owned_cores", action="second") == 1)
    eventually(lambda: two_cores.metric("manx_owned_cores", action="first") == 0)


def test_handlers_keep_to_the_granted_cores_and_follow_a_change(two_cores):
    two_cores.deploy("worker", WORKER)
    assert two_cores.result("worker")["cores"] == 2
    os.sched_setaffinity(two_cores.process.pid, {min(os.sched_getaffinity(0))})
    eventually(lambda: two_cores.metric("manx_cores") == 1)
    assert two_cores.result("worker")["cores"] == 1


def test_pinning_gives_each_running_call_one_core(start_node):
    node = start_node("[dispatch]\npin_handlers = true")
    node.deploy("worker", WORKER)
    assert node.result("worker")["cores"] == 1


def test_idle_actions_are_unloaded_to_fit_the_budget_oldest_first(start_node):
    node = start_node("[functions]\nmemory_budget_mib = 150")
    for number in range(4):
        node.deploy(f"large{number}", f"\n    held = b'x' * 50 * 2**20{WORKER}")
        node.result(f"large{number}")
    eventually(lambda: len(node.processes()) == 4)
    assert [node.metric("manx_handlers", action=f"large{n}") for n in range(4)] == [0, 0, 1, 1]
    assert annotation(node.invoke("large0").expect(200).json, "initTime") is not None


def test_old_revisions_and_unused_actions_leave_no_process(start_node):
    node = start_node("[functions]\nkeep_alive_seconds = 2")
    node.deploy("worker", WORKER)
    running = node.invoke_later("worker", {"sleep": 0.5})
    node.deploy("worker", ECHO)
    assert node.result("worker") == {}
    assert node.record(running)["response"]["success"]
    assert list(node.data_dir.glob("*/code/*"))
    eventually(lambda: not node.processes())
    # The root interpreter, its parent, and a spare cell's keeper with its first process.
    eventually(lambda: len(descendants(node.process.pid)) == 4)
    eventually(lambda: not list(node.data_dir.glob("*/code/*")))


def test_actions_take_turns_at_the_limit_of_handlers(start_node):
    node = start_node("[functions]\nmax_handlers = 2")
    for number in range(5):
        node.deploy(f"worker{number}", WORKER)
    results = at_once(lambda n: node.result(f"worker{n % 5}", {"sleep": 0.02}), range(30))
    assert len(results) == 30
    assert node.metric("manx_handlers") <= 2


def test_a_backlog_at_the_limit_of_handlers_does_not_starve_another_action(start_node):
    node = start_node("[functions]\nmax_handlers = 4\n[server]\ndrain_seconds = 0")
    node.deploy("worker", WORKER)
    node.deploy("echo", ECHO)
    for _ in range(80):
        node.invoke_later("worker", {"sleep": 0.2})
    assert node.result("echo") == {}
    assert node.metric("manx_waiting_invocations", action="worker") > 40


def test_metrics_split_time_into_queued_running_and_blocked(one_core):
    one_core.deploy("worker", WORKER)
    run_in_order(one_core, "worker", [{"spin": 0.3}, {"sleep": 0.5}])
    queued, running, blocked = (
        one_core.metric(f"manx_invocation_{part}_seconds_sum", action="worker")
        for part in ("queued", "running", "blocked")
    )
    assert queued > 0.2
    assert running >= 0.3
    assert 0.5 <= blocked < 0.7
    assert one_core.metric("manx_invocation_seconds_bucket", le="+Inf") == 2
    assert one_core.metric("manx_invocations_total", status="success") == 2
    assert one_core.metric("manx_cold_starts_total") == 1
    one_core.cli("action", "delete", "worker")
    assert one_core.metric("manx_invocations_total") == 0


def test_an_idle_node_uses_almost_no_cpu(start_node):
    node = start_node()
    node.deploy("echo", ECHO)
    burst.fire(node.port, [burst.post(result_path("echo"), node.key, {})] * 200)
    before = cpu_seconds(node.process.pid)
    time.sleep(1)
    assert cpu_seconds(node.process.pid) - before < 0.05
