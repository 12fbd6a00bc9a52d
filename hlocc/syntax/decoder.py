"""Pieces of source text as values, with each mistake given its place."""

import re
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, TypeVar

from hlocc.diagnostics import CompileError, Source, Span
from hlocc.ir.attrs import Attrs, Parameter
from hlocc.ir.graph import Extras
from hlocc.ir.ops import Op
from hlocc.ir.shapes import Shape
from hlocc.ir.text.attributes import fields_of, read_value
from hlocc.ir.text.literals import parse_literal
from hlocc.ir.text.scanner import STRING, TextError
from hlocc.ir.text.shapes import parse_shape
from hlocc.ir.text.values import INT, Codec
from hlocc.syntax.legacy import DROPPED_KEYS, OTHER_KEYS
from hlocc.syntax.tree import Attribute, Text

T = TypeVar("T")

_STRING_OR_SPACE = re.compile(rf"({STRING})|\s+")
_MISSPELLING_SIMILARITY = 0.9


class Decoder:
    def __init__(self, source: Source) -> None:
        self.source = source

    def span(self, piece: Text) -> Span:
        return Span(self.source, piece.offset, len(piece.text))

    def error(self, piece: Text, message: str) -> CompileError:
        return CompileError(self.span(piece), message)

    def _decode(self, piece: Text, decode: Callable[[str], T]) -> T:
        try:
            return decode(piece.text)
        except TextError as error:
            raise CompileError(Span(self.source, piece.offset + error.offset, error.width), str(error)) from None

    def shape(self, piece: Text) -> Shape:
        return self._decode(piece, parse_shape)

    def value(self, attribute: Attribute, codec: Codec) -> Any:
        return self._decode(self.text_of(attribute), lambda text: read_value(attribute.key.text, text, codec))

    def text_of(self, attribute: Attribute) -> Text:
        if not isinstance(attribute.value, Text):
            raise self.error(attribute.key, f"'{attribute.key.text}' does not take a computation here")
        return attribute.value

    def by_key(self, attributes: Iterable[Attribute], op: Op | None = None) -> dict[str, Attribute]:
        """The attributes under today's keys. The other methods take what they decode out of this dictionary."""
        found: dict[str, Attribute] = {}
        for attribute in attributes:
            key = OTHER_KEYS.get((op, attribute.key.text), attribute.key.text)
            if key in found and found[key].key.text == attribute.key.text:
                raise self.error(attribute.key, f"the attribute '{attribute.key.text}' is given twice")
            if (op, key) not in DROPPED_KEYS:
                found[key] = attribute
        return found

    def leaf(self, op: Op, value: Text, shape: Shape) -> Attrs:
        """What is between the parentheses of a parameter or a constant."""
        if op is Op.PARAMETER:
            return Parameter(self._decode(value, lambda text: read_value("parameter", text, INT)))
        return self._decode(value, lambda text: parse_literal(text, shape))

    def record(self, op: Op, opcode: Text, attributes: dict[str, Attribute]) -> Attrs:
        values = {}
        for key, field in fields_of(op).items():
            if key in attributes:
                values[field.name] = self.value(attributes.pop(key), field.codec)
            elif field.required:
                raise self.missing(opcode, key, attributes)
        # Any other attribute is kept as text, so a slip of the pen must not pass for one.
        for key, attribute in attributes.items():
            if intended := _misspelt(op, key):
                raise self.error(attribute.key, f"'{op}' has no attribute '{key}'; did you mean '{intended}'?")
        return op.value.attrs_type(**values)

    def missing(self, opcode: Text, key: str, attributes: Mapping[str, Attribute]) -> CompileError:
        for close in get_close_matches(key, attributes, n=1, cutoff=0.8):
            return self.error(
                attributes[close].key, f"'{opcode.text}' has no attribute '{close}'; did you mean '{key}'?"
            )
        return self.error(opcode, f"'{opcode.text}' needs the attribute '{key}'")

    def extras(self, attributes: Mapping[str, Attribute]) -> Extras:
        return tuple([(key, _on_one_line(self.text_of(attribute).text)) for key, attribute in attributes.items()])


@lru_cache(maxsize=1024)
def _misspelt(op: Op, key: str) -> str | None:
    return next(iter(get_close_matches(key, fields_of(op), n=1, cutoff=_MISSPELLING_SIMILARITY)), None)


def _on_one_line(text: str) -> str:
    if "\n" not in text and "  " not in text:
        return text
    return _STRING_OR_SPACE.sub(lambda match: (match[1] or " ").replace("\n", "\\n"), text)
