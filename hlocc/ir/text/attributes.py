"""Typed attribute records to and from `key=value` pairs. A field's name is its key, and its type picks its codec."""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields
from functools import cache, lru_cache
from typing import Any

from hlocc.ir import attrs
from hlocc.ir.ops import Op
from hlocc.ir.shapes import Shape
from hlocc.ir.text import values
from hlocc.ir.text.scanner import TextError, quoted
from hlocc.ir.text.values import Codec, choice
from hlocc.support.frozen import frozen

_BY_TYPE: dict[object, Codec] = {
    int: values.INT,
    int | None: values.INT,
    bool: values.BOOL,
    float: values.FLOAT,
    str: values.WORD,
    attrs.Ints: values.INTS,
    tuple[attrs.Ints, ...]: values.GROUPS,
    tuple[range, ...]: values.SLICE,
    tuple[attrs.PadDim, ...]: values.PADDING,
    tuple[attrs.WindowDim, ...]: values.WINDOW,
    tuple[attrs.Alias, ...]: values.ALIASES,
    attrs.DimLabels: values.LABELS,
    attrs.DimLabels | None: values.LABELS,
    Shape | None: values.SHAPE,
}

_ORDER = choice("FLOAT", "SIGNED", "UNSIGNED", "PARTIAL", "TOTAL", "TOTALORDER")
_BY_NAME = {
    "custom_call_target": values.TEXT,
    "direction": choice("EQ", "NE", "LT", "LE", "GT", "GE"),
    "distribution": choice("rng_uniform", "rng_normal"),
    "fft_type": choice("FFT", "IFFT", "RFFT", "IRFFT"),
    "kind": choice("kLoop", "kInput", "kOutput", "kCustom"),
    "operand_precision": values.PRECISIONS,
    "total_order": Codec(_ORDER.expected, lambda text: "TOTAL" in _ORDER.read(text), lambda _: "TOTALORDER"),
    "transpose_a": choice("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"),
}
_KEYS = {"total_order": "type"}

# XLA wants these written even where they have the record's default.
_ALWAYS_WRITTEN = {
    (Op.BROADCAST, "dimensions"),
    (Op.COLLECTIVE_PERMUTE, "source_target_pairs"),
    (Op.COLLECTIVE_PERMUTE_START, "source_target_pairs"),
    (Op.FFT, "fft_length"),
    (Op.FUSION, "kind"),
    (Op.MAP, "dimensions"),
}
_DIMENSIONS_OPTIONAL = (Op.BROADCAST, Op.MAP)


@frozen
class Field:
    name: str
    codec: Codec
    default: object  # MISSING if it is always written.
    required: bool


@cache
def fields_of(op: Op) -> Mapping[str, Field]:
    """The opcode's typed attributes, by key."""
    record = op.value.attrs_type
    if record in (attrs.Parameter, attrs.Literal):  # These stand between the parentheses.
        return {}
    table = {}
    for field in fields(record):
        required = field.default is MISSING or (record is attrs.Dims and op not in _DIMENSIONS_OPTIONAL)
        default = MISSING if required or (op, field.name) in _ALWAYS_WRITTEN else field.default
        codec = _BY_NAME.get(field.name) or _BY_TYPE[field.type]
        table[_KEYS.get(field.name, field.name)] = Field(field.name, codec, default, required)
    return table


@lru_cache(maxsize=4096)
def read_value(key: str, text: str, codec: Codec) -> Any:
    try:
        return codec.read(text)
    except (ValueError, OverflowError):
        raise TextError(f"'{key}' needs {codec.expected}, but is {quoted(text)}", 0, len(text)) from None


def write_attributes(op: Op, record: attrs.Attrs) -> Iterator[tuple[str, str]]:
    for key, field in fields_of(op).items():
        value = getattr(record, field.name)
        if value != field.default:
            yield key, field.codec.write(value)
