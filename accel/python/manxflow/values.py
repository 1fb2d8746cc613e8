"""Between Python's values and messages."""

import ctypes
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Optional

from .native import FlowError, Request, Status, Value, address_of, library, text

NULL, BOOL, INT, UINT, REAL, TEXT, BYTES, LIST, MAP = range(1, 10)
MAX_DEPTH = 64


@dataclass(frozen=True)
class Message:
    """Marks a value as a message. Only bytes need it, as other values are messages anyway."""

    value: object


def unpack(value: Value) -> Any:
    if value.kind <= BOOL:
        return bool(value.bits) if value.kind == BOOL else None
    if value.kind <= REAL:
        return struct.unpack("qQd"[value.kind - INT], struct.pack("Q", value.bits))[0]
    if value.kind <= BYTES:
        data = ctypes.string_at(value.data, value.bits)
        return data.decode() if value.kind == TEXT else data
    key, item, items = Value(), Value(), []
    while library.manxflow_next(value, key, item):
        items.append((unpack(key), unpack(item)))
    return dict(items) if value.kind == MAP else [item for _, item in items]


def _scalar(value: object) -> Value:
    if value is None or isinstance(value, bool):
        return Value(NULL if value is None else BOOL, bool(value))
    if isinstance(value, int) and -(1 << 63) <= value < 1 << 64:
        return Value(INT if value < 0 else UINT, value % (1 << 64))
    if isinstance(value, float):
        return Value(REAL, *struct.unpack("Q", struct.pack("d", value)))
    raise FlowError(Status.INVALID, f"a message cannot hold {value!r:.60}".encode())


def _put(builder: int, key: Optional[bytes], value: object, depth: int) -> None:
    if isinstance(value, (str, bytes, bytearray, memoryview)):
        kind, data = (TEXT, value.encode()) if isinstance(value, str) else (BYTES, bytes(value))
        library.manxflow_put(builder, key, Value(kind, len(data), address_of(data)))
    elif not isinstance(value, (Mapping, list, tuple)):
        library.manxflow_put(builder, key, _scalar(value))
    elif depth == MAX_DEPTH:
        raise FlowError(Status.TOO_LARGE, b"the message nests over %d deep" % MAX_DEPTH)
    else:
        library.manxflow_begin(builder, key, MAP if isinstance(value, Mapping) else LIST)
        for item in value:
            if isinstance(value, Mapping):
                _put(builder, text(str(item)), value[item], depth + 1)
            else:
                _put(builder, None, item, depth + 1)
        library.manxflow_end(builder)


def pack(value: object) -> bytes:
    builder, request = library.manxflow_builder_new(), Request()
    if not builder:
        raise MemoryError
    try:
        _put(builder, None, value.value if isinstance(value, Message) else value, 0)
        if not library.manxflow_finish(builder, request):
            raise FlowError(Status.TOO_LARGE, b"the message is too large")
        return ctypes.string_at(request.data, request.size)
    finally:
        library.manxflow_builder_free(builder)
