"""The FILE that a command is given: HLO text or a compiled program."""

from hlocc.compiler import verified_module
from hlocc.diagnostics import InputError, Source
from hlocc.ir.graph import Module
from hlocc.program.executable import Executable
from hlocc.program.file import is_program, parse_program
from hlocc.tools.files import display_name, read_text


def read_unparsed(path: str) -> Source | Executable:
    """HLO stays text, since its program may be in the cache."""
    text = read_text(path)
    if not is_program(text):
        return Source(display_name(path), text)
    try:
        return parse_program(text)
    except InputError as error:
        raise InputError(f"{display_name(path)}: {error}") from None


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
