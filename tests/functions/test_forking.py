"""Forking is safe for real code."""

import glob
import json
import os
import socketserver
import subprocess
import sys
import threading

import pytest
from support import at_once, eventually, pairs, texts

HANDLERS = 6


def across_handlers(node, name, setup, expression, **fields):
    """Evaluates the expression once in each of several handlers. It may use IMPORTER, a pid."""
    main = f"def main(args):\n value = {expression}\n time.sleep(1.5)\n return [os.getpid(), value]"
    node.deploy(name, f"import os, time\nIMPORTER = os.getpid()\n{setup}\n{main}", **fields)
    results = at_once(lambda n: node.result(name, {"n": n}), range(HANDLERS))
    pids, values = zip(*results, strict=True)
    assert len(set(pids)) == HANDLERS
    return list(values)


def test_no_two_handlers_draw_the_same_random_numbers(node):
    setup = """
import random, numpy as np
own, modern, legacy = random.Random(), np.random.default_rng(), np.random.RandomState()
np.random.normal(), legacy.normal()
seeds = np.random.SeedSequence()
"""
    draws = (
        "[random.random(), own.random(), np.random.normal(), modern.random(), legacy.normal(), "
        "np.random.default_rng(seeds.spawn(1)[0]).random()]"
    )
    for column in zip(*across_handlers(node, "random", setup, draws), strict=True):
        assert len(set(column)) == HANDLERS


def test_a_generator_that_the_import_seeded_keeps_its_stream_in_every_handler(node):
    setup = """
import random, numpy as np
own, modern, legacy = random.Random(42), np.random.default_rng(42), np.random.RandomState(42)
random.seed(20_240_101), np.random.seed(7), modern.random()
"""
    draws = (
        "[own.randrange(1000), random.random(), np.random.normal(), modern.random(), "
        "legacy.normal()]"
    )
    program = f"import json\n{setup}\nprint(json.dumps({draws}))"
    expected = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert expected[0] == 654
    values = across_handlers(node, "seeded", setup, f"[{draws}, IMPORTER]")
    assert values == [[expected, values[0][1]]] * HANDLERS


@pytest.mark.parametrize(
    "seed",
    [
        "time.time_ns()",
        "time.time()",
        "time.time_ns() % 999_983",
        "os.urandom(16)",
        "int.from_bytes(os.urandom(3), 'big')",
        "os.getpid()",
        "random.randrange(2**20)",
        "int(np.random.randint(2**20))",
    ],
)
def test_a_generator_that_the_import_seeded_by_chance_differs_between_handlers(node, seed):
    setup = f"import random, numpy as np\nown = random.Random({seed})"
    assert len(set(across_handlers(node, "chance", setup, "own.random()"))) == HANDLERS


def test_what_an_import_left_unflushed_is_written_once(node, tmp_path):
    setup = f"log = open({str(tmp_path / 'log')!r}, 'a')\nlog.write('header\\n')"
    across_handlers(node, "appends", setup, "print('line', file=log, flush=True)")
    assert (tmp_path / "log").read_text().split() == ["header"] + ["line"] * HANDLERS


@pytest.mark.parametrize("threads", ["1", "2"])
def test_a_native_thread_pool_used_at_import_works_in_every_handler(start_node, threads):
    node = start_node(f'[functions.env]\nOPENBLAS_NUM_THREADS = "{threads}"')
    setup = "import numpy as np\nones = np.ones((400, 400))\nones @ ones"
    values = across_handlers(node, "blas", setup, "[(ones @ ones)[0, 0], IMPORTER]")
    assert values == [[400, values[0][1]]] * HANDLERS


def test_threads_started_at_import_run_in_every_handler(node):
    setup = """
from concurrent.futures import ThreadPoolExecutor
pool = ThreadPoolExecutor(1)
pool.submit(int).result()
"""
    values = across_handlers(node, "threads", setup, "pool.submit(abs, args['n']).result(5)")
    assert values == list(range(HANDLERS))
    reason = "/guest/threads will import it anew, because its import leaves threads"
    assert reason in node.log.read_text()


@pytest.fixture
def session_port():
    """A server whose connections must log in first, and that names the connection in each reply."""

    class Session(socketserver.StreamRequestHandler):
        def handle(self):
            if self.rfile.readline() == b"login\n":
                for line in self.rfile:
                    self.wfile.write(b"%d %s" % (self.client_address[1], line))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Session) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever).start()
        yield server.server_address[1]
        server.shutdown()


def test_a_connection_opened_at_import_is_never_shared(node, session_port):
    setup = f"""
import socket
link = socket.create_connection(("127.0.0.1", {session_port}))
link.send(b"login\\n")
"""
    ask = "link.send(b'%d\\n' % args['n']) and link.recv(99).decode().split()"
    connections, answers = zip(*across_handlers(node, "connected", setup, ask), strict=True)
    assert len(set(connections)) == HANDLERS
    assert list(map(int, answers)) == list(range(HANDLERS))


