"""The text between the parentheses of `constant(...)`."""

import math
import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from hlocc.ir.attrs import Array, Literal
from hlocc.ir.shapes import Shape
from hlocc.ir.text.numbers import read_numbers, split_words, write_numbers
from hlocc.ir.text.scanner import Scanner, TextError, quoted

ELIDED = "{...}"
_MAX_PADDED_SIZE = 1 << 20  # A few characters must not ask for gigabytes.

_ARRAY_SHAPE = r"\b[a-z]\w*+\[[\d,\s]*+\](?:\{[\d,]*+\}(?=\s*+\{))?"
_REPEATED_SHAPE = re.compile(rf"\((?>[\s(),]*+{_ARRAY_SHAPE}(?:\{{[\d,]*+\}})?)++[\s),]*\)(?=\s*+\()|{_ARRAY_SHAPE}")
_SCALAR = re.compile(r"\((?>[^()]|\(\w*+\))*+\)|[^\s,(){}]++(?:\(\w*+\))?")
_BRACE = re.compile(r"[{}]")
_ROW = re.compile(r"\{([^{}]*+)\}")
_WORD = re.compile(r"-?nan\(\w+\)|[^\s,(){}]+")


def parse_literal(text: str, shape: Shape) -> Literal:
    if "..." in text:
        return Literal(None)
    if "[" in text:  # Until 2019 a literal began with its shape.
        text = _REPEATED_SHAPE.sub(lambda match: " " * len(match[0]), text)
    scanner = Scanner(text)
    arrays = tuple(_arrays(scanner, shape))
    scanner.finish()
    return Literal(arrays)


def _arrays(scanner: Scanner, shape: Shape) -> Iterator[Array]:
    if shape.is_tuple:
        scanner.expect("(")
        for position, element in enumerate(shape.elements):
            if position:
                scanner.expect(",")
            yield from _arrays(scanner, element)
        scanner.expect(")")
        return
    if not shape.is_array or -1 in shape.dims:
        raise TextError(f"a constant cannot be of shape {shape}", scanner.offset)
    if shape.dims and 0 < shape.size <= _MAX_PADDED_SIZE and not scanner.text.startswith("{", scanner.offset):
        yield _padded(next(_arrays(scanner, shape.with_dims([]))), shape)
        return
    start = scanner.offset
    text = _take_braces(scanner) if shape.dims else scanner.take(_SCALAR, f"a value of {shape}")[0]
    try:
        yield _array(text, shape)
    except TextError as error:
        error.offset += start
        raise


def _padded(first: Array, shape: Shape) -> Array:
    """To XLA, `f32[3] constant(5)` is {5, 0, 0}."""
    array = np.zeros(shape.dims, first.dtype)
    array.flat[0] = first
    array.flags.writeable = False
    return array


def _take_braces(scanner: Scanner) -> str:
    start, depth = scanner.offset, 0
    scanner.expect("{")
    for brace in _BRACE.finditer(scanner.text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            scanner.move_to(brace.end())
            return scanner.text[start : brace.end()]
    raise TextError("this '{' is never closed", start)


def _array(text: str, shape: Shape) -> Array:
    words, parts = split_words(text), 2 if shape.dtype.is_complex else 1
    if len(words) != shape.size * parts:
        message = f"{shape.without_layout()} needs {shape.size * parts} numbers, but this literal has {len(words)}"
        raise TextError(message, 0, len(text))
    _check_nesting(text, shape, parts)
    try:
        array = read_numbers(words, shape.dtype.real).view(shape.dtype.numpy).reshape(shape.dims)
    except ValueError:
        raise _first_bad_word(text, words, shape) from None
    array.flags.writeable = False
    return array


def _check_nesting(text: str, shape: Shape, parts: int) -> None:
    found, expected = "".join(_BRACE.findall(text)), ""
    if len(found) == 2 * sum(math.prod(shape.dims[:depth]) for depth in range(shape.rank)):
        for size in reversed(shape.dims[: (*shape.dims, 0).index(0) + 1]):  # Nothing is inside an empty dimension.
            expected = "{" + expected * size + "}"
    if found != expected:
        raise TextError(f"the braces of this literal do not nest as {shape.without_layout()} does", 0, len(text))
    for row in _ROW.finditer(text) if shape.rank > 1 and shape.size else ():
        if len(split_words(row[1])) != shape.dims[-1] * parts:
            raise TextError(f"each row of this literal needs {shape.dims[-1]} elements", row.start(), len(row[0]))


def _first_bad_word(text: str, words: list[str], shape: Shape) -> TextError:
    low, high, reason = 0, len(words), ""
    while low < high:  # Bisection: there may be millions.
        middle = (low + high + 1) // 2
        try:
            read_numbers(words[low:middle], shape.dtype.real)
            low = middle
        except ValueError as error:
            high, reason = middle - 1, str(error)
    word = next(islice(_WORD.finditer(text), low, None))
    return TextError(f"{quoted(word[0])} {reason}", word.start(), len(word[0]))


def format_literal(literal: Literal, shape: Shape) -> str:
    return ELIDED if literal.arrays is None else _format(iter(literal.arrays), shape)


def _format(arrays: Iterator[Array], shape: Shape) -> str:
    if shape.is_tuple:
        return f"({', '.join(_format(arrays, element) for element in shape.elements)})"
    items = write_numbers(next(arrays), shape.dtype)
    for depth in reversed(range(shape.rank)):
        size, count = shape.dims[depth], math.prod(shape.dims[:depth])
        items = ["{" + ", ".join(items[row * size : (row + 1) * size]) + "}" for row in range(count)]
    return items[0]
