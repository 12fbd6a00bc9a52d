"""Frozen dataclasses to JSON values and back, driven by their type annotations.

A record is an object without the fields that have their default. Where a field may hold one of several records, the
key "type" names the class. Bytes are base64, and an element type is its spelling. All integers are non-negative.
"""

import base64
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from hlocc.ir.dtypes import DTYPES, DType

T = TypeVar("T")


class Malformed(Exception):
    """The data does not describe a program."""


@cache
def _field_types(record: Any) -> dict[str, Any]:
    return get_type_hints(record)


@cache
def _layout(record: Any) -> list[tuple[str, Any, Any]]:
    """Each field's name, default and type."""
    return [(field.name, field.default, _field_types(record)[field.name]) for field in fields(record)]


@cache
def _parts(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    origin = get_origin(hint)
    return UnionType if origin is Union else origin, get_args(hint)


def encode(value: Any, hint: Any = None) -> Any:
    if value is None or isinstance(value, (int, str)):
        return value
    if isinstance(value, bytes):
        return base64.b64encode(value).decode("ascii")
    if isinstance(value, DType):
        return value.spelling
    origin, arguments = _parts(hint)
    if isinstance(value, tuple):
        return [encode(item, arguments[0]) for item in value]
    encoded = {"type": type(value).__name__} if origin is UnionType else {}
    for name, default, kind in _layout(value.__class__):
        if (item := getattr(value, name)) != default:
            encoded[name] = item if kind in (int, str) else encode(item, kind)
    return encoded


def decode(data: Any, record: type[T]) -> T:
    return cast(T, _decode(data, record, record.__name__))


def _decode(data: Any, hint: Any, place: str) -> Any:
    if type(data) is hint and (hint is not int or 0 <= data < 2**64):
        return data
    origin, arguments = _parts(hint)
    match data:
        case str() if hint is bytes:
            return base64.b64decode(data, validate=True)
        case str() if hint is DType and data in DTYPES and DTYPES[data].bytes:
            return DTYPES[data]
        case str() if origin is Literal and data in arguments:
            return data
        case list() if origin is tuple and (arguments[-1] is ... or len(data) == len(arguments)):
            return tuple([_decode(item, arguments[0], place) for item in data])
        case _ if origin is UnionType and NoneType in arguments:
            return None if data is None else _decode(data, arguments[0], place)
        case {"type": name, **rest} if origin is UnionType:
            for record in arguments:
                if record.__name__ == name:
                    return _decode_record(rest, record)
        case dict() if is_dataclass(hint):
            return _decode_record(data, hint)
    raise Malformed(f"{place} cannot be {data!r:.60}")


def _decode_record(data: dict[Any, Any], record: Any) -> Any:
    types, name = _field_types(record), record.__name__
    for key in data:
        if key not in types:
            raise Malformed(f"{name} has no field {key!r:.60}")
    for field in fields(record):
        if field.default is MISSING and field.name not in data:
            raise Malformed(f"{name} lacks its field '{field.name}'")
    return record(**{key: _decode(item, types[key], f"{name}.{key}") for key, item in data.items()})
