"""The warm path: a no-op's rate and CPU time, and then each interface beside its own peer."""

import contextlib
import dataclasses
import json
import statistics
from collections.abc import Callable, Iterator, Sequence

from ..node import OWN, Node
from ..redis_server import RedisServer
from . import peers, scenarios
from .load import Load, Run
from .peers import Peer
from .scenarios import ROUND_SECONDS, SOURCE, Figure

CONNECTIONS = 32
# For a peer whose function waits, so that every connection can have a thread.
THREADS = 32
INTERFACE_TARGET = 1.3


def _large_object(items: int) -> bytes:
    """Records of the usual kinds of value. 1,000 of them take 116 KB."""

    def item(number: int) -> dict[str, object]:
        tags = ["stock", f"shelf {number % 40}"]
        names = {"name": f"Item number {number}", "maker": "Åsa & Søn"}
        return {"id": number, **names, "price": number / 4, "tags": tags, "sold": number % 3 == 0}

    whole = {"items": [item(number) for number in range(items)]}
    return json.dumps(whole, separators=(",", ":"), ensure_ascii=False).encode()


def _in_turn(connections: int, loads: Sequence[Load]) -> list[list[Run]]:
    """Each load's runs, after a round that warms them up."""
    rounds = [
        [load.run(connections, ROUND_SECONDS) for load in loads]
        for _ in range(scenarios.ROUNDS + 1)
    ]
    return [list(runs) for runs in zip(*rounds[1:], strict=True)]


def _median(runs: list[Run], of: Callable[[Run], float] = lambda run: run.per_second) -> float:
    return statistics.median(map(of, runs))


@contextlib.contextmanager
def _loads_on(rivals: Sequence[Peer], like: Load, **variables: str) -> Iterator[list[Load]]:
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(peers.running(peer, **variables)) for peer in rivals]
        yield [dataclasses.replace(like, port=port, pid=pid, paths=["/"]) for port, pid in started]


def _best_two(rivals: Sequence[Peer], connections: int, like: Load, **variables: str) -> list[Peer]:
    """One short trial is noisy, so two go on."""

    def rate(peer: Peer) -> float:
        with _loads_on([peer], like, **variables) as [load]:
            return load.per_second(connections, ROUND_SECONDS)

    return sorted(rivals, key=rate)[-2:] if len(rivals) > 2 else list(rivals)


def warm(node: Node) -> Iterator[Figure]:
    node.deploy("noop", SOURCE, "noop")
    result_only = Load.on(node, "noop")
    whole_record = dataclasses.replace(result_only, paths=[f"{OWN}/actions/noop?blocking=true"])
    for connections, target in {1: 1.5, CONNECTIONS: 2.0}.items():
        granians = _best_two(peers.granian_noops(), connections, result_only)
        rivals = [*granians, peers.uvicorn()[0], peers.bun(), peers.nginx()]
        with _loads_on(rivals, result_only) as loads:
            ours, whole, *theirs = _in_turn(connections, [result_only, whole_record, *loads])
        runs = dict(zip(rivals, theirs, strict=True))
        granian = max(granians, key=lambda peer: _median(runs[peer]))
        name = f"no-op, {connections} connection{'s' * (connections > 1)}"
        is_crowded = connections > 1
        targets = {granian: target, peers.bun(): 1.0 if is_crowded else None}
        for peer in (granian, *rivals[2:]):
            rates = _median(ours), _median(runs[peer])
            yield Figure(name, "/s", *rates, peer.name, at_least=targets.get(peer))
        rates = _median(whole), _median(runs[granian])
        yield Figure(f"{name}, whole record returned", "/s", *rates, granian.name)
        if is_crowded:
            yield from _cpu_figures(ours, {peer: runs[peer] for peer in (granian, *rivals[3:])})


def _cpu_figures(ours: list[Run], theirs: dict[Peer, list[Run]]) -> Iterator[Figure]:
    """The first of the peers sets the target."""
    total_us = _median(ours, lambda run: run.total_cpu_us)
    for index, (peer, runs) in enumerate(theirs.items()):
        peer_us = _median(runs, lambda run: run.total_cpu_us)
        target = 0.5 if index == 0 else None
        yield Figure("CPU for a call", "µs", total_us, peer_us, peer.name, at_most=target)
    for thread in ours[0].cpu_us:
        thread_us = statistics.median(run.cpu_us.get(thread, 0) for run in ours)
        if thread_us >= 0.05:
            yield Figure(f"  of which {thread}", "µs", thread_us, total_us, "the whole")


def _beside(name: str, ours: Load, rivals: Sequence[Peer], **variables: str) -> Figure:
    finalists = _best_two(rivals, CONNECTIONS, ours, **variables)
    with _loads_on(finalists, ours, **variables) as loads:
        own, *theirs = map(_median, _in_turn(CONNECTIONS, [ours, *loads]))
    best, best_name = max(zip(theirs, (peer.name for peer in finalists), strict=True))
    return Figure(name, "/s", own, best, best_name, at_least=INTERFACE_TARGET)


def _either_granian(application: str) -> list[Peer]:
    prefix = f"{application}_" if application else ""
    return [*peers.granian("rsgi", f"{prefix}rsgi"), *peers.granian("wsgi", f"{prefix}wsgi")]


def deploy_interfaces(node: Node) -> dict[str, tuple[Load, list[Peer]]]:
    """Each interface's load, and the peers that do the same work."""
    for name in ("noop", "async_noop", "print_line"):
        node.deploy(name, SOURCE, name)
    node.deploy("increment", f"import redis\n{SOURCE}", "increment")
    node.deploy("page", SOURCE, "web_page", annotations=[{"key": "web-export", "value": True}])
    node.deploy_sequence("thrice", ["noop"] * 3)
    script = {"kind": "nodejs:default", "code": "function main(args) { return args; }"}
    node.put("script", {"exec": script}).expect(200)
    [namespace] = node.request("GET", "/api/v1/namespaces").json
    noop = Load.on(node, "noop")

    def with_body(items: int) -> Load:
        return dataclasses.replace(noop, body=_large_object(items))

    def at(path: str) -> Load:
        return dataclasses.replace(noop, paths=[path])

    def waiting(application: str) -> list[Peer]:
        return peers.granian("wsgi", application, THREADS)

    return {
        "async def": (Load.on(node, "async_noop"), peers.granian("rsgi", "async_rsgi")),
        "non-blocking, synced": (at(f"{OWN}/actions/noop"), waiting("enqueue_wsgi")),
        "2 KB of JSON": (with_body(18), _either_granian("")),
        "116 KB of JSON": (with_body(1000), _either_granian("")),
        "printing a line": (Load.on(node, "print_line"), _either_granian("print")),
        "a web action": (
            at(f"/api/v1/web/{namespace}/default/page"),
            peers.granian("rsgi", "web_rsgi"),
        ),
        "Node.js": (Load.on(node, "script"), peers.node_js()),
        "one INCR, synced": (Load.on(node, "increment"), waiting("increment_wsgi")),
        "a sequence of three": (Load.on(node, "thrice"), _either_granian("sequence")),
    }


def interfaces(node: Node) -> Iterator[Figure]:
    synced = ("--appendonly", "yes", "--appendfsync", "always")
    with RedisServer(node.data_dir.parent / "redis", *synced) as redis:
        for name, (load, rivals) in deploy_interfaces(node).items():
            yield _beside(name, load, rivals, REDIS_URL=redis.url())
