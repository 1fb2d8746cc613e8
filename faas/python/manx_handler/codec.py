"""JSON to and from a function, keeping every value that the function hands back untouched."""

from __future__ import annotations

import json
from typing import Any

from . import native

# A double holds any decimal of 15 digits within these magnitudes.
EXACT_CHARS = 15
SMALLEST, LARGEST = 1e-300, 1e300

# Numbers of the current payload that a float only approximates, by the float's identity. Holding
# the float keeps that identity from being reused.
_spellings: dict[int, tuple[float, str]] = {}


def _parse_float(text: str) -> float:
    value = float(text)
    if (len(text) > EXACT_CHARS or not SMALLEST < abs(value) < LARGEST) and repr(value) != text:
        _spellings[id(value)] = (value, text)
        native.ask_for_care()
    return value


_decoder: Any = json.JSONDecoder(parse_float=_parse_float)
# The server has checked each payload and trimmed its white space.
scan = _decoder.scan_once
_encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
# JSONEncoder.encode builds this anew for every value, which doubles the cost of a small one.
# Without its table of visited objects, a cycle ends in a RecursionError.
chunks = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, _encoder.default, json.encoder.encode_basestring, None, ":", ",", False, False, False
)


def encode(value: object) -> str:
    return _encode_as_spelled(value) if _spellings else "".join(chunks(value, 0))


def forget_payload() -> None:
    _spellings.clear()


def _encode_as_spelled(value: object) -> str:
    if id(value) in _spellings:
        return _spellings[id(value)][1]
    if isinstance(value, dict):
        members = [_encode_key(key) + _encode_as_spelled(item) for key, item in value.items()]
        return "{" + ",".join(members) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join([_encode_as_spelled(item) for item in value]) + "]"
    return "".join(chunks(value, 0))


def _encode_key(key: object) -> str:
    """Returns `"key":`, with the standard conversions for keys that are not strings."""
    return "".join(chunks({key: 0}, 0))[1:-2]
