"""A codec for each kind of attribute value."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from hlocc.ir.attrs import Alias, DimLabels, Ints, PadDim, WindowDim
from hlocc.ir.text.groups import read_groups, write_groups
from hlocc.ir.text.scanner import INTEGER, STRING
from hlocc.ir.text.shapes import parse_shape
from hlocc.support.frozen import frozen


@frozen
class Codec:
    expected: str  # For messages.
    read: Callable[[str], Any]  # Raises ValueError.
    write: Callable[[Any], str] = str


def _match(pattern: str, text: str) -> re.Match[str]:
    match = re.fullmatch(pattern, text.strip())
    if not match:
        raise ValueError
    return match


def _integer(text: str) -> int:
    return int(_match(INTEGER, text)[0])


def _items(text: str) -> list[str]:
    """What is between the commas of `{a, b}`."""
    inside = _match(r"\{([^{}]*)\}", text)[1]
    return inside.split(",") if inside.strip() else []


def _braced(items: Sequence[object]) -> str:
    return "{" + ",".join(map(str, items)) + "}"


def _integers(text: str) -> Ints:
    return tuple(map(_integer, _items(text)))


def choice(*words: str) -> Codec:
    """One of some words, in any letter case."""
    spellings = [word.lower() for word in words]
    return Codec(f"one of {', '.join(words)}", lambda text: words[spellings.index(text.strip().lower())])


_ESCAPE = re.compile(rb"\\(?:([0-7]{1,3})|x([0-9a-fA-F]{1,2})|(.))", re.S)
_ESCAPES = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}


def unescape(string: str) -> str:
    """The value of a quoted string with C's escapes, which stand for bytes of UTF-8."""

    def byte(escape: re.Match[bytes]) -> bytes:
        octal, hexadecimal, letter = escape.groups()
        if letter:
            return _ESCAPES.get(letter, letter)
        return bytes([int(octal, 8) % 256 if octal else int(hexadecimal, 16)])

    return _ESCAPE.sub(byte, string[1:-1].encode(errors="replace")).decode(errors="replace")


def _write_string(value: str) -> str:
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in value.encode())
    return f'"{"".join(escaped)}"'


def _read_slice(text: str) -> tuple[range, ...]:
    bounds = (_match(r"\[([^:]*):([^:]*)(?::([^:]*))?\]", item).groups("1") for item in _items(text))
    return tuple(range(*map(_integer, bound)) for bound in bounds)


def _write_slice(ranges: tuple[range, ...]) -> str:
    return "{" + ", ".join(f"[{r.start}:{r.stop}{'' if r.step == 1 else f':{r.step}'}]" for r in ranges) + "}"


def _read_padding(text: str) -> tuple[PadDim, ...]:
    dims = (_match(r"([^_]*)_([^_]*)(?:_([^_]*))?", dim).groups("0") for dim in text.split("x"))
    return tuple(PadDim(*map(_integer, dim)) for dim in dims)


def _write_padding(dims: tuple[PadDim, ...]) -> str:
    has_interior = any(dim.interior for dim in dims)
    return "x".join(f"{dim.low}_{dim.high}" + (f"_{dim.interior}" if has_interior else "") for dim in dims)


_WINDOW_FIELDS = {
    "size": ("size",),
    "stride": ("stride",),
    "pad": ("pad_low", "pad_high"),
    "lhs_dilate": ("base_dilation",),
    "rhs_dilate": ("window_dilation",),
    "rhs_reversal": ("reversed",),
}


def _read_window(text: str) -> tuple[WindowDim, ...]:
    columns: dict[str, Sequence[Any]] = {}
    for item in re.sub(r"= ", "=", " ".join(_match(r"\{([^{}]*)\}", text)[1].split())).split():
        key, value = item.split("=")
        if key not in _WINDOW_FIELDS or _WINDOW_FIELDS[key][0] in columns:
            raise ValueError
        rows = [map(_integer, dim.split("_")) for dim in value.split("x")]
        columns.update(zip(_WINDOW_FIELDS[key], zip(*rows, strict=True), strict=True))
    if "reversed" in columns:
        columns["reversed"] = [bool(flag) for flag in columns["reversed"]]
    return tuple(WindowDim(**dict(zip(columns, row))) for row in zip(*columns.values(), strict=True))


