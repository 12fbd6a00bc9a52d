"""How the command line names the files of arrays."""

import os

RANK = "{rank}"  # In the name of a file of arrays.


def for_rank(path: str, rank: int) -> str:
    return path.replace(RANK, str(rank))


def name_and_file(source: str) -> tuple[str | None, str]:
    """The parts of `NAME=FILE`, or of a plain `FILE`."""
    name, equals, path = source.partition("=")
    return (None, source) if not equals or "/" in name or os.path.exists(source) else (name, path)
