"""The tuner against exhaustive and random search, on made-up workflows with noise and outliers."""

import itertools
from dataclasses import asdict, dataclass
from typing import Any, TextIO

import numpy as np

from .. import tuner

Array = Any

CORES, MIB, HANDLERS = (1, 2, 4, 8), (256, 512, 1024), (1, 2, 4, 8)
STAGES = 3
PARALLEL = 8
SAMPLES, SEEDS = 30, 10
NOISE = 0.03
# The share of samples in which something else slows one stage, and by how much.
OUTLIERS, SLOWING = 0.1, (1.5, 3.0)


@dataclass(frozen=True)
class Outcome:
    """Each is the true cost of a pick over the least that meets the target, and its true latency
    over the target."""

    tuned: tuple[float, float]
    random: tuple[float, float]


class Workflow:
    """A chain of stages that compute, partly in threads, wait, and collect garbage."""

    def __init__(self, seed: int, stages: int = STAGES) -> None:
        self.random = np.random.default_rng(seed)
        self.settings = np.array(list(itertools.product(CORES, MIB, HANDLERS)))
        cores, mib, handlers = self.settings.T
        self.rates = 4 * cores + handlers * mib / 1024
        times = []
        for _ in range(stages):
            work, wait, threaded, heap = self.random.uniform((10, 0, 0, 0), (100, 100, 0.9, 150))
            share = cores / handlers
            slowness = np.where(share < 1, 1 / share, 1 - threaded + threaded / share)
            call_ms = work * (1 + heap / mib) * slowness * (1 + 0.03 * cores) + wait
            times.append(call_ms / handlers / 1e3)
        self.busy = np.array(times)
        points = np.array(list(itertools.product(range(len(cores)), repeat=stages)))
        costs, latencies = self.truth(points)
        # The cheapest setting is too slow, and the quickest is too dear.
        self.target_ms = float(np.sqrt(latencies.min() * latencies[costs.argmin()]))
        self.least_cost = costs[latencies <= self.target_ms].min()

    def figures(self, points: Array, busy: Array) -> tuple[Array, Array]:
        # Stages overlap, so the slowest counts for more.
        seconds = PARALLEL * (busy.sum(axis=-1) + busy.max(axis=-1)) / 2
        return (busy * self.rates[points]).sum(axis=-1), 5 + 1e3 * seconds

    def truth(self, points: Array) -> tuple[Array, Array]:
        return self.figures(points, self.busy[np.arange(len(self.busy)), points])

    def measure(self, point: list[int]) -> dict[str, Any]:
        busy = self.busy[np.arange(len(point)), point] * self.random.lognormal(0, NOISE, len(point))
        if self.random.random() < OUTLIERS:
            busy[self.random.integers(len(point))] *= self.random.uniform(*SLOWING)
        cost, latency = self.figures(np.array(point), busy)
        latency *= self.random.lognormal(0, NOISE)
        return {"point": point, "busy": list(busy), "cost": cost, "latency_ms": latency}

    def score(self, point: list[int]) -> tuple[float, float]:
        cost, latency = self.truth(np.array(point))
        return float(cost / self.least_cost), float(latency / self.target_ms)

    def advice(self, samples: list[dict[str, Any]], window: int = 60) -> dict[str, Any]:
        choices = [
            {"settings": settings, "rate": rate, "is_open": True}
            for settings, rate in zip(self.settings, self.rates, strict=True)
        ]
        goal = {"target_ms": self.target_ms, "window": window, "seed": 0}
        return tuner.advise({"stages": [choices] * len(self.busy), "samples": samples, **goal})


def compare(seed: int) -> Outcome:
    workflow = Workflow(seed)
    samples: list[dict[str, Any]] = []
    while (advice := workflow.advice(samples)) and len(samples) < SAMPLES:
        samples += map(workflow.measure, advice["batch"])
    points = workflow.random.integers(len(workflow.rates), size=(SAMPLES, STAGES)).tolist()
    picked = min(
        map(workflow.measure, points),
        key=lambda it: (max(it["latency_ms"], workflow.target_ms), it["cost"]),
    )
    tuned = samples[advice["best"]["sample"]]
    return Outcome(workflow.score(tuned["point"]), workflow.score(picked["point"]))


def report(table: TextIO) -> list[dict[str, object]]:
    print("simulated tuning: cost over the least feasible, and latency over the target", file=table)
    outcomes = [compare(seed) for seed in range(SEEDS)]
    for way in ("tuned", "random"):
        costs, latencies = np.array([getattr(outcome, way) for outcome in outcomes]).T
        print(
            f"{way:<8}cost: mean {costs.mean():.3f}, worst {costs.max():.3f}; latency: worst "
            f"{latencies.max():.3f}, over the target in {(latencies > 1).sum()} of {SEEDS}",
            file=table,
        )
    return [{"name": "tuning", "seed": seed, **asdict(it)} for seed, it in enumerate(outcomes)]
