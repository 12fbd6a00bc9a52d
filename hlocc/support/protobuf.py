"""The little of protobuf's wire format that it takes to unwrap and wrap XLA's messages, which have no Python schema."""

from collections import defaultdict
from typing import Any

_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def fields(message: bytes) -> defaultdict[int, list[Any]]:
    """The values of each field, by its number: integers or bytes."""
    found: defaultdict[int, list[Any]] = defaultdict(list)
    at = 0
    while at < len(message):
        tag, at = _read_varint(message, at)
        number, kind = divmod(tag, 8)
        value, at = (_FIXED_SIZES[kind], at) if kind in _FIXED_SIZES else _read_varint(message, at)
        found[number].append(value if kind == _VARINT else message[at : at + value])
        at += 0 if kind == _VARINT else value
    return found


def packed_integers(data: bytes) -> list[int]:
    values, at = [], 0
    while at < len(data):
        value, at = _read_varint(data, at)
        values.append(value)
    return values


def field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(8 * number + _VARINT) + _varint(value)
    return _varint(8 * number + _BYTES) + _varint(len(value)) + value


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return value, at


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
