"""Errors, and the places in a source text that they point at."""

import re
from collections.abc import Iterable
from dataclasses import field
from difflib import get_close_matches

from hlocc.support.frozen import frozen
from hlocc.support.machine import MIB

EXCERPT_WIDTH = 160
BUFFERS_SHOWN = 5


@frozen(eq=False)
class Source:
    name: str
    text: str = field(repr=False)


@frozen
class Span:
    """A stretch of a source. Lines are counted only when a message needs them."""

    source: Source
    offset: int
    width: int = 1

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.offset) + 1

    @property
    def column(self) -> int:
        return self.offset - self.source.text.rfind("\n", 0, self.offset)

    def report(self, message: str, severity: str = "error") -> str:
        """The message with its place, the source line (cut to a window if long) and a caret."""
        start = self.offset - min(self.column - 1, EXCERPT_WIDTH // 2)
        excerpt = self.source.text[start : start + EXCERPT_WIDTH].partition("\n")[0].rstrip()
        excerpt = "".join(c if c.isprintable() or c == "\t" else "?" for c in excerpt)
        indent = re.sub(r"[^\t]", " ", excerpt[: self.offset - start])
        underline = "~" * (min(self.width, len(excerpt) - len(indent)) - 1)
        return f"{self.source.name}:{self.line}:{self.column}: {severity}: {message}\n{excerpt}\n{indent}^{underline}"


class Error(Exception):
    """Every failure of hlocc. `str(error)` is the message for the user."""

    exit_status = 3


class InputError(Error):
    """Bad input or usage."""

    exit_status = 2


class CompileError(InputError):
    """Bad input with a place in a source text, where one is known."""

    def __init__(self, span: Span | None, message: str) -> None:
        super().__init__(span, message)
        self.span, self.message = span, message

    def __str__(self) -> str:
        return self.span.report(self.message) if self.span else self.message


class CheckError(Error):
    """A comparison or a check failed."""

    exit_status = 1


class SanitizerError(CheckError):
    """The simulator caught a kernel doing what hardware leaves undefined."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind, self.message = kind, message

    def __str__(self) -> str:
        return f"[{self.kind}] {self.message}"


class DeviceError(Error):
    """The device, its driver or a vendor library failed."""


class LaunchError(DeviceError):
    """A launch breaks a rule of the device, or does not suit its kernel."""


class InternalError(Error):
    """A fault of hlocc itself."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A clause that names the closest choice, or nothing if none is close."""
    close = get_close_matches(word, list(choices), n=1)
    return f"; did you mean '{close[0]}'?" if close else ""


def too_big(work: str, needed: int, place: str, free: int, buffers: Iterable[tuple[int, str]]) -> InputError:
    """`buffers` are sizes in bytes, each with a description."""
    largest = sorted(buffers, key=lambda buffer: -buffer[0])[:BUFFERS_SHOWN]
    return InputError(
        f"{work} needs {needed / MIB:,.1f} MiB, and {place} has {free / MIB:,.1f} MiB free. Its largest buffers:"
        + "".join(f"\n  {size / MIB:,.1f} MiB  {description}" for size, description in largest)
    )
