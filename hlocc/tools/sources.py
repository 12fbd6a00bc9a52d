"""The FILE that a command is given: HLO text, a compiled program, or what JAX can turn into HLO text."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from hlocc.compiler import verified_module
from hlocc.diagnostics import InputError, Source
from hlocc.ir.graph import Module
from hlocc.ir.limits import MAX_TEXT_BYTES
from hlocc.program.executable import Executable
from hlocc.program.file import is_program, parse_program
from hlocc.syntax.source import read_source
from hlocc.tools.files import display_name, read_bytes
from hlocc.tools.formats import converted, other_format

if TYPE_CHECKING:
    from hlocc.tools.exported import SizesOf

_sizes_of: "ContextVar[SizesOf]" = ContextVar("sizes_of", default=lambda parameters: None)


@contextmanager
def symbolic_sizes_from(sizes_of: "SizesOf") -> Iterator[None]:
    """For the files that are read in the block."""
    outer = _sizes_of.set(sizes_of)
    try:
        yield
    finally:
        _sizes_of.reset(outer)


def read_unparsed(path: str) -> Source | Executable:
    """HLO stays text, since its program may be in the cache. A file named `.hlo` is taken at its word."""
    name, data = display_name(path), read_bytes(path, MAX_TEXT_BYTES)
    text = read_source(data, name)
    if not is_program(text):
        if not name.endswith(".hlo") and other_format(data, text):
            return Source(f"{name} (as HLO)", converted(data, text, name, _sizes_of.get()))
        return Source(name, text)
    try:
        return parse_program(text)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def read_module_or_program(path: str) -> Module | Executable:
    """A module is verified."""
    source = read_unparsed(path)
    return source if isinstance(source, Executable) else verified_module(source)


def read_hlo(path: str) -> Source:
    source = read_unparsed(path)
    if isinstance(source, Executable):
        raise InputError(f"{display_name(path)} is a compiled program, and HLO text is needed here")
    return source


def read_module(path: str) -> Module:
    return verified_module(read_hlo(path))
