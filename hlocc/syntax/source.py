"""From a file as people hold it to the HLO in it."""

import gzip
import io
import re
import zlib

import webencodings

from hlocc.diagnostics import CompileError, InputError, Source, Span
from hlocc.ir.limits import MAX_TEXT_BYTES
from hlocc.ir.text.scanner import STRING

_GZIP_MAGIC = b"\x1f\x8b"
_HEADER = re.compile(r"HloModule[ \t]+%?[A-Za-z_][\w.-]*+(?=[ \t]*+(?:[,:]|//|/\*|$|ENTRY\b|[\w.%-]++ *+[{(]))", re.M)
# A string takes one line, unless its quote has a line to itself. A `//` inside a logger's prefix starts no comment.
_STRING_OR_COMMENT = re.compile(
    r'^[ \t]*+"$[^"]*+"?|"(?>[^"\\\n]|\\.)*+"?|(?<!\S)//.*|(?<!\S)/\*[\s\S]*?(?:\*/|\Z)', re.M
)
# What is never closed is left alone to the end, or else each opening in it would be scanned for again.
_COMMENT_OR_KEPT = re.compile(rf'//.*|/\*[\s\S]*?\*/|({STRING}|(?:"|/\*)[\s\S]*)')
_FENCED = re.compile(r"^ {0,3}(?:```|~~~).*\n((?:.*\n)*?)(?: {0,3}(?:```|~~~)|.*\Z)", re.M)
_INSTRUCTION = re.compile(r"\bparameter\(\d|\bROOT\b")
_ENTRY = re.compile(r"^([ \t]*+)ENTRY\b", re.M)


def read_source(data: bytes, name: str) -> str:
    """The text of a file, gzipped or not: UTF-8, or what its byte order mark says."""
    if data.startswith(_GZIP_MAGIC):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_TEXT_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{name}: this gzip file is damaged or cut short: {error}") from None
    _check_size(len(data), name)
    text: str = webencodings.decode(data, webencodings.UTF8, errors="replace")[0]
    return text


def _check_size(size: int, name: str) -> None:
    if size > MAX_TEXT_BYTES:
        raise InputError(f"{name}: the text is past the size limit of {MAX_TEXT_BYTES >> 20} MiB")


def normalise(text: str, name: str) -> str:
    _check_size(len(text), name)
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def isolate_module(source: Source) -> str:
    """The text with blanks for whatever surrounds the module: prose, a report, a logger's prefixes. Offsets hold."""
    text = _inside_fence(source.text)
    headers = _headers(text)
    if len(headers) > 1:
        message = "the input holds more than one module, and this is the second; put each in a file of its own"
        raise CompileError(Span(source, headers[1], len("HloModule")), message)
    if not headers or not without_comments(text[: headers[0]]).strip():
        return text
    start = headers[0]
    text = _without_prefix(text, text[text.rfind("\n", 0, start) + 1 : start])
    return _only(text, start, _end_of_entry(text, start))


def without_comments(text: str) -> str:
    """The text with blanks for its comments. Offsets hold."""
    return _COMMENT_OR_KEPT.sub(lambda match: match[1] or _blank(match), text)


def _headers(text: str) -> list[int]:
    found = [header.start() for header in _HEADER.finditer(text)]
    if not found:
        return []
    visible = _STRING_OR_COMMENT.sub(_blank, text[: found[-1] + 1])
    return [offset for offset in found if visible[offset] != " "]


def _inside_fence(text: str) -> str:
    """From the first to the last Markdown code block that holds HLO; or everything, if there is none."""
    if "```" not in text and "~~~" not in text:
        return text
    blocks = [block for block in _FENCED.finditer(text) if _INSTRUCTION.search(block[1])]
    return _only(text, blocks[0].start(1), blocks[-1].end(1)) if blocks else text


def _without_prefix(text: str, prefix: str) -> str:
    """Blank what starts each line, if it differs from the header's prefix only in its numbers."""
    if not prefix.strip() or len(prefix) > 500:
        return text
    pieces = re.split(r"\s*\d+", prefix.rstrip())
    return re.sub("(?m)^" + r"[ \t]*+\d++".join(map(re.escape, pieces)), _blank, text)


def _end_of_entry(text: str, start: int) -> int:
    """Printers put the entry last, and its closing brace under the E of ENTRY."""
    entry = _ENTRY.search(text, start)
    closing = entry and re.compile(rf"^[ \t]{{0,{len(entry[1])}}}\}}[ \t]*$", re.M).search(text, entry.end())
    return closing.end() if closing else len(text)


def _only(text: str, start: int, stop: int) -> str:
    return " " * start + text[start:stop]


def _blank(match: re.Match[str]) -> str:
    return " " * len(match[0])
