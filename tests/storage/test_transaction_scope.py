"""Whatever writes inside a transaction is part of it or is refused, and nothing else is."""

import textwrap
import time

import pytest
from support import at_once, error_of, eventually, pairs, zipped
from support.storage import Wire, storage_url

from manx_tools.node import ROOT
from manx_tools.redis_server import connect

OK, QUEUED = b"+OK\r\n", b"+QUEUED\r\n"
# `do` runs in the transaction, whose client is `given`. `before` and `after` run around it.
PROGRAM = """
import asyncio, base64, multiprocessing, os, subprocess, sys, threading, time, urllib.request
from concurrent.futures import ThreadPoolExecutor
import manx, redis, redis.asyncio
URL = os.environ["REDIS_URL"]
store, executor = redis.Redis.from_url(URL), ThreadPoolExecutor(1)
# It fills the low descriptors first, so that one of its connections has the number of the bell.
CHILD = '''
import redis, sys
clients = [redis.Redis.from_url(sys.argv[1], single_connection_client=True) for _ in range(24)]
for client in clients: client.incr("n")
client.decrby("n", 23)
'''
def add(client=None):
    (client or store).incr("n")
def finish(worker):
    worker.start()
    worker.join()
async def add_async():
    async with redis.asyncio.Redis.from_url(URL) as client:
        await client.incr("n")
def post(path):
    key = base64.b64encode(os.environ["__OW_API_KEY"].encode()).decode()
    return f"{os.environ['__OW_API_HOST']}/api/v1/namespaces/_/{path}", "Basic " + key
def call_over_http(path):
    url, key = post(path)
    urllib.request.urlopen(urllib.request.Request(url, b"", {"Authorization": key})).read()
def call_from_child(path):
    code = "import sys, urllib.request as it; _, url, key = sys.argv;"
    code += "it.urlopen(it.Request(url, b'', {'Authorization': key})).read()"
    subprocess.run([sys.executable, "-c", code, *post(path)], check=True)
def main(args):
    def run(step, given=store):
        globals()["given"] = given
        exec(args.get(step, ""), globals())
    run("before")
    if os.environ["__OW_ACTION_NAME"].endswith("partly"):
        manx.transaction(store, lambda given: run("do", given))
    else:
        run("do")
    run("after")
    return {"pid": os.getpid()}
"""
WAYS = {
    "pipeline": "assert given.pipeline(transaction=False).incr('n').execute() == [1]",
    "multi": "assert given.pipeline().incr('n').get('n').execute() == [1, b'1']",
    "watch": "given.transaction(lambda pipe: (pipe.get('n'), pipe.multi(), add(pipe)), 'n')",
    "outer client": "add(store)",
    "new client": "add(redis.Redis.from_url(URL, protocol=2))",
    "asyncio": "asyncio.run(add_async())",
    "thread": "finish(threading.Thread(target=add))",
    "executor": "executor.submit(add).result()",
    "callee": "manx.invoke('plain', {'do': 'add()'})",
    "nested": "manx.transaction(store, add)",
}
PROCESSES = {
    "subprocess": "subprocess.run([sys.executable, '-c', CHILD, URL], check=True)",
    "shell": "assert os.system('redis-cli --no-auth-warning -u ' + URL.replace('//:', '//default:')"
    " + ' incr n | cat') == 0",
    "fork": "finish(multiprocessing.get_context('fork').Process(target=add))",
    "child's call": "call_from_child('actions/adds?blocking=true')",
}
SWALLOWED = "\ntry: {}\nexcept Exception: pass"


@pytest.fixture(scope="module")
def node(node):
    keyed = pairs(provide_api_key=True)
    node.deploy("partly", PROGRAM, annotations=keyed)
    node.deploy("whole", PROGRAM, annotations=keyed + pairs(transaction=True))
    node.deploy("plain", PROGRAM)
    node.deploy("adds", PROGRAM, parameters=pairs(do="add()"))
    node.storage = storage_url(node)
    return node


@pytest.fixture
def store(node):
    with connect(node.storage) as client:
        client.delete("n", "a", "b", "started")
        yield client


def failure(node, action, **payload):
    return str(error_of(node.invoke(action, payload).expect(502).json)[1])


@pytest.mark.parametrize(
    ("action", "way"),
    [(action, way) for action in ("partly", "whole") for way in WAYS]
    + [("whole", way) for way in PROCESSES],
)
def test_a_write_is_undone_or_committed_with_it(node, store, action, way):
    do, before = (WAYS | PROCESSES)[way], "executor.submit(store.ping).result()"
    assert "ZeroDivisionError" in failure(node, action, before=before, do=do + "; 1 / 0")
    assert store.get("n") is None
    node.result(action, {"before": before, "do": do + "; assert given.get('n') == b'1'"})
    assert store.get("n") == b"1"


@pytest.mark.parametrize("action", ["partly", "whole"])
@pytest.mark.parametrize("multi", [False, True])
def test_transfers_by_pipeline_are_each_made_once(node, store, action, multi):
    store.mset({"a": 1000, "b": 0})
    do = f"given.get('a'); given.pipeline({multi}).decr('a').incr('b').execute()"
    at_once(lambda _: node.result(action, {"do": do}), range(24), threads=4)
    assert store.mget("a", "b") == [b"976", b"24"]


