r"""Before 3.11.5, Python's `(?:...)*+` may keep text from a repetition that failed. `(?>...)*+` does not."""

import re

from tests.support import ROOT

PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])+\]|\((?:\?>)?|\)(?:[*+?]\+)?")


def unsafe_repeats(line):
    """Where each possessively repeated group starts that is not atomic."""
    opened = []
    for piece in PIECE.finditer(line):
        if piece[0].startswith("("):
            opened.append(piece)
        elif piece[0].startswith(")") and opened:
            opening = opened.pop()
            if piece[0] != ")" and opening[0] != "(?>":
                yield opening.start()


def test_the_search_finds_them():
    assert list(unsafe_repeats(r"(?:a\)[(])*+(?>b(?:c)++)*+(d)*")) == [0, 16]


def test_possessive_groups_are_atomic():
    paths = [*(ROOT / "hlocc").rglob("*.py"), ROOT / "grammar" / "hlo.lark"]
    lines = [(path.name, line) for path in paths for line in path.read_text(encoding="utf-8").splitlines()]
    assert [(name, line) for name, line in lines if list(unsafe_repeats(line))] == []
