"""Clients that remember what a node has acknowledged, and check it as they go on."""

import collections
import contextlib
import http.client
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from manx_tools.node import result_path
from support import ECHO, eventually, pairs
from support.workflow import SCRIPTED, put_workflow

# Long enough for a fault to come between an acknowledgement and its check.
LAG_SECONDS = 3
KEYS = 200


class FaultError(Exception):
    """A call failed in a way that a fault allows."""


def answered(reply, status=200):
    if reply.status in (429, 500, 502, 503):
        raise FaultError
    return reply.expect(status).json


class Clients:
    def __init__(self, node, runs_file):
        self.node, self.runs_file, self.successes = node, runs_file, collections.Counter()
        self.unchecked, self.succeeded, self.version, self.values = collections.deque(), [], 0, {}
        self.numbers = itertools.count(1)
        self.kinds = [self.call, self.submit, self.update, self.store, self.speculate]
        node.deploy("echo", ECHO)
        for name in ("scripted", *"abc"):
            node.deploy(name, SCRIPTED)
        node.deploy("stored", ECHO, parameters=pairs(version=0))
        put_workflow(node, "flow", [*"abc"], speculate=True).expect(200)

    def result(self, name, payload):
        return answered(self.node.request("POST", result_path(name), payload))

    def call(self, number):
        assert self.result("echo", {"n": number}) == {"n": number}

    def submit(self, number):
        self.check_accepted(time.monotonic() - LAG_SECONDS)
        script = f"with open({str(self.runs_file)!r}, 'a') as runs: runs.write('{number}\\n')"
        accepted = answered(self.node.invoke("scripted", {"scripted": script}, ""), 202)
        self.unchecked.append((time.monotonic(), accepted["activationId"], number))

    def check_accepted(self, before):
        while self.unchecked and self.unchecked[0][0] < before:
            _, activation, number = self.unchecked[0]
            if self.node.record(activation)["response"]["success"]:
                self.succeeded.append(number)
            self.unchecked.popleft()

    def update(self, number):
        assert self.result("stored", {})["version"] >= self.version
        answered(self.node.put("stored", {"parameters": pairs(version=number)}))
        self.version = number
        time.sleep(0.05)

    def store(self, number):
        key = f"key{self.successes['store'] % KEYS}"
        script = f"result = [int(store.get('{key}') or 0)]; store.set('{key}', {number})"
        assert self.result("scripted", {"scripted": script})[0] >= self.values.get(key, 0)
        self.values[key] = number

    def speculate(self, number):
        value = str(number % 3)
        scripts = {"b": f"store.set('flow', {value})", "c": "result = {'read': store.get('flow')}"}
        assert self.result("flow", scripts) == {"read": value}

    def _repeat(self, kind, has_ended):
        while not has_ended.wait(0.002):
            with contextlib.suppress(OSError, http.client.HTTPException, FaultError):
                kind(next(self.numbers))
                self.successes[kind.__name__] += 1

    @contextlib.contextmanager
    def running(self):
        """Gives a function that waits until every client has succeeded again."""
        has_ended = threading.Event()
        with ThreadPoolExecutor(len(self.kinds)) as pool:
            threads = [pool.submit(self._repeat, kind, has_ended) for kind in self.kinds]

            def has_recovered(before):
                for thread in threads:
                    assert not thread.done(), thread.result()
                return len(self.successes - before) == len(self.kinds)

            def recover():
                before = self.successes.copy()
                eventually(lambda: has_recovered(before), seconds=60)

            try:
                yield recover
            finally:
                has_ended.set()
        for thread in threads:
            thread.result()
        self.check_accepted(time.monotonic())
        runs = collections.Counter(map(int, self.runs_file.read_text().split()))
        assert set(runs.values()) == {1}
        assert runs.keys() >= set(self.succeeded)
