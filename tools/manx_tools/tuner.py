"""The optimiser of `manx tune`, which embeds this file; tune/search.rs has its messages.

A stage's cost is its known rate times its busy time, so each stage's time has a Gaussian process
of its own, and every sample teaches all of them. Latency is a weighted sum of those times, with one
more process for what that leaves unexplained. All of them model logarithms.
"""

import json
import sys
import warnings
from dataclasses import dataclass
from typing import Any

try:
    import numpy as np
    from scipy.optimize import nnls  # type: ignore[import-untyped]
    from scipy.stats import qmc  # type: ignore[import-untyped]
    from sklearn.gaussian_process import (  # type: ignore[import-untyped]
        GaussianProcessRegressor,
        kernels,
    )
except ImportError:
    sys.exit("it has no scikit-learn; run `make extras`, or install python3-sklearn")

Array = Any

BATCH = 3
RANDOM_SAMPLES = 6
SETTINGS = 3
DRAWS = 256
# Points that are screened by their own means and spreads, and those that are then drawn together.
SCREENED = 4096
SHORTLIST = 200
OUTLIER_Z = 1.96
MOST_OUTLIERS = 0.3
# In logarithms. Without the upper bound, outliers would be taken for noise.
NOISE = (0.01, 0.1)
# The best sample must be this likely to meet the target.
CONFIDENCE = 0.95
LEAST_SECONDS = 1e-6
IGNORED = 1e5


def matern(is_used: Array, length: tuple[float, float], variance: tuple[float, float]) -> Any:
    bounds = np.where(is_used[:, None], length, IGNORED)
    shape = kernels.Matern(np.sqrt(bounds.prod(axis=1)), bounds, nu=2.5)
    return kernels.ConstantKernel(np.sqrt(np.prod(variance)), variance) * shape


class Process:
    """A Gaussian process that leaves out samples which the others cannot explain."""

    def __init__(self, kernel: Any, features: Array, values: Array) -> None:
        self.level = np.median(values)
        noise = kernels.WhiteKernel(NOISE[0] * NOISE[1], np.square(NOISE))
        self.fitted = GaussianProcessRegressor(kernel + noise).fit(features, values - self.level)
        self.is_kept = np.ones(len(values), bool)
        while (worst := self._worst(features, values - self.level)) is not None:
            self.is_kept[worst] = False
            self.fitted = GaussianProcessRegressor(self.fitted.kernel_)
            self.fitted.fit(features[self.is_kept], values[self.is_kept] - self.level)

    def _worst(self, features: Array, values: Array) -> int | None:
        """Predicts each sample from the rest. Interference only ever slows one down."""
        kept = np.flatnonzero(self.is_kept)
        inverse = np.linalg.inv(self.fitted.kernel_(features[kept]))
        scores = inverse @ values[kept] / np.sqrt(np.diag(inverse))
        may_prune = len(kept) - 1 >= max((1 - MOST_OUTLIERS) * len(values), RANDOM_SAMPLES)
        return int(kept[scores.argmax()]) if may_prune and scores.max() > OUTLIER_Z else None

    def marginal(self, features: Array) -> tuple[Array, Array]:
        mean, spread = self.fitted.predict(features, return_std=True)
        return mean + self.level, np.sqrt(np.maximum(spread**2 - self._noise(), 0))

    def draw(self, features: Array, random: np.random.Generator) -> Array:
        """Quasi-random draws of the noiseless values, one a row."""
        mean, covariance = self.fitted.predict(features, return_cov=True)
        scales, axes = np.linalg.eigh(covariance - self._noise() * np.eye(len(mean)))
        normal = qmc.MultivariateNormalQMC(np.zeros(len(mean)), seed=random).random(DRAWS)
        root = (axes * np.sqrt(scales.clip(0)))[:, ::-1]
        return mean + self.level + random.permutation(normal) @ root.T

    def _noise(self) -> float:
        return float(self.fitted.kernel_.k2.noise_level)


