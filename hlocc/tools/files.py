"""Reading a user's files, and writing results so that none is ever left half written. `-` is a standard stream."""

import io
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO, TextIO, cast

from hlocc.diagnostics import InputError
from hlocc.ir.limits import MAX_TEXT_BYTES
from hlocc.support.machine import MIB
from hlocc.syntax.source import read_source

STANDARD_STREAM = "-"


def display_name(path: str | Path) -> str:
    return "<stdin>" if str(path) == STANDARD_STREAM else str(path)


def read_bytes(path: str | Path, limit: int) -> bytes:
    """A file past the limit is refused unread, and a stream as soon as it passes it."""
    refusal = InputError(f"{display_name(path)} is past the size limit of {limit // MIB:,} MiB")
    is_stream, data = str(path) == STANDARD_STREAM, io.BytesIO()
    try:
        if not is_stream and os.path.getsize(path) > limit:
            raise refusal
        with nullcontext(_binary(sys.stdin, "input")) if is_stream else open(path, "rb") as file:
            while data.write(file.read(MIB)):
                if data.tell() > limit:
                    raise refusal
    except OSError as error:
        raise InputError(f"cannot read {display_name(path)}: {error.strerror}") from None
    return data.getvalue()


def read_text(path: str | Path) -> str:
    """What is not text is for the parser to refuse."""
    return read_source(read_bytes(path, MAX_TEXT_BYTES), display_name(path))


def check_writable(path: str | Path) -> None:
    """Refuse before long work what `atomic_output` would refuse after it."""
    if str(path) == STANDARD_STREAM:
        return
    target = Path(os.path.realpath(path))
    folder = target.parent
    if os.path.isdir(path) or str(path).endswith(os.sep):
        raise InputError(f"cannot write {path}: it is a folder")
    if target.is_symlink():
        raise InputError(f"cannot write {path}: it is a loop of symbolic links")
    if not os.path.isdir(folder):
        raise InputError(f"cannot write {path}: there is no folder {folder}")
    if not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise InputError(f"cannot write {path}: permission denied")


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {path}: {error.strerror}") from None


@contextmanager
def atomic_output(path: str | Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends well."""
    if str(path) == STANDARD_STREAM:
        with _forward_only(_binary(sys.stdout, "output")) as stream:
            yield stream
        return
    try:
        if Path(path).exists() and not Path(path).is_file():  # A device or a pipe must not be replaced.
            with open(path, "wb") as device, _forward_only(device) as stream:
                yield stream
        else:
            with _replacing(Path(os.path.realpath(path))) as file:
                yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def write_text(path: str | Path, text: str) -> None:
    with atomic_output(path) as file:
        file.write(text.encode())


def _binary(stream: TextIO | None, role: str) -> BinaryIO:
    if stream is None:
        raise InputError(f"standard {role} is closed")
    return stream.buffer


@contextmanager
def _forward_only(stream: BinaryIO) -> Iterator[BinaryIO]:
    """A zip archive goes back to mend its headers if it can. /dev/null, or a file opened to append, only seems to."""
    yield cast(BinaryIO, SimpleNamespace(read=stream.read, write=stream.write, flush=stream.flush))
    stream.flush()


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    draft = path.with_name(f".hlocc-{secrets.token_hex(8)}")
    try:
        with open(draft, "xb") as file:
            yield file
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
