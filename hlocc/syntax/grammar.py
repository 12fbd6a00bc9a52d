"""grammar/hlo.lark, loaded, and the actions that turn its rules into a syntax tree."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from lark import Lark, Token, UnexpectedInput

from hlocc.ir.limits import MAX_NESTING
from hlocc.ir.text.scanner import STRING
from hlocc.syntax.tree import Attribute, Block, Definition, File, Header, Operation, Reference, Statement, Text

USUAL_NESTING = 4  # The grammar takes longer to load with each level of brackets, so this many are tried first.

_TARGET = re.compile(r"(ROOT(?:\s++|(?=%)))?%?([\w.-]++)\s*=")
_OPCODE = re.compile(r"[\w-]+")
_ARRAY_SHAPE = r"\w++\s*+\[[^\]]*+\](?:\s*+\{(?>[^{}]++|\{[^{}]*+\})*+\})?"
_PLAIN_START = re.compile(rf"{_TARGET.pattern}\s*+({_ARRAY_SHAPE}) ([\w-]++)\(")
_PLAIN_OPERAND = re.compile(rf"\s*+(?:({_ARRAY_SHAPE})\s++)?%?([\w.-]++),?")
_PLAIN_ATTRIBUTE = re.compile(r', (\w++)=([^{,\s]++|\{(?>[^}"]++|"[^"]*+")*+\})')
_KEY = re.compile(r",\s*+([\w.-]++)\s*+=\s*+")


def parse_file(text: str) -> File:
    """Raises Lark's UnexpectedInput."""
    try:
        file = _parser(USUAL_NESTING).parse(text)
    except UnexpectedInput:
        file = _parser(MAX_NESTING).parse(text)
    assert isinstance(file, File)
    return file


@cache
def _parser(nesting: int) -> Lark:
    package = Path(__file__).parent.parent
    path = package / "_grammar/hlo.lark"  # Where a wheel has it.
    if not path.exists():
        path = package.parent / "grammar/hlo.lark"
    parens = _balanced("PARENS", r"\(", r"\)", r"[^()]++", nesting)
    braces = _balanced("BRACES", r"\{", r"\}", rf'[^{{}}"/]++|{STRING}|/(?!\*)', nesting)
    return Lark(path.read_text(encoding="utf-8") + parens + braces, parser="lalr", transformer=_Actions())


def _balanced(terminal: str, opening: str, closing: str, content: str, nesting: int) -> str:
    pattern = f"{opening}(?>{content})*+{closing}"
    for _ in range(nesting):
        pattern = f"{opening}(?>{content}|{pattern})*+{closing}"
    escaped = pattern.replace("/", r"\/")
    return f"{terminal}: /{escaped}/\n"


def _text(token: Token, start: int = 0) -> Text:
    return Text(token[start:].rstrip(), (token.start_pos or 0) + start)


def _name(token: Token) -> Text:
    return _text(token, int(token.startswith("%")))


def _find(pattern: re.Pattern[str], token: Token) -> re.Match[str]:
    match = pattern.match(token)
    assert match, "the grammar has matched this already"
    return match


def _group(match: re.Match[str], group: int, token: Token) -> Text:
    return Text(match[group], (token.start_pos or 0) + match.start(group))


def _opcode(token: Token) -> Text:
    return _group(_find(_OPCODE, token), 0, token)


def _attribute(token: Token) -> Attribute:
    key, start = _find(_KEY, token), token.start_pos or 0
    return Attribute(Text(key[1], start + key.start(1)), Text(token[key.end() :].rstrip(), start + key.end()))


def _attributes(items: Sequence[Token | Attribute]) -> list[Attribute]:
    return [item if isinstance(item, Attribute) else _attribute(item) for item in items]


def _with_free_operands_declared(block: Block) -> Block:
    """Lines cut from a dump use values that they do not define. Those written with a shape become parameters."""
    if any(statement.operation.opcode.text == "parameter" for statement in block):
        return block
    defined = {statement.name.text for statement in block}
    parameters: Block = []
    for operand in (operand for statement in block for operand in statement.operation.operands):
        if isinstance(operand, Reference) and operand.shape and operand.name.text not in defined:
            defined.add(operand.name.text)
            at = operand.name.offset
            operation = Operation(Text("parameter", at), [], Text(str(len(parameters)), at))
            parameters.append(Statement(operand.name, False, operand.shape, operation, []))
    return parameters + block


class _Actions:
    """A method for each rule. Each takes its parts as a list, which is Lark's quickest way to call it."""

    def start(self, parts: list[Any]) -> File:
        header, tables, body = parts
        if isinstance(body[0], Statement):
            body = [Definition(Text("main", body[0].name.offset), True, _with_free_operands_declared(body), [])]
        return File(header, "\n".join(map(str.strip, (tables or "").strip().split("\n"))), body)

    def header(self, parts: list[Token]) -> Header:
        name, *attributes = parts
        return Header(_name(name), _attributes(attributes))

    def computations(self, definitions: list[Definition]) -> list[Definition]:
        return definitions

    def computation(self, parts: list[Any]) -> Definition:
        entry, name, body, *attributes = parts
        return Definition(_name(name), entry is not None, body, _attributes(attributes))

    def instructions(self, statements: Block) -> Block:
        return statements

    def instruction(self, parts: list[Any]) -> Statement:
        target, shape, operation, *attributes = parts
        match = _find(_TARGET, target)
        name, is_root = _group(match, 2, target), bool(match[1])
        return Statement(name, is_root, shape and _text(shape), operation, _attributes(attributes))

    def plain_instruction(self, parts: list[Any]) -> Statement:
        token, *others = parts
        match, start = _find(_PLAIN_START, token), token.start_pos
        name, shape, opcode = [Text(match[group], start + match.start(group)) for group in (2, 3, 4)]
        operands: list[Reference | Statement] = []
        value, end = None, match.end()
        if opcode.text in ("constant", "parameter"):
            end = token.index(")", end)
            value = Text(token[match.end() : end], start + match.end())
        while token[end] != ")" and (x := _PLAIN_OPERAND.match(token, end)):
            operands.append(Reference(Text(x[2], start + x.start(2)), Text(x[1], start + x.start(1)) if x[1] else None))
            end = x.end()
        plain = [
            Attribute(Text(x[1], start + x.start(1)), Text(x[2], start + x.start(2)))
            for x in _PLAIN_ATTRIBUTE.finditer(token, end)
        ]
        return Statement(name, bool(match[1]), shape, Operation(opcode, operands, value), plain + _attributes(others))

    def leaf(self, parts: list[Token]) -> Operation:
        (token,) = parts
        return Operation(_opcode(token), [], _text(token, token.index("(") + 1).part(0, -1))

    def call(self, parts: list[Any]) -> Operation:
        opening, *operands = parts
        return Operation(_opcode(opening), operands)

    def reference(self, parts: list[Any]) -> Reference:
        shape, name = parts
        return Reference(_name(name), shape and _text(shape))

    def nested(self, parts: list[Any]) -> Statement:
        shape, operation = parts
        return Statement(operation.opcode, False, shape and _text(shape), operation, [])

    def inline_callee(self, parts: list[Any]) -> Attribute:
        key, body = parts
        return Attribute(_attribute(key).key, body)