class Space:
    """A point has the index of each stage's choice."""

    def __init__(self, stages: list[list[dict[str, Any]]]) -> None:
        logs = [np.log([choice["settings"] for choice in stage]) for stage in stages]
        self.scaled = [(it - it.min(0)) / np.maximum(np.ptp(it, axis=0), 1e-9) for it in logs]
        self.rates = [np.array([choice["rate"] for choice in stage]) for stage in stages]
        self.open = [np.flatnonzero([choice["is_open"] for choice in stage]) for stage in stages]

    def features(self, points: Array) -> Array:
        return np.hstack([scaled[points[:, at]] for at, scaled in enumerate(self.scaled)])

    def rates_of(self, points: Array) -> Array:
        return np.stack([rates[points[:, at]] for at, rates in enumerate(self.rates)], axis=-1)

    def opening(self, seed: int) -> Array:
        """The most cores and handlers in the least memory, and then a Latin hypercube."""
        cube = qmc.LatinHypercube(SETTINGS * len(self.open), seed=seed).random(RANDOM_SAMPLES)
        cube[0] = np.tile([1, 0, 1], len(self.open))
        stages = zip(self.scaled, self.open, np.hsplit(cube, len(self.open)), strict=True)
        nearest = [
            choices[((scaled[choices] - wanted[:, None]) ** 2).sum(-1).argmin(1)]
            for scaled, choices, wanted in stages
        ]
        return np.stack(nearest, axis=1)

    def sample(self, count: int, random: np.random.Generator) -> Array:
        return np.stack([random.choice(choices, count) for choices in self.open], axis=1)

    def around(self, points: Array, random: np.random.Generator) -> Array:
        """Points that differ from those in a stage or two, and some from anywhere."""
        fresh, near = self.sample(SCREENED, random), random.choice(points, SCREENED)
        share = random.choice([1, 2, len(self.open)], (SCREENED, 1)) / len(self.open)
        mixed = np.unique(np.where(random.random(fresh.shape) < share, fresh, near), axis=0)
        is_open = [np.isin(mixed[:, at], choices) for at, choices in enumerate(self.open)]
        return mixed[np.all(is_open, axis=0)]


class Models:
    def __init__(self, space: Space, points: Array, busy: Array, latencies: Array) -> None:
        self.space, features, busy = space, space.features(points), busy.clip(LEAST_SECONDS)
        owner = np.arange(features.shape[1]) // SETTINGS
        # Other stages set a stage's pace, and compete with it.
        others = kernels.ConstantKernel(1e-3, (1e-5, 0.1)) * kernels.Matern(
            np.sqrt(len(owner)), "fixed", nu=2.5
        )
        self.stages = [
            Process(matern(owner == at, (0.7, 20), (0.05, 5)) + others, features, np.log(times))
            for at, times in enumerate(busy.T)
        ]
        terms = np.column_stack([busy, np.ones(len(busy))])
        self.weights = nnls(terms / latencies[:, None], np.ones(len(busy)))[0]
        self.rest = Process(others, features, np.log(latencies / (terms @ self.weights)))
        self.is_kept = np.all([it.is_kept for it in (*self.stages, self.rest)], axis=0)

    def _combine(self, points: Array, busy_logs: list[Array], rest: Array) -> tuple[Array, Array]:
        busy = np.exp(np.stack(busy_logs, axis=-1))
        latency = (busy @ self.weights[:-1] + self.weights[-1]) * np.exp(rest)
        return (busy * self.space.rates_of(points)).sum(axis=-1), latency

    def draw(self, points: Array, random: np.random.Generator) -> tuple[Array, Array]:
        """Costs and latencies, with a row for each draw."""
        features = self.space.features(points)
        busy_logs = [stage.draw(features, random) for stage in self.stages]
        return self._combine(points, busy_logs, self.rest.draw(features, random))

    def hope(self, points: Array) -> tuple[Array, Array]:
        """Each cost and latency, if every process is a standard deviation under its mean."""
        features = self.space.features(points)
        lows = [np.subtract(*it.marginal(features)) for it in (*self.stages, self.rest)]
        return self._combine(points, lows[:-1], lows[-1])


