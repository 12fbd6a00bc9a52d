"""What users hold besides HLO text: StableHLO, HLO protos, files of `jax.export`, and folders of XLA's dumps."""

import os
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from hlocc.diagnostics import InputError
from hlocc.support.closures import EMBEDDING_CONSTANTS

if TYPE_CHECKING:
    from hlocc.tools.exported import SizesOf

BYTECODE_MAGIC = b"ML\xefR"
HEAD_BYTES = 1 << 14
MODULES_LISTED = 20

# The best first. A dump has other files too, such as `...after_optimizations-buffer-assignment.txt`.
_STAGES = (
    "before_optimizations.txt",
    "before_optimizations.hlo.pb",
    "after_optimizations.txt",
    "after_optimizations.hlo.pb",
)
_CONTROL_BYTE = re.compile(rb"[\0-\x08\x0e-\x1a]")


def other_format(data: bytes, text: str) -> str | None:
    """What a file is, if JAX can turn it into HLO text. `text` is what it decodes to."""
    if data.startswith(BYTECODE_MAGIC):
        return "StableHLO"
    if data[1:4] == b"\0\0\0" and BYTECODE_MAGIC in data:  # A flatbuffer starts with a small offset.
        return "a file of jax.export"
    if "HloModule " in text[:HEAD_BYTES]:
        return None
    if re.match(rb"\n[^\0]", data) and _CONTROL_BYTE.search(data, 0, HEAD_BYTES):
        return "an HLO proto"
    if "func.func" in text and not re.search(r"\b(?:HloModule|ENTRY) ", text):
        return "StableHLO"
    return None


def converted(data: bytes, text: str, name: str, sizes_of: "SizesOf") -> str:
    """The HLO text of a file that is in another format."""
    from hlocc.bridge import import_jax
    from hlocc.tools.exported import from_export, from_symbolic, has_symbolic_sizes
    from hlocc.tools.importing import to_hlo_text

    kind = other_format(data, text)
    import_jax(f"{name} is {kind}, and reading that")
    if kind == "a file of jax.export":
        data = from_export(data, name, sizes_of)
    elif kind == "StableHLO" and has_symbolic_sizes(text):
        data = from_symbolic(text, name, sizes_of)
    elif kind == "StableHLO" and re.search(r"jax\.const\b", text):
        warnings.warn(
            f"the first parameters of {name} are arrays that the function closes over, and the file lacks their "
            f"values; to keep them in it, {EMBEDDING_CONSTANTS}",
            stacklevel=1,
        )
    return to_hlo_text(data, name)


def module_in_dump(folder: str) -> str:
    """The file of the one module that `--xla_dump_to` wrote there."""
    best: dict[str, Path] = {}  # By the module's number.
    for stage in _STAGES:
        for path in sorted(Path(folder).glob(f"*module_*{stage}")):
            if number := re.search(r"module_\d+", path.name):
                best.setdefault(path.name[: number.end()], path)
    if not best:
        raise InputError(f"{folder} is a folder, and holds no module of --xla_dump_to: no *{_STAGES[0]}")
    paths = sorted(best.values(), key=os.path.getsize, reverse=True)
    if len(paths) == 1:
        return str(paths[0])
    lines = [f"{folder} holds {len(paths):,} modules; name one of their files. The largest is often the one wanted:"]
    lines += [f"{os.path.getsize(path):>13,} bytes  {path}" for path in paths[:MODULES_LISTED]]
    if len(paths) > MODULES_LISTED:
        lines.append(f"  ... and {len(paths) - MODULES_LISTED:,} smaller ones")
    raise InputError("\n".join(lines))
