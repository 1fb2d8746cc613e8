"""Three nodes in network namespaces, killed, paused and cut off while clients read and write."""

import contextlib
import itertools
import json
import os
import random
import signal
import subprocess
import threading
import time

import pytest
from support import TestNode, eventually
from support.cluster import LEASE_SECONDS, local_storage_url
from support.storage import Wire

from manx_tools.cluster import CACHED, EtcdServer, member_flags
from manx_tools.networks import Host, hub
from manx_tools.node import ROOT
from manx_tools.redis_server import RedisServer

KEYS, ACCOUNTS, OPENING = 8, [f"account{number}" for number in range(5)], 1000
CONFIG = f"cluster.lease_seconds = {LEASE_SECONDS}\nstorage.timeout_ms = 1500\n{CACHED}"
FAULT_SECONDS = LEASE_SECONDS + 1
FAULTS = ["kill", "pause", "isolate", "split", "lose_etcd", "restart_redis"]
REDIS_HOST, ETCD_HOST = "10.77.0.1", "10.77.0.2"
OK = b"+OK\r\n"


def verdict(history):
    checker = [ROOT / "build/go/linearizable"]
    return subprocess.check_output(checker, input=json.dumps(history), text=True).strip()


class Trial(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.enter_context(hub(REDIS_HOST, ETCD_HOST))
        self.etcd = self.enter_context(EtcdServer(folder, host=ETCD_HOST))
        flags = ("--bind", "127.0.0.1", REDIS_HOST, "--appendonly", "yes")
        self.redis = self.enter_context(RedisServer(folder, *flags))
        self.nodes = [self.start(folder / name, number) for number, name in enumerate("abc")]
        self.history, self.totals, self.is_over = [], [], False
        self.values = map(str, itertools.count())

    def start(self, folder, number):
        host = self.enter_context(Host(number))
        flags = member_flags(
            folder.name, self.etcd, self.redis.url().replace("127.0.0.1", REDIS_HOST)
        )
        with host.inside():
            node = TestNode(folder, CONFIG, flags=(*flags, "--peer-listen", f"{host.address}:3234"))
            node.host, node.storage = host, local_storage_url(self.enter_context(node))
        return node

    def use_registers(self, wire, pick):
        key, value = f"key{pick.randrange(KEYS)}", next(self.values)
        entry = {"key": key, "is_write": pick.random() < 0.2, "start": time.monotonic_ns()}
        if not entry["is_write"]:
            reply = wire.ask("GET", key)
            entry |= {"value": reply.split(b"\r\n")[1].decode(), "end": time.monotonic_ns()}
            return self.history.append(entry) if reply.startswith(b"$") else time.sleep(0.02)
        # It may take effect at any later time, unless it is acknowledged.
        self.history.append(entry := entry | {"value": value, "end": 2**62})
        ways = {
            (("SET", key, value),): 700,
            (("MSET", "other", 1, key, value),): 150,
            (("MULTI",), ("SET", key, value), ("EXEC",)): 148,
            (("EVAL", f"return redis.call('SET', '{key}', ARGV[1])", 0, value),): 1,
        }
        [commands] = pick.choices(list(ways), list(ways.values()))
        if wire.pipeline(*commands)[-1].endswith(OK):
            entry["end"] = time.monotonic_ns()
        return None

    def use_accounts(self, wire, pick):
        began, *balances = wire.pipeline(("MANX.BEGIN",), *[("GET", it) for it in ACCOUNTS])
        if began != OK or not all(balance.startswith(b"$") for balance in balances):
            return wire.ask("MANX.ABORT")
        balances = [int(balance.split(b"\r\n")[1]) for balance in balances]
        (payer, payee), amount = pick.sample(range(len(ACCOUNTS)), 2), pick.randrange(50)
        wire.ask("SET", ACCOUNTS[payer], balances[payer] - amount)
        wire.ask("SET", ACCOUNTS[payee], balances[payee] + amount)
        if wire.ask("MANX.COMMIT") == OK:
            self.totals.append(sum(balances))
        return time.sleep(0.01)

    def act(self, node, use, seed):
        pick = random.Random(seed)
        with node.host.inside():
            while not self.is_over:
                with (
                    contextlib.suppress(OSError, IndexError, AssertionError),
                    Wire(node.storage) as wire,
                ):
                    while not self.is_over:
                        use(wire, pick)
                        time.sleep(0.001)
                time.sleep(0.05)

    @contextlib.contextmanager
    def clients(self):
        uses = [self.use_registers, self.use_registers, self.use_accounts]
        parts = enumerate(itertools.product(self.nodes, uses))
        threads = [threading.Thread(target=self.act, args=(*it, seed)) for seed, it in parts]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self.is_over = True
            for thread in threads:
                thread.join()

    def kill(self, node, _):
        node.crash()
        with node.host.inside():
            node.start()
            node.storage = local_storage_url(node)

    def pause(self, node, _):
        node.process.send_signal(signal.SIGSTOP)
        time.sleep(FAULT_SECONDS)
        node.process.send_signal(signal.SIGCONT)

    def cut(self, node, *addresses):
        with node.host.cut_from(*addresses):
            time.sleep(FAULT_SECONDS)

    def isolate(self, node, others):
        self.cut(node, ETCD_HOST, REDIS_HOST, *(other.host.address for other in others))

    def split(self, node, others):
        self.cut(node, others[0].host.address)

    def lose_etcd(self, node, others):
        """It still reaches Redis, so only its lease and the fence stop it."""
        self.cut(node, ETCD_HOST, *(other.host.address for other in others))

    def restart_redis(self, *_):
        self.redis.kill()
        self.redis.start()

    def await_service(self):
        def can_write(node):
            with node.host.inside(), Wire(node.storage) as wire:
                return wire.ask("MSET", *[f"probe{n // 2}" for n in range(16)]) == OK

        for node in self.nodes:
            eventually(lambda node=node: can_write(node))
        time.sleep(0.5)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for network namespaces")
@pytest.mark.parametrize("rounds", [1, pytest.param(6, marks=pytest.mark.full)])
def test_histories_are_linearizable_and_transfers_keep_their_total(tmp_path, rounds):
    with Trial(tmp_path) as trial, trial.redis.client() as operator:
        operator.mset(dict.fromkeys(ACCOUNTS, OPENING))
        with trial.clients():
            for number, fault in enumerate(FAULTS * rounds):
                trial.await_service()
                node = trial.nodes[(number + number // len(FAULTS)) % 3]
                getattr(trial, fault)(node, [other for other in trial.nodes if other is not node])
            trial.await_service()
        hits = 0
        for node in trial.nodes:
            with node.host.inside():
                hits += node.metric("manx_storage_cache_hits_total")
        with trial.redis.client() as fresh:
            trial.totals.append(sum(map(int, fresh.mget(ACCOUNTS))))

    seen = {it["value"] for it in trial.history if not it["is_write"]}
    # A write that was neither acknowledged nor seen explains nothing, and slows the checker.
    history = [it for it in trial.history if it["end"] < 2**62 or it["value"] in seen]
    print(len(history), "operations,", hits, "hits,", len(trial.totals), "transfers")
    assert min(len(history) / 2000, hits / 300, len(trial.totals) / 50) > rounds
    assert verdict(history) == "Ok"
    assert set(trial.totals) == {OPENING * len(ACCOUNTS)}


def test_the_checker_finds_a_stale_read():
    steps = [(True, "1"), (True, "2"), (False, "1")]
    history = [
        {"key": "key", "is_write": is_write, "value": value, "start": 2 * at, "end": 2 * at + 1}
        for at, (is_write, value) in enumerate(steps)
    ]
    assert (verdict(history[:2]), verdict(history)) == ("Ok", "key Illegal")
