"""JSON to and from a function, keeping every value that the function hands back untouched.

python_json.c does the same for the usual values, and leaves the rest to this.
"""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

from . import native

# As in faas_types::json. Python takes seconds to convert an integer of a million digits, so it
# keeps a limit, which also guards a function that calls `int` on a visitor's text.
MAX_DIGITS = 10_000

# A double holds any decimal of 15 digits within these magnitudes.
EXACT_CHARS = 15
SMALLEST, LARGEST = 1e-300, 1e300

# Numbers of the current payload that a float only approximates, by the float's identity. Holding
# the float keeps that identity from being reused.
_spellings: dict[int, tuple[float, str]] = {}


def parse_float(text: str) -> float:
    value = float(text)
    if (len(text) > EXACT_CHARS or not SMALLEST < abs(value) < LARGEST) and repr(value) != text:
        _spellings[id(value)] = (value, text)
        native.request_slow_path()
    return value


_decoder: Any = json.JSONDecoder(parse_float=parse_float)
# The server has checked each text and trimmed its white space. The SDK uses this too.
scan = _decoder.scan_once
_encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
# JSONEncoder.encode builds this anew for every value, which doubles the cost of a small one.
# Without its table of visited objects, a cycle ends in a RecursionError.
_chunks = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, _encoder.default, json.encoder.encode_basestring, None, ":", ",", False, False, False
)


def limit_digits(most: int) -> int:
    """Returns the limit before. Zero is none, and so is all that the oldest interpreters have."""
    if not hasattr(sys, "set_int_max_str_digits"):
        return 0
    before = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(most)
    return before


@contextlib.contextmanager
def _any_digits() -> Iterator[None]:
    before = limit_digits(0)
    try:
        yield
    finally:
        limit_digits(before)


def decode(payload: str) -> object:
    """An earlier stage's result can hold any integer."""
    try:
        return scan(payload, 0)[0]
    except ValueError:
        with _any_digits():
            return scan(payload, 0)[0]


def encode(value: object) -> str:
    try:
        return _encode(value)
    except ValueError:
        with _any_digits():
            return _encode(value)


def _encode(value: object) -> str:
    return "".join(_spell(value, []) if _spellings else _chunks(value, 0))


def forget_payload() -> dict[int, tuple[float, str]]:
    """Returns what `recall_payload` needs."""
    forgotten = _spellings.copy()
    _spellings.clear()
    return forgotten


def recall_payload(spellings: dict[int, tuple[float, str]]) -> None:
    _spellings.update(spellings)


def _spell(value: object, parts: list[str]) -> list[str]:
    """Adds to `parts` and returns it. Joining at each level would copy deep values many times."""
    if id(value) in _spellings:
        parts.append(_spellings[id(value)][1])
    elif isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            parts += ("," if index else "{", _encode_key(key))
            _spell(item, parts)
        parts.append("}")
    elif isinstance(value, (list, tuple)) and value:
        for index, item in enumerate(value):
            parts.append("," if index else "[")
            _spell(item, parts)
        parts.append("]")
    else:
        parts += _chunks(value, 0)
    return parts


def _encode_key(key: object) -> str:
    """Returns `"key":`, with the standard conversions for keys that are not strings."""
    return "".join(_chunks({key: 0}, 0))[1:-2]
