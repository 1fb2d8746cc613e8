"""Mixed load with faults, on one thread and on several: answers are right and nothing leaks."""

import os
import random
import time

import pytest
from support import at_once, eventually, nested_ids, texts

from manx_tools.processes import descendants

MIXED = """
    import os, time
    def main(args):
        if args["print"]:
            print(args["n"])
        for wait, work in args["steps"]:
            time.sleep(wait)
            end = time.thread_time() + work
            while time.thread_time() < end: pass
        if args["die"]:
            os._exit(1)
        return args
"""
# How often an action's calls are slow. The rare cases defeat what the dispatcher has learned.
SLOWNESS = {"brief": 0.01, "varied": 0.3, "slow": 0.99}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("seconds", [3, pytest.param(60, marks=pytest.mark.full)])
def test_mixed_load_with_faults(start_node, threads, seconds):
    node = start_node(f"[server]\nthreads = {threads}\n[functions]\nkeep_alive_seconds = 1")

    def open_files():
        return len(os.listdir(f"/proc/{node.process.pid}/fd"))

    for name in SLOWNESS:
        node.deploy(name, MIXED)
    # The node makes a spare cell soon after it starts, and the cell's two processes take files.
    eventually(lambda: sum(len(nested_ids(it)) > 2 for it in descendants(node.process.pid)) == 2)
    files_before, end = open_files(), time.monotonic() + seconds

    def client(seed):
        chance, calls = random.Random(seed), 0
        while time.monotonic() < end:
            (name,) = chance.choices(list(SLOWNESS), [10, 2, 1])
            if chance.random() < 0.001:
                node.put(name, {})
            count = chance.randint(1, 3) if chance.random() < SLOWNESS[name] else 0
            payload = {
                "n": f"{seed}.{calls}",
                "print": chance.random() < 0.2,
                "steps": [chance.choices([0, 0.001, 0.004], k=2) for _ in range(count)],
                "die": chance.random() < 0.005,
            }
            record = node.invoke(name, payload).expect(502 if payload["die"] else 200).json
            assert texts(record) == [f"stdout: {payload['n']}"] * payload["print"]
            assert payload["die"] or record["response"]["result"] == payload
            calls += 1
        return calls

    calls = sum(at_once(client, range(24)))
    assert calls > 100
    assert node.get("activations?count=true").json == {"activations": calls}
    eventually(lambda: not node.processes())
    eventually(lambda: open_files() <= files_before + 4)
    assert node.metric("manx_in_flight") == 0
