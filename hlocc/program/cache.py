"""Whole compilations kept on disk, so that a text that has been compiled before need not even be parsed."""

import json
import sys
from functools import cache
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from hlocc.diagnostics import Source
from hlocc.options import Options, has_cufft, has_cusolver
from hlocc.program.executable import Executable
from hlocc.program.file import parse_program
from hlocc.support.store import Store, cache_directory

DEPENDENCIES = ("llvmlite", "ml_dtypes", "numpy")  # The last two compute folded constants.
FOLDERS = 4  # Few, since an entry must fit its folder's share of the store, and programs are large.


class Outcome(NamedTuple):
    executable: Executable
    text: str  # Of its file.
    warnings: list[str]


def recall(source: Source, options: Options) -> Outcome | None:
    if (entry := _store().get(_recipe(source, options))) is None:
        return None
    heading, _, program = entry.partition("\n")
    name, warnings = json.loads(heading)
    if warnings and name != source.name:  # They would point at another file.
        return None
    return Outcome(parse_program(program), program, warnings)


def remember(source: Source, options: Options, outcome: Outcome) -> None:
    heading = json.dumps([source.name, outcome.warnings])
    _store().put(_recipe(source, options), f"{heading}\n{outcome.text}")


def _store() -> Store:
    return Store(cache_directory() / "programs", folders=FOLDERS)


def _recipe(source: Source, options: Options) -> str:
    """All that a program depends on. The options include what a tuning record chose."""
    return f"{_compiler_version()}\n{options!r}\n{has_cufft()} {has_cusolver()}\n{source.text}"


@cache
def _compiler_version() -> str:
    """It covers hlocc's own code, since a checkout changes between releases."""
    code = sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        code.update(path.read_bytes())
    return " ".join([code.hexdigest(), sys.version, *(import_module(name).__version__ for name in DEPENDENCIES)])