@pytest.mark.parametrize(
    ("before", "do", "cause"),
    [
        *(("", PROCESSES[way], "another process") for way in ("subprocess", "shell", "fork")),
        ("pool = multiprocessing.Pool(1)", "pool.apply(add)", "another process"),
        ("", "call_over_http('actions/adds?blocking=true')", "with manx.invoke"),
        ("", 'given.pipeline().eval(\'redis.call("INCR", "n")\', 0).execute()', "EVAL cannot"),
        ("", "add()" + SWALLOWED.format("store.eval('return 1', 0)"), "EVAL cannot"),
        ("", "add()" + SWALLOWED.format("manx.transaction(store, lambda _: 1 / 0)"), "inside it"),
        ("", "add()" + SWALLOWED.format("manx.invoke('whole', {'do': '1 / 0'})"), "inside it"),
    ],
)
def test_what_cannot_be_part_of_one_over_part_of_a_function_is_refused(
    node, store, before, do, cause
):
    assert cause in failure(node, "partly", before=before, do=do)
    assert store.get("n") is None


def test_a_thread_outside_is_not_undone_with_it(node, store):
    before = """
        go = threading.Event()
        other = threading.Thread(target=lambda: (go.wait(), store.incr("a")))
        other.start()
    """
    do = "add(); go.set(); time.sleep(0.05); 1 / 0"
    assert "ZeroDivision" in failure(node, "partly", before=textwrap.dedent(before), do=do)
    eventually(lambda: store.mget("n", "a") == [None, b"1"])


def test_a_worker_from_before_that_it_waits_for_is_refused(node, store):
    before = """
        import manx._scope
        manx._scope.PATIENCE_SECONDS = 0.1
        from multiprocessing.pool import ThreadPool
        workers = ThreadPool(1)
    """
    node.deploy("impatient-partly", PROGRAM)
    cause = failure(
        node, "impatient-partly", before=textwrap.dedent(before), do="workers.apply(add)"
    )
    assert ("outside a transaction" in cause, store.get("n")) == (True, None)


def test_threads_each_have_their_own(node, store):
    before = """
        def work(number):
            def body(given):
                store.set("n", int(store.get("n") or 0) + 1)
                assert number % 2
            try:
                manx.transaction(store, body)
            except AssertionError:
                pass
            store.incr("a")
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(20)))
    """
    node.result("plain", {"before": textwrap.dedent(before)})
    assert store.mget("n", "a") == [b"10", b"20"]


@pytest.mark.parametrize("action", ["partly", "whole"])
def test_other_calls_are_not_caught_in_it(node, store, action):
    def call(number):
        do = "add(); given.pipeline().incr('a').execute(); time.sleep(0.005)"
        node.invoke(action, {"do": do + "; 1 / 0" * (number % 2)})
        node.result("plain", {"do": "store.incr('b')"})

    at_once(call, range(16), threads=4)
    assert store.mget("n", "a", "b") == [b"8", b"8", b"16"]


LATE = "lambda: (time.sleep(0.2), add())"


@pytest.mark.parametrize(
    ("action", "do"),
    [
        ("partly", f"threading.Thread(target={LATE}).start(); 1 / 0"),
        ("whole", f"threading.Thread(target={LATE}).start(); 1 / 0"),
        ("whole", f"multiprocessing.get_context('fork').Process(target={LATE}).start()"),
    ],
)
def test_what_it_leaves_running_does_not_write_in_a_later_call(node, store, action, do):
    name = f"lone-{action}"
    node.deploy(name, PROGRAM, annotations=pairs(transaction=action == "whole"))
    node.invoke(name, {"do": do})
    node.result(name, {"do": "time.sleep(0.4); given.set('a', 1)"})
    assert store.mget("n", "a") == [None, b"1"]


def test_a_call_that_outlives_its_caller_is_still_part_of_it(node, store):
    node.deploy("hasty", PROGRAM)
    late = "threading.Timer(0.05, manx.invoke, ['adds']).start()"
    wait = "for _ in range(250): given.get('n') or time.sleep(0.02)"
    do = f"manx.invoke('hasty', {{'do': {late!r}}})\n{wait}\nassert not given.get('n'), 'joined'"
    assert "joined" in failure(node, "whole", do=do)
    assert store.get("n") is None


@pytest.mark.parametrize("do", ["add(); 1 / 0", "executor.submit(add).result()"])
def test_a_handler_that_can_have_left_nothing_unfinished_is_kept(node, store, do):
    node.deploy("kept", PROGRAM, annotations=pairs(transaction=True))
    first = node.result("kept")
    node.invoke("kept", {"do": do})
    assert node.result("kept") == first


