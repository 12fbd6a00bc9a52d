"""The program file: valid PTX, headed by comments that hold the rest of the executable as JSON."""

import hashlib
import json
import re
from dataclasses import replace

from hlocc.diagnostics import InputError
from hlocc.program.codec import Malformed, decode, encode
from hlocc.program.executable import Executable
from hlocc.program.thunks import Launch, LibraryCall, Thunk, walk
from hlocc.program.validate import validate

FORMAT_VERSION = 2  # The newest.
MAGIC = "// hlocc program, format "
CHECKSUM = "// sha256 "
DATA = "//|"
DATA_WIDTH = 4000  # The time that ptxas takes is quadratic in a line's length.


def format_program(executable: Executable) -> str:
    data = json.dumps(encode(replace(executable, ptx="")), separators=(",", ":"))
    data = data.replace(" ", r"\u0020")  # So that no line ends in a space for an editor to trim.
    lines = [DATA + data[start : start + DATA_WIDTH] for start in range(0, len(data), DATA_WIDTH)]
    body = "\n".join([*lines, executable.ptx]).rstrip()
    return f"{MAGIC}{_least_format(executable)}\n{CHECKSUM}{_digest(body)}\n{body}\n"


def _least_format(executable: Executable) -> int:
    """A program that needs no newer key is marked so that earlier releases run it too."""
    return 2 if executable.dependent_launch or any(map(_needs_format_2, walk(executable.thunks))) else 1


def _needs_format_2(thunk: Thunk) -> bool:
    if isinstance(thunk, Launch):
        return any(view.tf32 or view.read >= len(thunk.reads) for view in thunk.views)
    return isinstance(thunk, LibraryCall)


def is_program(text: str) -> bool:
    """Whether the text claims to be a program file, as opposed to HLO."""
    return text.lstrip("\ufeff \t\r\n").startswith(MAGIC)


def parse_program(text: str) -> Executable:
    if not is_program(text):
        raise InputError(f"this is not a compiled program: its first line would start with '{MAGIC.strip()}'")
    first, _, rest = text.replace("\r\n", "\n").lstrip("\ufeff").strip().partition("\n")
    second, _, body = rest.partition("\n")
    version = first.removeprefix(MAGIC)
    if re.fullmatch("[0-9]{1,9}", version) and int(version) > FORMAT_VERSION:
        raise InputError(
            f"the program has format {version}, and this hlocc reads up to format {FORMAT_VERSION}:"
            " upgrade hlocc, or compile the HLO again"
        )
    is_known = version in map(str, range(1, FORMAT_VERSION + 1))
    if not is_known or not body.isascii() or second != CHECKSUM + _digest(body):
        raise InputError("the program is truncated or edited: its checksum does not match; compile the HLO again")
    lines = body.split("\n")
    count = next((i for i, line in enumerate(lines) if not line.startswith(DATA)), len(lines))
    try:
        executable = decode(json.loads("".join(line[len(DATA) :] for line in lines[:count])), Executable)
        validate(executable)
    except (Malformed, ValueError, RecursionError) as error:
        raise InputError(f"the program is malformed: {error}") from None
    return replace(executable, ptx="\n".join(lines[count:]) + "\n")


def _digest(body: str) -> str:
    return hashlib.sha256(body.encode("ascii")).hexdigest()
