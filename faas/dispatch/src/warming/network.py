"""Aquatope's predictor: an LSTM encoder and a dropout network, sampled for its uncertainty.

The node embeds this file, and sends it a line for each window that ends; see warming/network.rs.
One network serves all functions, so that a quiet one gains from what the others have shown.
"""

import json
import math
import os
import sys
from collections import deque
from dataclasses import dataclass, field
from typing import Any

try:
    import equinox as eqx
    import jax
    import jax.numpy as jnp
    import numpy as np
    import optax  # type: ignore[import-untyped]
except ImportError as error:
    sys.exit(f"it has no {error.name}; run `make extras`, or install jax, equinox and optax")

Array = Any

TRIGGERS = ("http", "timer", "event", "workflow")
PERIODS_SECONDS = (3600, 86_400, 7 * 86_400)
# Whether it was called, its calls, its peak, its age, and its upstream stages' calls.
SERIES = 5
EXTERNAL = len(TRIGGERS) + 2 * len(PERIODS_SECONDS)
HIDDEN = 64
DROPOUT = 0.1
PASSES = 8
# Windows in one training sequence, and the most that are kept.
SPAN = 64
HISTORY = 2 * 1440
TRAIN_EVERY = 32
STEPS = 40
BATCH = 16
# The first that are seen. Others are left to the node's own predictors.
MAX_FUNCTIONS = 1024


def dropout_mask(key: Array, *shape: int) -> Array:
    return jax.random.bernoulli(key, 1 - DROPOUT, shape) / (1 - DROPOUT)


class Network(eqx.Module):
    cells: list[eqx.nn.LSTMCell]
    layers: list[eqx.nn.Linear]

    def __init__(self, key: Array) -> None:
        keys = iter(jax.random.split(key, 5))
        self.cells = [eqx.nn.LSTMCell(size, HIDDEN, key=next(keys)) for size in (SERIES, HIDDEN)]
        sizes = ((HIDDEN + SERIES + EXTERNAL, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, 2))
        self.layers = [eqx.nn.Linear(*size, key=next(keys)) for size in sizes]

    def step(self, masks: Array, state: Array, window: Array) -> tuple[Array, Array]:
        """Gives the next window's log-odds of a call, and the logarithm of its peak.

        The encoder's dropout is variational: a pass keeps its masks from window to window.
        """
        value, states = window[:SERIES], []
        for cell, mask, (hidden, memory) in zip(self.cells, masks[:2], state, strict=True):
            hidden, memory = cell(value, (hidden * mask, memory))
            value = hidden * mask
            states.append(jnp.stack([hidden, memory]))
        value = jnp.concatenate([value, window])
        for layer, mask in zip(self.layers[:2], masks[2:], strict=True):
            value = jnp.tanh(layer(value)) * mask
        return jnp.stack(states), self.layers[2](value)

    def run(self, masks: Array, windows: Array) -> tuple[Array, Array]:
        def step(state: Array, window: Array) -> tuple[Array, Array]:
            return self.step(masks, state, window)

        return jax.lax.scan(step, jnp.zeros((2, 2, HIDDEN)), windows)


OPTIMISER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-2))


def loss(network: Network, key: Array, sequences: Array) -> Array:
    _, said = jax.vmap(network.run)(dropout_mask(key, BATCH, 4, HIDDEN), sequences[:, :-1])
    # Before a function's first call its windows are all zeros.
    is_known = sequences[:, :-1, SERIES:].any(axis=-1)
    called, peak = sequences[:, 1:, 0], sequences[:, 1:, 2]
    errors = optax.sigmoid_binary_cross_entropy(said[..., 0], called)
    errors += called * optax.huber_loss(said[..., 1], peak)
    return (errors * is_known).sum() / jnp.maximum(is_known.sum(), 1)


@jax.jit
def improve(network: Network, moments: Any, key: Array, sequences: Array) -> tuple[Network, Any]:
    updates, moments = OPTIMISER.update(jax.grad(loss)(network, key, sequences), moments)
    return eqx.apply_updates(network, updates), moments


@jax.jit
def advance(network: Network, masks: Array, states: Array, windows: Array) -> tuple[Array, Array]:
    """One window of every pass of every function."""
    every_pass = jax.vmap(network.step, (0, 0, None))
    return jax.vmap(every_pass, (None, 0, 0))(masks, states, windows)


