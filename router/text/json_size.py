"""Measures JSON: its values before they are parsed, and its depth after."""

from collections.abc import Iterable
from typing import Any

from ..request_limits import MAX_JSON_CONTAINERS, MAX_JSON_VALUES, over_limit

_SLICE_BYTES = 1 << 16  # other threads run between slices


def check_value_counts(texts: Iterable[bytes], param: str | None) -> None:
    values = containers = 0
    for text in texts:
        for structure in _outside_strings(text):
            opened = structure.count(b"[") + structure.count(b"{")
            containers += opened
            values += opened + structure.count(b",") + structure.count(b":")
            if containers > MAX_JSON_CONTAINERS:
                raise over_limit(param, MAX_JSON_CONTAINERS, "JSON objects and arrays")
            if values > MAX_JSON_VALUES:
                raise over_limit(param, MAX_JSON_VALUES, "JSON keys and values")


def deeper_than(limit: int, value: Any) -> bool:
    level = [value]
    for _ in range(limit + 1):
        nested = [item for item in level if isinstance(item, (dict, list))]
        if not nested:
            return False
        level = [x for item in nested for x in (item.values() if isinstance(item, dict) else item)]
    return True


def _outside_strings(text: bytes) -> Iterable[bytes]:
    in_string = escaped = False
    for start in range(0, len(text), _SLICE_BYTES):
        piece = text[start + escaped : start + _SLICE_BYTES].replace(b"\\\\", b"")
        escaped = piece.endswith(b"\\")
        parts = piece.replace(b'\\"', b"").split(b'"')
        yield b"".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0
