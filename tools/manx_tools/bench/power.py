"""What choosing frequencies costs. They are set in plain files, so no core really slows down."""

import statistics
import time
from collections.abc import Iterator

from ..clocks import with_clocks
from ..node import Node
from .load import Load
from .scenarios import NO_OP, Figure, rates_in_turn

ROUNDS, STEPS, SPLITS = 31, 20, 5
SPLIT_LIFETIME_SECONDS = 5
PEER = "frequency = false"
STEP = """
import time
def main(args):
    end = time.thread_time() + {seconds}
    while time.thread_time() < end:
        pass
    return args
"""


def _target(ms: float) -> list[dict[str, object]]:
    return [{"key": "slo-ms", "value": ms}]


def _split_ms(node: Node) -> float:
    """Under a target of twice its length, where the most choices are worth keeping."""
    lengths = [0.002 + 0.0005 * step for step in range(STEPS)]
    for step, seconds in enumerate(lengths):
        node.deploy(f"step{step}", STEP.format(seconds=seconds))
    steps = [f"step{step}" for step in range(STEPS)]
    node.deploy_sequence("chain", steps, annotations=_target(2000 * sum(lengths)))
    for _ in range(12):
        node.result("chain")
    times = []
    for _ in range(SPLITS):
        time.sleep(SPLIT_LIFETIME_SECONDS)
        node.result("chain")
        report = node.request("GET", "/manx/v1/power").json
        times += [it["split_us"] / 1000 for it in report["actions"] if it["name"] == "chain"]
    return float(statistics.median(times))


def figures(warm: Node) -> Iterator[Figure]:
    folder = warm.data_dir.parent
    flags = ("--sysroot", with_clocks(folder / "sysroot"))
    with (
        Node(folder / "on", "power.frequency = true", flags=flags) as on,
        Node(folder / "off", flags=flags) as off,
    ):
        on.deploy("no-op", NO_OP, annotations=_target(50))
        off.deploy("no-op", NO_OP)
        loads = [Load.on(node, "no-op") for node in (on, off)]
        for connections in (1, 32):
            with_policy, without = rates_in_turn(ROUNDS, connections, *loads)
            if not on.request("GET", "/manx/v1/power").json["machine"]["pools"]:
                raise RuntimeError("the policy was not on")
            name = f"No-op with a target, {connections} at once"
            yield Figure(name, "/s", with_policy, without, PEER, at_least=0.95)
        name = f"Splitting a target over {STEPS} functions"
        yield Figure(name, "ms", _split_ms(on), 10, "the limit", at_most=1)
