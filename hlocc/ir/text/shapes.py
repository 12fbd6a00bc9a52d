"""Reading shapes. `str(shape)` writes them."""

import math
import re
from functools import lru_cache

from hlocc.diagnostics import suggestion
from hlocc.ir.dtypes import DTYPES, DType, Family
from hlocc.ir.limits import MAX_ELEMENTS, MAX_NESTING, MAX_RANK
from hlocc.ir.shapes import Layout, Shape
from hlocc.ir.text.scanner import Scanner, TextError, quoted

_ARRAY = re.compile(r"(\w++)\s*+\[([^\[\]]*+)\](?:\s*+\{([\d,\s]*+)(?::((?>[^{}]|\{[^{}]*+\})*+))?\})?")
_DIMENSION = re.compile(r"\s*(?:\?|(<=)?\s*([0-9]{1,19}))\s*")


@lru_cache(maxsize=4096)
def parse_shape(text: str) -> Shape:
    scanner = Scanner(text)
    shape = _shape(scanner, depth=0)
    scanner.finish()
    return shape


def _shape(scanner: Scanner, depth: int) -> Shape:
    if depth > MAX_NESTING:
        raise TextError(f"tuples nest deeper than the limit of {MAX_NESTING}", scanner.offset)
    if scanner.accept("b("):  # A buffer, which to us is the array in it.
        shape = _shape(scanner, depth + 1)
        scanner.expect(")")
        return shape
    if not scanner.accept("("):
        return _array(scanner.take(_ARRAY, "a shape such as f32[2,3]"))
    elements: list[Shape] = []
    while not scanner.accept(")"):
        if elements:
            scanner.expect(",")
        elements.append(_shape(scanner, depth + 1))
    return Shape.tuple_of(elements)


def _array(match: re.Match[str]) -> Shape:
    def error(group: int, message: str) -> TextError:
        return TextError(message, match.start(group), len(match[group]))

    dtype = DTYPES.get(match[1], DType.TUPLE)
    if dtype is DType.TUPLE:
        raise error(1, f"unknown element type {quoted(match[1])}{suggestion(match[1], DTYPES.keys() - {'tuple'})}")
    written = match[2].split(",") if match[2].strip() else []
    if len(written) > MAX_RANK:
        raise error(2, f"rank {len(written)} is past the limit of {MAX_RANK}")
    if written and dtype.family is Family.OTHER:
        raise error(2, f"{dtype} has no dimensions")

    dims, dynamic = [], []
    for position, word in enumerate(written):
        dimension = _DIMENSION.fullmatch(word)
        if not dimension:
            raise error(2, f"expected the size of a dimension, but found {quoted(word.strip())}")
        bounded, size = dimension.groups()
        dims.append(int(size or -1))
        if bounded or not size:
            dynamic.append(position)
    if math.prod(size for size in dims if size > 0) > MAX_ELEMENTS:
        raise error(2, f"this array is past the limit of {MAX_ELEMENTS:,} elements")

    layout = None
    if match[3] is not None:
        order = match[3].replace(",", " ").split()
        if sorted(order) != sorted(map(str, range(len(dims)))):
            raise error(3, f"a layout must list each of the {len(dims)} dimensions once")
        layout = Layout(tuple(map(int, order)), "".join((match[4] or "").split()))
    return Shape(dtype, tuple(dims), layout if dims or match[4] else None, tuple(dynamic))
