"""The pages of the manual, and what is in them."""

import re

from markdown_it import MarkdownIt

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDE = [page for page in PAGES if page.parent.name != "internals"]
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n", re.MULTILINE)


def read(page):
    return page.read_text(encoding="utf-8")


def tokens_of(text, *kinds):
    blocks = MarkdownIt().enable("table").parse(text)
    return [token for block in blocks for token in (block, *(block.children or ())) if token.type in kinds]


def blocks_of(text, language):
    return [token.content for token in tokens_of(text, "fence") if token.info == language]


def commands_of(text):
    """Each command, with the lines shown under it."""
    pieces = [COMMAND.split(block)[1:] for block in blocks_of(text, "console")]
    return [(command, shown) for parts in pieces for command, shown in zip(parts[::2], parts[1::2])]
