"""Gives each forked process the random numbers that an import of its own would have given it.

A generator that was seeded from the system's entropy gets a new seed. One that was seeded with a
number that is written in the action's code keeps its stream. Any other seed, such as the time,
may or may not differ between imports, and only importing again can tell.
"""

from __future__ import annotations

import _random
import contextlib
import gc
import os
import sys
from typing import Any

# Libraries seed generators of their own with these.
CUSTOMARY_SEEDS = (0, 1, 42)
# Bundled packages have every small number in them somewhere, so only a few files are searched.
MAX_SEARCHED_FILES = 16
# PyTorch does not say who chose its seed. Its own have 64 bits.
MAX_CHOSEN_TORCH_SEED = 2**32
MAX_ENTROPY_BYTES, MAX_REMEMBERED_DRAWS = 64, 4096
# Stands for a seed that is not known.
UNKNOWN = object()

_urandom = os.urandom
# What os.urandom has lately given, as the integers that seeds are made of.
_entropy: set[int] = set()
# The collector does not list the objects of a shared import, which are frozen.
_frozen: list[Any] = []


class _SeedNotingRandom(_random.Random):
    """The base of `random.Random`, which does not otherwise remember its seed."""

    __slots__ = ("_manx_seed",)

    def seed(self, seed: object = None, /) -> None:
        super().seed(seed)
        self._manx_seed = seed

    def setstate(self, state: Any, /) -> None:
        super().setstate(state)
        self._manx_seed = UNKNOWN


def _noting_urandom(size: int, /) -> bytes:
    drawn = _urandom(size)
    if 4 <= size <= MAX_ENTROPY_BYTES and len(_entropy) < MAX_REMEMBERED_DRAWS:
        _entropy.update((int.from_bytes(drawn, "big"), int.from_bytes(drawn, "little")))
    return drawn


def note_seeds() -> None:
    """Call it before any import that is to be forked."""
    vars(_random)["Random"] = _SeedNotingRandom
    vars(os)["urandom"] = _noting_urandom
    # A `.pth` file may have imported it on the old base.
    sys.modules.pop("random", None)


def stop_noting_entropy() -> None:
    vars(os)["urandom"] = _urandom
    if getattr(sys.modules.get("random"), "_urandom", None) is _noting_urandom:
        vars(sys.modules["random"])["_urandom"] = _urandom


class Generators:
    """The generators that exist now, sorted by what a forked process must do with them."""

    def __init__(self) -> None:
        self.obstacle: str | None = None
        self._all = _frozen + _find()
        self._unseeded = [each for each in self._all if self._needs_new_seed(_seed_of(each))]
        # The `random` module seeds its own generator anew in every fork.
        self._default: Any = getattr(sys.modules.get("random"), "_inst", None)
        is_seeded = self._default is not None and not self._needs_new_seed(_seed_of(self._default))
        self._default_state = self._default.getstate() if self._default and is_seeded else None
        self._default_seed = _seed_of(self._default)
        torch_seed = sys.modules["torch"].initial_seed() if "torch" in sys.modules else None
        self._reseeds_torch = torch_seed is not None and (
            torch_seed >= MAX_CHOSEN_TORCH_SEED or self._needs_new_seed(torch_seed)
        )

    def remember_as_frozen(self) -> None:
        _frozen[:] = self._all

    def renew(self) -> None:
        """Runs in each forked process."""
        for generator in self._unseeded:
            _reseed(generator)
        if self._default_state is not None:
            self._default.setstate(self._default_state)
            self._default._manx_seed = self._default_seed
        if self._reseeds_torch:
            sys.modules["torch"].seed()

    def _needs_new_seed(self, seed: Any) -> bool:
        """A seed that could be of either kind is an obstacle to forking."""
        is_integer = hasattr(seed, "__index__") and getattr(seed, "ndim", 0) == 0
        if seed is None or (is_integer and int(seed) in _entropy):
            return True
        if not (is_integer and _is_constant(abs(int(seed)))):
            self.obstacle = "its import seeds a random generator with what may not be a constant"
        return False


def _find() -> list[Any]:
    kinds: list[type] = [_SeedNotingRandom]
    numpy = sys.modules.get("numpy.random")
    if numpy is not None:
        kinds += [numpy.BitGenerator, numpy.RandomState, numpy.SeedSequence]
    elif not _SeedNotingRandom.__subclasses__():
        return []
    wanted = tuple(kinds)
    # Unlike isinstance, this never wakes a lazy proxy object.
    return [item for item in gc.get_objects() if issubclass(type(item), wanted)]


def _seed_of(generator: Any) -> Any:
    """None if the generator seeded itself."""
    if generator is None or isinstance(generator, _SeedNotingRandom):
        return getattr(generator, "_manx_seed", None)
    if hasattr(generator, "entropy"):
        return generator.entropy
    bits = getattr(generator, "_bit_generator", generator)
    if bits._seed_seq is not None:
        return getattr(bits._seed_seq, "entropy", UNKNOWN)
    # NumPy's legacy seeding leaves the seed in the first word of the state, until the first draw.
    state = bits.state["state"]
    return state["key"][0] if "pos" in state and state["pos"] == len(state["key"]) else UNKNOWN


def _is_constant(seed: int) -> bool:
    if seed in CUSTOMARY_SEEDS:
        return True
    # A process id is small in a cell, and so is likely to be written somewhere too.
    if seed == os.getpid():
        return False
    import re

    # A module of another type may load itself when it is looked at.
    modules = [module for module in sys.modules.values() if type(module) is type(sys)]
    paths = (vars(module).get("__file__") for module in modules)
    own = [path for path in paths if isinstance(path, str) and _is_the_actions(path)]
    for path in own[:MAX_SEARCHED_FILES]:
        with contextlib.suppress(OSError), open(path, "rb") as source:
            if re.search(rb"(?<![\w.])%d(?![\w.])" % seed, source.read().replace(b"_", b"")):
                return True
    return False


def _is_the_actions(path: str) -> bool:
    return path.endswith(".py") and path.startswith(os.path.join(sys.path[0], ""))


def _reseed(generator: Any) -> None:
    if isinstance(generator, _SeedNotingRandom):
        # A subclass's own `seed` may need arguments.
        _SeedNotingRandom.seed(generator)
        vars(generator)["gauss_next"] = None
    elif hasattr(generator, "random_raw") or hasattr(generator, "entropy"):
        # For a bit generator this replaces its seed sequence too, from which it spawns others.
        generator.__init__()
    else:
        # A RandomState's bit generator is renewed on its own; this drops its spare normal value.
        generator.set_state({**generator.get_state(legacy=False), "has_gauss": 0})