def _write_window(dims: tuple[WindowDim, ...]) -> str:
    def column(fields: tuple[str, ...], dims: Sequence[WindowDim]) -> str:
        return "x".join("_".join(str(int(getattr(dim, field))) for field in fields) for dim in dims)

    defaults = [WindowDim()] * len(dims)
    items = (
        f"{key}={column(fields, dims)}"
        for key, fields in _WINDOW_FIELDS.items()
        if key == "size" or column(fields, dims) != column(fields, defaults)
    )
    return "{" + " ".join(items) + "}"


_ROLES = ("bf", "oi", "bf")


def _read_labels(text: str) -> DimLabels:
    def positions(labels: str, roles: str) -> Ints:
        spatial_count = len(labels.replace("?", "")) - len(roles)
        return tuple(labels.index(label) for label in [*roles, *map(str, range(spatial_count))])

    return DimLabels(*map(positions, _match(r"([bf\d?]+)_([io\d?]+)->([bf\d?]+)", text).groups(), _ROLES))


def _write_labels(labels: DimLabels) -> str:
    def word(positions: Ints, roles: str) -> str:
        label_at = dict(zip(positions, roles + "0123456789"))
        return "".join(label_at.get(position, "?") for position in range(max(positions) + 1))

    return "{}_{}->{}".format(*map(word, (labels.lhs, labels.rhs, labels.result), _ROLES))


_ALIAS = r"(\{[^{}]*\}):\((\d+),(\{[^{}]*\})(?:,(may-alias|must-alias))?\),?"


def _read_aliases(text: str) -> tuple[Alias, ...]:
    inside = _match(rf"\{{((?>{_ALIAS})*+)\}}", "".join(text.split()))[1]
    found = re.findall(_ALIAS, inside)
    return tuple(
        Alias(_integers(out), _integer(operand), _integers(index), kind) for out, operand, index, kind in found
    )


def _write_aliases(aliases: tuple[Alias, ...]) -> str:
    def item(alias: Alias) -> str:
        kind = f", {alias.kind}" if alias.kind else ""
        return f"{_braced(alias.output)}: ({alias.operand}, {_braced(alias.index)}{kind})"

    return "{" + ", ".join(map(item, aliases)) + "}"


_TRUTH = choice("true", "false")
_PRECISION = choice("default", "high", "highest", "packed_nibble")

INT = Codec("an integer", _integer)
INTS = Codec("a list such as {0,1}", _integers, _braced)
BOOL = Codec("true or false", lambda text: _TRUTH.read(text) == "true", lambda flag: str(bool(flag)).lower())
FLOAT = Codec("a number", float)
WORD = Codec("a word", lambda text: _match(r"\w+", text)[0])
TEXT = Codec("a quoted string", lambda text: unescape(_match(STRING, text)[0]), _write_string)
SHAPE = Codec("a shape", parse_shape)
SLICE = Codec("ranges such as {[0:4], [1:9:2]}, with no stride of zero", _read_slice, _write_slice)
PADDING = Codec("low_high or low_high_interior for each dimension, as in 1_1x0_2", _read_padding, _write_padding)
WINDOW = Codec("a window such as {size=3x3 stride=2x2 pad=1_1x1_1}", _read_window, _write_window)
LABELS = Codec("labels such as b01f_01io->b01f", _read_labels, _write_labels)
ALIASES = Codec("aliases such as {{0}: (1, {})}", _read_aliases, _write_aliases)
GROUPS = Codec("groups such as {{0,1},{2,3}} or [2,2]<=[4], within the limit on devices", read_groups, write_groups)
PRECISIONS = Codec(
    "a list of default, high or highest", lambda text: tuple(map(_PRECISION.read, _items(text))), _braced
)
