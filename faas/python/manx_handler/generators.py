"""Gives each forked process the random numbers that an import of its own would have given it.

A generator that was seeded from the system's entropy gets a new seed. One that was seeded with a
constant keeps its stream. Any other seed, such as the time, may or may not differ between
imports, and only importing again can tell. That goes for every small seed too, once the import
has drawn a random number that it could have been made from.
"""

from __future__ import annotations

import _random
import gc
import os
import sys
from typing import Any

# Smaller seeds are taken for constants. Times, hashes and random words are larger.
MAX_CONSTANT_SEED = 10**8
# PyTorch does not say who chose its seed. Its own have 64 bits.
MAX_CHOSEN_TORCH_SEED = 2**32
MAX_ENTROPY_BYTES, MAX_REMEMBERED_DRAWS = 64, 4096
# Longer draws of entropy are keys and identifiers, and not numbers.
MAX_NUMBER_BYTES = 8
OBSTACLE = "its import seeds a random generator with what may not be a constant"
# Stands for a seed that is not known.
UNKNOWN = object()

_urandom = os.urandom
# What os.urandom has lately given, as the integers that seeds are made of.
_entropy: set[int] = set()
_short_draws: set[int] = set()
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
    if size <= MAX_NUMBER_BYTES:
        _short_draws.add(size)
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
        self._has_constant_seed = False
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
        if self._has_constant_seed and (_short_draws or any(map(_has_drawn, self._unseeded))):
            self.obstacle = OBSTACLE

    def remember_as_frozen(self) -> None:
        _frozen[:] = self._all
        _short_draws.clear()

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
        if is_integer and abs(seed) < MAX_CONSTANT_SEED and seed != os.getpid():
            self._has_constant_seed = True
        else:
            self.obstacle = OBSTACLE
        return False


def _find() -> list[Any]:
    kinds: list[type] = [_SeedNotingRandom]
    numpy = sys.modules.get("numpy.random")
    if numpy is not None:
        kinds += [numpy.BitGenerator, numpy.RandomState]
    elif not _SeedNotingRandom.__subclasses__():
        return []
    wanted = tuple(kinds)
    # Unlike isinstance, this never wakes a lazy proxy object.
    return [item for item in gc.get_objects() if issubclass(type(item), wanted)]


def _seed_of(generator: Any) -> Any:
    """None if the generator seeded itself."""
    if generator is None or isinstance(generator, _SeedNotingRandom):
        return getattr(generator, "_manx_seed", None)
    bits = getattr(generator, "_bit_generator", generator)
    if bits._seed_seq is not None:
        return getattr(bits._seed_seq, "entropy", UNKNOWN)
    # NumPy's legacy seeding leaves the seed in the first word of the state, until the first draw.
    state = bits.state["state"]
    return state["key"][0] if "pos" in state and state["pos"] == len(state["key"]) else 0


def _has_drawn(generator: Any) -> bool:
    if isinstance(generator, _SeedNotingRandom):
        *words, position = _SeedNotingRandom.getstate(generator)
        # A SystemRandom is never seeded, and its draws go through os.urandom.
        return hasattr(generator, "_manx_seed") and position != len(words)
    # A RandomState's bit generator is looked at on its own.
    seeds = getattr(generator, "_seed_seq", None)
    return seeds is not None and repr(type(generator)(seeds).state) != repr(generator.state)


def _reseed(generator: Any) -> None:
    if isinstance(generator, _SeedNotingRandom):
        # A subclass's own `seed` may need arguments.
        _SeedNotingRandom.seed(generator)
        vars(generator)["gauss_next"] = None
    elif hasattr(generator, "random_raw"):
        # This replaces its seed sequence too, from which it spawns others.
        generator.__init__()
    else:
        # A RandomState's bit generator is renewed on its own; this drops its spare normal value.
        generator.set_state({**generator.get_state(legacy=False), "has_gauss": 0})
