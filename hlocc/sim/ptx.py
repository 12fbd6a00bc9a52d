"""The syntax of PTX. A module is read only as far as its declarations; a body is read when its kernel is launched."""

import functools
import math
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from hlocc.diagnostics import CompileError, Source, Span
from hlocc.support.frozen import frozen
from hlocc.target import WARP_SIZE

NAME = r"[A-Za-z_$%][\w$]*+"
TYPE_BITS = {"pred": 1, "f16x2": 32, "bf16x2": 32, "bf16": 16, "f16": 16, "f32": 32, "f64": 64} | {
    f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)
}
MAX_VARIABLE_BYTES = 1 << 30

_COMMENT = re.compile(r'"[^"\n]*+"|//[^\n]*+|/\*.*?(?:\*/|\Z)|\A\ufeff', re.DOTALL)
_BLANK = re.compile(r"\s*+")
_BRACE = re.compile(r"[{}]")
_HEADER = re.compile(
    r"\.version\s+\d+\.\d+\s+\.target\s+(?P<target>sm_\d{2,3}[af]?)(?:\s*,\s*\w+)*\s+\.address_size\s+64\b"
)
_IGNORED = re.compile(r"\.(?:file|loc)\s[^\n]*+|\.pragma\s[^;]*+;|\.section\s[^{]*+\{[^}]*+\}")
_LINKAGE = r"(?P<linkage>(?>\.(?:visible|extern|weak|common)\s+)*+)"
_FUNCTION = re.compile(
    rf"{_LINKAGE}\.(?P<kind>entry|func)\s*+(?:\((?P<results>[^)]*+)\))?\s*+(?P<name>{NAME})\s*+"
    r"(?:\((?P<parameters>[^)]*+)\))?(?P<attributes>[^{;]*+)(?P<end>[{;])"
)
_DECLARATION = re.compile(
    rf"{_LINKAGE}\.(?P<space>reg|param|local|shared|global|const)\b"
    r"(?P<qualifiers>(?>\s*+\.(?:align\s++\d{1,9}|\w++))++)\s*+(?P<names>[^;=]*+)(?:=(?P<initial>[^;]*+))?"
)
_DECLARATOR = re.compile(rf"\s*({NAME})\s*(?:<(\d{{1,9}})>|((?>\[\s*\d{{0,12}}\s*\]\s*)*+))\s*")
_STATEMENT = re.compile(
    rf"\s*+(?:(?P<label>{NAME})\s*+:(?!:)(?:\s*+\.branchtargets\s(?P<targets>[^;]*+);)?|(?P<brace>[{{}}])|"
    rf"(?P<instruction>(?:@\s*+(?P<guard>!?{NAME})\s++)?(?P<opcode>[a-z][\w.:]*+)(?P<operands>[^;]*+);))"
)
_OPERAND = re.compile(r"\s*+((?>\{[^}]*+\}|\[[^\]]*+\]|\([^)]*+\)|[^,{\[(])++)(?:,|\Z)")
_REFERENCE = re.compile(rf"(!?)({NAME}(?:\.[xyzw])?)")
_INTEGER = re.compile(r"(-?)(0[xX][\da-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})U?")
_HEX_FLOAT = re.compile(r"0[fF]([\da-fA-F]{8})|0[dD]([\da-fA-F]{16})")
_DECIMAL_FLOAT = re.compile(r"-?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?")


class Malformed(Exception):
    """Bad PTX, found where its place is not at hand. A caller turns it into a `CompileError`."""


@frozen
class Name:
    text: str
    negated: bool = False
    offset: int = 0


@frozen
class Literal:
    value: int  # For a float, its bits.
    float_bits: int = 0

    def encoded(self, bits: int) -> int:
        """The bit pattern that stands for this literal in an operand of the given width."""
        if self.float_bits in (0, bits):
            return self.value % (1 << bits)
        if bits not in (32, 64):
            raise Malformed(f"a floating-point literal cannot be a {bits}-bit operand")
        number = np.array(self.value, f"u{self.float_bits // 8}").view(f"f{self.float_bits // 8}")
        with np.errstate(all="ignore"):
            return int(number.astype(f"f{bits // 8}").view(f"u{bits // 8}"))


@frozen
class Group:
    """Operands in braces or parentheses, or two joined by a bar."""

    parts: tuple[Name | Literal, ...]


@frozen
class Address:
    base: Name | Literal
    offset: int
    coordinates: tuple[Name | Literal, ...] = ()


Operand: TypeAlias = Name | Literal | Group | Address


class Instruction(NamedTuple):
    offset: int
    guard: Name | None
    opcode: str
    operands: tuple[Operand, ...]