def test_a_task_that_a_failure_left_on_the_event_loop_does_not_write_later(node, store):
    code = """
        import asyncio, os, redis
        store = redis.Redis.from_url(os.environ["REDIS_URL"])
        async def main(args):
            if args:
                asyncio.get_running_loop().call_later(0.01, store.incr, "n")
                return {"error": "no"}
            await asyncio.sleep(0.05)
    """
    node.deploy("looping", code, annotations=pairs(transaction=True))
    assert failure(node, "looping", fails=True) == "no"
    node.result("looping")
    assert store.get("n") is None


@pytest.mark.parametrize(
    ("action", "start"),
    [
        ("partly", "manx.start('adds')"),
        ("whole", "manx.start('adds')"),
        ("whole", "call_over_http('actions/adds')"),
    ],
)
def test_a_call_that_it_does_not_wait_for_starts_only_at_the_commit(node, store, action, start):
    assert "ZeroDivisionError" in failure(node, action, do=f"{start}; 1 / 0")
    slow = f"given.get('a'); {start}; time.sleep(0.02); given.incr('a')"
    at_once(lambda _: node.result(action, {"do": slow}), range(3))
    eventually(lambda: int(store.get("n") or 0) >= 3)
    time.sleep(0.1)
    assert store.get("n") == b"3"


def test_it_cannot_fire_a_trigger(node):
    node.write("triggers/bell").expect(200)
    assert "409" in failure(node, "whole", do="call_over_http('triggers/bell')")


def test_a_process_that_the_import_left_is_refused(node, store):
    code = PROGRAM + "helper = subprocess.Popen(['cat'], stdin=subprocess.PIPE)"
    node.deploy("accompanied", code, annotations=pairs(transaction=True))
    assert "import left a process" in failure(node, "accompanied", do="add()")
    assert store.get("n") is None


def test_an_action_with_another_redis_is_refused(node):
    url = [{"key": "REDIS_URL", "value": "redis://elsewhere.invalid", "init": True}]
    node.deploy("astray", PROGRAM, parameters=url, annotations=pairs(transaction=True))
    assert "REDIS_URL is replaced" in failure(node, "astray")


@pytest.mark.parametrize(("protocol", "nil"), [(2, b"*-1\r\n"), (3, b"_\r\n")])
def test_connections_join_one_and_watch_each_other(node, store, protocol, nil):
    name, batch = "ab" * 16, [("MULTI",), ("INCR", "n"), ("EXEC",)]
    with Wire(node.storage, protocol) as first, Wire(node.storage, protocol) as second:
        assert first.pipeline(("MANX.BEGIN", name), ("WATCH", "n")) == [OK, OK]
        second.send(("MANX.JOIN", name))
        assert second.pipeline(*batch) == [OK, QUEUED, b"*1\r\n:1\r\n"]
        assert first.pipeline(*batch)[2] == nil
        assert first.pipeline(("MULTI",), ("DEL", "n"), ("DISCARD",))[2] == OK
        assert second.ask("MANX.COMMIT").startswith(b"-ERR this is not the connection")
        assert (store.get("n"), first.ask("MANX.COMMIT"), store.get("n")) == (None, OK, b"1")
        assert second.ask("INCR", "n").startswith(b"-ERR the transaction has ended")
        second.send(("MANX.JOIN",))
        assert second.ask("INCR", "n") == b":2\r\n"


def test_another_namespace_cannot_join(node, store):
    name, other = "cd" * 16, storage_url(node, node.new_namespace("other"))
    with Wire(node.storage) as own, Wire(other) as stranger:
        own.pipeline(("MANX.BEGIN", name), ("SET", "n", 1))
        stranger.send(("MANX.JOIN", name))
        assert stranger.ask("GET", "n").startswith(b"-ERR the transaction has ended")
        assert own.ask("MANX.COMMIT") == OK


JAVASCRIPT = """
const Redis = require("ioredis");
const { execFileSync } = require("node:child_process");
const url = process.env.REDIS_URL;
const store = new Redis(url);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
exports.main = async (args) => {
  await store.multi().incr("n").exec();
  await store.pipeline().incr("n").exec();
  const other = new Redis(url);
  await other.incr("n");
  await other.quit();
  if (args.child) execFileSync("redis-cli", ["-u", url.replace("//:", "//default:"), "incr", "n"]);
  if (args.late) pause(50).then(() => store.incr("n"));
  await pause(args.wait ?? 0);
  return args.fails ? { error: "no" } : {};
};
"""


def test_a_node_js_client_is_part_of_it(node, store):
    modules = ROOT / "build/npm/node_modules"
    files = {"index.js": JAVASCRIPT} | {
        str(path.relative_to(modules.parent)): path.read_bytes()
        for path in modules.rglob("*.js*")
        if path.is_file()
    }
    action = {"kind": "nodejs:default", "code": zipped(files)}
    node.put("script", {"exec": action, "annotations": pairs(transaction=True)}).expect(200)
    assert failure(node, "script", fails=True, child=True) == "no"
    assert failure(node, "script", fails=True, late=True) == "no"
    assert store.get("n") is None
    node.result("script", {"wait": 100})
    node.result("script", {"child": True})
    assert store.get("n") == b"7"