@dataclass
class Function:
    trigger: str = "http"
    upstream: list[int] = field(default_factory=list)
    age: int = 0
    windows: deque[Array] = field(default_factory=lambda: deque(maxlen=HISTORY))
    state: Array = field(default_factory=lambda: np.zeros((PASSES, 2, 2, HIDDEN), np.float32))

    def sequence(self, end: int, length: int) -> Array:
        padded = np.zeros((length, SERIES + EXTERNAL), np.float32)
        for index in range(max(0, end - length), end):
            padded[index - end] = self.windows[index]
        return padded


class Forecaster:
    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.network = Network(self.key())
        self.moments = OPTIMISER.init(self.network)
        self.masks = dropout_mask(self.key(), PASSES, 4, HIDDEN)
        self.functions: dict[int, Function] = {}
        self.is_trained = False

    def key(self) -> Array:
        return jax.random.key(self.random.integers(2**31))

    def record(self, sightings: list[dict[str, Any]], next_seconds: int) -> None:
        seen = {sighting["id"]: sighting for sighting in sightings}
        for number in seen:
            if len(self.functions) < MAX_FUNCTIONS:
                self.functions.setdefault(number, Function())
        angles = [2 * math.pi * (next_seconds % period) / period for period in PERIODS_SECONDS]
        clock = [*map(math.sin, angles), *map(math.cos, angles)]
        for number, function in list(self.functions.items()):
            calls, peak, function.age = 0, 1, function.age + 1
            if sighting := seen.get(number):
                calls, peak, function.age = sighting["calls"], sighting["peak"], 0
                function.trigger, function.upstream = sighting["trigger"], sighting["upstream"]
            upstream = sum(seen[other]["calls"] for other in function.upstream if other in seen)
            counts = (calls, peak - 1, function.age, upstream)
            kind = [function.trigger == trigger for trigger in TRIGGERS]
            window = [calls > 0, *map(math.log1p, counts), *kind, *clock]
            function.windows.append(np.array(window, np.float32))
            if function.age >= HISTORY:
                del self.functions[number]

    def feed(self, windows: list[Array]) -> Array:
        """Moves each function on by one window, and gives what each pass says."""
        functions = list(self.functions.values())
        # Each new size is compiled, so sizes are powers of two.
        rows = np.arange(1 << (len(functions) - 1).bit_length()) % len(functions)
        states = np.stack([functions[row].state for row in rows])
        states, said = advance(self.network, self.masks, states, np.stack(windows)[rows])
        for function, state in zip(functions, np.asarray(states), strict=False):
            function.state = state
        return np.asarray(said)[: len(functions)]

    def outlooks(self) -> list[tuple[int, dict[str, dict[str, float]]]]:
        if not (self.is_trained and self.functions):
            return []
        said = self.feed([function.windows[-1] for function in self.functions.values()])
        chances, peaks = (1 + np.tanh(said[..., 0] / 2)) / 2, np.exp(said[..., 1].clip(0, 10))

        def estimate(passes: Array) -> dict[str, float]:
            return {"mean": float(passes.mean()), "spread": float(passes.std())}

        return [
            (number, {"chance": estimate(chance), "peak": estimate(peak)})
            for number, chance, peak in zip(self.functions, chances, peaks, strict=True)
        ]

    def train(self) -> None:
        functions = list(self.functions.values())
        if not functions:
            return

        def example() -> Array:
            function = functions[self.random.integers(len(functions))]
            known = len(function.windows)
            end = int(self.random.integers(min(known, SPAN), known + 1))
            return function.sequence(end, SPAN)

        for _ in range(STEPS):
            batch = np.stack([example() for _ in range(BATCH)])
            self.network, self.moments = improve(self.network, self.moments, self.key(), batch)
        # The states were those of the old weights.
        recent = [function.sequence(len(function.windows), SPAN) for function in functions]
        for function in functions:
            function.state = np.zeros_like(function.state)
        for index in range(SPAN):
            self.feed([sequence[index] for sequence in recent])
        self.is_trained = True


def main() -> None:
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    forecaster = Forecaster()
    for line in sys.stdin:
        window = json.loads(line)
        forecaster.record(window["sightings"], window["next_seconds"])
        answer = {"number": window["number"], "outlooks": forecaster.outlooks()}
        print(json.dumps(answer), flush=True)
        if window["number"] % TRAIN_EVERY == 0:
            forecaster.train()


if __name__ == "__main__":
    main()
