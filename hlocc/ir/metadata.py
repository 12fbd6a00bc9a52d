"""Where in the user's program an instruction came from. The text is decoded only when somebody asks."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import PureWindowsPath
from typing import NamedTuple

from hlocc.diagnostics import Span
from hlocc.ir.graph import Instruction, Module
from hlocc.ir.text.scanner import STRING
from hlocc.ir.text.values import unescape
from hlocc.support.frozen import frozen

Fields = dict[str, str]

HOW_TO_GET_LINES = 'The module has no source lines. In JAX, print it with as_text(dialect="hlo", debug_info=True).'

_FIELD = re.compile(rf"(\w+)\s*=\s*({STRING}|\d{{1,19}})")
_TITLE_OR_ROW = re.compile(rf"([A-Za-z]+)|(\d{{1,19}})\s*({STRING}|\{{[^{{}}]*\}})")
_LIBRARY = re.compile(r"\b(?:site|dist)-packages\b|[/\\]lib[/\\]python3|^<frozen ")


class Frame(NamedTuple):
    path: str
    line: str
    function: str = ""

    @property
    def place(self) -> str:
        """As `model.py:12`. A Windows path knows both separators."""
        return PureWindowsPath(self.path).name + (f":{self.line}" if self.line else "")

    def __str__(self) -> str:
        return f"{self.place} in {self.function}" if self.function else self.place


@frozen
class CalledSpan(Span):
    """The span of one copy of a callee's instruction. Every pass keeps spans, so each copy keeps its own callers.

    JAX lowers a jitted function once for all its calls, so frames stop at its edge. The calls have the rest.
    """

    calls: tuple[str, ...] = ()  # Their metadata, innermost first.


def has_source(metadata: str | None) -> bool:
    return metadata is not None and ("stack_frame_id" in metadata or "source_file" in metadata)


def has_source_lines(module: Module) -> bool:
    return any(has_source(node.extra("metadata")) for each in module.computations for node in each.instructions)


def metadata_chain(node: Instruction) -> tuple[str, ...]:
    """Its own metadata, and then that of the calls around it."""
    own, calls = node.extra("metadata"), node.span.calls if isinstance(node.span, CalledSpan) else ()
    return (own, *calls) if own else calls


def called_from(node: Instruction, calls: Sequence[str]) -> Instruction:
    """The instruction inside further calls, which have this metadata."""
    if not (span := node.span):
        return node
    inner = span.calls if isinstance(span, CalledSpan) else ()
    return node.replace(span=CalledSpan(span.source, span.offset, span.width, (*inner, *calls)))


def with_own_source(node: Instruction) -> Instruction:
    """For printing, which loses the calls: one with no source takes the metadata of the nearest that has."""
    nearest = next(filter(has_source, metadata_chain(node)), None)
    return node if nearest is None or nearest == node.extra("metadata") else node.with_extra("metadata", nearest)


def op_name(node: Instruction) -> str | None:
    """The framework's name for the operation, such as `jit(mlp)/jit(norm)/sqrt`."""
    names = list(dict.fromkeys(filter(None, (_fields(text).get("op_name") for text in metadata_chain(node)))))
    if not names:
        return None
    path, top = names[0], names[-1].partition("/")[0]
    for outer in names[1:]:
        if not path.startswith((f"{top}/", f"{outer}/")):
            path = f"{outer}/{path}"
    return path


def user_frames(module: Module, node: Instruction) -> list[Frame]:
    """The frames outside installed libraries, innermost first; failing those, the innermost of all."""
    stack: list[Frame] = []
    for fields in map(_fields, metadata_chain(node)):
        frames = _stack(module.tables, fields["stack_frame_id"]) if "stack_frame_id" in fields else []
        if fields.get("source_file") and not any(frame.path == fields["source_file"] for frame in frames[:1]):
            stack.append(Frame(fields["source_file"], fields.get("source_line", "")))
        stack += frames
    return [frame for frame in dict.fromkeys(stack) if not _LIBRARY.search(frame.path)] or stack[:1]


def source_location(module: Module, node: Instruction) -> str | None:
    """The innermost of the user's frames, as `model.py:12`."""
    return next((frame.place for frame in user_frames(module, node)), None)


def _fields(text: str) -> Fields:
    return {key: unescape(value) if value.startswith('"') else value for key, value in _FIELD.findall(text)}


@lru_cache(maxsize=4)
def _tables(text: str) -> dict[tuple[str, str], Fields]:
    """Each row, by its table's title and its number. A row that is a string has the one field `name`."""
    rows, table = {}, ""
    for title, number, row in _TITLE_OR_ROW.findall(text):
        table = title or table
        if row:
            rows[table, number] = {"name": unescape(row)} if row.startswith('"') else _fields(row)
    return rows


@lru_cache(maxsize=4096)
def _stack(tables: str, frame: str) -> list[Frame]:
    """A frame and its callers, innermost first."""
    rows = _tables(tables)

    def cell(table: str, row: str, column: str) -> str:
        return rows.get((table, row), {}).get(column, "")

    def parent(frame: str) -> int:
        written = cell("StackFrames", frame, "parent_frame_id")
        return int(written) if written.isdecimal() else 0

    no_parent = parent("1")  # Some versions of XLA print each parent's number one too high.
    stack, seen = [], set()
    while ("StackFrames", frame) in rows and frame not in seen:
        seen.add(frame)
        location = cell("StackFrames", frame, "file_location_id")
        if path := cell("FileNames", cell("FileLocations", location, "file_name_id"), "name"):
            function = cell("FunctionNames", cell("FileLocations", location, "function_name_id"), "name")
            stack.append(Frame(path, cell("FileLocations", location, "line"), function))
        frame = str(parent(frame) - no_parent)
    return stack