def test_a_database_opened_at_import_is_never_shared(node, tmp_path):
    setup = f"import sqlite3\ndb = sqlite3.connect({str(tmp_path / 'db')!r})"
    assert all(across_handlers(node, "database", setup, "IMPORTER == os.getpid()"))


def test_each_handler_has_its_own_position_in_a_file_opened_at_import(node, tmp_path):
    (tmp_path / "file").write_text("abcdefghij")
    setup = f"file = open({str(tmp_path / 'file')!r}, 'rb', 0)\nfile.read(1)"
    values = across_handlers(node, "reader", setup, "[file.read(1).decode(), IMPORTER]")
    assert values == [["b", values[0][1]]] * HANDLERS


@pytest.mark.parametrize(
    ("choice", "opens", "imports"), [("always", "os.pipe()", 1), ("never", "", HANDLERS)]
)
def test_an_annotation_overrides_the_choice_to_fork(node, choice, opens, imports):
    setup = f"{opens}\nHASH = hash('text')"
    annotations = pairs(share_import=choice)
    values = across_handlers(node, choice, setup, "[IMPORTER, HASH]", annotations=annotations)
    # Forks keep their interpreter's hash seed, so distinct hashes mean distinct interpreters.
    assert [len(set(column)) for column in zip(*values, strict=True)] == [imports, imports]


def test_a_collection_does_not_copy_the_templates_memory(node):
    setup = """
import gc, re
table = [[n] for n in range(500_000)]
def private_mib():
    gc.collect()
    rollup = open("/proc/self/smaps_rollup").read()
    return int(re.search(r"Private_Dirty: *(\\d+)", rollup)[1]) / 1024
"""
    # The table takes over 50 MiB.
    assert max(across_handlers(node, "table", setup, "private_mib()")) < 10


def test_a_lock_in_shared_memory_does_not_outlive_the_call_that_held_it(node):
    code = """
        import multiprocessing, time
        lock = multiprocessing.Lock()
        def main(args):
            with lock:
                time.sleep(args["seconds"])
    """
    node.deploy("locks", code, limits={"timeout": 500})
    assert [node.invoke("locks", {"seconds": seconds}).status for seconds in (9, 0)] == [502, 200]


def test_an_async_function_runs_on_the_loop_of_its_import(node):
    code = """
        import asyncio
        loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        async def main(args):
            return [await loop.run_in_executor(None, abs, -1)]
    """
    node.deploy("loop", code)
    assert node.result("loop") == [1]


def test_a_shared_imports_helper_process_outlives_its_handlers(node):
    code = """
        import os, subprocess
        helper = subprocess.Popen(["sleep", "60"])
        def main(args):
            return os._exit(1) if args else [helper.pid]
    """
    node.deploy("helped", code, annotations=pairs(share_import="always"))
    node.invoke("helped", {"exit": True}).expect(502)
    node.result("helped")
    assert len(node.processes("sleep")) == 1


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_works_inside_a_function(node, method):
    code = """
        import multiprocessing
        def square(n):
            return n * n
        def main(args):
            with multiprocessing.get_context(args["method"]).Pool(2) as pool:
                return pool.map(square, range(4))
    """
    node.deploy("pool", code)
    assert [node.result("pool", {"method": method}) for _ in range(2)] == [[0, 1, 4, 9]] * 2


def is_usable(python):
    check = [python, "-c", "import sys, _ctypes; assert sys.version_info >= (3, 8)"]
    return os.path.exists(python) and subprocess.run(check, capture_output=True).returncode == 0


PYENV = glob.glob(os.path.expanduser("~/.pyenv/versions/3*/bin/python"))


@pytest.mark.parametrize("python", sorted(filter(is_usable, ["/usr/bin/python3", *PYENV])))
def test_any_interpreter_serves_with_its_standard_library_alone(start_node, python):
    node = start_node(python=python)
    code = """
        import sys, threading, time
        def main(args):
            print("hi", end="")
            time.sleep(0.05)
            threading.Event().wait(0.05)
            return {**args, "python": sys.executable}
    """
    node.deploy("portable", code)
    record = node.invoke("portable", {"é": 1.5}).json
    assert record["response"]["result"] == {"é": 1.5, "python": python}
    assert texts(record) == ["stdout: hi"]
    assert node.metric("manx_invocation_blocked_seconds_sum") >= 0.099
    node.deploy("cycle", "def main(args):\n args['self'] = args\n return args")
    assert "RecursionError" in node.invoke("cycle").json["response"]["result"]["error"]


def test_a_thread_that_a_call_leaves_runs_between_calls(node, tmp_path):
    code = """
        import os, threading
        def main(args):
            threading.Timer(0.2, os.mkdir, [args["path"]]).start()
    """
    node.deploy("leaves", code)
    node.result("leaves", {"path": str(tmp_path / "made")})
    eventually((tmp_path / "made").exists)
