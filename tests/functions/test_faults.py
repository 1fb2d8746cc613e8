"""A function that misbehaves fails alone, on time, with a record that says why."""

import os
import signal
import time

import pytest
from support import ECHO, annotation, at_once, error_of, eventually, is_alive, read_proc, texts

from manx_tools.processes import descendants

APPLICATION, DEVELOPER = "application error", "action developer error"

# Runs the statement in its payload.
OBEDIENT = """
    import ctypes, os, signal, subprocess, sys, threading, time
    def main(args):
        scope = {**globals(), "result": {"pid": os.getpid()}}
        exec(args.get("do", ""), scope)
        return scope["result"]
"""
GROWS = "kept = []\nwhile len(kept) < 2000: kept.append(b'x' * 2**20)"
CHILD_GROWS = "os.wait() if os.fork() else [b'x' * 2**28, time.sleep(9)]"


@pytest.fixture(scope="module", autouse=True)
def obedient(node):
    node.deploy("obedient", OBEDIENT, limits={"timeout": 3000, "memory": 128, "logs": 1})


@pytest.mark.parametrize(
    ("statement", "status", "words"),
    [
        ("raise ValueError('boom')", APPLICATION, "ValueError: boom"),
        ("result = {'error': 'refused'}", APPLICATION, "refused"),
        ("result = {'a': 'x' * 2**20}", APPLICATION, "exceeded the allowed length"),
        ("result = {'a': 'x' * 2**24}", APPLICATION, "exceeded the allowed length"),
        ("result = 'text'", DEVELOPER, "valid JSON"),
        ("result = {'a': {1}}", DEVELOPER, "set is not JSON serializable"),
        ("result = {'a': float('nan')}", DEVELOPER, "Out of range"),
        ("result['self'] = result", DEVELOPER, "RecursionError"),
        ("sys.exit(3)", DEVELOPER, "exited with status 3"),
        ("os._exit(0)", DEVELOPER, "exited with status 0"),
        ("ctypes.string_at(0)", DEVELOPER, "SIGSEGV"),
        ("bytearray(2**60)", DEVELOPER, "exhausted its memory"),
        (GROWS, DEVELOPER, "limit is 128 MB"),
        (CHILD_GROWS, DEVELOPER, "limit is 128 MB"),
    ],
)
def test_a_failure_is_explained_and_its_neighbour_is_unharmed(node, statement, status, words):
    neighbour = node.invoke_later("obedient", {"do": "time.sleep(0.2)"})
    record = node.invoke("obedient", {"do": f"print('before')\n{statement}"}).expect(502).json
    assert error_of(record)[0] == status
    assert words in error_of(record)[1]
    assert texts(record)[0] == "stdout: before"
    assert node.record(neighbour)["response"]["success"]
    assert node.invoke("obedient").expect(200).json["logs"] == []


def test_an_exception_leaves_its_traceback_and_the_handler(node):
    pid = node.result("obedient")["pid"]
    log = "\n".join(texts(node.invoke("obedient", {"do": "1 / 0"}).json))
    assert "in main" in log
    assert "stderr: ZeroDivisionError" in log
    assert "manx_handler" not in log
    assert node.result("obedient")["pid"] == pid


@pytest.mark.parametrize(
    "hang",
    [
        "time.sleep(60)",
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\nwhile True: pass",
        "os.kill(os.getpid(), signal.SIGSTOP)",
        "while True: print('x' * 100)",
    ],
)
def test_a_hang_ends_on_time_with_everything_it_started(node, hang):
    node.deploy("hangs", OBEDIENT, limits={"timeout": 400})
    start = "subprocess.Popen(['sleep', '60'], start_new_session=True)"
    record = node.invoke("hangs", {"do": f"{start}\n{hang}"}).expect(502).json
    message = "The action exceeded its time limits of 400 milliseconds."
    assert error_of(record) == (DEVELOPER, message)
    assert annotation(record, "timeout") is True
    assert 400 <= record["duration"] < 2000
    eventually(lambda: not node.processes("sleep"))


def test_spinning_calls_on_every_core_do_not_hold_up_another_action(one_core):
    one_core.deploy("spins", OBEDIENT, limits={"timeout": 2000})
    one_core.deploy("echo", ECHO)
    spinning = one_core.invoke_later("spins", {"do": "while True: pass"})
    eventually(lambda: one_core.metric("manx_handlers", action="spins", state="running"))
    assert one_core.result("echo", {"a": 1}) == {"a": 1}
    assert one_core.get(f"activations/{spinning}").status == 404


def test_time_held_behind_a_hung_call_does_not_count_against_a_call(one_core):
    one_core.deploy("spins", OBEDIENT, limits={"timeout": 1000})
    one_core.invoke_later("spins", {"do": "time.sleep(0.2)\nwhile True: pass"})
    work = "time.sleep(0.3)\nend = time.thread_time() + 0.3\nwhile time.thread_time() < end: pass"
    assert one_core.invoke("spins", {"do": work}).json["response"]["success"]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("def main(:", "SyntaxError"),
        ("import missing_module", "No module named 'missing_module'"),
        ("def other(args): pass", "no function named 'main'"),
        ("import os\nos._exit(4)", "exited with status 4"),
        ("import time\ntime.sleep(60)", "1000 milliseconds during initialization"),
        ("import time\na = b'x' * 2**28\ntime.sleep(60)", "limit is 128 MB"),
    ],
)
def test_a_failed_import_fails_every_call_that_waits_for_it(node, code, words):
    node.deploy("broken", code, limits={"timeout": 1000, "memory": 128})
    for reply in at_once(lambda _: node.invoke("broken"), range(4)):
        assert error_of(reply.expect(502).json)[0] == DEVELOPER
        assert words in error_of(reply.json)[1]