@frozen
class Declaration:
    offset: int
    name: str
    space: str
    bits: int
    size: int  # In bytes. It is 0 for dynamic shared memory.
    alignment: int
    count: int | None = None  # Of the registers that `%r<count>` declares.
    initial: str | None = None


@dataclass(slots=True)
class Scope:
    """A pair of braces. Labels and declarations are local to it."""

    offset: int
    items: list["Instruction | Declaration | Scope | str"]  # A string is a label.
    tables: dict[str, list[str]] = field(default_factory=dict)  # Of branch targets.


@frozen
class Function:
    offset: int
    name: str
    is_kernel: bool
    results: tuple[Declaration, ...]
    parameters: tuple[Declaration, ...]
    attributes: dict[str, tuple[int, ...]]  # "reqntid": (128, 1, 1)
    body: int  # Where its opening brace is.


class Module:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.functions: dict[str, Function] = {}
        self.variables: dict[str, Declaration] = {}
        self._text = _COMMENT.sub(lambda comment: " " * len(comment[0]), source.text)
        header = _HEADER.match(self._text, self._skip(0))
        if not header:
            raise self.error(self._skip(0), "PTX must begin with .version, .target sm_NN and .address_size 64")
        self.target, self.target_offset = header["target"], header.start("target")
        position = header.end()
        while (position := self._skip(position)) < len(self._text):
            if function := _FUNCTION.match(self._text, position):
                position = self._add_function(function)
            else:
                declarations, position = self._declarations(position, "a kernel, a function or a variable")
                self.variables |= {declaration.name: declaration for declaration in declarations}

    def error(self, offset: int, message: str, width: int = 1) -> CompileError:
        return CompileError(Span(self.source, offset, width), message)

    def body(self, function: Function) -> Scope:
        scopes, position = [Scope(function.body, [])], function.body + 1
        while True:
            statement = _STATEMENT.match(self._text, position)
            if not statement:
                if (skipped := self._skip(position)) == position:
                    declarations, skipped = self._declarations(position, "an instruction that ends with ';'")
                    scopes[-1].items += declarations
                position = skipped
                continue
            position = statement.end()
            if statement["opcode"]:
                scopes[-1].items.append(self._instruction(statement))
            elif statement["targets"]:
                scopes[-1].tables[statement["label"]] = [label.strip() for label in statement["targets"].split(",")]
            elif statement["label"]:
                scopes[-1].items.append(statement["label"])
            elif statement["brace"] == "{":
                scopes.append(Scope(position - 1, []))
                scopes[-2].items.append(scopes[-1])
            elif len(scopes) > 1:
                scopes.pop()
            else:
                return scopes[0]

    def initial_bytes(self, variable: Declaration) -> bytes:
        """Zeros follow them."""
        items = re.sub(r"[{}]", " ", variable.initial or "").split(",") if variable.initial else []
        try:
            literals = [_literal(item.strip()) for item in items]
            data = b"".join(x.encoded(variable.bits).to_bytes(variable.bits // 8, "little") for x in literals)
        except (Malformed, OverflowError) as problem:
            raise self.error(variable.offset, f"in the initialiser of '{variable.name}': {problem}") from None
        if len(data) > variable.size:
            raise self.error(variable.offset, f"the initialiser of '{variable.name}' has too many elements")
        return data

    def _skip(self, position: int) -> int:
        """Past blanks and the directives that do not affect execution."""
        while match := _IGNORED.match(self._text, position) or _BLANK.match(self._text, position):
            if match.end() == position:
                break
            position = match.end()
        return position

    def _add_function(self, match: re.Match[str]) -> int:
        if match["end"] == ";":
            return match.end()
        if match["name"] in self.functions:
            raise self.error(match.start("name"), f"'{match['name']}' is defined twice")
        attributes = {
            name: tuple(map(int, re.findall(r"\d{1,9}", numbers)))
            for name, numbers in re.findall(r"\.(\w+)([\s\d,]*)", match["attributes"])
        }
        results, parameters = (tuple(self._parameters(match, part)) for part in ("results", "parameters"))
        self.functions[match["name"]] = Function(
            match.start("name"),
            match["name"],
            match["kind"] == "entry",
            results,
            parameters,
            attributes,
            match.end() - 1,
        )
        depth = 1
        for brace in _BRACE.finditer(self._text, match.end()):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                return brace.end()
        raise self.error(match.end() - 1, "this brace is never closed")

    def _parameters(self, function: re.Match[str], part: str) -> Iterator[Declaration]:
        for item in re.finditer(r"[^,\s][^,]*", function[part] or ""):
            start = function.start(part) + item.start()
            match = _DECLARATION.fullmatch(self._text, start, start + len(item[0]))
            if not match or match["space"] != "param":
                raise self.error(start, "expected a parameter in the .param space")
            yield from self._declared(match)

    def _declarations(self, position: int, wanted: str) -> tuple[list[Declaration], int]:
        match = _DECLARATION.match(self._text, position)
        if not match or not self._text.startswith(";", match.end()):
            raise self.error(position, f"expected {wanted}")
        return list(self._declared(match)), match.end() + 1

    def _declared(self, match: re.Match[str]) -> Iterator[Declaration]:
        offset, space = match.start(), match["space"]
        qualifiers = match["qualifiers"].partition(".ptr")[0]  # What follows describes the memory pointed at.
        words = re.findall(r"\.(\w+)", qualifiers)
        types = [word for word in words if word != "align"]
        if len(types) != 1 or types[0] not in TYPE_BITS or (types[0] == "pred" and space != "reg"):
            raise self.error(offset, "a declaration needs one scalar type, such as .b32")
        bits = TYPE_BITS[types[0]]
        stated = re.search(r"\.align\s+(\d+)", qualifiers)
        alignment = int(stated[1]) if stated else max(bits // 8, 1)
        if alignment.bit_count() != 1:
            raise self.error(offset, f"the alignment {alignment} is not a power of two")
        for text in match["names"].split(","):
            declarator = _DECLARATOR.fullmatch(text)
            if not declarator or (declarator[3] and space == "reg"):
                raise self.error(match.start("names"), "expected the name of a register or a variable")
            unstated = match["initial"].count(",") + 1 if match["initial"] else 0
            extents = [int(n) if n else unstated for n in re.findall(r"\[\s*(\d*)", declarator[3] or "")]
            size = bits // 8 * math.prod(extents)
            if size > MAX_VARIABLE_BYTES:
                raise self.error(offset, f"'{declarator[1]}' is larger than {MAX_VARIABLE_BYTES} bytes")
            count = int(declarator[2]) if declarator[2] else None
            yield Declaration(offset, declarator[1], space, bits, size, alignment, count, match["initial"])

    def _instruction(self, match: re.Match[str]) -> Instruction:
        guard = match["guard"] and Name(match["guard"].lstrip("!"), match["guard"].startswith("!"))
        try:
            return Instruction(match.start("opcode"), guard or None, match["opcode"], _operands(match["operands"]))
        except Malformed as problem:
            raise self.error(match.start("opcode"), str(problem), len(match["opcode"])) from None


def _operands(text: str) -> tuple[Operand, ...]:
    operands, position, text = [], 0, text.strip()
    while position < len(text):
        match = _OPERAND.match(text, position)
        if not match:
            raise Malformed("the operands have an unclosed bracket or a stray comma")
        operands.append(_operand(match[1].rstrip()))
        position = match.end()
    return tuple(operands)


@functools.lru_cache(maxsize=1 << 16)
def _operand(text: str) -> Operand:
    if text[0] + text[-1] in ("{}", "()"):
        return Group(_atoms(text[1:-1]))
    if text[0] + text[-1] == "[]":
        place, _, coordinates = text[1:-1].partition(",")
        base, offset = _with_offset(place.strip())
        return Address(_atom(base), offset, _atoms(coordinates.strip().removeprefix("{").removesuffix("}")))
    if "|" in text:
        return Group(_atoms(text.replace("|", ",")))
    return _atom(text)


def _atoms(text: str) -> tuple[Name | Literal, ...]:
    return tuple(_atom(part.strip()) for part in text.split(",")) if text.strip() else ()


def _atom(text: str) -> Name | Literal:
    if text == "WARP_SZ":
        return Literal(WARP_SIZE)
    if not _REFERENCE.match(text):
        return _literal(text)
    name, offset = _with_offset(text)
    if reference := _REFERENCE.fullmatch(name):
        return Name(reference[2], bool(reference[1]), offset)
    raise Malformed(f"cannot read the operand {text[:40]!r}")


def _with_offset(text: str) -> tuple[str, int]:
    base, plus, offset = text.partition("+")
    if not plus:
        return text, 0
    literal = _literal(offset.strip())
    if literal.float_bits or not -(1 << 31) <= literal.value < 1 << 31:
        raise Malformed("an address offset must be a signed 32-bit integer")
    return base.rstrip(), literal.value


@functools.lru_cache(maxsize=1 << 12)
def _literal(text: str) -> Literal:
    if match := _INTEGER.fullmatch(text):
        digits = match[2]
        return Literal(int(match[1] + digits, 8 if digits[0] == "0" and digits.isdigit() else 0))
    if match := _HEX_FLOAT.fullmatch(text):
        return Literal(int(match[1] or match[2], 16), 32 if match[1] else 64)
    if _DECIMAL_FLOAT.fullmatch(text) and not text.lstrip("-").isdigit():
        return Literal(int.from_bytes(struct.pack("<d", float(text)), "little"), 64)
    raise Malformed(f"cannot read {text[:40]!r} as a number")
