"""The tuning record: for fusions on kinds of GPU, the choice that ran fastest. It is JSON."""

import json
from collections.abc import Iterable
from dataclasses import asdict, astuple
from pathlib import Path

from hlocc.diagnostics import InputError
from hlocc.options import TIMED
from hlocc.program.codec import Malformed, decode
from hlocc.support.frozen import frozen
from hlocc.support.machine import MIB

FORMAT_VERSION = 1
FORMAT_KEY = "hlocc_tuning_format"
MAX_BYTES = 16 * MIB  # Some 60,000 entries.


@frozen
class Entry:
    arch: str
    gpu: str
    fusion: str  # Its key.
    choice: str
    summary: str = ""  # Of its product, which is thereby split again as it was.
    nanoseconds: int = 0
    untuned_nanoseconds: int = 0


@frozen
class _Record:
    entries: tuple[Entry, ...]


def read_record(path: str | Path) -> tuple[Entry, ...]:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"the tuning record {path} is past the size limit of {MAX_BYTES // MIB} MiB")
        data = json.loads(content)
    except OSError as error:
        raise InputError(f"cannot read the tuning record {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"the tuning record {path} is damaged: {error}") from None
    version = data.pop(FORMAT_KEY, None) if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is not a tuning record: it has no number under '{FORMAT_KEY}'")
    if version > FORMAT_VERSION:
        raise InputError(
            f"the tuning record {path} has format {version}, and this hlocc reads format {FORMAT_VERSION}:"
            " upgrade hlocc, or tune again into another file"
        )
    try:
        return decode(data, _Record).entries
    except Malformed as error:
        raise InputError(f"the tuning record {path} is damaged: {error}") from None


def format_record(entries: Iterable[Entry]) -> str:
    """Of entries for the same fusion and GPU, the last stays."""
    latest = {(entry.arch, entry.gpu, entry.fusion): entry for entry in entries}
    record = {FORMAT_KEY: FORMAT_VERSION, "entries": list(map(asdict, sorted(latest.values(), key=astuple)))}
    return json.dumps(record, indent=1) + "\n"


def choices(entries: Iterable[Entry], arch: str, gpu: str | None) -> tuple[tuple[str, str], ...]:
    """By fusion. With no GPU to go by, any of the architecture will do, and the first by name comes first."""
    fitting = [entry for entry in entries if entry.arch == arch and gpu in (None, entry.gpu)]
    chosen = {entry.fusion: entry.choice for entry in sorted(fitting, key=astuple, reverse=True)}
    return tuple(sorted((dict.fromkeys((entry.summary for entry in fitting), TIMED) | chosen).items()))
