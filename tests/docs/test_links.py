"""Links and anchors resolve, and so do the paths of pages that the code names."""

import re
from itertools import pairwise

import pytest

from tests.docs.pages import PAGES, read, tokens_of
from tests.support import ROOT


def anchors_of(text):
    """As GitHub makes them."""
    tokens = tokens_of(text, "heading_open", "inline")
    headings = [title.content for before, title in pairwise(tokens) if before.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """Each file of the project that it links to, with the anchor."""
    addresses = [token.attrGet("href") or token.attrGet("src") for token in tokens_of(read(page), "link_open", "image")]
    parts = [address.partition("#") for address in addresses if not address.startswith("https://")]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def broken_links(page):
    return [
        f"{file.name}#{anchor}"
        for file, anchor in links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(read(file)))
    ]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "samples" / "README.md"], ids=lambda page: page.stem)
def test_links_resolve(page):
    assert broken_links(page) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# It's `a`\n\n[1](#its-a) [2](a.md#b) ![3](c.png)\n\n| [4](d.md) |\n| - |\n")
    assert broken_links(page) == ["a.md#b", "c.png#", "d.md#"]


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert {page.resolve() for page in others} <= {file for file, _ in links_of(readme)}


def test_the_pages_that_code_names_exist():
    files = [file for top in ("hlocc", "benchmarks", "scripts", "tests") for file in (ROOT / top).rglob("*.py")]
    named = {path for file in [*files, ROOT / "Makefile"] for path in re.findall(r"\bdocs/[\w/-]+\.md", read(file))}
    assert named and [path for path in named if not (ROOT / path).exists()] == []