def test_a_failed_import_is_tried_again_by_the_next_call(node, tmp_path):
    node.deploy("flaky", f"open({str(tmp_path / 'needed')!r}).close()\n{ECHO}")
    assert "FileNotFoundError" in "".join(node.invoke("flaky").expect(502).json["logs"])
    (tmp_path / "needed").touch()
    assert node.result("flaky") == {}


def test_a_handler_that_dies_at_every_fork_does_not_loop_for_ever(node):
    code = f"import os\nos.register_at_fork(after_in_child=lambda: os._exit(5))\n{ECHO}"
    node.deploy("dies", code)
    assert "status 5" in error_of(node.invoke("dies").json)[1]


def test_a_flood_of_output_is_cut_at_the_limit(node):
    record = node.invoke("obedient", {"do": "for _ in range(300): print('x' * 100_000)"}).json
    assert record["response"]["success"]
    assert "Logs were truncated" in record["logs"][-1]
    assert sum(map(len, record["logs"][:-1])) <= 2**20
    assert node.invoke("obedient").json["logs"] == []


def test_every_way_of_printing_lands_in_its_own_calls_log(node):
    code = """
        import ctypes, os, subprocess, sys
        print("imported")
        libc = ctypes.CDLL(None)
        def main(args):
            n = args["n"]
            [
                lambda: None,
                lambda: print(n),
                lambda: print(n, end=""),
                lambda: print(n, end="", file=sys.stderr),
                lambda: os.write(1, b"%d" % n),
                lambda: libc.printf(b"%d", n),
                lambda: sys.stdout.buffer.write(b"%d" % n),
                lambda: subprocess.run(["echo", str(n)]) if n % 64 == 7 else print(n),
            ][n % 8]()
            return args
    """
    node.deploy("printer", code)
    assert texts(node.invoke("printer", {"n": 1}).json) == ["stdout: imported", "stdout: 1"]
    for n, reply in enumerate(at_once(lambda n: node.invoke("printer", {"n": n}), range(2000), 32)):
        stream = "stderr" if n % 8 == 3 else "stdout"
        assert texts(reply.json) == ([f"{stream}: {n}"] if n % 8 else [])


def test_a_process_that_a_function_forks_cannot_answer_for_it(node):
    statement = "pid = os.fork()\nresult = {'child': pid == 0}\npid and os.waitpid(pid, 0)"
    assert [node.result("obedient", {"do": statement}) for _ in range(3)] == [{"child": False}] * 3


def test_a_function_that_ruins_its_ring_harms_only_itself(node):
    statement = """
for line in open('/proc/self/maps'):
    if 'manx-ring' in line:
        start = int(line.split('-')[0], 16)
        ctypes.memmove(start, b'\\x03\\0\\0\\0\\xff\\xff\\xff\\xff' * 512, 4096)
time.sleep(60)
"""
    node.deploy("vandal", OBEDIENT, limits={"timeout": 300})
    assert node.invoke("vandal", {"do": statement}).status == 502
    assert node.invoke("obedient").status == 200


@pytest.mark.parametrize(
    "generation", range(6), ids=["outer", "root", "base", "keeper", "template", "handler"]
)
def test_the_node_recovers_when_an_idle_process_is_killed(start_node, generation):
    node = start_node()
    node.deploy("echo", f"import numpy\n{ECHO}")
    node.result("echo")
    family = node.processes()[-1:]
    while (parent := int(read_proc(family[0], "stat").split()[3])) != node.process.pid:
        family.insert(0, parent)
    assert len(family) == 6
    os.kill(family[generation], signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, family[generation:])))
    time.sleep(0.05)
    assert node.result("echo", {"a": 1}) == {"a": 1}


def test_long_lines_arrive_whole_though_their_calls_are_held(one_core):
    code = "def main(args):\n for _ in range(4): print('x' * 1_000_000)"
    one_core.deploy("long", code)
    for reply in at_once(lambda _: one_core.invoke("long"), range(16), 8):
        assert [len(text) for text in texts(reply.json)] == [1_000_008] * 4


@pytest.mark.parametrize(
    "setup", ["log = open('/dev/stdout', 'a', 1)", "log = os.fdopen(os.dup(1), 'w', 1)"]
)
def test_a_copy_of_standard_output_made_at_import_reaches_the_log(node, setup):
    node.deploy("copied", f"import os\n{setup}\ndef main(args): print('line', file=log)")
    assert texts(node.invoke("copied").json) == ["stdout: line"]


def test_memory_shared_with_a_functions_own_children_counts_once(node):
    statement = """
data = b'x' * 80 * 2**20
for _ in range(3):
    if not os.fork():
        time.sleep(1.2)
        os._exit(0)
for _ in range(3): os.wait()
"""
    assert node.invoke("obedient", {"do": statement}).json["response"]["success"]


def test_orphans_that_nothing_waits_for_do_not_pile_up(node):
    node.deploy("litters", OBEDIENT)
    pid = node.result("litters", {"do": "os.system('true &' * 150)"})["pid"]
    eventually(lambda: node.result("litters")["pid"] != pid)


def test_a_functions_subprocess_ends_even_if_the_root_interpreter_is_killed(start_node):
    node = start_node()
    node.deploy("starts", OBEDIENT)
    node.result("starts", {"do": "subprocess.Popen(['sleep', '60'], start_new_session=True)"})
    (pid,) = node.processes("sleep")
    os.kill(descendants(node.process.pid)[0], signal.SIGKILL)
    eventually(lambda: not is_alive(pid))