@dataclass
class Draws:
    """Of the points that have been sampled, and then of the candidates."""

    costs: Array
    latencies: Array
    sampled: int
    target_ms: float

    def best(self) -> dict[str, Any]:
        costs, latencies = (it[:, : self.sampled] for it in (self.costs, self.latencies))
        is_feasible = (latencies <= self.target_ms).mean(axis=0) >= CONFIDENCE
        costs, latencies = np.median(costs, axis=0), np.median(latencies, axis=0)
        at = (np.where(is_feasible, costs, np.inf) if is_feasible.any() else latencies).argmin()
        figures = {"cost": float(costs[at]), "latency_ms": float(latencies[at])}
        return {"sample": int(at), "is_feasible": bool(is_feasible[at]), **figures}

    def batch(self, best: dict[str, Any]) -> list[int]:
        """Constrained noisy expected improvement, each pick allowing for those before it.

        A sampled point sets the bar only if it could be recommended. One that might meet the
        target is thus sampled again until that is settled.
        """
        worst = 2 * self.costs.max()
        costs = np.where(self.latencies <= self.target_ms, self.costs, worst)
        is_sure = (costs[:, : self.sampled] < worst).mean(axis=0) >= CONFIDENCE
        bars = costs[:, : self.sampled][:, is_sure].min(axis=1, initial=worst)
        # With nothing to gain, it tries what is quickest, or makes sure of the best.
        spare = [best["sample"]] * BATCH
        if not best["is_feasible"]:
            spare = list(np.quantile(self.latencies, 0.1, axis=0).argsort()) * BATCH
        picks = []
        for fallback in spare[:BATCH]:
            gains = (bars[:, None] - costs).clip(0).mean(axis=0)
            picks.append(int(gains.argmax() if gains.any() else fallback))
            bars = np.minimum(bars, costs[:, picks[-1]])
        return picks


def shortlist(models: Models, points: Array, target_ms: float, random: Any) -> Array:
    """Two rounds, so that the second can change more stages."""
    for _ in range(2):
        points = models.space.around(points, random)
        costs, latencies = models.hope(points)
        points = points[np.lexsort([costs, latencies.clip(target_ms)])[:SHORTLIST]]
    return points


def advise(question: dict[str, Any]) -> dict[str, Any]:
    space, samples, target_ms = (
        Space(question["stages"]),
        question["samples"],
        question["target_ms"],
    )
    random = np.random.default_rng([question["seed"], len(samples)])
    recent = range(len(samples))[-question["window"] :]
    failed = [samples[at]["point"] for at in recent if samples[at]["latency_ms"] is None]
    used = [at for at in recent if samples[at]["point"] not in failed]
    opening = space.opening(question["seed"])[len(samples) :][:BATCH].tolist()
    if not used:
        batch = opening or space.sample(BATCH, random).tolist()
        return {"batch": batch, "best": None, "outliers": []}
    points, busy, latencies = (
        np.array([samples[at][key] for at in used]) for key in ("point", "busy", "latency_ms")
    )
    with warnings.catch_warnings(action="ignore"):
        models = Models(space, points, busy, latencies)
        untried = shortlist(models, points, target_ms, random).tolist()
        both = np.array([*points, *(point for point in untried if point not in failed)])
        draws = Draws(*models.draw(both, random), len(points), target_ms)
    best = draws.best()
    return {
        "batch": opening or both[draws.batch(best)].tolist(),
        "best": {**best, "sample": used[best["sample"]]},
        "outliers": [at for at, is_kept in zip(used, models.is_kept, strict=True) if not is_kept],
    }


def main() -> None:
    print("{}", flush=True)
    for line in sys.stdin:
        print(json.dumps(advise(json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
