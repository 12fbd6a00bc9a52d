"""Why the grammar refused a text. A coarse terminal fails as a whole, so the real place has to be looked for."""

import re
from collections.abc import Iterator

from lark import UnexpectedCharacters, UnexpectedInput, UnexpectedToken

from hlocc.diagnostics import CompileError, InputError, Source, Span
from hlocc.ir.limits import MAX_NESTING
from hlocc.ir.text.scanner import STRING, quoted

_FROM_JAX = 'in JAX, use jax.jit(f).lower(...).as_text(dialect="hlo")'
_CONVERT = "`hlocc import FILE` converts it (this needs the jax extra)"
_OTHER_FORMATS = {
    r"\A[\t\n -~]\0[\t\n -~]\0|\A\0[\t\n -~]\0|\A\0\0": "UTF-16 with no byte order mark, or UTF-32; save it as UTF-8",
    r"[\0-\x08\x0e-\x1a]": f"binary, not HLO text; if it is an HLO proto or StableHLO bytecode, {_CONVERT}",
    r"\bfunc\.func\b|^module (?:@|attributes\b|\{)": f"StableHLO (MLIR), not HLO text; {_CONVERT}, or, {_FROM_JAX}",
    r"\{ *lambda\b[^\n;]*;": f"a jaxpr, not HLO text; {_FROM_JAX}",
    r"^ *(?:entry_computation_name|hlo_module) *[:{]": f"an HLO proto in text format, not HLO text; {_FROM_JAX}",
    r"HloModule [^\n]*\\n[^\n]*ENTRY": "HLO whose newlines are escaped as \\n; print the string instead of its repr",
    r"^\.version \d": "PTX, not HLO text",
    r"\A[^\s={}]+\.(?:hlo|txt|gz)\Z": "the name of a file, not HLO text; pass what the file holds",
}
_SNIFFED_LENGTH = 1 << 14
_HEADER_LINE = re.compile(r"\s*+HloModule [^\n\\]*+$", re.M)

_EXPECTED = {
    "TARGET": "an instruction such as `x = f32[2] add(a, b)`",
    "SHAPE": "a shape",
    "OPENING": "an opcode with its operands",
    "NAME": "a name",
    "ATTRIBUTE": "`, attribute=value`",
    "COMMA": "','",
    "RPAR": "')'",
    "LBRACE": "'{'",
    "RBRACE": "'}'",
}
_CLOSING = {"(": ")", "[": "]", "{": "}"}
_LEXEME = re.compile(
    rf"""{STRING}
    |(?P<bracket>[()\[\]{{}}])
    |(?P<unclosed>"|/\*)
    |(?P<instruction>^[ \t]*+(?:ROOT\ )?%?[\w.-]++\ =\ (?=\(|\w++\[))""",
    re.M | re.X,
)
_STARTS_BLOCK = re.compile(r"\s*+(?:ROOT\b|%?[\w.-]++\s*+=\s*+(?:\(|\w++\[|[\w-]++\())")
_BAD_ATTRIBUTE = re.compile(r",\s*+([\w.-]*+)\s*+(=?)\s*+")
_NAME_THEN_SHAPE = re.compile(r"(?:ROOT\s++)?%?([\w.-]++)\s++(?=\w++\[|\()")
_KEY_WITHOUT_COMMA = re.compile(r"\s([a-z_-]++)=\Z")  # The grammar took it for the start of an instruction.
_LONGEST_KEY = 100
_WORD = re.compile(r"[\w.%-]+|\S")


def explain(failure: UnexpectedInput, source: Source, text: str) -> InputError:
    """`text` is what the grammar saw of the source."""
    for pattern, what in _OTHER_FORMATS.items():
        if re.search(pattern, source.text[:_SNIFFED_LENGTH], re.M) and not _HEADER_LINE.match(text):
            return InputError(f"{source.name}: this is {what}")
    if not text.strip():
        return InputError(f"{source.name}: the input is empty: there is no HLO in it")
    at_end = isinstance(failure, UnexpectedToken) and failure.token.type == "$END"
    offset = len(text.rstrip()) if at_end else failure.pos_in_stream or 0
    place, message = next(_bracket_mistakes(text, offset, source), None) or _unexpected(failure, text, offset)
    return CompileError(Span(source, place), message)


def _bracket_mistakes(text: str, failed_at: int, source: Source) -> Iterator[tuple[int, str]]:
    """Those that could have made the grammar fail where it did; only the first is to be trusted."""
    opened: list[int] = []
    for lexeme in _LEXEME.finditer(text):
        found, offset = lexeme[0], lexeme.start()
        in_statement = bool(opened) and not (text[opened[-1]] == "{" and _STARTS_BLOCK.match(text, opened[-1] + 1))
        if lexeme["instruction"] and in_statement:
            yield opened[-1], f"this '{text[opened[-1]]}' is never closed"
        elif lexeme["instruction"] and offset > failed_at:
            return
        elif lexeme["unclosed"]:
            cut_short = "" if "\n" in text[offset:].rstrip() else "unexpected end of input: "
            yield offset, f"{cut_short}this {'comment' if found == '/*' else 'string'} is never closed"
        elif found.startswith('"') and "\n" in found and re.search(r"\n\s*+\S++ = ", found):
            yield offset, "this string is never closed"
        elif found in _CLOSING:
            opened.append(offset)
            if len(opened) > MAX_NESTING + 2:
                yield offset, f"brackets nest deeper than the limit of {MAX_NESTING}"
        elif lexeme["bracket"] and not opened:
            yield offset, f"this '{found}' closes nothing"
        elif lexeme["bracket"]:
            start = opened.pop()
            if _CLOSING[text[start]] != found and in_statement:
                yield start, f"this '{text[start]}' is never closed: the next closing bracket is '{found}'"
            elif _CLOSING[text[start]] != found:
                yield offset, f"this '{found}' closes nothing"
    if opened:
        line = Span(source, opened[-1]).line
        yield len(text.rstrip()), f"unexpected end of input: the '{text[opened[-1]]}' on line {line} is never closed"


def _unexpected(failure: UnexpectedInput, text: str, offset: int) -> tuple[int, str]:
    assert isinstance(failure, UnexpectedToken | UnexpectedCharacters)
    allowed = failure.expected if isinstance(failure, UnexpectedToken) else failure.allowed
    expected = " or ".join(words for terminal, words in _EXPECTED.items() if terminal in allowed)
    if "ATTRIBUTE" in allowed and (attribute := _BAD_ATTRIBUTE.match(text, offset)):
        key, equals = attribute.groups()
        offset = attribute.end()
        expected = f"a value for '{key}'" if key and equals else f"'=' after '{key}'" if key else "an attribute"
    elif "TARGET" in allowed and (name := _NAME_THEN_SHAPE.match(text, offset)):
        offset, expected = name.end(), f"'=' after '{name[1]}'"
    elif key := _KEY_WITHOUT_COMMA.search(text, max(offset - _LONGEST_KEY, 0), offset):
        return key.start(1), f"expected ',' before the attribute '{key[1]}'"
    word = _WORD.search(text, offset)
    if not word or (word.end() == len(text) and word[0] != "}"):
        return len(text.rstrip()), f"unexpected end of input: expected {expected}"
    return word.start(), f"expected {expected}, but found {quoted(word[0])}"
