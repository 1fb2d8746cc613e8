"""`limits.concurrency`: one Node.js or `async def` handler has several calls in progress."""

import time

import pytest
from support import at_once, error_of, eventually, texts

FUNCTIONS = {
    "python:3": """
import asyncio, os, sys
active = 0
async def main(args):
    global active
    active += 1
    most = active
    print("before", args["n"])
    try:
        await asyncio.sleep(args["seconds"])
    finally:
        active -= 1
    print("after", args["n"], file=sys.stderr)
    if args.get("end") == "raise":
        raise ValueError(args["n"])
    if args.get("end") == "exit":
        os._exit(3)
    handler, own = os.environ["MANX_HANDLER"] + str(os.getpid()), os.environ["__OW_ACTIVATION_ID"]
    return {**args, "most": most, "handler": handler, "id": own, "pad": "x" * args.get("pad", 0)}
""",
    "nodejs:default": """
const handler = Math.random();
let active = 0;
async function main(args) {
  const most = ++active;
  console.log("before", args.n);
  await new Promise((resolve) => setTimeout(resolve, 1000 * args.seconds));
  active--;
  console.error("after", args.n);
  if (args.end === "raise") await new Promise(() => setTimeout(() => { throw Error(args.n); }));
  if (args.end === "exit") process.exit(3);
  const id = process.env.__OW_ACTIVATION_ID;
  return { ...args, most, handler, id, pad: "x".repeat(args.pad ?? 0) };
}
""",
}


@pytest.fixture(params=FUNCTIONS)
def deploy(request, node):
    def deploy(**limits):
        code = {"kind": request.param, "code": FUNCTIONS[request.param]}
        node.put("waits", {"exec": code, "limits": {"timeout": 60000, **limits}}).expect(200)
        return node.result("waits", {"n": 0, "seconds": 0})

    return deploy


def call_all(node, payloads):
    return at_once(lambda payload: node.invoke("waits", payload).json, payloads)


def results(records):
    return [record["response"]["result"] for record in records]


def test_calls_share_a_handler_and_each_has_its_own_log_id_and_numbers(node, deploy):
    deploy(concurrency=50)
    payloads = [{"n": n, "seconds": 1 - n / 100, "long": 10**19 + n} for n in range(40)]
    records = call_all(node, payloads)
    for payload, record in zip(payloads, records, strict=True):
        result, n = record["response"]["result"], payload["n"]
        assert (result["id"], result["long"]) == (record["activationId"], payload["long"])
        assert texts(record) == [f"stdout: before {n}", f"stderr: after {n}"]
        assert record["duration"] >= 1000 * payload["seconds"] - 20
    assert max(result["most"] for result in results(records)) >= 20


def test_a_full_handler_takes_no_more_and_another_starts(node, deploy):
    deploy()
    node.cli("action", "update", "waits", "--concurrency", "4")
    found = results(call_all(node, [{"n": n, "seconds": 1.5} for n in range(12)]))
    assert max(result["most"] for result in found) == 4
    assert len({result["handler"] for result in found}) >= 3


def test_without_the_limit_calls_never_share_a_handler(node, deploy):
    deploy(concurrency=1)
    found = results(call_all(node, [{"n": n, "seconds": 0.2} for n in range(3)]))
    assert {result["most"] for result in found} == {1}


def test_a_call_that_fails_or_returns_too_much_takes_no_other_with_it(node, deploy):
    deploy(concurrency=10)
    payloads = [{"end": "raise"}, {"pad": 2 << 20}, {"pad": 900_000, "seconds": 0.5}]
    raised, large, good = call_all(node, [{"n": 7, "seconds": 0.1, **it} for it in payloads])
    assert error_of(raised)[1].endswith("Error: 7")
    assert any("Error: 7" in line for line in texts(raised))
    assert "exceeded the allowed length" in error_of(large)[1]
    assert len(good["response"]["result"]["pad"]) == 900_000


def test_a_call_past_its_limit_fails_alone_and_its_handler_ends_after_the_rest(node, deploy):
    first = deploy(concurrency=10, timeout=1500)["handler"]
    stuck = node.invoke_later("waits", {"n": 1, "seconds": 60})
    time.sleep(1)
    assert node.result("waits", {"n": 2, "seconds": 1})["handler"] == first
    assert "time limit" in error_of(node.record(stuck))[1]
    assert texts(node.record(stuck)) == ["stdout: before 1"]
    after = node.result("waits", {"n": 3, "seconds": 0})
    assert (after["most"], after["handler"] != first) == (1, True)
    eventually(lambda: node.metric("manx_handlers", action="waits") == 1)


def test_a_handler_that_dies_fails_all_of_its_calls_with_their_logs(node, deploy):
    deploy(concurrency=10)
    waiting = node.invoke_later("waits", {"n": 1, "seconds": 60})
    node.invoke("waits", {"n": 2, "seconds": 0.3, "end": "exit"}).expect(502)
    assert "exited unexpectedly" in error_of(node.record(waiting))[1]
    assert texts(node.record(waiting)) == ["stdout: before 1"]


def test_a_function_that_blocks_its_loop_on_a_nested_call_stops_sharing_handlers(node):
    code = """
        import manx, time
        async def main(args):
            if args["depth"] == 0:
                time.sleep(args.get("seconds", 0))
                return {"leaf": True}
            return manx.invoke("deep", {**args, "depth": args["depth"] - 1})
    """
    node.deploy("deep", code, limits={"concurrency": 20, "timeout": 5000})
    assert node.result("deep", {"depth": 3}) == {"leaf": True}
    slow = {"depth": 1, "seconds": 1.5}
    assert at_once(lambda _: node.result("deep", slow), range(5)) == [{"leaf": True}] * 5


def test_threads_and_subprocesses_work_for_the_call_that_started_them(node):
    code = """
        import asyncio, os, subprocess, threading
        def say(how):
            print(how, os.environ["__OW_ACTIVATION_ID"])
        async def main(args):
            await asyncio.sleep(0.3)
            await asyncio.get_running_loop().run_in_executor(None, say, "pool")
            thread = threading.Thread(target=say, args=["thread"])
            thread.start()
            thread.join()
            echo = ["printenv", "__OW_ACTIVATION_ID"]
            print("child", subprocess.check_output(echo, env=os.environ, text=True), end="")
            await asyncio.sleep(0.3)
    """
    node.deploy("waits", code, limits={"concurrency": 20})
    for record in call_all(node, [{}] * 6):
        own = record["activationId"]
        assert texts(record) == [f"stdout: {how} {own}" for how in ("pool", "thread", "child")]


def test_a_plain_python_function_still_gets_a_handler_for_each_call(node):
    code = "import os, time\ndef main(args):\n    time.sleep(0.5)\n    return [os.getpid()]"
    node.deploy("plain", code, limits={"concurrency": 50})
    assert len({pid for [pid] in at_once(lambda _: node.result("plain"), range(4))}) == 4


def test_each_call_of_an_async_function_is_a_task_of_its_own_and_the_loop_is_attended(node):
    code = """
        import asyncio, contextvars
        seen, tasks, ticks = contextvars.ContextVar("seen", default=None), [], []
        async def main(args):
            tasks.append(asyncio.current_task())
            before = seen.get()
            seen.set(1)
            asyncio.get_running_loop().call_later(0.001, ticks.append, 1)
            return [before, len(set(tasks)), len(ticks)]
    """
    node.deploy("tasks", code)
    assert [node.result("tasks")[:2] for _ in range(3)] == [[None, 1], [None, 2], [None, 3]]
    eventually(lambda: node.result("tasks")[2] >= 3)
